"""Tests of the limits on clients, and of a broker that runs out of file descriptors."""

import resource
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from proton import Endpoint, uint

from harness.amqp_client import section
from harness.client import Refused, wait_until
from harness.secured import (
    SecuredBroker,
    connect_frame,
    dial,
    frame,
    log_in,
    read_frame,
    read_to_end,
    send_and_read,
)

OPEN, BEGIN = 0x10, 0x11
SEGMENT_SIZE = 32 << 20


def limits(**values):
    lines = (f"{name} = {value!r}" for name, value in values.items())
    return pytest.mark.settings("\n".join(["[limits]", *lines]))


def exceeds_limit(setting: str):
    return pytest.raises(Refused, match=rf"\({setting}\)")


def can_connect(broker, source="127.0.0.1") -> bool:
    try:
        return log_in(broker.port, source=source).startswith("CONNECTED")
    except ConnectionError:  # The broker had no descriptor left to send an error with.
        return False


@pytest.fixture
def sockets():
    with ExitStack() as stack:
        yield stack


@limits(connections=2)
def test_total_connections_are_limited(broker, connect, kind):
    first, second = connect(kind), connect(kind)
    with exceeds_limit("connections"):
        connect(kind)
    assert not can_connect(broker, "127.0.0.2")
    with dial(broker.http_port) as stream:
        stream.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert read_to_end(stream).startswith(b"HTTP/1.1 503 ")
    broker.await_log("the limit of 2 connections")
    second.send("a", "unharmed")
    first.close()
    first.drop()
    wait_until(lambda: can_connect(broker), "a connection to be accepted")


@limits(connections_per_address=1)
def test_connections_from_one_address_are_limited(broker, connect, kind):
    connect(kind)
    with exceeds_limit("connections_per_address"):
        connect(kind)
    assert can_connect(broker, "127.0.0.2")


@limits(connections_before_login=3, connections_before_login_per_address=2, login_time="60s")
def test_connections_that_have_not_logged_in_are_limited(broker, connect, sockets):
    for _ in range(4):
        connect("stomp")
    silent = [sockets.enter_context(dial(broker.port)) for _ in range(2)]
    assert "(connections_before_login_per_address)" in log_in(broker.port)
    sockets.enter_context(dial(broker.port, "127.0.0.2"))
    assert "(connections_before_login)" in log_in(broker.port, source="127.0.0.3")
    send_and_read(silent[0], connect_frame())
    assert can_connect(broker)


@limits(login_time="200ms")
@pytest.mark.parametrize("start", [b"", b"GET / HT", b"CONNECT\n", b"AMQP\3\1\0\0"])
def test_a_connection_that_does_not_log_in_in_time_is_closed(broker, start):
    with dial(broker.port) as stream:
        stream.sendall(start)
        read_to_end(stream)
    broker.await_log("no login within the limit of 200ms")


@limits(sessions=2)
def test_the_session_limit_is_advertised_and_ended_sessions_do_not_count(amqp):
    assert amqp.connection.conn.transport.remote_channel_max == 1
    for _ in range(3):
        amqp.round_trip()  # Each round trip begins and ends a session.
    session = amqp.connection.conn.session()
    session.open()
    amqp.wait(lambda: session.state & Endpoint.REMOTE_ACTIVE, "a session")


@limits(sessions=1)
def test_a_client_that_ignores_the_session_limit_is_disconnected(broker):
    def on(channel: int, body: bytes) -> bytes:
        return (8 + len(body)).to_bytes(4) + b"\2\0" + channel.to_bytes(2) + body

    begin = section(BEGIN, [None, uint(0), uint(1), uint(1)])
    with dial(broker.port) as stream:
        stream.sendall(b"AMQP\0\1\0\0" + on(0, section(OPEN, ["a"])) + on(0, begin) + on(1, begin))
        assert b"(sessions)" in read_to_end(stream)


@limits(links=2)
def test_links_per_connection_are_limited(amqp):
    amqp.sender("a")
    amqp.subscribe("a").destroy()
    amqp.subscribe("a")
    with exceeds_limit("links") as refusal:
        amqp.sender("b")
    assert refusal.value.condition == "amqp:resource-limit-exceeded"


@limits(subscriptions=2)
def test_subscriptions_per_connection_are_limited(connect, kind):
    client = connect(kind)
    client.subscribe("a")
    client.subscribe("/topic/a").close()
    client.subscribe("/topic/a")
    with exceeds_limit("subscriptions"):
        client.subscribe("b")
    connect(kind).subscribe("b")


@limits(subscriptions=2)
def test_temporary_destinations_count_towards_the_subscription_limit(stomp):
    for name in "aab":
        stomp.send("a", "?", reply_to=f"/temp-queue/{name}")
    with exceeds_limit("subscriptions"):
        stomp.send("a", "?", reply_to="/temp-topic/c")


@limits(transactions=2)
def test_open_transactions_per_connection_are_limited(connect, kind):
    client = connect(kind)
    client.begin()
    for _ in range(3):
        client.begin().commit()
    client.begin()
    with exceeds_limit("transactions"):
        client.begin()


@limits(destinations=3)
def test_destinations_are_limited(connect, kind):
    client = connect(kind)
    client.send("a", "first")
    client.send("t::q", "kept")
    non_durable = client.subscribe("/topic/t")
    for one_more in [
        lambda client: client.send("b", "no"),
        lambda client: client.send("t::r", "no"),
        lambda client: client.subscribe("b"),
        lambda client: client.subscribe("/topic/t"),
        lambda client: client.temporary(),
        lambda client: client.temporary("topic"),
    ]:
        with exceeds_limit("destinations"):
            one_more(connect(kind))
    connect(kind).send("a", "second")
    connect(kind).subscribe("t::q").expect("kept")
    non_durable.close()
    connect(kind).subscribe("b")
    # A DLQ is created even at the limit, so that no dead letter is lost.
    client.subscribe("a").receive().reject()
    client.subscribe("DLQ.a").expect("first")


def fill_a_segment(stream, size: int):
    """Fills a journal segment with messages of this size, and then requests one receipt."""
    message = frame("SEND", {"destination": "a", "content-length": size}, bytes(size))
    stream.sendall(message * (SEGMENT_SIZE // size + 8))
    stream.sendall(frame("SEND", {"destination": "b", "receipt": "1"}, b"last"))


def segments(broker) -> int:
    return len(list(broker.data.glob("*.journal")))


def test_clients_cannot_take_the_journals_descriptors(tmp_path, sockets):
    with SecuredBroker(tmp_path, launcher=["prlimit", "--nofile=64:128"]) as broker:
        assert resource.prlimit(broker.pid, resource.RLIMIT_NOFILE) == (128, 128)
        clients, response = [], "CONNECTED"
        while response.startswith("CONNECTED"):
            clients.append(sockets.enter_context(dial(broker.port)))
            response = send_and_read(clients[-1], connect_frame())
        assert "the limit of 128 open files is reached (ulimit -n)" in response
        assert len(clients) > 64
        for _ in range(100):
            sockets.enter_context(dial(broker.port))
        fill_a_segment(clients[0], 4 << 20)
        assert read_frame(clients[0]).startswith("RECEIPT")
        wait_until(lambda: segments(broker) > 1, "a second segment")
        assert "Too many open files" not in broker.log
        sockets.close()
        wait_until(lambda: can_connect(broker), "a connection to be accepted")


def test_a_broker_without_free_descriptors_waits_and_then_recovers(broker, connect, sockets):
    ann, bob = broker.add("ann", "--admin"), broker.add("bob")
    producer, removed = (sockets.enter_context(dial(broker.port)) for _ in range(2))
    send_and_read(producer, connect_frame(ann))
    send_and_read(removed, connect_frame(bob))
    usual = resource.prlimit(broker.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(broker.pid, resource.RLIMIT_NOFILE, (3, usual[1]))

    late = sockets.enter_context(dial(broker.port))
    broker.user("remove", "bob")
    broker.await_log("cannot accept a connection")
    broker.await_log("keeping the previous users")
    spent = broker.cpu_seconds()
    time.sleep(1)
    assert broker.cpu_seconds() - spent < 0.3, "the broker is busy-looping"
    with ThreadPoolExecutor() as background:
        background.submit(fill_a_segment, producer, 32 << 10)
        broker.await_log("the journal is waiting for a file descriptor")
        resource.prlimit(broker.pid, resource.RLIMIT_NOFILE, usual)

    assert read_frame(producer).startswith("RECEIPT")
    assert send_and_read(late, connect_frame(ann)).startswith("CONNECTED")
    assert b"was removed" in read_to_end(removed)
    wait_until(lambda: segments(broker) > 1, "a second segment")
    broker.crash()
    connect("stomp", config=ann).subscribe("b").expect("last")
