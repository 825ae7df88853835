"""Checks that a page of the API or the console stays fast as the list behind it grows."""

import time
from collections.abc import Callable, Iterator
from statistics import median

from ..brokers import Broker
from ..web import HttpClient
from .measure import IN_FLIGHT
from .report import Figure, Line, Unit
from .runner import Perf, Runner

FEW = 100
MAX_SLOWDOWN = 2
QUEUE_LISTS = {
    "API": "/api/queues",
    "API, by depth": "/api/queues?sort=depth",
    "console": "/queues",
}
MESSAGE_LISTS = {"API": "/api/queues/browsed/messages", "console": "/queue?name=browsed"}


def pages(runner: Runner, broker: Broker) -> Iterator[Figure]:
    yield from _compare(runner, broker, "queues", runner.scale.queues, _make_queues, QUEUE_LISTS)
    yield from _compare(runner, broker, "messages", runner.scale.backlog, _fill, MESSAGE_LISTS)


def _make_queues(perf: Perf, count: int) -> None:
    perf.run("queue.{key}", f"--send-only --confirm {IN_FLIGHT} --keys {count} --count {count}")


def _fill(perf: Perf, count: int) -> None:
    perf.run("browsed", f"--send-only --confirm {10 * IN_FLIGHT} --size 100 --count {count}")


def _compare(
    runner: Runner,
    broker: Broker,
    things: str,
    many: int,
    make: Callable[[Perf, int], None],
    paths: dict[str, str],
) -> Iterator[Figure]:
    times = {}
    for count in (FEW, many):
        with (
            runner.fresh(broker) as perf,
            HttpClient(broker.url("http", perf.instance.ports)) as client,
        ):
            make(perf, count)
            for name, path in paths.items():
                times[name, count] = _time(client, path, runner.scale.seconds / 2)
    for name in paths:
        line = Line(f"a page of {things}, {name}", Unit.SECONDS)
        note = f"of {many:,}; {Unit.SECONDS.show(times[name, FEW])} of {FEW}"
        yield Figure(line, times[name, many], note, MAX_SLOWDOWN * times[name, FEW])


def _time(client: HttpClient, path: str, seconds: float) -> float:
    """Requests `path` repeatedly for `seconds`, and returns the median response time."""
    times, end = [], time.monotonic() + seconds
    while (start := time.monotonic()) < end:
        client.get(path)
        times.append(time.monotonic() - start)
    return median(times)
