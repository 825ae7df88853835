"""Tests of failover between brokers that share a database, of which one is active."""

import itertools
import os
import socket
import time
from contextlib import ExitStack, closing, suppress

import pytest

from harness.amqp_client import AmqpClient
from harness.client import TIMEOUT_SECONDS, texts, wait_until
from harness.failover_load import ActivityMonitor, JmsLoad, StompLoad, activemq_url, qpid_url
from harness.stomp_client import StompClient

FAULTS = int(os.environ.get("FERRYMQ_FAULTS", "4"))


def advertised(node) -> list[tuple[str, int]]:
    client = AmqpClient(node.port)
    listed = client.connection.conn.remote_properties.get("failover-server-list", [])
    client.drop()
    return sorted((entry["network-host"], entry["port"]) for entry in listed)


def queued_texts(node, queue: str) -> list[str]:
    with closing(StompClient(node.port)) as client:
        return texts(client.browse(queue))


def raw_session(node, frames: bytes = b"") -> socket.socket:
    """Opens a raw STOMP connection, and waits until the broker has processed `frames`."""
    stream = socket.create_connection(("127.0.0.1", node.port), TIMEOUT_SECONDS)
    stream.sendall(b"CONNECT\naccept-version:1.2\n\n\0" + frames)
    stream.sendall(b"SEND\ndestination:/topic/nobody\nreceipt:opened\n\n\0")
    received = b""
    while not (b"receipt-id:opened" in received and received.rstrip(b"\n").endswith(b"\0")):
        received += stream.recv(1 << 16)
    return stream


def read_until_closed(stream: socket.socket) -> bytes:
    received = b""
    with stream, suppress(ConnectionResetError):
        while more := stream.recv(1 << 16):
            received += more
    return received


def send(queue: str, body: bytes, persistent: str = "true") -> bytes:
    head = f"SEND\ndestination:{queue}\npersistent:{persistent}\nreceipt:sent\n\n"
    return head.encode() + body + b"\0"


def test_a_standby_takes_no_client_until_the_active_broker_stops(cluster):
    first = cluster.add().await_active()
    second = cluster.add().await_standby()
    assert second.readiness()[0] == 503
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", second.port))
    with closing(StompClient(first.port)) as client:
        client.send("/queue/q", "kept", persistent=True)
    assert "\nready" not in second.log
    first.stop()
    wait_until(lambda: "\nready" in second.log, "the standby to log that it is ready")
    assert queued_texts(second, "/queue/q") == ["kept"]
    first.start()
    first.await_standby().stop()


def test_amqp_clients_are_told_of_every_other_broker_even_one_that_is_down(cluster):
    active = cluster.add().await_active()
    assert advertised(active) == []
    plain = cluster.add().await_standby()
    cluster.add("--advertise", "mq.example.com:5671").await_standby().kill()
    expected = [("127.0.0.1", plain.port), ("mq.example.com", 5671)]
    wait_until(lambda: advertised(active) == expected, "both to be advertised")


def test_a_frozen_leader_sends_nothing_after_it_is_replaced_and_resumes(cluster):
    old = cluster.add().await_active()
    new = cluster.add().await_standby()
    subscribe = b"SUBSCRIBE\nid:1\ndestination:/queue/q\n\n\0"
    stream, other = raw_session(old, subscribe), raw_session(old)
    old.freeze()
    cluster.break_lock()
    new.await_active()
    stream.sendall(send("/queue/q", b"fleeting", "false"))
    other.sendall(send("/queue/other", b"lasting"))
    old.thaw()
    assert (read_until_closed(stream), read_until_closed(other)) == (b"", b"")
    old.await_standby()
    assert queued_texts(new, "/queue/other") == []


def test_a_partitioned_leader_stops_serving_before_the_new_leader_starts(cluster):
    old = cluster.add().await_active()
    new = cluster.add().await_standby()
    with closing(ActivityMonitor([old.port, new.port])) as monitor:
        wait_until(lambda: monitor.active_periods, "a receipt from the leader")
        cluster.proxies[old].cut()
        cluster.break_lock()
        wait_until(
            lambda: any(period.end > period.start for period in monitor.active_periods[1:]),
            "receipts from the new leader",
        )
        assert old.readiness()[0] == 503
        assert monitor.overlaps() == []


def test_a_short_database_outage_closes_no_client_connection(cluster):
    node = cluster.add().await_active()
    with raw_session(node) as stream:
        cluster.proxies[node].cut()
        wait_until(lambda: node.readiness()[0] == 503, "the lease to lapse")
        stream.sendall(send("/queue/q", b"patient", "false"))
        cluster.proxies[node].restore()
        assert b"receipt-id:sent" in stream.recv(1 << 16)


def test_a_broker_cut_off_in_the_middle_of_a_write_does_not_block_the_next(cluster):
    old = cluster.add().await_active()
    new = cluster.add().await_standby()
    stream = raw_session(old)
    cluster.proxies[old].cut_after(6 << 20)
    stream.sendall(send("/queue/q", b"x" * (12 << 20)))
    wait_until(lambda: cluster.proxies[old].is_cut, "half of the write")
    cluster.break_lock()
    assert queued_texts(new.await_active(), "/queue/q") == []
    cluster.proxies[old].restore()
    assert read_until_closed(stream) == b""
    old.await_standby()


def test_a_commit_whose_response_is_lost_is_unconfirmed_and_stored_once(cluster):
    node = cluster.add().await_active()
    stream = raw_session(node)
    cluster.proxies[node].cut_responses()
    stream.sendall(send("/queue/q", b"unsure"))
    stored = "SELECT count(*) FROM ferrymq_journal WHERE position('unsure' IN bytes) > 0"
    wait_until(lambda: cluster.sql(stored) == "1", "the commit")
    assert read_until_closed(stream) == b""
    cluster.proxies[node].restore()
    assert queued_texts(node.await_active(), "/queue/q") == ["unsure"]


def test_a_write_of_an_old_epoch_is_refused(cluster):
    node = cluster.add().await_active()
    stream = raw_session(node)
    # The write starts before the epoch changes, so the epoch check must stop it, and not a failed
    # lease renewal.
    with cluster.commits_blocked():
        stream.sendall(send("/queue/q", b"late"))
        blocked = "SELECT count(*) FROM pg_locks WHERE NOT granted"
        wait_until(lambda: cluster.sql(blocked) == "1", "the write")
        node.freeze()
        cluster.sql("UPDATE ferrymq_store SET epoch = epoch + 1")
    wait_until(lambda: cluster.sql(blocked) == "0", "the write's end")
    node.thaw()
    assert read_until_closed(stream) == b""
    assert queued_texts(node.await_active(), "/queue/q") == []


def faults(cluster):
    """Returns each fault as a name, a function that injects it, and a function that ends it."""
    postgres, proxies = cluster.postgres, cluster.proxies
    modes = itertools.cycle(["immediate", "fast"])

    def restart(_):
        postgres.stop(next(modes))
        postgres.start()

    return [
        ("kill", lambda node: node.kill(), lambda node: node.start()),
        ("freeze", lambda node: node.freeze(), lambda node: node.thaw()),
        ("cut off", lambda node: proxies[node].cut(), lambda node: proxies[node].restore()),
        ("restart the database", restart, lambda _: None),
    ]


def await_progress(loads):
    """Waits until each client has had a new send confirmed and has received another message."""
    marks = [(client, len(client.confirmed) + 20, len(client.received)) for client in loads]
    wait_until(
        lambda: all(
            len(client.confirmed) > sent and len(client.received) > got
            for client, sent, got in marks
        ),
        "the clients to carry on",
    )


@pytest.mark.timeout(120 + 30 * FAULTS)
def test_no_fault_loses_a_confirmed_message_or_makes_two_brokers_active(cluster):
    nodes = [cluster.add().await_active(), *(cluster.add().await_standby() for _ in range(2))]
    ports = [node.port for node in nodes]
    wait_until(lambda: len(advertised(nodes[0])) == 2, "the standbys to be advertised")
    with ExitStack() as stack:
        monitor, *loads = (
            stack.enter_context(closing(client))
            for client in (
                ActivityMonitor(ports),
                JmsLoad(qpid_url(ports[0]), "to-jms", "to-stomp", "backlog"),
                StompLoad(ports, "/queue/to-stomp", "/queue/to-jms", "/queue/backlog"),
            )
        )
        await_progress(loads)
        for name, begin, end in itertools.islice(itertools.cycle(faults(cluster)), FAULTS):
            active = wait_until(
                lambda: next(filter(lambda node: node.is_active(), nodes), None), "a broker"
            )
            begin(active)
            began = time.monotonic()
            served = wait_until(
                lambda since=began: [
                    period.start for period in monitor.active_periods if period.start > since
                ],
                "a takeover",
            )
            await_progress(loads)
            resumed = time.monotonic() - began
            print(f"{name}: served after {served[0] - began:.2f} s, clients after {resumed:.2f} s")
            end(active)
            wait_until(
                lambda: sum("standing by" in node.readiness()[1] for node in nodes) == 2, "standbys"
            )

        for load in loads:
            load.stop_sending()
        confirmed = {text for load in loads for text in list(load.confirmed)}
        backlog = stack.enter_context(closing(StompLoad(ports, "/queue/backlog")))
        received = [client.received for client in (*loads, backlog)]
        wait_until(
            lambda: not confirmed.difference(*received),
            "every message",
            TIMEOUT_SECONDS + 2 * FAULTS,
        )
        assert monitor.overlaps() == []
        assert len(monitor.active_periods) > FAULTS
        print(f"{len(confirmed)} confirmed, and all received")


def test_an_activemq_client_sees_each_message_once_or_marked_across_takeovers(cluster):
    nodes = [cluster.add().await_active(), cluster.add().await_standby()]
    with closing(JmsLoad(activemq_url([node.port for node in nodes]), "q", "q")) as load:
        for active, standby in (nodes, reversed(nodes)):
            await_progress([load])
            active.kill()
            standby.await_active()
            active.start()
            active.await_standby()
        await_progress([load])
        load.stop_sending()
        wait_until(lambda: not set(load.confirmed).difference(load.received), "every message")
        assert len(set(load.unmarked)) == len(load.unmarked)
