"""Runs each row alternately on two builds, with a new broker process for every run."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from .. import database, links, speed, storage
from ..brokers import Certificate, FerryMQ
from ..install import Programs
from ..process import SetupError
from ..speed.drivers import InProcess
from ..speed.row import Kind
from ..storage import RunError
from ..storage.report import GIB, MIB, Unit
from .report import NEW, OLD, Metric, Report, Values, number

# Every row runs several times here, so each run is shorter and smaller than in a full race.
TIMING = speed.Timing(seconds=0.5, warm_up=0.4, grace=15, divisor=2)
SCALE = replace(
    storage.FULL,
    backlog=1_000_000,
    seconds=0.5,
    tries=1,
    large_message=20 * MIB,
    transaction=GIB // 2,
    passed=GIB // 2,
    settled_seconds=1,
)

SPEED_ROWS = {row.name: row for row in [*speed.ROWS, *speed.FEATURE_ROWS]}
STORAGE_ROWS = {f"storage-{row.name}": row for row in storage.ROWS}
LINK_ROWS: dict[str, Callable[[links.Runner], list[links.Line]]] = {
    "links-hop": links.race_hop,
    "links-bridge": lambda runner: links.race_bridges(runner, FerryMQ(runner.binary)),
}
DATABASE_ROWS = {f"database-{row.name}": row for row in database.ROWS}
ROW_NAMES = [*SPEED_ROWS, *STORAGE_ROWS, *LINK_ROWS, *DATABASE_ROWS]

SPEED_METRICS = {
    Kind.RATE: {
        "rate": Metric("messages/s", higher_is_better=True),
        "cpu": Metric("CPU µs/message", higher_is_better=False),
    },
    Kind.LATENCY: {
        "p50": Metric("p50, µs", higher_is_better=False),
        "p99": Metric("p99, µs", higher_is_better=False),
    },
    Kind.IDLE: {"memory": Metric("resident bytes", higher_is_better=False)},
}
"""The figures that are compared for each kind of row, by their names in a result."""


@dataclass(frozen=True)
class Comparison:
    """The new build generates the load for both, so that only the broker differs."""

    old: Programs
    new: Programs
    timing: speed.Timing
    scale: storage.Scale
    data: Path
    protocol: str | None
    rounds: int

    def run(self, prefixes: tuple[str, ...]) -> Report:
        """Compares the builds on the rows whose names start with one of `prefixes`."""
        report = Report()

        def compare(name: str, measure: Callable[[Programs], Values]) -> None:
            if name.startswith(prefixes):
                self._alternate(name, measure, report)

        with TemporaryDirectory() as keys:
            certificate = Certificate.make(Path(keys))
            runner = speed.Runner(self.new, certificate, self.timing, self.data, self.protocol)
            for name, row in SPEED_ROWS.items():
                compare(name, partial(_speed, runner, row, FerryMQ))
            for name, storage_row in STORAGE_ROWS.items():
                compare(name, partial(self._storage, storage_row))
            for name, race in LINK_ROWS.items():
                compare(name, partial(self._links, race))
            if any(name.startswith(prefixes) for name in DATABASE_ROWS):
                try:
                    with database.server(self.data) as postgres:
                        broker = partial(database.FerryMQOnPostgres, postgres=postgres)
                        for name, row in DATABASE_ROWS.items():
                            compare(name, partial(_speed, runner, row, broker))
                except SetupError as error:
                    report.failures.append(f"the database rows: {error}")
        return report

    def _alternate(self, row: str, measure: Callable[[Programs], Values], report: Report) -> None:
        """Runs old, new, new, old and so on, so that a drift in speed affects both alike."""
        builds = [(OLD, self.old), (NEW, self.new)]
        for _ in range(self.rounds):
            values = {}
            for label, build in builds:
                try:
                    values[label] = measure(build)
                except (RunError, SetupError, OSError) as error:
                    report.failures.append(f"{row}, on the {label} build: {error}")
                    print(f"{label:4}{row:34}{error}", file=sys.stderr)
                    return
                shown = ", ".join(map(number, values[label].values()))
                print(f"{label:4}{row:34}{shown}", file=sys.stderr)
            report.add_round(row, values[OLD], values[NEW])
            builds.reverse()

    def _storage(self, row: storage.Row, build: Programs) -> Values:
        runner = storage.Runner(self.new.binary, self.scale, self.data)
        values = {}
        for figure in row.measure(runner, FerryMQ(build.binary)):
            line = figure.line
            metric = Metric(f"{line.title} ({line.unit.name.lower()})", line.unit is Unit.RATE)
            values[metric] = figure.value
        return values

    def _links(self, race: Callable[[links.Runner], list[links.Line]], build: Programs) -> Values:
        values = {}
        for line in race(
            links.Runner(build.binary, self.new.binary, self.data, self.timing.seconds)
        ):
            if line.rate is None:
                raise RunError(f"{line.title} failed")
            values[Metric(f"{line.title}, messages/s", higher_is_better=True)] = line.rate
        return values


def _speed(
    runner: speed.Runner, row: speed.Row, broker: Callable[[Path], FerryMQ], build: Programs
) -> Values:
    if row.example:
        # The in-process example contains the broker, so each build must supply its own. A missing
        # example is an error, because one built from this tree might not match the named binary.
        owner = build if isinstance(row.workload, InProcess) else runner.programs
        if owner.given and not owner.beside(row.example).exists():
            raise SetupError(f"{owner.beside(row.example)} does not exist")
        runner = replace(runner, programs=owner)
    ((_, result),) = runner.race(broker(build.binary), [row])
    if reason := result.error or result.lacks:
        raise RunError(reason)
    metrics = SPEED_METRICS[row.kind]
    return {metric: result.figures[name] for name, metric in metrics.items()}
