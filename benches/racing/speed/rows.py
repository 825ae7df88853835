"""The rows of the speed suite. Each changes one factor of the base load.

The base load is one producer and one consumer on a queue, with non-persistent, pre-settled binary
messages of 1 KiB. It runs over plain TCP, on the broker's faster protocol.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from ..brokers import Feature
from ..rows import DURABLE, WINDOW
from . import targets
from .baselines import DISK, WITH_NEIGHBOUR, Baseline
from .clients import StockClient
from .drivers import Http, InProcess, Monitored
from .loads import Backlog, Idle, IdleConnections, Load, WithNeighbour
from .row import Kind, Row
from .run import Workload
from .targets import KIB, MIB, ONE_AT_A_TIME, PIPELINED, PLAIN_1_KIB, PLAIN_100_B, SMALL

BASE = Load(WINDOW)
PAIRINGS = list(product(("amqp", "stomp"), repeat=2))
MIXED = ("amqp", "stomp")


def _varied(options: str) -> Load:
    return Load(f"{options} {WINDOW}")


def _paired(options: str, producer: str, consumer: str) -> Load:
    return replace(_varied(options), producer=producer, consumers=(consumer,))


def _pairings() -> Iterator[Row]:
    for producer, consumer in PAIRINGS:
        title = f"1 KiB, {producer.upper()} to {consumer.upper()}"
        yield Row(
            f"transient-{producer}-{consumer}", title, _paired("", producer, consumer), PLAIN_1_KIB
        )


def _messages() -> Iterator[Row]:
    for size, target in ((16, SMALL), (100, PLAIN_100_B)):
        load = _varied(f"--size {size}")
        yield Row(f"size-{size}b", f"{size} B", load, target, Baseline("relay", size))
    for name, title, size in (("64k", "64 KiB", 64 * KIB), ("1m", "1 MiB", MIB)):
        load = Load(f"--size {size} --window {16 * MIB // size}")
        yield Row(f"size-{name}", title, load, targets.large, Baseline("relay", size))
    twenty = "--properties 20"
    yield Row("properties-same", "20 properties", _varied(twenty), PLAIN_1_KIB)
    for producer, consumer in (MIXED, MIXED[::-1]):
        title = f"20 properties, {producer.upper()} to {consumer.upper()}"
        yield Row(
            f"properties-{producer}-{consumer}",
            title,
            _paired(twenty, producer, consumer),
            PLAIN_1_KIB,
        )
    yield Row("body-text", "text body", _varied("--body text"), PLAIN_1_KIB)
    yield Row("body-map", "map body, AMQP", _paired("--body map", "amqp", "amqp"), PLAIN_1_KIB)


def _acknowledgements() -> Iterator[Row]:
    for name, prefetch in (("ack-each", 1000), ("ack-prefetch-10", 10)):
        title = f"acknowledged one by one, prefetch {prefetch:,}"
        yield Row(name, title, _varied(f"--ack each --prefetch {prefetch}"), SMALL)


def _shapes() -> Iterator[Row]:
    yield Row("shape-32-to-1", "32 producers to 1 consumer", _varied("--producers 32"), SMALL)
    yield Row("shape-1-to-32", "1 producer to 32 consumers", _varied("--consumers 32"), SMALL)
    for count, window in ((10, 20_000), (1000, 50_000)):
        options = f"--fan-out --consumers {count} --window {window}"
        load = Load(options, consumers=MIXED, topic=(f"fan{count}",) * 2)
        title = f"fan-out to {count:,} on both protocols, in deliveries"
        yield Row(f"fan-out-{count}", title, load, SMALL, warm_ups=2, extra_seconds=count / 100)


def _queues(count: int) -> Row:
    options = f"--keys {count} --consumers 10 --subscriptions {count // 10}"
    load = replace(_varied(options), many_queues=True)
    name, title = f"queues-{count}", f"{count:,} queues"
    return Row(
        name, title, load, SMALL, needs=Feature.NEW_QUEUES, warm_ups=2, extra_seconds=count / 200
    )


def _persistent() -> Iterator[Row]:
    for producer, consumer in PAIRINGS:
        title = f"persistent, 1,000 in flight, {producer.upper()} to {consumer.upper()}"
        yield Row(
            f"persistent-{producer}-{consumer}",
            title,
            _paired(DURABLE, producer, consumer),
            PIPELINED,
        )

    def sending(producers: int, in_flight: int) -> Load:
        return _varied(f"--persistent --ack batch --producers {producers} --confirm {in_flight}")

    yield Row("persistent-32", "persistent, 32 in flight", sending(1, 32), PIPELINED)
    yield Row("persistent-single", "persistent, one at a time", sending(1, 1), ONE_AT_A_TIME, DISK)
    title = "persistent, 32 producers that each wait"
    yield Row("persistent-many-waiting", title, sending(32, 1), targets.times_peer(5), None)
    title = "persistent, 32 producers with 32 in flight each"
    yield Row("persistent-many-32", title, sending(32, 32), PIPELINED)
    title = "persistent, 32 producers with 1,000 in flight each"
    load = Load(f"{DURABLE} --producers 32 --window 50000")
    yield Row("persistent-many-1000", title, load, PIPELINED, extra_seconds=5)
    for name, drain in (("fill", False), ("drain", True)):
        backlog = Backlog("--persistent", drain)
        yield Row(f"backlog-{name}", f"persistent backlog, {name}", backlog, PIPELINED)
    title, load = "persistent transactions of 10", _varied(f"--transaction 10 {DURABLE}")
    yield Row("transactions", title, load, PIPELINED, needs=Feature.TRANSACTIONS, warm_ups=2)


def _latencies() -> Iterator[Row]:
    def row(name: str, title: str, load: Load | WithNeighbour, relay: str) -> Row:
        return Row(name, title, load, targets.latency, Baseline(relay), Kind.LATENCY)

    load = Load("--ack each --prefetch 1 --confirm 1000", count=10_000, backlog=10_000, gaps=True)
    yield row("round-trip-prefetch", "prefetch 1, between deliveries", load, "--crossings=1")
    load = Load("--window 1", replies=True)
    yield row("round-trip-request", "request and reply, one at a time", load, "--crossings=2")
    for thousands in (1, 10, 100):
        load, relay = _varied(f"--rate {thousands * 1000}"), f"--thousands={thousands}"
        title = f"at {thousands * 1000:,} a second"
        yield row(f"latency-{thousands}k", title, load, relay)
        if thousands < 100:
            title += ", beside a saturating neighbour"
            yield row(
                f"neighbour-{thousands}k", title, WithNeighbour(load, BASE), relay + WITH_NEIGHBOUR
            )


def _connections() -> Iterator[Row]:
    for protocol in MIXED:
        # This row has a fixed count, because each closed connection holds its port in TIME_WAIT.
        load = Load("--reconnect --producers 8", protocol, count=5000)
        title = f"connections opened and closed, {protocol.upper()}"
        yield Row(f"connect-{protocol}", title, load, targets.NONE, None)


def _transports() -> Iterator[Row]:
    # ActiveMQ Classic accepts STOMP only in WebSocket text messages.
    for transport, words, options in (("tls", "TLS", ""), ("ws", "WebSocket", "--body text")):
        for protocol in MIXED:
            load = replace(_paired(options, protocol, protocol), transport=transport)
            name, title = f"{transport}-{protocol}", f"{words}, {protocol.upper()}"
            yield Row(name, title, load, SMALL, warm_ups=2.5)
    options = "--body text --fan-out --consumers 1000 --window 50000"
    load = Load(options, "stomp", ("stomp",), "ws", topic=("browsers",) * 2)
    title = "WebSocket, fan-out to 1,000 on STOMP, in deliveries"
    yield Row("ws-fan-out", title, load, SMALL, extra_seconds=10)


def _http_and_embedded() -> Iterator[Row]:
    yield Row("http", "HTTP", Http(), SMALL, example="http_load")
    title = "in-process, with no socket"
    yield Row(
        "in-process", title, InProcess(), PLAIN_1_KIB, ferrymq_only=True, example="in_process"
    )
    title, target = (
        "console and metrics read each second",
        targets.share_of("watched", 0.97, "unwatched"),
    )
    yield Row("watched", title, Monitored(BASE), target, None, ferrymq_only=True)


def _idle_connections() -> Iterator[Row]:
    for transport, words in (("tcp", "TCP"), ("ws", "WebSocket"), ("tls", "TLS")):
        workload = IdleConnections(10_000, transport)
        target = targets.at_most(each=10 * KIB) if transport == "tcp" else targets.NONE
        row = Row(f"idle-{transport}", f"10,000 connections, {words}", workload, target, None)
        yield replace(row, kind=Kind.IDLE, ferrymq_only=True, new_process=True, extra_seconds=20)


def _stock_clients() -> Iterator[Row]:
    for name, title, client in (
        ("jms", "Qpid JMS", StockClient("Jms.java", "amqp", persistent=True, warm_up=2)),
        ("rhea", "rhea", StockClient("rhea.js", "amqp", warm_up=1)),
        ("stomp-py", "stomp.py", StockClient("stomp_py.py", "stomp")),
        ("proton", "Qpid Proton for Python", StockClient("proton_py.py", "amqp")),
    ):
        title += ", default settings"
        yield Row(f"client-{name}", title, client, targets.times_peer(1), None, extra_seconds=5)


def _openwire() -> Iterator[Row]:
    stock = StockClient("Jms.java", "openwire", persistent=True, warm_up=4)
    transient = replace(stock, persistent=False, options=("non-persistent",))
    rows: list[tuple[str, str, Workload, float]] = [
        ("transient", "1 KiB", _paired("", "openwire", "openwire"), 10),
        ("persistent", "persistent, 1,000 in flight", _paired(DURABLE, "openwire", "openwire"), 10),
        ("client", "the Java client, default settings", stock, 1),
        ("client-transient", "the Java client, not persistent", transient, 1),
    ]
    for name, title, workload, times in rows:
        yield Row(
            f"openwire-{name}",
            f"OpenWire, {title}",
            workload,
            targets.times_peer(times),
            None,
            needs=Feature.OPENWIRE,
            warm_ups=6,
            extra_seconds=8,
        )


ROWS = [
    Row(
        "idle-broker",
        "a new broker",
        Idle(),
        targets.IDLE,
        None,
        Kind.IDLE,
        new_process=True,
        plain_ports=True,
        warm_ups=3,
    ),
    *_pairings(),
    *_messages(),
    *_acknowledgements(),
    *_persistent(),
    *_latencies(),
    *_stock_clients(),
    *_openwire(),
    *_connections(),
    *_shapes(),
    *_transports(),
    *_http_and_embedded(),
    # These rows come last on the shared process, because their queues are never deleted.
    *map(_queues, (50, 5000)),
    *_idle_connections(),
]

WARM_UPS = [
    *(_paired("", producer, consumer) for producer, consumer in PAIRINGS),
    *(_paired(DURABLE, protocol, protocol) for protocol in MIXED),
]
"""The loads that warm up a JVM before its first row."""
