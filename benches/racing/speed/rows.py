"""The rows of the speed suite. Each changes one factor of the base load.

The base load is one producer and one consumer on a queue, with non-persistent, pre-settled binary
messages of 1 KiB. It runs over plain TCP, on the broker's faster protocol.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from ..brokers import Feature, Floor, Nats
from ..rows import DURABLE, WINDOW
from . import targets
from .baselines import DISK, WITH_NEIGHBOUR, Baseline
from .clients import StockClient
from .drivers import Http, InProcess, Monitored
from .loads import Backlog, Idle, IdleConnections, Load, WithNeighbour
from .row import Kind, Row
from .run import Workload
from .targets import AHEAD_OF_NATS, KIB, MIB, PIPELINED, all_of, pipelined, waiting

BASE = Load(WINDOW)
PAIRINGS = list(product(("amqp", "stomp"), repeat=2))
MIXED = ("amqp", "stomp")
PLAIN_1_KIB = pipelined(7)


def _varied(options: str) -> Load:
    return Load(f"{options} {WINDOW}")


def _paired(options: str, producer: str, consumer: str) -> Load:
    return replace(_varied(options), producer=producer, consumers=(consumer,))


def _beside_nats(row: Row) -> Row:
    return replace(row, reference=Nats.name, target=all_of(row.target, AHEAD_OF_NATS))


def _waiting(name: str, title: str, load: Load, times: float) -> Row:
    return Row(name, title, load, waiting(times), None, reference=Floor.name)


def _pairings() -> Iterator[Row]:
    for producer, consumer in PAIRINGS:
        title = f"1 KiB, {producer.upper()} to {consumer.upper()}"
        load = _paired("", producer, consumer)
        row = Row(f"transient-{producer}-{consumer}", title, load, PLAIN_1_KIB)
        yield _beside_nats(row) if producer == consumer == "amqp" else row


def _messages() -> Iterator[Row]:
    for size in (16, 100):
        load = _varied(f"--size {size}")
        row = Row(f"size-{size}b", f"{size} B", load, PIPELINED, Baseline("relay", size))
        yield _beside_nats(row) if size == 100 else row
    for name, title, size in (("64k", "64 KiB", 64 * KIB), ("1m", "1 MiB", MIB)):
        load = Load(f"--size {size} --window {16 * MIB // size}")
        yield Row(f"size-{name}", title, load, pipelined(2), Baseline("relay", size))
    twenty = "--properties 20"
    yield Row("properties-same", "20 properties", _varied(twenty), pipelined(5))
    for producer, consumer in (MIXED, MIXED[::-1]):
        title = f"20 properties, {producer.upper()} to {consumer.upper()}"
        yield Row(
            f"properties-{producer}-{consumer}",
            title,
            _paired(twenty, producer, consumer),
            pipelined(5),
        )
    yield Row("body-text", "text body", _varied("--body text"), PLAIN_1_KIB)
    yield Row("body-map", "map body, AMQP", _paired("--body map", "amqp", "amqp"), PLAIN_1_KIB)


def _acknowledgements() -> Iterator[Row]:
    title, options = "acknowledged one by one, prefetch", "--ack each --prefetch"
    yield Row("ack-each", f"{title} 1,000", _varied(f"{options} 1000"), PIPELINED)
    yield _waiting("ack-prefetch-10", f"{title} 10", _varied(f"{options} 10"), 2.5)


def _shapes() -> Iterator[Row]:
    yield Row("shape-32-to-1", "32 producers to 1 consumer", _varied("--producers 32"), PIPELINED)
    yield Row("shape-1-to-32", "1 producer to 32 consumers", _varied("--consumers 32"), PIPELINED)
    for count, window in ((10, 20_000), (1000, 50_000)):
        options = f"--fan-out --consumers {count} --window {window}"
        load = Load(options, consumers=MIXED, topic=(f"fan{count}",) * 2)
        title = f"fan-out to {count:,} on both protocols, in deliveries"
        yield Row(f"fan-out-{count}", title, load, PIPELINED, warm_ups=2, extra_seconds=count / 100)


def _queues(count: int, target: targets.Target) -> Row:
    options = f"--keys {count} --consumers 10 --subscriptions {count // 10}"
    load = replace(_varied(options), many_queues=True)
    name, title = f"queues-{count}", f"{count:,} queues"
    return Row(
        name, title, load, target, needs=Feature.NEW_QUEUES, warm_ups=2, extra_seconds=count / 200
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

    yield _waiting("persistent-32", "persistent, 32 in flight", sending(1, 32), 4)
    single = _waiting("persistent-single", "persistent, one at a time", sending(1, 1), 2)
    target = targets.any_of(single.target, targets.share_of_baseline(0.8))
    yield replace(single, target=target, baseline=DISK)
    title = "persistent, 32 producers that each wait"
    yield _waiting("persistent-many-waiting", title, sending(32, 1), 2)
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
    request = row("round-trip-request", "request and reply, one at a time", load, "--crossings=2")
    yield replace(request, reference=Floor.name)
    # This row shows the CPU time of a broker that is nearly idle.
    yield replace(
        row("latency-100", "at 100 a second", _varied("--rate 100"), ""),
        target=targets.NONE,
        baseline=None,
    )
    for thousands in (1, 10, 100):
        load, relay = _varied(f"--rate {thousands * 1000}"), f"--thousands={thousands}"
        title = f"at {thousands * 1000:,} a second"
        yield row(f"latency-{thousands}k", title, load, relay)
        if thousands < 100:
            title += ", beside a saturating neighbour"
            name, both = f"neighbour-{thousands}k", WithNeighbour(load, BASE)
            yield replace(
                row(name, title, both, relay + WITH_NEIGHBOUR), target=targets.tail_latency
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
            yield Row(name, title, load, pipelined(5 if transport == "tls" else 10), warm_ups=2.5)
    options = "--body text --fan-out --consumers 1000 --window 50000"
    load = Load(options, "stomp", ("stomp",), "ws", topic=("browsers",) * 2)
    title = "WebSocket, fan-out to 1,000 on STOMP, in deliveries"
    yield Row("ws-fan-out", title, load, PIPELINED, extra_seconds=10)


def _http_and_embedded() -> Iterator[Row]:
    yield Row("http", "HTTP", Http(), PIPELINED, example="http_load")
    title = "in-process, with no socket"
    yield Row(
        "in-process",
        title,
        InProcess(),
        targets.share_of_baseline(0.7),
        ferrymq_only=True,
        example="in_process",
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
        yield Row(f"client-{name}", title, client, targets.bound_by_client, None, extra_seconds=5)


def _openwire() -> Iterator[Row]:
    stock = StockClient("Jms.java", "openwire", persistent=True, warm_up=4)
    transient = replace(stock, persistent=False, options=("non-persistent",))
    ten_times = targets.times_peer(10)
    rows: list[tuple[str, str, Workload, targets.Target]] = [
        ("transient", "1 KiB", _paired("", "openwire", "openwire"), ten_times),
        (
            "persistent",
            "persistent, 1,000 in flight",
            _paired(DURABLE, "openwire", "openwire"),
            ten_times,
        ),
        ("client", "the Java client, default settings", stock, targets.bound_by_client),
        ("client-transient", "the Java client, not persistent", transient, targets.bound_by_client),
    ]
    for name, title, workload, target in rows:
        yield Row(
            f"openwire-{name}",
            f"OpenWire, {title}",
            workload,
            target,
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
    _beside_nats(_queues(50, pipelined(2))),
    _queues(5000, targets.share_of("transient-amqp-amqp", 0.6)),
    *_idle_connections(),
]

WARM_UPS = [
    *(_paired("", producer, consumer) for producer, consumer in PAIRINGS),
    *(_paired(DURABLE, protocol, protocol) for protocol in MIXED),
]
"""The loads that warm up a JVM before its first row."""
