"""The definition of one benchmark, which is one row of a results table."""

from dataclasses import dataclass
from enum import Enum

from ..brokers import Feature
from .baselines import RELAY, Baseline
from .run import Workload
from .targets import Target


class Kind(Enum):
    """The table that a row belongs to. The value is that table's heading."""

    RATE = "Messages a second"
    LATENCY = "p50 / p99 / p99.9, in µs"
    IDLE = "Idle"


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    workload: Workload
    target: Target
    baseline: Baseline | None = RELAY
    kind: Kind = Kind.RATE
    needs: Feature | None = None
    ferrymq_only: bool = False
    """Whether only FerryMQ runs the row."""
    reference: str | None = None
    """The name of a reference server that runs the row too."""
    new_process: bool = False
    """Whether the row needs a broker process that has handled no messages."""
    plain_ports: bool = False
    """Whether that process must open only its plain STOMP and AMQP ports."""
    restart_after: bool = False
    """Whether the row leaves so much state behind that the next row needs a new process."""
    policy: str = ""
    """The keys of a `[[policy]]` that FerryMQ needs, for which it gets a process of its own.

    The peers have the matching settings in `peers/`.
    """
    warm_ups: float = 1
    """The factor that scales the warm-up, for a row whose code a JVM has not compiled yet."""
    example: str | None = None
    """The Cargo example that must be built before the row can run."""
    extra_seconds: float = 0
    """The extra seconds that the row needs for its setup, or to send a fixed count."""
