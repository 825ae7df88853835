"""The measurements of the storage suite, and the table that compares them with their targets."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum

from ..brokers import FerryMQ
from ..table import format_met, markdown_table

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30


class Unit(Enum):
    """The format and scale of a value. Higher is better for a rate, and lower for the others."""

    RATE = "{:,.0f}/s", 1
    SECONDS = "{:,.2f} ms", 1000
    BYTES = "{:,.2f} MiB", 1 / MIB

    def show(self, value: float) -> str:
        pattern, scale = self.value
        return str(pattern).format(value * scale)


@dataclass(frozen=True)
class TargetInputs:
    """The measurements from which one line's target is computed."""

    best_peer: float
    disk_rate: float


@dataclass(frozen=True)
class Line:
    title: str
    unit: Unit
    target: Callable[[TargetInputs], float] | None = None
    """Computes the target, if it depends on the peers."""


@dataclass(frozen=True)
class Figure:
    line: Line
    value: float
    note: str = ""
    """The conditions of the measurement, such as the size of the backlog."""
    target: float | None = None
    """The target, if it does not depend on the peers."""

    def __str__(self) -> str:
        return self.line.unit.show(self.value) + (f" ({self.note})" if self.note else "")


@dataclass(frozen=True)
class Report:
    brokers: list[str]
    disk_rate: float
    figures: dict[Line, dict[str, Figure]] = field(default_factory=dict)
    failures: dict[str, dict[str, str]] = field(default_factory=dict)
    """The error messages, by broker name and then by row name."""

    def add(self, broker: str, figure: Figure) -> None:
        self.figures.setdefault(figure.line, {})[broker] = figure

    def markdown(self) -> str:
        parts = [
            markdown_table(
                ["Storage", *self.brokers, "Target", "Met"], map(self._cells, self.figures)
            ),
            f"The disk wrote and synced {self.disk_rate:,.0f} messages of 1 KiB a second, in "
            "batches of 1,000. A peer's backlog is what it took in the time allowed; a smaller "
            "backlog only favours it.",
            "\n".join(
                f"- **{broker} failed {row}**: {reason}"
                for broker, rows in self.failures.items()
                for row, reason in rows.items()
            ),
        ]
        return "\n\n".join(filter(None, parts))

    def record(self) -> dict[str, object]:
        results = [
            {
                "figure": line.title,
                "broker": broker,
                "value": figure.value,
                "unit": line.unit.name.lower(),
                "note": figure.note,
                "target": self._target(line) if broker == FerryMQ.name else None,
            }
            for line, figures in self.figures.items()
            for broker, figure in figures.items()
        ]
        return {"disk_rate": self.disk_rate, "results": results, "failures": self.failures}

    def _target(self, line: Line) -> float | None:
        figures = dict(self.figures[line])
        ours = figures.pop(FerryMQ.name, None)
        if line.target and figures:
            best = max if line.unit is Unit.RATE else min
            return line.target(
                TargetInputs(best(peer.value for peer in figures.values()), self.disk_rate)
            )
        return ours.target if ours else None

    def _cells(self, line: Line) -> list[str]:
        figures = self.figures[line]
        cells = [line.title, *(str(figures.get(broker, "")) for broker in self.brokers)]
        ours, target = figures.get(FerryMQ.name), self._target(line)
        if ours is None or target is None:
            return [*cells, "", "not judged" if line.target else ""]
        met = ours.value >= target if line.unit is Unit.RATE else ours.value <= target
        return [*cells, line.unit.show(target), format_met(met)]
