"""Judges the results against the targets, and writes them as Markdown."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import inf

from ..brokers import NAMES, REFERENCES, FerryMQ
from ..table import format_met, markdown_table
from .record import Figures, Record, Result
from .row import Kind, Row
from .targets import KIB, MIB, TargetInputs, reaches


@dataclass(frozen=True)
class Report:
    known: Sequence[Row]
    record: Record

    @property
    def rows(self) -> list[Row]:
        return [row for row in self.known if row.name in self.record.results]

    @property
    def brokers(self) -> list[str]:
        raced = {broker for results in self.record.results.values() for broker in results}
        return [name for name in NAMES if name in raced]

    def figures(self, row: str, broker: str = FerryMQ.name) -> Figures:
        return self.record.results.get(row, {}).get(broker, Result()).figures

    def bounds(self, row: Row) -> Figures:
        """Returns the bounds of the row's target that are known.

        If peers were left out, meeting these bounds meets the target whatever they would have done.
        """
        bounds = row.target(self._target_inputs(row, missing_is_best=True))
        return {name: bound for name, bound in bounds.items() if 0 < bound < inf}

    def met(self, row: Row) -> bool | None:
        """Returns whether the target is met, or `None` if it is absent or cannot be judged."""
        ours = self.record.results[row.name].get(FerryMQ.name)
        hard, easy = (
            row.target(self._target_inputs(row, missing_is_best=missing_is_best))
            for missing_is_best in (True, False)
        )
        if ours is None or not hard:
            return None
        if ours.error or not reaches(ours.figures, easy):
            return False
        return reaches(ours.figures, hard) or None

    def markdown(self) -> str:
        parts = [
            *map(self._table, Kind),
            failures(self.rows, self.record, NAMES | REFERENCES),
            tally([self.met(row) for row in self.rows]),
        ]
        return "\n\n".join(filter(None, parts))

    def _target_inputs(self, row: Row, *, missing_is_best: bool) -> TargetInputs:
        peers = [self.figures(row.name, name) for name in NAMES if name != FerryMQ.name]
        baseline, reference = self._baseline(row), self.figures(row.name, row.reference or "")
        return TargetInputs(
            list(filter(None, peers)), baseline, reference, self.figures, missing_is_best
        )

    def _baseline(self, row: Row) -> Figures:
        return row.baseline.figures(self.record.baselines) if row.baseline else {}

    def _comparisons(self, row: Row) -> Iterator[str]:
        """Yields the figures of the row's baseline and of its reference server."""
        yield _headline(row.kind, self._baseline(row))
        if row.reference and (figures := self.figures(row.name, row.reference)):
            yield f"{REFERENCES[row.reference]}: {_headline(row.kind, figures)}"

    def _table(self, kind: Kind) -> str:
        beside = {Kind.RATE: ["Baseline", "Times the best peer"], Kind.LATENCY: ["Baseline"]}
        brokers = [NAMES[name] for name in self.brokers]
        heading = [kind.value, *brokers, *beside.get(kind, []), "Target", "Met"]
        return markdown_table(heading, (self._line(row) for row in self.rows if row.kind is kind))

    def _line(self, row: Row) -> list[str]:
        results = self.record.results[row.name]
        cells = [row.title, *(cell(row.kind, results.get(name)) for name in self.brokers)]
        if row.kind is not Kind.IDLE:
            cells.append("<br>".join(filter(None, self._comparisons(row))))
        if row.kind is Kind.RATE:
            best = self._target_inputs(row, missing_is_best=False).peer_rate
            rate = self.figures(row.name).get("rate")
            cells.append(f"{rate / best:,.1f}" if rate and best else "")
        bounds = ", ".join(_bound(name, bound) for name, bound in self.bounds(row).items())
        met, has_target = self.met(row), row.target(self._target_inputs(row, missing_is_best=True))
        unjudged = "not judged" if has_target else ""
        return [*cells, bounds, unjudged if met is None else format_met(met)]


def failures(rows: Sequence[Row], record: Record, titles: Mapping[str, str]) -> str:
    """Lists the errors of the rows. `titles` maps each broker's label to its name in tables."""
    return "\n".join(
        f"- {titles[broker]}, {row.title}: {result.error}"
        for row in rows
        for broker, result in record.results[row.name].items()
        if result.error
    )


def tally(outcomes: Sequence[bool | None]) -> str:
    judged = outcomes.count(True) + outcomes.count(False)
    return f"FerryMQ met {outcomes.count(True)} of the {judged} targets that were judged."


def _show(name: str, value: float) -> str:
    return {
        "cpu": f"{value:,.2f} µs" if value < 10 else f"{value:,.0f} µs",
        "memory": f"{value / MIB:,.1f} MiB" if value < 100 * MIB else f"{value / MIB:,.0f} MiB",
        "busy": f"{value:.2%} of a core",
        "each": f"{value / KIB:,.1f} KiB each",
        "unwatched": f"{value:,.0f} unwatched",
        "neighbour_rate": f"beside {value:,.0f}/s",
    }.get(name, f"{value:,.0f}")


def _bound(name: str, bound: float) -> str:
    return f"{name} {_show(name, bound)}" if name.startswith("p") else _show(name, bound)


def _headline(kind: Kind, figures: Figures) -> str:
    names = {Kind.RATE: ["rate"], Kind.LATENCY: ["p50", "p99", "p999"], Kind.IDLE: ["busy", "each"]}
    return " / ".join(_show(name, figures[name]) for name in names[kind] if name in figures)


def cell(kind: Kind, result: Result | None) -> str:
    if result is None:
        return ""
    if not result.figures:
        return result.lacks or "failed"
    figures = result.figures
    costs = (
        _show(n, figures[n])
        for n in ("neighbour_rate", "unwatched", "cpu", "memory")
        if n in figures
    )
    unfinished = " (unfinished)" if result.error else ""
    return f"{_headline(kind, figures)}{unfinished}<br><sub>{', '.join(costs)}</sub>"
