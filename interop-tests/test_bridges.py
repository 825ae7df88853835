"""Tests of bridges to a real RabbitMQ, Artemis and ActiveMQ Classic.

The benchmark harness installs those brokers.
"""

import itertools
import json
import threading
import time
from contextlib import suppress

import pytest
from proton import Data, Message, byte, symbol
from stomp.exception import NotConnectedException

from harness.amqp_client import AmqpClient
from harness.broker import Broker
from harness.client import TIMEOUT_SECONDS, Disconnected
from harness.remote_brokers import RemoteBroker, on_artemis, on_classic, on_rabbitmq
from harness.stomp_client import StompClient
from racing.brokers import Artemis

PROTOCOLS = ["amqp", "stomp"]

pytestmark = pytest.mark.timeout(600)  # The first run downloads the brokers.


@pytest.fixture(
    params=[pytest.param("rabbitmq", marks=on_rabbitmq), pytest.param("artemis", marks=on_artemis)]
)
def remote_broker(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(
    params=[pytest.param("classic", marks=on_classic), pytest.param("artemis", marks=on_artemis)]
)
def activemq(request):
    return request.getfixturevalue(request.param)


def bridges(broker):
    return {bridge["name"]: bridge for bridge in json.loads(broker.get("/api/bridges"))["items"]}


def eventually(condition, broker):
    deadline = time.monotonic() + 3 * TIMEOUT_SECONDS
    while not condition(bridges(broker)):
        assert time.monotonic() < deadline, str(bridges(broker))
        time.sleep(0.05)


def await_connected(broker):
    eventually(lambda now: all(bridge["connected"] for bridge in now.values()), broker)


def round_trips(remote_broker, **keys):
    """Returns bridges that send in each protocol, and receive in the other where possible."""
    return "".join(
        remote_broker.bridge("out", out, f"out-{out}", f"via-{out}", **keys)
        + remote_broker.bridge(
            "in", remote_broker.inbound(back), f"back-{out}", f"via-{out}", **keys
        )
        for out, back in itertools.permutations(PROTOCOLS)
    )


class Load(threading.Thread):
    """Sends numbered messages to both bridges, until it is stopped or its broker is killed."""

    def __init__(self, broker, numbers, confirmed):
        super().__init__(daemon=True)
        self.client, self.numbers, self.confirmed = StompClient(broker.port), numbers, confirmed
        self.stopping = threading.Event()
        self.start()

    def run(self):
        with suppress(Disconnected, NotConnectedException, OSError):
            while not self.stopping.wait(0.05):
                batch = [str(n) for n in itertools.islice(self.numbers, 10)]
                for protocol, text in itertools.product(PROTOCOLS, batch):
                    # The length makes the body bytes, because RabbitMQ garbles AMQP text when it
                    # delivers over STOMP.
                    length = {"content-length": str(len(text))}
                    self.client.connection.send(f"out-{protocol}", text, headers=length)
                self.client.round_trip()
                self.confirmed.update(batch)

    def stop(self):
        self.stopping.set()
        self.join()
        self.client.drop()


def await_flow(broker):
    before = bridges(broker)
    eventually(lambda now: all(now[n]["moved"] > before[n]["moved"] + 100 for n in now), broker)


def test_nothing_is_lost_when_either_side_is_killed_under_load(remote_broker, tmp_path):
    numbers, confirmed = itertools.count(), set()
    with Broker(tmp_path, round_trips(remote_broker)) as broker:
        await_connected(broker)
        load = Load(broker, numbers, confirmed)
        await_flow(broker)
        remote_broker.kill()
        load.stop()
        remote_broker.start()
        load = Load(broker, numbers, confirmed)
        await_flow(broker)
        broker.crash()
        load.stop()
        load = Load(broker, numbers, confirmed)
        await_flow(broker)
        load.stop()

        client = StompClient(broker.port)
        for protocol in PROTOCOLS:
            subscription, missing = client.subscribe(f"back-{protocol}"), set(confirmed)
            while missing:
                try:
                    message = subscription.receive()
                except TimeoutError:
                    pytest.fail(f"lost {sorted(missing)} by {protocol}: {bridges(broker)}")
                missing.discard(message.text)
                message.ack()
        client.drop()
        assert json.loads(broker.get("/api/dead-letters"))["items"] == []


def test_a_message_keeps_its_body_and_headers(remote_broker, tmp_path):
    for protocol in PROTOCOLS:
        settings = remote_broker.bridge("out", protocol, "there", "mixed")
        settings += remote_broker.bridge("in", remote_broker.inbound(protocol), "back", "mixed")
        with Broker(tmp_path, settings) as broker:
            client = StompClient(broker.port)
            properties = {"colour": "red: and\nblue", "content-type": "text/plain"}
            client.send("there", "grüß", properties=properties, priority=7, correlation_id="c")
            client.connection.send("there", b"a\0b", headers={"content-length": "3"})
            subscription = client.subscribe("back")
            text, octets = subscription.receive(), subscription.receive()
            assert (text.text, text.priority, text.correlation_id) == ("grüß", 7, "c")
            assert text.headers["colour"] == "red: and\nblue"
            assert octets.body == b"a\0b"
            text.ack()
            octets.ack()
            client.drop()


@on_artemis
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_artemis_keeps_what_a_selector_chooses_from_a_topic(artemis, protocol, tmp_path):
    topic = {"remote": f"prices.{protocol}", "remote_kind": "topic"}
    out = artemis.bridge("out", protocol, "there", **topic)
    back = artemis.bridge("in", "amqp", f"back-{protocol}", selector="region = 'EU'", **topic)
    with Broker(tmp_path, back) as broker:
        await_connected(broker)
    with Broker(tmp_path, out) as broker:
        client = StompClient(broker.port)
        for region in ("US", "EU"):
            client.send("there", region, properties={"region": region})
        eventually(lambda now: now["there"]["moved"] == 2, broker)
        client.drop()
    with Broker(tmp_path, back) as broker:
        client = StompClient(broker.port)
        assert client.subscribe(f"back-{protocol}").receive().text == "EU"
        client.drop()


@on_rabbitmq
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_what_rabbitmq_refuses_is_dead_lettered(rabbitmq, protocol, tmp_path):
    with Broker(tmp_path, rabbitmq.bridge("out", protocol, "there", "sink")) as broker:
        client = StompClient(broker.port)
        for text in ("before", "x" * (17 << 20), "after"):
            client.send("there", text)
        eventually(lambda now: now["there"]["dead_lettered"] == 1, broker)
        eventually(lambda now: now["there"]["moved"] == 2, broker)
        assert json.loads(broker.get("/api/queues/DLQ.there"))["bytes"] > 17 << 20
        client.drop()


@on_rabbitmq
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_refused_login_address_or_selector_on_rabbitmq_is_an_outage(rabbitmq, protocol, tmp_path):
    url = rabbitmq.kind.url(protocol, rabbitmq.ports).replace(":race@", ":hunter2@")
    settings = (
        rabbitmq.bridge("out", protocol, "login", "sink", url=url)
        + rabbitmq.bridge("out", protocol, "address", remote="/exchange/missing/key")
        + rabbitmq.bridge("in", protocol, "selector", "sink", selector="a = 1")
    )
    with Broker(tmp_path, settings) as broker:
        client = StompClient(broker.port)
        for queue in ("login", "address"):
            client.send(queue, "kept")
        eventually(lambda now: all(bridge["outages"] > 3 for bridge in now.values()), broker)
        state = bridges(broker)
        assert "selector" in state["selector"]["last_error"]
        assert [bridge["moved"] + bridge["dead_lettered"] for bridge in state.values()] == [0, 0, 0]
        assert "hunter2" not in broker.log + json.dumps(state)
        client.drop()


def send_bodies(broker):
    """Sends a Map, a Stream, an Object and text with a NUL, and returns their bodies."""
    serialized = b"\xac\xed\x00\x05t\x00\x02hi"
    java = "application/x-java-serialized-object"
    messages = {
        2: Message({"price": 19.5, "name": "tea"}),
        4: Message(["a", True], inferred=True),
        1: Message(serialized, inferred=True, content_type=java),
        5: Message("a\0b"),
    }
    client = AmqpClient(broker.port)
    for jms_type, message in messages.items():
        message.annotations = {symbol("x-opt-jms-msg-type"): byte(jms_type)}
        client.send_message("there", message)
    client.close()
    eventually(lambda now: now["there"]["moved"] == len(messages), broker)
    return [message.body for message in messages.values()]


def receive_bodies(broker, count):
    client = AmqpClient(broker.port)
    subscription = client.subscribe("back")
    bodies = [subscription.receive().body[1] for _ in range(count)]
    client.close()
    return bodies


def test_a_bridge_from_activemq_refuses_stomp_and_keeps_every_body_in_amqp(activemq, tmp_path):
    out = activemq.bridge("out", "amqp", "there", "bodies")
    with Broker(tmp_path, out + activemq.bridge("in", "stomp", "back", "bodies")) as broker:
        bodies = send_bodies(broker)
        outages = bridges(broker)["back"]["outages"]
        eventually(lambda now: now["back"]["outages"] > outages, broker)
        state = bridges(broker)["back"]
        assert "amqp://" in state["last_error"]
        assert state["moved"] + state["dead_lettered"] == 0
    with Broker(tmp_path, activemq.bridge("in", "amqp", "back", "bodies")) as broker:
        assert receive_bodies(broker, len(bodies)) == bodies


@on_rabbitmq
def test_a_stomp_bridge_from_rabbitmq_keeps_every_body(rabbitmq, tmp_path):
    out = rabbitmq.bridge("out", "amqp", "there", "bodies")
    with Broker(tmp_path, out + rabbitmq.bridge("in", "stomp", "back", "bodies")) as broker:
        mapping, stream, serialized, text = send_bodies(broker)
        received = receive_bodies(broker, 4)
    assert received.pop(2) == serialized
    # RabbitMQ delivers a body that is not bytes as its encoded AMQP section.
    for encoded, body in zip(received, [mapping, stream, text], strict=True):
        section = Data()
        section.decode(encoded)
        assert section.get_object().value == body


def send_backlog(broker, count):
    client = StompClient(broker.port)
    for number in range(count):
        client.send("there", str(number))
    client.drop()


def await_pause(broker):
    """Returns the bridge's state after enough retries to have dead-lettered a message."""
    time.sleep(7)
    eventually(lambda now: now["there"]["outages"] >= 6, broker)
    return bridges(broker)["there"]


def depth(broker, queue):
    return json.loads(broker.get(f"/api/queues/{queue}"))["messages"]


@on_rabbitmq
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_full_queue_on_rabbitmq_pauses_the_bridge(rabbitmq, protocol, tmp_path):
    out = rabbitmq.bridge("out", protocol, "there", f"small-{protocol}")
    with Broker(tmp_path, out) as broker:
        send_backlog(broker, 20)
        state = await_pause(broker)
        assert (state["moved"], state["dead_lettered"], depth(broker, "there")) == (5, 0, 15)
    back = rabbitmq.bridge("in", protocol, "back", f"small-{protocol}")
    with Broker(tmp_path, out + back) as broker:
        eventually(lambda now: now["back"]["moved"] >= 15, broker)
        assert bridges(broker)["there"]["dead_lettered"] == 0


@on_rabbitmq
def test_an_exchange_without_a_queue_pauses_the_bridge(rabbitmq, tmp_path):
    out = rabbitmq.bridge("out", "amqp", "there", remote="/exchanges/amq.direct/unbound")
    with Broker(tmp_path, out + '[[policy]]\nqueues = "there"\nmax_failures = 1') as broker:
        send_backlog(broker, 20)
        assert "released" in await_pause(broker)["last_error"]
        assert depth(broker, "there") == 20


@on_artemis
def test_a_full_disk_on_artemis_pauses_the_bridge(tmp_path):
    kind = Artemis(paging=True)
    # No disk has this much free space, so Artemis considers its disk full.
    kind.properties = {"diskScanPeriod": 100, "minDiskFree": 1 << 60}
    (tmp_path / "artemis").mkdir()
    artemis = RemoteBroker(kind, tmp_path / "artemis")
    try:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while "AMQ224128" not in (tmp_path / "artemis/log").read_text():
            assert time.monotonic() < deadline, "Artemis has not noticed that its disk is full"
            time.sleep(0.05)
        # The bridge uses STOMP, because over AMQP Artemis withholds credit instead of refusing
        # messages.
        with Broker(tmp_path, artemis.bridge("out", "stomp", "there", "sink")) as broker:
            send_backlog(broker, 20)
            state = await_pause(broker)
            assert "AMQ229119" in state["last_error"], state
            assert depth(broker, "there") == 20
    finally:
        artemis.kill()
