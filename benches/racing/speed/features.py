"""The rows for single features. FerryMQ runs each again at ten times the size."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import log

from ..brokers import Feature
from ..rows import DURABLE, SPEED_UP, WINDOW
from .loads import Load
from .row import Row
from .targets import share_of, times_peer

SELECTOR = "--selector \"shard = '{key}'\""
BACKLOG_KEYS = 10_000


def _transactions(size: int) -> Load:
    return Load(f"--transaction {size} {DURABLE} {WINDOW}")


def _requests(size: int) -> Load:
    return Load(f"--window {size}", replies=True)


def _selectors(size: int) -> Load:
    return Load(f"--consumers {size} --keys {size} {SELECTOR} {WINDOW}", topic=("selected",) * 2)


def _groups(size: int) -> Load:
    return Load(f"--groups --keys {size} --consumers 4 --ack batch {WINDOW}", count=3 * size)


def _wildcards(size: int) -> Load:
    options = f"--consumers 10 --subscriptions {size // 10} --keys {size} {WINDOW}"
    return Load(options, topic=("prices.{key}.last", "prices.{key}.*"))


def _delayed(size: int) -> Load:
    return Load("--delay 5 --size 16", count=size)


def _backlog(size: int) -> Load:
    options = f"--keys {BACKLOG_KEYS} {SELECTOR} --confirm 10000 --size 16"
    count = size + size // 10
    return Load(options, count=count, backlog=size, messages_per_delivery=BACKLOG_KEYS)


def _at_two_sizes(
    name: str,
    title: str,
    load: Callable[[int], Load],
    size: int,
    needs: Feature | None,
    *,
    restart_after: bool = False,
) -> Iterator[Row]:
    """Yields a feature's row, and one at ten times the size whose target allows n log n."""
    name, target = f"feature-{name}", times_peer(SPEED_UP)
    row = Row(
        name, title.format(size), load(size), target, None, needs=needs, restart_after=restart_after
    )
    yield (row := replace(row, warm_ups=4, extra_seconds=35))
    # Every selector is evaluated on each message, so that row may cost a further ten times as much.
    slowdown = log(10 * size) / log(size) * (10 if load is _selectors else 1)
    grown = replace(row, name=f"{name}-grown", title=title.format(10 * size), ferrymq_only=True)
    yield replace(grown, workload=load(10 * size), target=share_of(name, 1 / slowdown))


FEATURE_ROWS = [
    *_at_two_sizes(
        "transactions", "persistent transactions of {:,}", _transactions, 10, Feature.TRANSACTIONS
    ),
    *_at_two_sizes("requests", "request and reply, {:,} at a time", _requests, 100, None),
    *_at_two_sizes("selectors", "{:,} selectors on one topic", _selectors, 100, Feature.SELECTORS),
    *_at_two_sizes("groups", "{:,} groups", _groups, 100_000, Feature.GROUPS),
    *_at_two_sizes("delayed", "{:,} delayed messages", _delayed, 1_000_000, Feature.DELAY),
    *_at_two_sizes(
        "wildcards",
        "{:,} wildcard subscriptions",
        _wildcards,
        10_000,
        Feature.TOPICS,
        restart_after=True,
    ),
    *_at_two_sizes(
        "backlog",
        "selector for 1 in 10,000 on a backlog of {:,}",
        _backlog,
        1_000_000,
        Feature.SELECTORS,
        restart_after=True,
    ),
]
