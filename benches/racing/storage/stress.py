"""Stress loads that could slow FerryMQ's other clients, or inflate its memory or disk use."""

import math
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from statistics import median

from ..brokers import Broker
from ..rows import DURABLE, WINDOW
from .measure import IN_FLIGHT, disk_use, peak_memory
from .report import KIB, MIB, Figure, Line, Unit
from .runner import GeneratorReport, Runner, checked
from .subscriber import expect, subscribed

MEMORY_BUDGET = 256 * MIB
"""The default of `limits.memory`."""
UNAFFECTED_SHARE = 0.85
"""The share of the normal rate that counts as unaffected. Two runs differ by about a tenth."""
HEADER_ROOM = 4 * KIB
"""The space left for headers, which count towards the limit on a message's size."""
STRAGGLER_ONE_IN = 10_000
DISK_ALLOWANCE = 256 * MIB
SETTLING_SECONDS = 60


def stalled_subscriber(runner: Runner, broker: Broker) -> Iterator[Figure]:
    pairs = [
        (_publish(runner, broker, stall=False), _publish(runner, broker, stall=True))
        for _ in range(runner.scale.tries)
    ]
    note = f"{runner.scale.stalled_messages:,} sent"
    for who, rate in (("publisher", "send_rate"), ("healthy subscriber", "rate")):
        free, stalled = (median(run[rate] for run in runs) for runs in zip(*pairs, strict=True))
        yield Figure(Line(f"topic: {who}", Unit.RATE), free, note)
        line = Line(f"topic: {who}, beside a stalled subscriber", Unit.RATE)
        yield Figure(line, stalled, note, UNAFFECTED_SHARE * free)


def _publish(runner: Runner, broker: Broker, *, stall: bool) -> GeneratorReport:
    count = runner.scale.stalled_messages
    with runner.fresh(broker) as perf:
        url, topic = broker.url("stomp", perf.instance.ports), broker.topic("stomp", "news")
        with subscribed(url, topic) if stall else nullcontext() as stalled:
            report = checked(perf.attempt(topic, f"--count {count} --confirm {IN_FLIGHT}"))
            if stalled:
                # The result counts only if the stalled subscriber still receives every message.
                expect(stalled, "MESSAGE", count)
            return report


def large_messages(runner: Runner, broker: Broker) -> Iterator[Figure]:
    size = runner.scale.large_message
    title = f"20 messages of {size // MIB} MiB at once"
    shape = f"--count 20 --producers 20 --size {size - HEADER_ROOM}"
    yield _peak(runner, broker, title, shape, "--confirm 1")


def large_transactions(runner: Runner, broker: Broker) -> Iterator[Figure]:
    for size, name in ((MIB, "1 MiB"), (KIB, "1 KiB")):
        count = runner.scale.transaction // size
        title = f"a transaction of {count:,} messages of {name}"
        sending = f"--transaction {count} --confirm {count}"
        yield _peak(runner, broker, title, f"--count {count} --size {size}", sending)


def _peak(runner: Runner, broker: Broker, title: str, shape: str, sending: str) -> Figure:
    """Measures the peak resident memory while persistent messages are sent and then received."""
    with runner.fresh(broker) as started:
        # This uses STOMP, because the generator's AMQP client begins a transaction only when it has
        # credit for all of it.
        perf, pid = replace(started, protocol="stomp"), started.instance.server.pid
        empty = peak_memory(pid)
        perf.run("large", f"--send-only --seed 1 --persistent {shape} {sending}")
        note = f"{Unit.BYTES.show(peak_memory(pid))} before the drain"
        perf.run("large", f"--receive-only --seed 1 --ack batch {shape}")
        line = Line(f"peak memory: {title}", Unit.BYTES)
        return Figure(line, peak_memory(pid), note, empty + MEMORY_BUDGET)


def stragglers(runner: Runner, broker: Broker) -> Iterator[Figure]:
    """Measures disk use after heavy traffic, of which a few scattered messages stay unconsumed."""
    count, flow = runner.scale.passed // KIB, f"{DURABLE} {WINDOW}"
    with runner.fresh(broker) as perf:
        expected = perf.run("passing", f"{flow} --duration {runner.scale.seconds}")["rate"]
        trickle = f"--persistent --confirm 100 --rate {math.ceil(expected / STRAGGLER_ONE_IN)}"
        with perf.in_background("staying", f"--send-only --seed 1 {trickle}") as staying:
            perf.run("passing", f"{flow} --count {count}")
        stayed = checked(staying.result())["confirmed"]
        settled = _settled(perf.instance.data, runner.scale.settled_seconds)
        perf.run("staying", f"--receive-only --seed 1 --count {stayed}")
    line = Line(f"disk use after {runner.scale.passed // MIB:,} MiB have passed", Unit.BYTES)
    note = f"{stayed:,} stayed, 1 in {count // stayed:,}"
    yield Figure(line, settled, note, 2 * stayed * KIB + DISK_ALLOWANCE)


def _settled(directory: Path, stable_seconds: float) -> int:
    size = disk_use(directory)
    started = changed = time.monotonic()
    while time.monotonic() < min(changed + stable_seconds, started + SETTLING_SECONDS):
        time.sleep(0.25)
        if (latest := disk_use(directory)) != size:
            size, changed = latest, time.monotonic()
    return size
