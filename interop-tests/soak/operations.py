"""Soak scenarios for the HTTP API, the console, bridges, the network and user management."""

import base64
import json
from types import SimpleNamespace

from harness.client import Refused, wait_until
from harness.client_config import ClientConfig
from harness.stomp_client import StompClient

from .topology import APP, BRIDGES
from .worker import Worker

PAGES = "/ /queues /topics /subscriptions /dead-letters /connections /consumers /send /links"
REPORTS = "overview history queues topics subscriptions consumers connections bridges network"


def api(worker: Worker):
    """Sends and receives over HTTP, and lets one message lease expire."""
    name, tls = worker.name(), worker.rng.random() < 0.5
    queue, path = f"/queue/{name}", f"/api/queues/{name}"

    def receive(lease: str) -> str:
        [message] = worker.local_node.request(
            "POST", f"{path}/receive", user=APP, lease=lease, wait="15s"
        )["messages"]
        worker.tracker.check(queue, as_delivery(message))
        return message["receipt"]

    tracked = worker.send(worker.producer(), queue)
    receive("100ms")
    worker.local_node.request("POST", f"/api/receipts/{receive('1m')}/ack", user=APP, tls=tls)
    worker.tracker.settle(queue, tracked)

    tracked = worker.new_message([queue])
    body, headers = tracked.encoded()
    kind = {"Content-Type": headers.pop("content-type")}
    worker.local_node.request(
        "POST", f"{path}/messages", body, kind, APP, tls, **headers, **tracked.properties
    )
    worker.subscribe(worker.connect(), queue).expect_only([tracked])


def as_delivery(message: dict) -> SimpleNamespace:
    content = message["body"]["content"]
    match message["body"]["encoding"]:
        case "base64":
            body = base64.b64decode(content)
        case _:
            body = (content if isinstance(content, str) else json.dumps(content)).encode()
    properties = {entry["name"]: entry["value"] for entry in message["properties"]}
    return SimpleNamespace(body=body, properties=properties, redelivered=message["redeliveries"])


def operator(worker: Worker):
    """Loads every console page, and creates, pauses, moves, purges and deletes queues."""
    first, second = worker.name(), worker.name()
    path, producer = f"/api/queues/{first}", worker.producer()
    worker.local_node.request("PUT", path)
    worker.local_node.request("POST", f"{path}/pause")
    batch = worker.send_some(producer, f"/queue/{first}", [f"/queue/{second}"])
    broker = worker.rng.choice(worker.topology.brokers)
    for page in [*PAGES.split(), "/metrics"] + [f"/api/{report}" for report in REPORTS.split()]:
        broker.request("GET", page)
    worker.local_node.request("GET", "/queue", name=first, tls=True)
    worker.local_node.request("GET", f"{path}/history")
    assert len(worker.local_node.items(f"queues/{first}/messages")) == len(batch)
    moved = worker.local_node.request("POST", f"{path}/move", {"all": True, "to": second})
    assert moved["done"] == len(batch)
    worker.subscribe(worker.connect(worker.node()), f"/queue/{second}").expect(batch)
    for method, endpoint in ("POST", f"{path}/purge"), ("DELETE", path):
        worker.send_some(producer, f"/queue/{first}", [])
        worker.local_node.request(method, endpoint)
        assert worker.local_node.depth(first) == 0


def bridges(worker: Worker):
    """Sends messages to Oslo in one protocol, and receives them back in the other."""
    client = worker.connect(worker.topology.berlin)
    for route in BRIDGES:
        back = f"/queue/soak.in.{route}"
        batch = worker.send_some(client, f"/queue/soak.out.{route}", [back])
        worker.subscribe(client, back).expect_only(batch)


def network(worker: Worker):
    """Sends to a queue and a topic on the other node.

    Every tenth round closes the link between the nodes while all other scenarios are running.
    """
    name, remote_node, producer = worker.name(), worker.remote_node(), worker.producer()
    client = worker.connect(remote_node)
    subscriber = worker.subscribe(client, f"/topic/{name}")
    probes = client.subscribe(f"/topic/{name}.probe")

    # The link preserves order, so once the probe's subscription has reached this node, the earlier
    # subscription has too.
    wait_until(
        lambda: producer.send(f"/topic/{name}.probe", "probe") or probes.available(),
        "a subscription to cross",
    )
    published = worker.send_some(producer, subscriber.destination)
    addressed = worker.send_some(producer, f"/queue/{name}@{remote_node.name}", [f"/queue/{name}"])
    if worker.rounds % 10 == 0:
        [link] = (
            connection
            for connection in worker.topology.paris.items("connections")
            if connection["user"] == "link"
        )
        worker.topology.paris.request("DELETE", f"/api/connections/{link['id']}")
        worker.tracker.count("links cut")
    subscriber.expect_only(published)
    worker.subscribe(client, f"/queue/{name}").expect_only(addressed)


def users(worker: Worker):
    """Adds a user, and removes it while it has an unacknowledged message."""
    name = worker.name()
    guest, queue = ClientConfig(name, "guest-secret"), f"/queue/{name}"
    worker.topology.user("add", guest, f"--consume {name}")
    tracked = worker.send(worker.producer(), queue)
    worker.local_node.request(
        "POST", f"/api/receipts/{lease(worker, name, guest)}/release", user=guest
    )
    client = worker.connect(kind=StompClient, config=guest)
    worker.subscribe(client, queue).receive()
    worker.topology.user("remove", guest)
    try:
        client.wait(lambda: False, "the end of a removed user's connection")
    except Refused:
        worker.drop(client)
    worker.subscribe(worker.connect(), queue).expect_only([tracked])


def lease(worker: Worker, queue: str, user: ClientConfig) -> str:
    return worker.local_node.request("POST", f"/api/queues/{queue}/receive", user=user)["receipt"]


SCENARIOS = [api, operator, bridges, network, users]
