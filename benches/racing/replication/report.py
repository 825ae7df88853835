"""Writes the replication suite's rates and ratios as Markdown, and judges them."""

from collections.abc import Mapping

from ..brokers import NAMES, Artemis, FerryMQ, RabbitMQ
from ..speed import Record, Row
from ..speed.record import Result
from ..speed.report import cell, failures, tally
from ..table import format_met, markdown_table
from .groups import FOLLOWER, LEADER
from .rows import ROWS, TARGETS

TITLES = {
    LEADER: "FerryMQ, on the leader",
    FOLLOWER: "FerryMQ, on a follower",
    FerryMQ.name: "FerryMQ, not replicated",
    RabbitMQ.name: "RabbitMQ, three nodes",
    Artemis.name: "Artemis, a pair",
}
PEERS = (RabbitMQ.name, Artemis.name)

Results = Mapping[str, Result]
"""The results of one row, by broker label."""


def markdown(record: Record) -> str:
    rows = [row for row in ROWS if row.name in record.results]
    results = [(row, record.results[row.name]) for row in rows]
    labels = [label for label in TITLES if any(label in by_label for _, by_label in results)]
    rates = markdown_table(
        ["Persistent messages a second", *(TITLES[label] for label in labels)],
        (
            [row.title, *(_rate(row, by_label.get(label)) for label in labels)]
            for row, by_label in results
        ),
    )
    judged = [title for peer in PEERS for title in (f"Times {NAMES[peer]}", "Target", "Met")]
    ratios = markdown_table(
        ["FerryMQ's group", *judged, "Leader / not replicated", "Follower / leader"],
        (_ratios(row, by_label) for row, by_label in results),
    )
    outcomes = [_met(row, by_label, peer) for row, by_label in results for peer in PEERS]
    parts = [rates, ratios, failures(rows, record, TITLES), tally(outcomes)]
    return "\n\n".join(filter(None, parts))


def _rate(row: Row, result: Result | None) -> str:
    shown = cell(row.kind, result)
    if result and "slowest" in result.figures:
        shown += "<br><sub>{slowest:,.0f} to {fastest:,.0f}</sub>".format_map(result.figures)
    return shown


def _ratios(row: Row, results: Results) -> list[str]:
    cells = [row.title]
    for peer in PEERS:
        times, met = _ratio(results, LEADER, peer), _met(row, results, peer)
        cells.append("" if times is None else f"{times:,.2f}")
        cells += [str(TARGETS[row.name][peer]), "not judged" if met is None else format_met(met)]
    shares = _ratio(results, LEADER, FerryMQ.name), _ratio(results, FOLLOWER, LEADER)
    return [*cells, *("" if share is None else f"{share:.0%}" for share in shares)]


def _ratio(results: Results, label: str, to: str) -> float | None:
    rate, other = (results.get(key, Result()).figures.get("rate") for key in (label, to))
    return rate / other if rate and other else None


def _met(row: Row, results: Results, peer: str) -> bool | None:
    """Returns whether the target against `peer` is met, or `None` if a rate is missing."""
    if results.get(LEADER, Result()).error:
        return False
    times = _ratio(results, LEADER, peer)
    return None if times is None else times >= TARGETS[row.name][peer]
