"""FerryMQ's targets, as functions of the peers' results and the baselines of the same race."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf

from .record import Figures

KIB = 1 << 10
MIB = 1 << 20


@dataclass(frozen=True)
class TargetInputs:
    """The measurements from which one row's target is computed."""

    peers: Sequence[Figures]
    baseline: Figures
    ours_on: Callable[[str], Figures]
    """Returns FerryMQ's figures on the named row."""
    missing_is_best: bool
    """Whether a missing peer or baseline counts as infinitely fast. If not, it counts as zero."""

    @property
    def peer_rate(self) -> float:
        return max((peer["rate"] for peer in self.peers), default=self._no_rate)

    @property
    def peer_p99(self) -> float:
        return min((peer["p99"] for peer in self.peers), default=self._no_time)

    @property
    def baseline_rate(self) -> float:
        return self.baseline.get("rate", self._no_rate)

    @property
    def baseline_p50(self) -> float:
        return self.baseline.get("p50", self._no_time)

    def our_rate_on(self, row: str, figure: str) -> float:
        return self.ours_on(row).get(figure, self._no_rate)

    @property
    def _no_rate(self) -> float:
        return inf if self.missing_is_best else 0

    @property
    def _no_time(self) -> float:
        return 0 if self.missing_is_best else inf


Target = Callable[[TargetInputs], Figures]
"""Returns a bound for each figure: a minimum for `rate`, and a maximum for any other."""


def reaches(figures: Figures, bounds: Figures) -> bool:
    return all(
        name in figures and (figures[name] >= bound if name == "rate" else figures[name] <= bound)
        for name, bound in bounds.items()
    )


def times_peer(times: float) -> Target:
    return lambda inputs: {"rate": times * inputs.peer_rate}


def times_peer_or_share(times: float, share: float, *, at_least: float = 0) -> Target:
    """Returns a target of `times` the fastest peer, or `share` of the baseline if that is less.

    The target is never below the share `at_least` of the baseline.
    """

    def target(inputs: TargetInputs) -> Figures:
        lesser = min(times * inputs.peer_rate, share * inputs.baseline_rate)
        return {"rate": max(lesser, at_least * inputs.baseline_rate) if at_least else lesser}

    return target


def share_of(row: str, share: float, figure: str = "rate") -> Target:
    """Returns a target that is a share of one of FerryMQ's own rates."""
    return lambda inputs: {"rate": share * inputs.our_rate_on(row, figure)}


def share_of_baseline(share: float) -> Target:
    return lambda inputs: {"rate": share * inputs.baseline_rate}


def at_most(**bounds: float) -> Target:
    return lambda _: bounds


def large(inputs: TargetInputs) -> Figures:
    return {"rate": max(inputs.peer_rate, 0.9 * inputs.baseline_rate)}


def latency(inputs: TargetInputs) -> Figures:
    return {"p50": 1.3 * inputs.baseline_p50, "p99": inputs.peer_p99}


NONE = at_most()
SMALL = times_peer_or_share(10, 0.7)
PLAIN_1_KIB = share_of_baseline(0.7)
PLAIN_100_B = times_peer_or_share(10, 0.7, at_least=0.2)
PIPELINED = times_peer_or_share(10, 0.35)
ONE_AT_A_TIME = times_peer_or_share(2, 0.7)
IDLE = at_most(memory=15 * MIB, busy=0.001)
