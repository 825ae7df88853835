"""Fills a backlog far larger than memory, recovers it after `kill -9`, and drains it."""

import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass

from ..brokers import Broker, FerryMQ
from ..process import START_SECONDS
from ..rows import DURABLE, SPEED_UP, WINDOW
from .measure import IN_FLIGHT, peak_memory
from .report import MIB, Figure, Line, Unit
from .runner import GeneratorReport, Perf, RunError, Runner, checked

MEMORY_TARGET = 700 * MIB
OTHER_QUEUE = "replies"
OTHER_LOAD = "--rate 1000"

PERSISTENT_FILL = Line(
    "persistent: fill with no consumer",
    Unit.RATE,
    lambda inputs: min(SPEED_UP * inputs.best_peer, inputs.disk_rate / 2),
)
TRANSIENT_FILL = Line("transient: fill with no consumer", Unit.RATE)
RESTART = Line(
    "persistent: restart after `kill -9`, to the first delivery",
    Unit.SECONDS,
    lambda inputs: inputs.best_peer / 2,
)


@dataclass(frozen=True)
class Backlog:
    """The messages that wait on one queue."""

    queue: str
    count: int
    fill_rate: float

    @classmethod
    def fill(cls, perf: Perf, queue: str, count: int, cap: str = "") -> "Backlog":
        kind = "--persistent" if queue == "persistent" else ""
        options = f"--send-only --seed 1 --confirm {IN_FLIGHT} --count {count} {kind} {cap}"
        report = perf.run(queue, options)
        return cls(queue, report["confirmed"], report["send_rate"])

    def drain(self, perf: Perf, cap: str = "") -> GeneratorReport:
        """Drains the backlog. It retries on a peer, whose port may open before its queues do."""
        address = perf.broker.queue(perf.protocol, self.queue)
        options = f"--receive-only --seed 1 --ack batch --count {self.count} {cap}"
        deadline = time.monotonic() + START_SECONDS
        while True:
            report = perf.attempt(address, options)
            if (
                report["received"]
                or isinstance(perf.broker, FerryMQ)
                or time.monotonic() > deadline
            ):
                return checked(report)
            time.sleep(0.1)

    def __str__(self) -> str:
        return f"{self.count:,} waiting"


def persistent(runner: Runner, broker: Broker) -> Iterator[Figure]:
    in_memory = yield from _in_memory(runner, broker, "persistent")
    with runner.directory(broker.name) as directory:
        with runner.running(broker, directory) as perf:
            perf.run("persistent", f"{DURABLE} {WINDOW} --duration {runner.scale.seconds}")
            yield from _latency("idle", _idle(runner, perf))
            with perf.in_background(OTHER_QUEUE, OTHER_LOAD) as other:
                backlog = _fill(runner, perf, "persistent")
            filled = peak_memory(perf.instance.server.pid)
            broker.before_crash(perf.instance)
        yield Figure(PERSISTENT_FILL, backlog.fill_rate, str(backlog))
        yield _memory(backlog, "fill", filled)
        yield from _latency("during the fill", other.result())

        with runner.running(broker, directory) as perf:
            with perf.in_background(OTHER_QUEUE, OTHER_LOAD) as other:
                drain = _drain(runner, perf, backlog)
            server = perf.instance.server
            yield Figure(RESTART, drain["first_arrival"] - server.spawned, str(backlog))
            yield _drain_rate(backlog, drain, in_memory)
            yield _memory(backlog, "restart and drain", peak_memory(server.pid))
            yield from _latency("during the drain", other.result())


def transient(runner: Runner, broker: Broker) -> Iterator[Figure]:
    in_memory = yield from _in_memory(runner, broker, "transient")
    with runner.fresh(broker) as perf:
        backlog = _fill(runner, perf, "transient")
        yield Figure(TRANSIENT_FILL, backlog.fill_rate, str(backlog))
        yield _drain_rate(backlog, _drain(runner, perf, backlog), in_memory)
        yield _memory(backlog, "fill and drain", peak_memory(perf.instance.server.pid))


def _in_memory(runner: Runner, broker: Broker, queue: str) -> Generator[Figure, None, float | None]:
    """Measures the rate at which FerryMQ drains a backlog that is too small to be paged."""
    if not isinstance(broker, FerryMQ):
        return None
    size, rate = runner.scale.small_backlog, 0.0
    with runner.fresh(broker) as perf:
        for _ in range(runner.scale.tries):
            rate = max(rate, Backlog.fill(perf, queue, size).drain(perf)["rate"])
    yield Figure(Line(f"{queue}: drain from memory", Unit.RATE), rate, f"{size:,} waiting")
    return rate


def _fill(runner: Runner, perf: Perf, queue: str) -> Backlog:
    cap = f"--duration {runner.scale.peer_fill_seconds}"
    return Backlog.fill(perf, queue, runner.scale.backlog, _for_peers(perf, cap))


def _drain(runner: Runner, perf: Perf, backlog: Backlog) -> GeneratorReport:
    return backlog.drain(perf, _for_peers(perf, f"--time-limit {runner.scale.peer_drain_seconds}"))


def _for_peers(perf: Perf, cap: str) -> str:
    return "" if isinstance(perf.broker, FerryMQ) else cap


def _idle(runner: Runner, perf: Perf) -> GeneratorReport:
    """Measures the second queue's latency on an idle broker, after a warm-up."""
    duration = f"--duration {runner.scale.seconds}"
    perf.run(OTHER_QUEUE, f"{WINDOW} {duration}")
    return perf.run(OTHER_QUEUE, f"{OTHER_LOAD} {duration}")


def _drain_rate(backlog: Backlog, drain: GeneratorReport, in_memory: float | None) -> Figure:
    note = f"{drain['received']:,} of {backlog}" if drain["timed_out"] else str(backlog)
    line = Line(f"{backlog.queue}: drain", Unit.RATE)
    return Figure(line, drain["rate"], note, in_memory and in_memory / 2)


def _memory(backlog: Backlog, during: str, peak: int) -> Figure:
    line = Line(f"{backlog.queue}: peak memory, {during}", Unit.BYTES)
    return Figure(line, peak, str(backlog), MEMORY_TARGET)


def _latency(when: str, report: GeneratorReport) -> Iterator[Figure]:
    if report["error"]:
        raise RunError(f"on the other queue, {when}: {report['error']}")
    for rank in ("p50", "p99"):
        line = Line(f"another queue's {rank} latency, {when}", Unit.SECONDS)
        yield Figure(line, report["latency_micros"][rank] / 1e6, f"{report['received']:,} sent")
