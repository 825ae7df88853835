"""Tests the roles of local users, and what a monitor may do."""

import json

import pytest

from harness.client import Refused
from harness.providers import basic, request, save_users
from harness.secured import ferrymq


def test_a_user_has_the_permissions_of_each_role_and_follows_its_changes(broker, connect):
    save_users(broker, "[roles.buyer]\nsend = ['orders']\n[roles.payer]\nsend = ['payments']")
    ann = broker.add("ann", "--role buyer --send audit")
    client = connect("stomp", config=ann)
    broker.user("grant", "ann", "--role", "payer")
    assert broker.user("list").split()[-3:] == ["role:buyer", "role:payer", "audit"]
    connect("stomp", config=ann)  # A login makes the broker read the file at once.
    for queue in "orders", "payments", "audit":
        client.send(f"/queue/{queue}", "hello")

    save_users(broker, broker.users_file.read_text().replace('"orders"', '"returns"'))
    with pytest.raises(Refused, match="fewer permissions"):
        client.wait(lambda: False, "the end of the connection")
    broker.user("revoke", "ann", "--role", "payer")
    client = connect("stomp", config=ann)
    client.send("/queue/returns", "hello")
    with pytest.raises(Refused, match="no send permission"):
        client.send("/queue/payments", "hello")


def test_a_role_that_is_not_defined_is_an_error(tmp_path):
    add = ["user", "add", "ann", "--no-password", "--role", "buyer", "--data-dir", tmp_path]
    assert 'there is no role "buyer"' in ferrymq(*add)[1]
    assert not (tmp_path / "users.toml").exists()
    (tmp_path / "users.toml").write_text("[users.ann]\nroles = ['buyer']")
    assert 'there is no role "buyer"' in ferrymq("check", "--data-dir", tmp_path)[1]


def test_a_monitor_reads_every_figure_and_no_message(broker, root, connect):
    monitor = broker.add("prometheus", "--monitor")
    owner = connect("amqp", config=root, client_id="owner")
    owner.subscribe("/topic/prices", durable="audit", prefetch=0)
    owner.temporary()
    owner.send("/topic/prices", "a secret")
    owner.send("/queue/orders", "a secret")

    def ask(path, method="GET"):
        return request(broker, basic(monitor), path, method)

    assert 'ferrymq_queue_messages{queue="orders"} 1' in ask("/metrics")[1]
    # The name of a temporary queue would let the monitor send to it.
    assert [queue["name"] for queue in json.loads(ask("/api/queues")[1])["items"]] == ["orders"]
    [subscription] = json.loads(ask("/api/subscriptions")[1])["items"]
    queue, subscription = "/api/queues/orders", f"/api/subscriptions/{subscription['id']}"
    figures = ["/api/overview", "/api/history", "/api/topics/prices", "/api/bridges"]
    for path in queue, subscription, *figures, "/queues", "/queue?name=orders":
        status, body = ask(path)
        assert (status, "a secret" in body) == (200, False), path

    forbidden = [("GET", "/api/connections"), ("POST", f"{queue}/receive")]
    forbidden += [("POST", f"{queue}/messages"), ("PUT", "/api/queues/new")]
    for path in queue, subscription:
        forbidden += [("GET", f"{path}/messages"), ("POST", f"{path}/purge")]
        forbidden += [("POST", f"{path}/pause"), ("DELETE", path)]
    for method, path in forbidden:
        assert ask(path, method)[0] == 403, (method, path)
    with pytest.raises(Refused, match="no consume permission"):
        connect("stomp", config=monitor).subscribe("/queue/orders")

    broker.user("revoke", "prometheus", "--monitor")
    assert ask("/metrics")[0] == 403
