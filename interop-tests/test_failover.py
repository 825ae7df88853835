"""Tests of failover between brokers that share a database, of which one is active."""

import itertools
import socket
import time
from contextlib import ExitStack, closing

import pytest

from harness.amqp_client import AmqpClient
from harness.client import TIMEOUT_SECONDS, wait_until
from harness.failover_load import (
    ActivityMonitor,
    JmsLoad,
    StompLoad,
    activemq_url,
    await_confirmed_messages,
    await_progress,
    fault_count,
    qpid_url,
)
from harness.sessions import enqueue, queued_texts, raw_session, read_until_closed, send

FAULTS = fault_count(default=4)


def advertised(node) -> list[tuple[str, int]]:
    client = AmqpClient(node.port)
    listed = client.connection.conn.remote_properties.get("failover-server-list", [])
    client.drop()
    return sorted((entry["network-host"], entry["port"]) for entry in listed)


def test_a_standby_takes_no_client_until_the_active_broker_stops(cluster):
    first = cluster.add().await_active()
    second = cluster.add().await_standby()
    assert second.readiness()[0] == 503
    assert "\nferrymq_active 0\n" in second.get("/metrics")[1]
    assert "\nferrymq_active 1\n" in first.get("/metrics")[1]
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", second.port))
    enqueue(first, "/queue/q", "kept")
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
    with closing(ActivityMonitor([old.endpoint, new.endpoint])) as monitor:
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


@pytest.mark.timeout(120 + 30 * FAULTS)
def test_no_fault_loses_a_confirmed_message_or_makes_two_brokers_active(cluster):
    nodes = [cluster.add().await_active(), *(cluster.add().await_standby() for _ in range(2))]
    endpoints = [node.endpoint for node in nodes]
    wait_until(lambda: len(advertised(nodes[0])) == 2, "the standbys to be advertised")
    with ExitStack() as stack:
        monitor, *loads = (
            stack.enter_context(closing(client))
            for client in (
                ActivityMonitor(endpoints),
                # Qpid JMS is given one broker, and must discover the others.
                JmsLoad(qpid_url(endpoints[:1]), "to-jms", "to-stomp", "backlog"),
                StompLoad(endpoints, "/queue/to-stomp", "/queue/to-jms", "/queue/backlog"),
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

        loads.append(stack.enter_context(closing(StompLoad(endpoints, "/queue/backlog"))))
        confirmed = await_confirmed_messages(loads, TIMEOUT_SECONDS + 2 * FAULTS)
        assert monitor.overlaps() == []
        assert len(monitor.active_periods) > FAULTS
        print(f"{confirmed} confirmed, and all received")


def test_an_activemq_client_sees_each_message_once_or_marked_across_takeovers(cluster):
    nodes = [cluster.add().await_active(), cluster.add().await_standby()]
    with closing(JmsLoad(activemq_url([node.endpoint for node in nodes]), "q", "q")) as load:
        for active, standby in (nodes, reversed(nodes)):
            await_progress([load])
            active.kill()
            standby.await_active()
            active.start()
            active.await_standby()
        await_progress([load])
        await_confirmed_messages([load], 2 * TIMEOUT_SECONDS)
        assert load.unmarked_repeats == []
