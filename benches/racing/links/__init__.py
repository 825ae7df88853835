"""The links suite: throughput across one hop of a broker network, and across bridges."""

from .bridges import QUEUE, race_bridges
from .hop import race_hop
from .runner import Line, Runner, markdown

__all__ = ["QUEUE", "Line", "Runner", "markdown", "race_bridges", "race_hop"]
