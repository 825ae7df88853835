"""The storage suite: backlogs larger than memory, restarts and disk use."""

from .report import Report
from .rows import ROWS, Row, race
from .runner import FULL, QUICK, RunError, Runner, Scale

__all__ = ["FULL", "QUICK", "ROWS", "Report", "Row", "RunError", "Runner", "Scale", "race"]
