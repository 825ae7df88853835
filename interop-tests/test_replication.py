"""Tests of a group of replicas on loopback.

`test_replication_faults.py` has the faults under load, `test_xa.py` a prepared branch, and
`console/test_replicas_page.py` the console's page.
"""

import json
import os
import random
import re
import shutil
import socket
import time
from contextlib import ExitStack, closing, suppress

import pytest
from websocket import create_connection

from harness import secured
from harness.amqp_client import AmqpClient
from harness.api import call
from harness.broker import Broker
from harness.client import TIMEOUT_SECONDS, Refused, wait_until
from harness.client_config import Certificate, ClientConfig
from harness.cluster import Node, expect_failure, ferrymq
from harness.drivers import activemq_driver
from harness.namespace import namespace
from harness.replicas import Group, secret_file
from harness.secured import connect_frame, dial, log_in, send_and_read
from harness.sessions import enqueue, queued_texts, raw_session, read_until_closed, send
from harness.stomp_client import StompClient

ELECTION_SECONDS = 2
"""A replica that is going to start an election does so within this time without a leader."""

ORDERS = [f"order number {number} of the test" for number in range(5)]
MEBIBYTE = "x" * (1 << 20)

LOG_MEBIBYTES = 100
"""After this much more has been written, a message is no longer in the Raft log."""

on_shared_group = pytest.mark.xdist_group("replicas")


@pytest.fixture(scope="module")
def shared_group(tmp_path_factory):
    """Returns a group for the tests that inject no fault."""
    directory = tmp_path_factory.mktemp("replicas")
    with closing(Group(directory / "group")) as group:
        yield group.start()
    shutil.rmtree(directory)


@pytest.fixture
def follower(shared_group):
    yield shared_group.by_role()[1]
    shared_group.print_logs()


def leadership(replica) -> tuple:
    status = replica.status()
    return status["leader"], status["term"], status["elections"]


def listed(replica, field: str) -> dict:
    return {item["address"]: item[field] for item in replica.status()["items"]}


def replicas_command(replica, *arguments: str) -> str:
    done = ferrymq("replicas", *arguments, f"--api={replica.origin}", timeout=TIMEOUT_SECONDS)
    assert done.returncode == 0, done.stderr
    return done.stdout


def refuses_clients(replica) -> bool:
    try:
        dial(replica.port).close()
    except ConnectionRefusedError:
        return True
    return False


def assert_for(seconds: float, condition):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert condition()
        time.sleep(0.05)


def files_with(text: str, paths) -> list:
    return [path for path in paths if text.encode() in path.read_bytes()]


def single_brokers_directory(directory, data):
    with Broker(directory, data=data) as single:
        enqueue(single, "q", *ORDERS)


# Forwarding


@on_shared_group
@pytest.mark.parametrize("kind", [StompClient, AmqpClient])
def test_a_client_of_a_follower_exchanges_messages_with_every_replica(shared_group, follower, kind):
    with closing(kind(follower.port)) as client:
        subscription = client.subscribe("exchange")
        for replica in shared_group.replicas:
            with closing(kind(replica.port)) as producer:
                producer.send("exchange", replica.address, persistent=True)
            subscription.expect(replica.address)


@on_shared_group
def test_an_openwire_client_sends_and_receives_through_followers(shared_group, follower):
    body = ["string", "forwarded"]
    message = {"kind": "text", "body": body, "properties": ["map", {}]}
    with closing(activemq_driver()) as java:
        java.send(follower.port, "openwire", message | {"durable": True, "priority": 4})
        assert java.receive(shared_group.by_role()[2].port, "openwire")["body"] == body


@on_shared_group
def test_a_websocket_client_sends_through_a_follower(shared_group, follower):
    url = ClientConfig().websocket_url(follower.port)
    with closing(create_connection(url, socket=dial(follower.port))) as client:
        client.send(connect_frame())
        assert client.recv().startswith("CONNECTED")
        client.send(send("websocket", b"framed"))
        assert client.recv().startswith("RECEIPT")
    assert queued_texts(shared_group.await_leader(), "websocket") == ["framed"]


@on_shared_group
def test_a_large_message_passes_through_followers_in_both_directions(shared_group, follower):
    text = random.Random(1).randbytes(2 << 20).hex()
    with closing(AmqpClient(follower.port)) as producer:
        producer.send("large", text)
    with closing(AmqpClient(shared_group.by_role()[2].port)) as consumer:
        is_intact = consumer.subscribe("large").take().text == text
    assert is_intact


@on_shared_group
def test_a_follower_forwards_the_api_and_the_console(shared_group, follower):
    assert call(follower, "POST", "queues/over-http/messages", "posted")[0] == 201
    assert queued_texts(shared_group.await_leader(), "over-http") == ["posted"]
    assert call(follower, "GET", "queues/over-http")[1]["ready"] == 1
    status, page = follower.get("/queues")
    assert (status, "over-http" in page) == (200, True)


@on_shared_group
def test_the_leader_sees_the_address_of_a_followers_client(shared_group, follower):
    with dial(follower.port, source="127.0.0.2") as stream:
        assert send_and_read(stream, connect_frame()).startswith("CONNECTED")
        connections = call(shared_group.await_leader(), "GET", "connections")[1]["items"]
        assert f"127.0.0.2:{stream.getsockname()[1]}" in [item["peer"] for item in connections]


def test_the_limit_for_an_address_counts_its_connections_to_every_replica(new_group, tmp_path):
    (settings := tmp_path / "ferrymq.toml").write_text("limits.connections_per_address = 3")
    group = new_group(f"--config={settings}").start()
    with ExitStack() as sockets:
        for replica in group.replicas:
            stream = sockets.enter_context(dial(replica.port, source="127.0.0.2"))
            assert send_and_read(stream, connect_frame()).startswith("CONNECTED")
        for replica in group.replicas:
            assert "(connections_per_address)" in log_in(replica.port, source="127.0.0.2")
        follower = group.by_role()[1]
        assert log_in(follower.port, source="127.0.0.3").startswith("CONNECTED")
    wait_until(
        lambda: log_in(follower.port, source="127.0.0.2").startswith("CONNECTED"),
        "the closed connections to stop counting",
    )


def test_a_client_certificate_is_a_login_through_a_follower(new_group, tmp_path):
    authority = Certificate(tmp_path, "authority", is_ca=True)
    own = authority.issue("broker")
    tls = f"--tls-cert={own.path}", f"--tls-key={own.key}", f"--tls-client-ca={authority.path}"
    group = new_group(*tls).start()
    follower = group.by_role()[1]
    for replica in group.replicas:
        for user in ("root", "--admin"), ("ann", "--send=a"):
            status, printed = secured.ferrymq(
                "user", "add", *user, "--no-password", "--data-dir", replica.data
            )
            assert status == 0, printed

    ann = ClientConfig(authority=authority, certificate=authority.issue("ann"))
    for kind in StompClient, AmqpClient:
        client = kind(follower.port, config=ann)
        client.send("a", "permitted")
        with pytest.raises(Refused, match='"ann" has no send permission'):
            client.send("b", "forbidden")
        client.drop()
    with pytest.raises(Refused):
        StompClient(follower.port, config=ClientConfig(authority=authority))

    root = authority.issue("root")
    api = f"--api={follower.origin.replace('http', 'https')}", f"--ca={authority.path}"
    status, printed = secured.ferrymq("replicas", *api, f"--cert={root.path}", f"--key={root.key}")
    assert (status, follower.address in printed) == (0, True), printed
    ann_login = f"--cert={ann.certificate.path}", f"--key={ann.certificate.key}"
    status, printed = secured.ferrymq("replicas", "move-leader", follower.address, *api, *ann_login)
    assert (status, "administrator" in printed) == (4, True), printed


@pytest.mark.parametrize("dialer", ["group", "single broker"])
def test_a_group_stays_a_node_of_a_network_when_its_leader_dies(new_group, tmp_path, dialer):
    with ExitStack() as stack:
        if dialer == "group":
            paris = stack.enter_context(Broker(tmp_path, "network.node = 'paris'"))
            group = new_group("--node=berlin", f"--peer=amqp://127.0.0.1:{paris.port}").start()
        else:
            group = new_group("--node=berlin").start()
            peers = [f"amqp://127.0.0.1:{replica.port}" for replica in group.replicas]
            settings = f"[network]\nnode = 'paris'\npeers = {peers}"
            paris = stack.enter_context(Broker(tmp_path, settings))
        leader, follower, _ = group.by_role()
        client = stack.enter_context(closing(StompClient(paris.port)))
        subscription = client.subscribe("to-paris")
        enqueue(follower, "to-paris", "before")
        subscription.expect("before")

        leader.kill()
        client.send("q@berlin", "during", persistent=True)
        group.await_leader()
        enqueue(follower, "to-paris", "after")
        subscription.expect("after")
        assert wait_until(lambda: queued_texts(follower, "q"), "the forwarded message") == [
            "during"
        ]


# Status


@on_shared_group
def test_the_api_the_command_and_the_metrics_agree_on_the_roles(shared_group, follower):
    leader = shared_group.await_whole()
    roles = {
        replica.address: "leader" if replica is leader else "follower"
        for replica in shared_group.replicas
    }
    assert listed(follower, "role") == roles
    lines = replicas_command(follower).lower().splitlines()
    for replica in shared_group.replicas:
        role = roles[replica.address]
        assert [role in line for line in lines if line.startswith(replica.address)] == [True]
        assert replica.role() == role
        assert replica.metric("term") == leader.status()["term"]
        assert replica.metric("elections_total") is not None
        assert replica.metric("repairs_total") == 0
        assert replica.get("/healthz")[0] == 200


def test_the_leader_reports_the_lag_of_a_dead_follower_and_counts_elections(group):
    leader, dead, other = group.by_role()
    lag = f'lag_entries{{replica="{dead.address}"}}'
    assert leader.metric(lag) == 0
    dead.kill()
    enqueue(other, "q", *ORDERS)
    wait_until(lambda: leader.metric(lag) >= len(ORDERS), "the lag to grow")
    wait_until(lambda: listed(other, "reachable")[dead.address] is False, "the death to be noticed")
    assert listed(other, "lag")[dead.address] >= len(ORDERS)
    group.start()
    wait_until(lambda: leader.metric(lag) == 0, "the lag to end")

    term, elections = other.metric("term"), other.metric("elections_total")
    group.move_leader(other)
    assert (other.role(), leader.role()) == ("leader", "follower")
    assert other.metric("term") > term
    assert other.metric("elections_total") > elections


# Elections


def test_a_new_group_forms_only_when_all_of_its_replicas_run(new_group):
    group = new_group()
    *early, late = group.replicas
    for replica in early:
        replica.start()
    for replica in early:
        wait_until(replica.status, "the HTTP port")
    assert_for(ELECTION_SECONDS, lambda: all(one.readiness()[0] == 503 for one in early))
    for replica in early:
        assert "\nwaiting for the group of replicas to have a leader\n" in replica.log
        assert "\nready for" not in replica.log

    # The last replica takes its settings from the environment.
    variables = {"FERRYMQ_REPLICAS": group.addresses, "FERRYMQ_REPLICA": late.address}
    late.environment = os.environ | variables
    Node.start(late)
    group.await_whole()
    wait_until(lambda: all("\nready for" in one.log for one in group.replicas), "the ready lines")


def test_a_minority_confirms_and_delivers_nothing(group):
    leader, *followers = group.by_role()
    enqueue(leader, "kept", *ORDERS)
    consumer = raw_session(leader, b"SUBSCRIBE\nid:1\ndestination:q\n\n\0")
    producer = raw_session(leader)
    for follower in followers:
        follower.freeze()
    producer.sendall(send("q", b"unconfirmed"))
    assert b"RECEIPT" not in read_until_closed(producer)
    assert b"MESSAGE" not in read_until_closed(consumer)

    wait_until(lambda: refuses_clients(leader), "the messaging port to close")
    assert (leader.readiness()[0], leader.get("/healthz")[0]) == (503, 200)
    assert (leader.status()["replica"], leader.status()["leader"]) == (leader.address, None)
    assert call(leader, "POST", "queues/kept/receive")[0] == 503
    for follower in followers:
        follower.thaw()
    group.await_whole()
    assert queued_texts(leader, "kept") == ORDERS


def test_a_replica_that_returns_causes_no_election(group):
    leader, frozen, killed = group.by_role()
    before = leadership(leader)
    with closing(StompClient(leader.port)) as client:
        # No write happens meanwhile, so the frozen replica's log is new enough to win a vote.
        frozen.freeze()
        time.sleep(ELECTION_SECONDS)
        frozen.thaw()
        group.await_whole()
        killed.kill()
        client.send("q", "while it was down", persistent=True)
        group.start()
        client.send("q", "after its return", persistent=True)
    assert leadership(leader) == before


def test_the_leader_releases_what_the_clients_of_a_frozen_follower_hold(group):
    leader, frozen, other = group.by_role()
    enqueue(leader, "q", "held")
    stranded = StompClient(frozen.port)
    stranded.subscribe("q").expect_unacked("held")
    with closing(StompClient(other.port)) as client:
        subscription = client.subscribe("q")
        frozen.freeze()
        [message] = subscription.expect("held")
        assert message.redelivered
    stranded.drop()


def test_moving_the_leader_disconnects_every_client_and_keeps_the_messages(group):
    old, new, other = group.by_role()
    enqueue(other, "q", *ORDERS)
    streams = [raw_session(replica) for replica in group.replicas]
    replicas_command(other, "move-leader", new.address)
    for stream in streams:
        read_until_closed(stream)
    wait_until(lambda: group.await_leader() is new, "the chosen replica to lead")
    assert queued_texts(old, "q") == ORDERS


def test_the_group_keeps_its_messages_when_every_replica_is_killed(group):
    leader, *followers = group.by_role()
    enqueue(leader, "q", *ORDERS)
    for replica in group.replicas:
        replica.kill()
    for follower in followers:
        follower.start()
    assert queued_texts(group.await_leader(), "q") == ORDERS


# Lost and damaged data


def test_a_replica_that_lost_its_disk_copies_several_segments_and_can_lead(group):
    leader, emptied, _ = group.by_role()
    enqueue(leader, "q", *ORDERS)
    enqueue(leader, "bulk", *[MEBIBYTE] * LOG_MEBIBYTES)
    emptied.lose_disk()
    enqueue(leader, "q", "later")
    group.start().move_leader(emptied)
    assert re.search(r"from a snapshot .*segments=[1-9]", emptied.log)
    leader.kill()
    assert group.await_leader() is emptied
    enqueue(emptied, "q", "last")
    assert queued_texts(emptied, "q") == [*ORDERS, "later", "last"]
    check = ferrymq("store", "check", "--data-dir", emptied.data, check=True)
    assert f"checked {len(ORDERS) + 2 + LOG_MEBIBYTES} messages" in check.stdout


def test_a_replica_that_lost_its_disk_does_not_vote_for_one_that_lacks_a_message(group):
    leader, emptied, stale = group.by_role()
    stale.kill()
    enqueue(leader, "q", *ORDERS)
    leader.kill()
    emptied.lose_disk()
    for replica in emptied, stale:
        replica.start()
        wait_until(replica.status, "the HTTP port")
    assert_for(ELECTION_SECONDS, lambda: stale.status()["leader"] is None)
    assert emptied.role() == "learner"
    group.start()
    assert queued_texts(emptied, "q") == ORDERS


def lead_after_a_flipped_byte(group, files: str, later_mebibytes: int = 0):
    """Damages a message in a follower's `files`, checks its repair, and returns the replica."""
    leader, damaged, _ = group.by_role()
    enqueue(leader, "q", *ORDERS)
    enqueue(leader, "bulk", *[MEBIBYTE] * later_mebibytes, "the last message")
    wait_until(lambda: files_with("the last message", damaged.data.glob(files)), "the copy")
    damaged.stop()
    [path] = files_with(ORDERS[2], damaged.data.glob(files))
    content = bytearray(path.read_bytes())
    content[content.index(ORDERS[2].encode())] ^= 1
    path.write_bytes(content)

    group.start()
    wait_until(
        lambda: ferrymq("store", "check", "--data-dir", damaged.data).returncode == 0, "a repair"
    )
    group.move_leader(damaged)
    leader.kill()
    assert group.await_leader() is damaged
    assert queued_texts(damaged, "q") == ORDERS
    return damaged


def test_a_flipped_byte_in_the_newest_segment_is_repaired(group):
    lead_after_a_flipped_byte(group, "*.journal")


def test_a_flipped_byte_in_an_old_segment_is_repaired_from_the_other_replicas(group):
    damaged = lead_after_a_flipped_byte(group, "*.journal", later_mebibytes=LOG_MEBIBYTES)
    assert damaged.metric("repairs_total") >= 1


def test_a_flipped_byte_in_the_raft_log_is_repaired_from_the_other_replicas(group):
    damaged = lead_after_a_flipped_byte(group, "replication/*.journal")
    assert damaged.metric("repairs_total") >= 1


# Membership


def test_a_group_grows_to_five_survives_two_deaths_and_shrinks_to_three(group):
    first, second, third = group.by_role()
    enqueue(first, "q", *ORDERS)
    fourth, fifth = group.create(), group.create()
    for replica in fourth, fifth:
        replica.start()
        wait_until(replica.status, "the HTTP port")
        assert replica.readiness()[0] == 503
    replicas_command(second, "add", fourth.address)
    wait_until(lambda: listed(first, "role").get(fourth.address) == "follower", "the promotion")
    status, problem = call(first, "POST", "replicas", f'{{"address": "{fifth.address}"}}')
    assert status in range(200, 300), problem
    group.await_whole()

    first.kill()
    second.kill()
    group.await_leader()
    enqueue(fifth, "q", "with three of five")

    # One of the replicas that are removed is running, and the other is dead.
    second.start()
    group.await_leader()
    replicas_command(fourth, "remove", second.address)
    wait_until(lambda: not second.is_active(), "the removed replica to stop serving")
    status, problem = call(fifth, "DELETE", f"replicas/{first.address}")
    assert status in range(200, 300), problem
    group.replicas = [third, fourth, fifth]
    group.await_whole()
    assert call(fifth, "DELETE", f"replicas/{third.address}")[0] in range(400, 500)

    third.kill()
    enqueue(group.await_leader(), "q", "with two of three")
    assert queued_texts(fourth, "q") == [*ORDERS, "with three of five", "with two of three"]


@on_shared_group
def test_a_request_about_a_wrong_replica_is_refused_and_changes_nothing(follower):
    before = leadership(follower), listed(follower, "role")
    with closing(socket.create_server(("127.0.0.1", 0))) as bystander:
        stranger = f"127.0.0.1:{bystander.getsockname()[1]}"
        for method, path, body in [
            ("POST", "replicas", '{"address": "no port"}'),
            ("POST", "replicas", "{}"),
            ("POST", f"replicas/{stranger}/lead", None),
            ("DELETE", f"replicas/{stranger}", None),
            ("DELETE", f"replicas/{follower.address}", None),
        ]:
            assert call(follower, method, path, body)[0] in range(400, 500), (method, path, body)
    assert (leadership(follower), listed(follower, "role")) == before


# Data directories


def test_a_single_brokers_directory_becomes_a_group(new_group, tmp_path):
    group = new_group()
    converted = max(group.replicas, key=lambda replica: replica.address)
    single_brokers_directory(tmp_path, converted.data)
    group.start()
    converted.lose_disk()
    assert queued_texts(group.await_leader(), "q") == ORDERS


def test_one_survivor_is_recovered_as_a_single_broker_and_then_as_a_new_group(group, tmp_path):
    leader, survivor, other = group.by_role()
    # With the other follower dead, each confirmation proves that the survivor has the message.
    other.lose_disk()
    enqueue(leader, "q", *ORDERS)
    leader.lose_disk()
    survivor.stop()
    alone = "--listen=127.0.0.1:0", "--http=127.0.0.1:0", f"--data-dir={survivor.data}"
    assert "replica" in expect_failure("serve", *alone).replace(str(survivor.data), "")

    recovery = ferrymq("store", "recover", "--data-dir", survivor.data)
    assert recovery.returncode == 0, recovery.stderr
    with Broker(tmp_path, data=survivor.data) as single:
        assert queued_texts(single, "q") == ORDERS
        enqueue(single, "q", "alone")
    group.start().move_leader(other)
    assert queued_texts(other, "q") == [*ORDERS, "alone"]


def test_the_directory_of_another_group_or_of_a_single_broker_is_refused(group, tmp_path):
    # The earlier group had the same addresses, so only its identity tells it from the later one.
    enqueue(group.await_leader(), "q", "of the earlier group")
    group.await_whole()
    for replica in group.replicas:
        replica.kill()
    for replica in group.replicas:
        replica.data.rename(tmp_path / replica.address)
    leader, replaced, _ = group.start().by_role()
    enqueue(leader, "q", "of the later group")
    before = leadership(leader)

    replaced.lose_disk()
    (tmp_path / replaced.address).rename(replaced.data)
    assert "another group" in replaced.expect_refusal()
    journals = list(replaced.data.rglob("*.journal"))
    assert files_with("of the earlier group", journals)
    assert files_with("of the later group", journals) == []

    replaced.lose_disk()
    single_brokers_directory(tmp_path, replaced.data)
    assert "single broker" in replaced.expect_refusal()
    with Broker(tmp_path, data=replaced.data) as single:
        assert queued_texts(single, "q") == ORDERS
    assert queued_texts(leader, "q") == ["of the later group"]
    assert leadership(leader) == before


def test_a_running_follower_can_be_exported(group, tmp_path):
    leader, follower, _ = group.by_role()
    enqueue(leader, "q", *ORDERS)
    wait_until(lambda: files_with(ORDERS[-1], follower.data.glob("*.journal")), "the copy")
    export, copy = tmp_path / "export", tmp_path / "copy"
    ferrymq("store", "export", "--data-dir", follower.data, export, check=True)
    ferrymq("store", "import", "--data-dir", copy / "data", export, check=True)
    with Broker(copy) as imported:
        assert queued_texts(imported, "q") == ORDERS
    assert group.await_whole() is leader


def test_a_replica_that_has_stopped_is_not_exported(group, tmp_path):
    follower = group.by_role()[1]
    follower.kill()
    export = "store", "export", "--data-dir", follower.data, tmp_path / "export"
    wait_until(lambda: "may lack confirmed" in ferrymq(*export).stderr, "the export to be refused")
    expect_failure(*export)


def test_a_refilled_replica_is_ready_only_when_its_vote_counts(group):
    for _ in range(3):
        leader, follower, _ = group.by_role()
        follower.lose_disk()
        follower.start()
        while not follower.is_active():
            assert follower.is_running()
        leader.kill()
        group.await_leader()
        group.start()


def test_a_replica_without_the_leaders_users_is_not_ready_and_is_not_handed_over_to(group):
    leader, lacking, heir = group.by_role()
    for replica in leader, heir:
        add = "user", "add", "root", "--admin", "--no-password", "--data-dir", replica.data
        assert secured.ferrymq(*add)[0] == 0
    wait_until(lambda: "users file" in lacking.readiness()[1], "the replica to miss the users")
    wait_until(lambda: heir.get("/metrics")[0] == 401, "the other replica to have them")
    time.sleep(0.5)  # The leader asks the others five times a second.
    leader.stop()
    wait_until(lambda: "INFO active" in heir.log, "the replica with users to take over")
    assert lacking.is_running()


def test_the_leader_can_be_removed_through_a_follower_and_a_removed_replica_says_so(group):
    leader, follower, _ = group.by_role()
    added = group.create()
    group.replicas.remove(leader)
    added.start()
    group.replicas.append(leader)
    body = json.dumps({"address": added.address})
    wait_until(lambda: call(leader, "POST", "replicas", body)[0] == 202, "the replica to be added")
    group.await_whole()
    assert call(follower, "DELETE", f"replicas/{leader.address}")[0] == 204
    wait_until(lambda: "been removed from" in leader.readiness()[1], "the replica to know")


def test_a_group_whose_replicas_all_stop_at_once_exits_cleanly(group):
    for _ in range(3):
        enqueue(group.start().await_leader(), "q", *ORDERS)
        for replica in group.replicas:
            replica.process.terminate()
        assert [replica.process.wait(TIMEOUT_SECONDS) for replica in group.replicas] == [0] * 3
    assert queued_texts(group.start().await_leader(), "q") == 3 * ORDERS


# The replica port


def test_a_replica_off_loopback_does_not_start_without_a_long_secret(new_group, tmp_path):
    addresses = ["10.0.0.1", "10.0.0.2", "10.0.0.3"]
    steps = ["ip link set lo up", *(f"ip address add {address}/32 dev lo" for address in addresses)]
    with namespace(" && ".join(steps), network=True) as inside:
        hosts = [{"host": host, "launcher": inside.launcher} for host in ["127.0.0.1", *addresses]]
        for three in hosts[1:], hosts[:3]:
            replica = new_group("--allow-anonymous", hosts=three).replicas[0]
            assert "--replica-secret-file" in replica.expect_refusal()
        assert "32 characters" in replica.expect_refusal(secret_file(tmp_path / "short", "s" * 31))


def test_a_replica_with_the_wrong_secret_gets_no_message_and_serves_no_client(new_group, tmp_path):
    right = secret_file(tmp_path / "right")
    group = new_group().start(right)
    leader, outsider, _ = group.by_role()
    before = leadership(leader)
    outsider.stop()
    outsider.start(secret_file(tmp_path / "wrong", "w" * 32))
    enqueue(leader, "q", "confidential")
    wait_until(outsider.status, "the HTTP port")
    assert_for(ELECTION_SECONDS, lambda: outsider.readiness()[0] == 503)
    wait_until(lambda: refuses_clients(outsider), "the messaging port to close")
    assert listed(leader, "reachable")[outsider.address] is False
    assert files_with("confidential", outsider.data.rglob("*.journal")) == []

    outsider.stop()
    outsider.environment = os.environ | {"FERRYMQ_REPLICA_SECRET_FILE": str(tmp_path / "right")}
    group.start()
    assert files_with("confidential", outsider.data.rglob("*.journal"))
    assert leadership(leader) == before


@pytest.mark.parametrize("has_secret", [False, True], ids=["no secret", "secret"])
def test_garbage_on_the_replica_port_harms_nothing(new_group, tmp_path, has_secret):
    group = new_group(*[secret_file(tmp_path / "secret")] * has_secret).start()
    leader, follower, _ = group.by_role()
    before = leadership(leader)
    chance = random.Random(1)
    garbage = [b"\0" * 4096, b"\xff" * 4096, b"\x16\3\1\xff\xff", b"GET / HTTP/1.1\r\n\r\n"]
    garbage += [connect_frame(), *(chance.randbytes(size) for size in (1, 7, 100, 1 << 20))]
    with closing(StompClient(follower.port)) as client, ExitStack() as silent:
        for replica in group.replicas:
            port = int(replica.address.rpartition(":")[2])
            silent.enter_context(dial(port))
            for data in garbage:
                with dial(port) as stream:
                    # The replica may reset the connection before it has read everything.
                    with suppress(OSError):
                        stream.sendall(data)
                        stream.shutdown(socket.SHUT_WR)
                    read_until_closed(stream)
        client.send_each("q", *ORDERS, persistent=True)
        assert group.await_whole() is leader
    assert queued_texts(follower, "q") == ORDERS
    assert leadership(leader) == before
