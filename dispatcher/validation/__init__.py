"""Validation across targets and machines."""

from dispatcher.core.check.diagnosis.findings import Diagnosis, HeatMap
from dispatcher.validation.capturing import Capture, capture
from dispatcher.validation.comparing import compare
from dispatcher.validation.report import (
    CaseReport,
    Comparison,
    DeviceRecord,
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
    "Diagnosis",
    "HeatMap",
    "Outcome",
    "Report",
    "Smallest",
    "capture",
    "compare",
    "validate",
]
