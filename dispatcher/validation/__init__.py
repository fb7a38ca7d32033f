"""Validation across targets and machines."""

from dispatcher.validation.comparing import compare
from dispatcher.validation.report import CaseReport, Comparison, DeviceRecord, HeatMap, Outcome, Report
from dispatcher.validation.runner import validate

__all__ = ["CaseReport", "Comparison", "DeviceRecord", "HeatMap", "Outcome", "Report", "compare", "validate"]
