"""The replication suite: persistent rows, with each broker's replicas on this machine."""

from .groups import brokers
from .report import markdown
from .rows import ROWS

__all__ = ["ROWS", "brokers", "markdown"]
