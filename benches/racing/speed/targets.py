"""FerryMQ's targets, as functions of the other results and the baselines of the same race."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf

from .record import Figures

KIB = 1 << 10
MIB = 1 << 20

FLOOR_MARGIN = 0.15
"""A row that is this close to its floor has met its target, whatever the peers did."""


@dataclass(frozen=True)
class TargetInputs:
    """The measurements from which one row's target is computed."""

    peers: Sequence[Figures]
    baseline: Figures
    reference: Figures
    ours_on: Callable[[str], Figures]
    """Returns FerryMQ's figures on the named row."""
    missing_is_best: bool
    """Whether a missing measurement counts as infinitely fast. If not, it counts as zero."""

    def rate(self, *results: Figures, name: str = "rate") -> float:
        """Returns the highest rate among `results`."""
        missing = inf if self.missing_is_best else 0
        return max((figures[name] for figures in results if name in figures), default=missing)

    def time(self, name: str, *results: Figures) -> float:
        """Returns the lowest of the named times among `results`."""
        missing = 0 if self.missing_is_best else inf
        return min((figures[name] for figures in results if name in figures), default=missing)

    @property
    def peer_rate(self) -> float:
        return self.rate(*self.peers)


Target = Callable[[TargetInputs], Figures]
"""Returns a bound for each figure: a minimum for `rate`, and a maximum for any other."""


def reaches(figures: Figures, bounds: Figures) -> bool:
    return all(
        name in figures and (figures[name] >= bound if name == "rate" else figures[name] <= bound)
        for name, bound in bounds.items()
    )


def times_peer(times: float) -> Target:
    return lambda inputs: {"rate": times * inputs.peer_rate}


def times_reference(times: float) -> Target:
    return lambda inputs: {"rate": times * inputs.rate(inputs.reference)}


def share_of_baseline(share: float) -> Target:
    return lambda inputs: {"rate": share * inputs.rate(inputs.baseline)}


def share_of(row: str, share: float, figure: str = "rate") -> Target:
    """Returns a target that is a share of one of FerryMQ's own rates."""
    return lambda inputs: {"rate": share * inputs.rate(inputs.ours_on(row), name=figure)}


def any_of(*rates: Target) -> Target:
    return lambda inputs: {"rate": min(target(inputs)["rate"] for target in rates)}


def all_of(*rates: Target) -> Target:
    return lambda inputs: {"rate": max(target(inputs)["rate"] for target in rates)}


def pipelined(times: float = 10) -> Target:
    """Returns a target of `times` the fastest peer, unless the relay's rate is nearer."""
    return any_of(times_peer(times), share_of_baseline(1 - FLOOR_MARGIN))


def waiting(times: float = 2) -> Target:
    """Returns a target of `times` the fastest peer, unless the floor's rate is nearer."""
    return any_of(times_peer(times), times_reference(1 - FLOOR_MARGIN))


def at_most(**bounds: float) -> Target:
    return lambda _: bounds


def latency(inputs: TargetInputs) -> Figures:
    """Requires half the best peer's p50 unless a floor is nearer, and the best p99."""
    floors = [inputs.baseline, *filter(None, [inputs.reference])]
    near_floor = (1 + FLOOR_MARGIN) * max(inputs.time("p50", floor) for floor in floors)
    return {"p50": max(inputs.time("p50", *inputs.peers) / 2, near_floor)} | tail_latency(inputs)


def tail_latency(inputs: TargetInputs) -> Figures:
    return {"p99": inputs.time("p99", *inputs.peers)}


def bound_by_client(inputs: TargetInputs) -> Figures:
    """Requires the fastest peer's rate, at a third of the least CPU time that a peer needs."""
    return {"rate": inputs.peer_rate, "cpu": inputs.time("cpu", *inputs.peers) / 3}


NONE = at_most()
PIPELINED = pipelined()
AHEAD_OF_NATS = times_reference(1.5)
IDLE = at_most(memory=15 * MIB, busy=0.001)
