"""The command line of `benches/race`."""

import argparse
import json
import os
import platform
import resource
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from . import compare, database, links, replication, speed, storage
from .brokers import (
    NAMES,
    REFERENCES,
    Artemis,
    Broker,
    Certificate,
    Classic,
    FerryMQ,
    Floor,
    Nats,
    RabbitMQ,
)
from .install import BENCHES, CACHE, Programs, cargo_build
from .process import SetupError

RELAY = "relay"
ROUNDS = 3
BROKER_CHOICES = [*NAMES, *REFERENCES, RELAY]
SPEED_ROWS = [*speed.ROWS, *speed.FEATURE_ROWS]
TARGET = BENCHES.parent / "target"


def main() -> int:
    """Returns the exit status: 1 if FerryMQ failed a row, or 2 if the setup failed."""
    options = _options()
    # These signals raise KeyboardInterrupt, so that the running broker is stopped on the way out.
    for stop_signal in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop_signal, signal.default_int_handler)
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 65536), hard_limit))
    try:
        return int(_run_selected(options))
    except SetupError as error:
        print(f"race: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Races FerryMQ against its peers on loopback, and prints a Markdown table.",
        epilog=f"Rows: {', '.join(_row_names(False))}. "
        f"With --storage: {', '.join(_row_names(True))}. "
        f"With --replication: {', '.join(row.name for row in replication.ROWS)}.",
    )
    add = parser.add_argument
    add(
        "--rows",
        nargs="+",
        type=_words,
        metavar="PREFIX",
        help="run only the rows whose names start with these",
    )
    add("--brokers", nargs="+", type=_words, help=f"run only some of: {', '.join(BROKER_CHOICES)}")
    add("--quick", action="store_true", help="short runs that only show that each row works")
    add(
        "--rounds",
        type=int,
        metavar="N",
        help=f"runs of each row, if not {ROUNDS} (1 with --quick)",
    )
    add("--json", type=Path, help="the results file (default: a file in target/)")
    add("--data", type=Path, default=CACHE / "data", help="a directory on the disk to measure")
    add("--binary", type=Path, help="use this ferrymq, and any examples/ beside it")
    add = parser.add_argument_group("the speed tables").add_argument
    add("--features", action="store_true", help="run the feature-* rows in place of the others")
    add("--database", action="store_true", help="run persistent rows with journals in PostgreSQL")
    add("--replication", action="store_true", help="run persistent rows on replicated brokers")
    add("--protocol", choices=["amqp", "stomp"], help="the protocol for rows that do not name one")
    add(
        "--seconds", type=float, help=f"seconds to measure each row (default: {speed.FULL.seconds})"
    )
    add(
        "--update",
        action="store_true",
        help="keep the saved results of rows and brokers not run now",
    )
    add("--report", action="store_true", help="run nothing, and print the saved results")
    chart = BENCHES.parent / "docs/performance.svg"
    add("--chart", nargs="?", type=Path, const=chart, help="draw the rates here, or into docs/")
    add = parser.add_argument_group("the storage table").add_argument
    add("--storage", action="store_true", help="measure backlogs, restarts, memory and disk use")
    add("--backlog", type=int, metavar="N", help="messages in the backlog, if not 10 million")
    add("--peers-transient", action="store_true", help="run backlog-transient on the peers too")
    add = parser.add_argument_group("the links table").add_argument
    add("--links", action="store_true", help="measure one hop of a network, and bridges")
    add = parser.add_argument_group(
        "comparing two builds",
        "This runs every suite that needs no other broker. With --rows, the names of storage, "
        "links and database rows start with storage-, links- and database-.",
    ).add_argument
    add("--compare", type=Path, metavar="OLD", help="run this ferrymq and --binary alternately")
    return parser


def _words(text: str) -> list[str]:
    return text.split(",")


def _row_names(of_storage: bool) -> list[str]:
    return [row.name for row in storage.ROWS] if of_storage else [row.name for row in SPEED_ROWS]


def _options() -> argparse.Namespace:
    parser = _parser()
    options = parser.parse_args()
    options.rows = [word for words in options.rows or [[""]] for word in words]
    options.brokers = [word for words in options.brokers or [BROKER_CHOICES] for word in words]
    for name in set(options.brokers).difference(BROKER_CHOICES):
        parser.error(f"no broker is called {name!r}")
    row_names = compare.ROW_NAMES if options.compare else _row_names(options.storage)
    if options.replication:
        for flag in ("compare", "storage", "features", "database", "links", "chart"):
            if getattr(options, flag):
                parser.error(f"--{flag} does not apply to --replication")
        if not {FerryMQ.name, Artemis.name, RabbitMQ.name}.intersection(options.brokers):
            parser.error("--replication runs only ferrymq, artemis and rabbitmq")
        row_names = [row.name for row in replication.ROWS]
    for prefix in options.rows:
        if not any(name.startswith(prefix) for name in row_names):
            parser.error(f"no row's name starts with {prefix!r}")
    for flag in ("storage", "features", "database", "links", "update", "report", "chart", "json"):
        if options.compare and getattr(options, flag):
            parser.error(f"--{flag} does not apply to --compare")
    if options.compare and options.brokers != BROKER_CHOICES:
        parser.error("--brokers does not apply to --compare")
    if options.rounds is not None and (options.storage or options.links or options.rounds < 1):
        parser.error("--rounds does not apply to --storage or --links, and must be at least 1")
    options.rounds = options.rounds or (1 if options.quick else ROUNDS)
    for flag in ("features", "database", "protocol", "seconds", "update", "report", "chart"):
        if options.storage and getattr(options, flag):
            parser.error(f"--{flag} does not apply to --storage")
    for flag in ("storage", "features", "database", "protocol", "update", "report", "chart"):
        if options.links and getattr(options, flag):
            parser.error(f"--{flag} does not apply to --links")
    if options.links and (options.rows != [""] or options.json):
        parser.error("--links has no rows to choose, and only prints its table")
    if options.database and (options.features or options.chart or not _speed_rows(options)):
        names = ", ".join(row.name for row in database.ROWS)
        parser.error(f"--database has no chart, and only these rows: {names}")
    if not options.storage and (options.backlog is not None or options.peers_transient):
        parser.error("--backlog and --peers-transient need --storage")
    if options.backlog is not None and options.backlog < 1:
        parser.error("--backlog must be at least 1")
    return options


def _run_selected(options: argparse.Namespace) -> bool:
    """Runs the benchmarks that the options select, and returns whether FerryMQ failed a row."""
    if options.report:
        return _print_report(options, _saved(options))
    binary = options.binary.resolve() if options.binary else cargo_build("bin", "ferrymq")
    if options.compare:
        return _compare(options, binary)
    if options.links:
        return _race_links(options, binary)
    if options.database:
        with database.server(options.data.resolve()) as postgres:
            pair = [database.FerryMQOnPostgres(binary, postgres), database.ArtemisOnJdbc(postgres)]
            return _race(
                options, binary, [broker for broker in pair if broker.name in options.brokers]
            )
    if options.replication:
        groups = replication.brokers(binary, _speed_rows(options))
        return _race(options, binary, [group for group in groups if group.name in options.brokers])
    paging = options.storage
    rows = [] if options.storage else _speed_rows(options)
    rabbitmq = RabbitMQ(speed.queues(rows), speed.streams(rows)) if rows else RabbitMQ()
    candidates = [FerryMQ(binary), Artemis(paging=paging), Classic(paging=paging), rabbitmq]
    if not options.storage:
        candidates += [Floor(Programs(binary, options.binary is not None)), Nats()]
    brokers = [broker for broker in candidates if broker.name in options.brokers]
    return (_race_storage if options.storage else _race)(options, binary, brokers)


def _speed_rows(options: argparse.Namespace) -> list[speed.Row]:
    """Returns the selected rows. Feature rows run only with --features or when they are named."""
    named = options.rows != [""]
    rows = speed.FEATURE_ROWS if options.features else SPEED_ROWS if named else speed.ROWS
    rows = database.ROWS if options.database else replication.ROWS if options.replication else rows
    return [row for row in rows if row.name.startswith(tuple(options.rows))]


def _speed_file(options: argparse.Namespace) -> Path:
    suites = ("database", "features", "replication")
    name = next((suite for suite in suites if getattr(options, suite)), "race")
    path: Path = options.json or TARGET / f"{name}.json"
    return path


def _saved(options: argparse.Namespace) -> speed.Record:
    try:
        return speed.Record.load(_speed_file(options))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SetupError(f"{_speed_file(options)} holds no results: {error!r}") from None


def _race(options: argparse.Namespace, binary: Path, brokers: Sequence[Broker]) -> bool:
    rows, data, path = _speed_rows(options), options.data.resolve(), _speed_file(options)
    timing = speed.QUICK if options.quick else speed.FULL
    timing = replace(timing, seconds=options.seconds or timing.seconds)
    record = _saved(options) if options.update else speed.Record()
    versions = {**record.about.get("versions", {}), **_versions(brokers)}
    record.about = {"machine": _machine(), "versions": versions, "pace": asdict(timing)}
    record.about["rounds"] = options.rounds
    programs = Programs(binary, options.binary is not None)
    for row in rows:
        if row.example:
            programs.example(row.example)
    start, baselines = time.monotonic(), None
    if RELAY in options.brokers and any(row.baseline for row in rows):
        baselines = speed.BaselineRunner(programs.example(RELAY), data, timing.seconds)
    with TemporaryDirectory() as keys:
        certificate = None if options.replication else Certificate.make(Path(keys))
        runner = speed.Runner(programs, certificate, timing, data, options.protocol)
        for so_far in speed.race(record, rows, brokers, (runner, baselines), options.rounds):
            so_far.save(path)
    record.save(path)
    print(f"saved {path} after {time.monotonic() - start:.0f} seconds", file=sys.stderr)
    return _print_report(options, record)


def _print_report(options: argparse.Namespace, record: speed.Record) -> bool:
    report = speed.Report(database.ROWS if options.database else SPEED_ROWS, record)
    print(replication.markdown(record) if options.replication else report.markdown(), flush=True)
    if options.chart:
        speed.draw(report, options.chart)
    return any(
        result.error
        for results in record.results.values()
        for label, result in results.items()
        if label.startswith(FerryMQ.name)
    )


def _race_storage(options: argparse.Namespace, binary: Path, brokers: Sequence[Broker]) -> bool:
    scale = storage.QUICK if options.quick else storage.FULL
    scale = replace(scale, backlog=options.backlog or scale.backlog)
    rows = [row for row in storage.ROWS if row.name.startswith(tuple(options.rows))]
    runner = storage.Runner(binary, scale, options.data.resolve())
    report = storage.race(runner, brokers, rows, options.peers_transient)
    print(report.markdown())
    record = {"scale": asdict(scale), **report.record()}
    _save(options.json or TARGET / "storage.json", brokers, record)
    return FerryMQ.name in report.failures


def _race_links(options: argparse.Namespace, binary: Path) -> bool:
    seconds = options.seconds or (speed.QUICK if options.quick else speed.FULL).seconds
    runner = links.Runner(binary, binary, options.data.resolve(), seconds)
    candidates = [FerryMQ(binary), Artemis(), RabbitMQ({links.QUEUE: True})]
    hops = links.race_hop(runner)
    others = (broker for broker in candidates if broker.name in options.brokers)
    bridges = [line for other in others for line in links.race_bridges(runner, other)]
    print(links.markdown("One hop", hops), links.markdown("Bridge", bridges), sep="\n\n")
    return any(line.rate is None for line in [*hops, *bridges])


def _compare(options: argparse.Namespace, binary: Path) -> bool:
    timing = speed.QUICK if options.quick else compare.TIMING
    comparison = compare.Comparison(
        old=Programs(options.compare.resolve(), given=True),
        new=Programs(binary, given=options.binary is not None),
        timing=replace(timing, seconds=options.seconds or timing.seconds),
        scale=storage.QUICK if options.quick else compare.SCALE,
        data=options.data.resolve(),
        protocol=options.protocol,
        rounds=options.rounds,
    )
    report = comparison.run(tuple(options.rows))
    print(report.markdown())
    return bool(report.failures)


def _machine() -> dict[str, object]:
    return {"system": platform.platform(), "cores": os.cpu_count()}


def _versions(brokers: Sequence[Broker]) -> dict[str, str]:
    return {broker.name: broker.version for broker in brokers}


def _save(path: Path, brokers: Sequence[Broker], figures: Mapping[str, object]) -> None:
    record = {"machine": _machine(), "versions": _versions(brokers), **figures}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(record, indent=2) + "\n")
    print(f"saved {path}", file=sys.stderr)
