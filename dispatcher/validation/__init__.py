"""Validation across targets and machines."""

from dispatcher.validation.capturing import Capture, capture
from dispatcher.validation.comparing import compare
from dispatcher.validation.report import (
    CaseReport,
    Comparison,
    DeviceRecord,
    HeatMap,
    Outcome,
    Report,
    Smallest,
)
from dispatcher.validation.runner import validate

__all__ = [
    "Capture",
    "CaseReport",
    "Comparison",
    "DeviceRecord",
    "HeatMap",
    "Outcome",
    "Report",
    "Smallest",
    "capture",
    "compare",
    "validate",
]
