"""Validation across targets and machines."""

from dispatcher.validation.comparing import compare
from dispatcher.validation.report import CaseReport, Comparison, Outcome, Report
from dispatcher.validation.runner import validate

__all__ = ["CaseReport", "Comparison", "Outcome", "Report", "compare", "validate"]
