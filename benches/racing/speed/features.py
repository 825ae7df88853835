"""The rows for single features. FerryMQ runs each again at ten times the size."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import log

from ..brokers import Feature
from ..rows import DURABLE, SPEED_UP, WINDOW
from .loads import Load, Overflow, Replay
from .row import Row
from .run import Workload
from .targets import share_of, times_peer

SELECTOR = "--selector \"shard = '{key}'\""
BACKLOG_KEYS = 10_000
QUEUE_ARGUMENTS = [
    "x-message-ttl:600000",
    "x-max-length:1000000",
    "x-dead-letter-exchange:",
    "x-dead-letter-routing-key:dead",
]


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


def _queue_wildcard(size: int) -> Load:
    return Load(f"--keys {size} --order-by-key {WINDOW}", many_queues=True, queue_wildcard=True)


def _priority(size: int) -> Load:
    return Load(f"--consumers {size} --priorities --ack batch {WINDOW}")


def _drop_oldest(size: int) -> Overflow:
    return Overflow(cap=size, count=50 * size)


def _arguments(size: int) -> Load:
    headers = (f"--send-header {header} --subscribe-header {header}" for header in QUEUE_ARGUMENTS)
    options = f"--keys {size} --subscriptions {size} {' '.join(headers)} {WINDOW}"
    return Load(options, "stomp", ("stomp",), many_queues=True)


def _ack_timeout(size: int) -> Load:
    return Load(f"--ack each --prefetch {size} --window {10 * size}")


def _repeats(size: int) -> Load:
    return Load("--delay 1 --period 0.01 --repeat 9 --size 16", count=size)


def _at_two_sizes(
    name: str,
    title: str,
    load: Callable[[int], Workload],
    size: int,
    needs: Feature | None,
    *,
    restart_after: bool = False,
    policy: str = "",
    grown_share: float | None = None,
) -> Iterator[Row]:
    """Yields a feature's row, and one at ten times the size.

    The larger row must keep `grown_share` of the rate, or by default what n log n allows.
    The title and the policy may have a `{}` for the size.
    """
    name, target = f"feature-{name}", times_peer(SPEED_UP)
    row = Row(
        name, title.format(size), load(size), target, None, needs=needs, restart_after=restart_after
    )
    yield (row := replace(row, policy=policy.format(size), warm_ups=4, extra_seconds=35))
    share = grown_share or log(size) / log(10 * size)
    grown = replace(row, name=f"{name}-grown", title=title.format(10 * size), ferrymq_only=True)
    grown = replace(grown, policy=policy.format(10 * size))
    yield replace(grown, workload=load(10 * size), target=share_of(name, share))


FEATURE_ROWS = [
    *_at_two_sizes(
        "transactions", "persistent transactions of {:,}", _transactions, 10, Feature.TRANSACTIONS
    ),
    *_at_two_sizes("requests", "request and reply, {:,} at a time", _requests, 100, None),
    *_at_two_sizes(
        "selectors",
        "{:,} selectors on one topic",
        _selectors,
        100,
        Feature.SELECTORS,
        grown_share=0.5,
    ),
    *_at_two_sizes("groups", "{:,} groups", _groups, 100_000, Feature.GROUPS),
    *_at_two_sizes("delayed", "{:,} delayed messages", _delayed, 1_000_000, Feature.DELAY),
    *_at_two_sizes(
        "wildcards",
        "{:,} wildcard subscriptions",
        _wildcards,
        10_000,
        Feature.TOPICS,
        grown_share=0.7,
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
    *_at_two_sizes("priority", "{:,} consumer priorities", _priority, 10, None),
    *_at_two_sizes(
        "ack-timeout",
        "acknowledgement time-out at a prefetch of {:,}",
        _ack_timeout,
        1000,
        Feature.ACK_TIMEOUT,
        policy='queues = ">"\nack_timeout = "1m"',
    ),
    *_at_two_sizes(
        "drop-oldest",
        "drop-oldest at a cap of {:,}",
        _drop_oldest,
        10_000,
        Feature.DROP_OLDEST,
        policy='queues = ">"\nmax_messages = {}\noverflow = "drop-oldest"',
    ),
    *_at_two_sizes(
        "arguments",
        "arguments on each send to {:,} queues",
        _arguments,
        10,
        Feature.QUEUE_ARGUMENTS,
    ),
    *_at_two_sizes(
        "queue-wildcard",
        "one wildcard consumer of {:,} queues",
        _queue_wildcard,
        100,
        Feature.QUEUE_WILDCARDS,
    ),
    *_at_two_sizes(
        "replay",
        "replay of {:,} retained messages",
        Replay,
        100_000,
        None,
        policy='topics = ">"\nretain_messages = {}',
    ),
    *_at_two_sizes("repeats", "{:,} repeating schedules", _repeats, 10_000, Feature.REPEATS),
]
