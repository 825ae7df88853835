"""The rows of the storage suite, and the loop that runs them."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ..brokers import Broker, FerryMQ
from ..process import SetupError
from . import backlog, empty, pages, stress
from .measure import synced_write_rate
from .report import Figure, Report
from .runner import RunError, Runner


@dataclass(frozen=True)
class Row:
    name: str
    measure: Callable[[Runner, Broker], Iterator[Figure]]
    for_peers: bool = False


ROWS = [
    Row("backlog-persistent", backlog.persistent, for_peers=True),
    Row("backlog-transient", backlog.transient),
    Row("empty", empty.start, for_peers=True),
    Row("stalled", stress.stalled_subscriber),
    Row("large-messages", stress.large_messages),
    Row("large-transactions", stress.large_transactions),
    Row("stragglers", stress.stragglers),
    Row("pages", pages.pages),
]


def race(
    runner: Runner, brokers: Sequence[Broker], rows: Sequence[Row], peers_transient: bool
) -> Report:
    """Runs the rows on one broker at a time. A row that fails keeps its earlier figures."""
    with runner.directory("disk") as directory:
        disk = synced_write_rate(directory, runner.scale.seconds)
    report = Report([broker.name for broker in brokers], disk)
    for broker in brokers:
        for row in rows:
            asked = peers_transient and row.measure is backlog.transient
            if row.for_peers or asked or isinstance(broker, FerryMQ):
                _run(runner, broker, row, report)
    return report


def _run(runner: Runner, broker: Broker, row: Row, report: Report) -> None:
    try:
        for figure in row.measure(runner, broker):
            print(f"{broker.name:9}{figure.line.title}: {figure}", file=sys.stderr)
            report.add(broker.name, figure)
    except (RunError, SetupError, OSError) as error:
        print(f"{broker.name:9}{row.name}: {error}", file=sys.stderr)
        report.failures.setdefault(broker.name, {})[row.name] = str(error)
