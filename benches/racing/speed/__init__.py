"""The speed suite: rates, latencies and idle costs, varying one factor of a base load at a time."""

from .baselines import BaselineRunner
from .chart import draw
from .features import FEATURE_ROWS
from .race import race
from .record import Record
from .report import Report
from .row import Row
from .rows import ROWS
from .run import Timing
from .runner import FULL, QUICK, Runner, queues, streams

__all__ = [
    "FEATURE_ROWS",
    "FULL",
    "QUICK",
    "ROWS",
    "BaselineRunner",
    "Record",
    "Report",
    "Row",
    "Runner",
    "Timing",
    "draw",
    "queues",
    "race",
    "streams",
]
