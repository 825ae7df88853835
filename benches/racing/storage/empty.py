"""Measures the start-up time and disk use of an empty broker, which matter in test suites."""

import time
from collections.abc import Iterator

from ..brokers import Broker
from .measure import disk_use
from .report import MIB, Figure, Line, Unit
from .runner import Runner
from .subscriber import subscribed

START = Line("empty: spawn to subscribed", Unit.SECONDS, lambda inputs: inputs.best_peer / 20)
SIZE = Line("empty: data directory", Unit.BYTES)
SIZE_TARGET = 8 * MIB


def start(runner: Runner, broker: Broker) -> Iterator[Figure]:
    seconds, size = min(_start_once(runner, broker) for _ in range(runner.scale.tries))
    yield Figure(START, seconds)
    yield Figure(SIZE, size, target=SIZE_TARGET)


def _start_once(runner: Runner, broker: Broker) -> tuple[float, int]:
    with runner.fresh(broker) as perf:
        instance = perf.instance
        with subscribed(broker.url("stomp", instance.ports), broker.queue("stomp", "transient")):
            return time.time() - instance.server.spawned, disk_use(instance.data)
