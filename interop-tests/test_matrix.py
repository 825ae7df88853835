"""Tests the six JMS body types, properties and headers between every pair of stock clients."""

import json
import random
import uuid
from dataclasses import dataclass, field, replace

import pytest

from harness.broker import Broker
from harness.drivers import DRIVERS, JMS_DRIVERS, STOMP_DRIVERS, Drivers

# One pytest worker runs all of these tests, so that each driver starts only once.
pytestmark = pytest.mark.xdist_group("matrix")

TEXT = 'Färja ⛴ 🚢 "til" Åland\n'
BYTES = b"\x00\x01\xfe\xff\n\x00"
# This is the output of `ObjectOutputStream.writeObject("ticket")`: the magic number, the version,
# the string tag, the length and the text.
SERIALIZED = b"\xac\xed\x00\x05\x74\x00\x06ticket"
SERIALIZED_TYPE = "application/x-java-serialized-object"

# The entries use only the types that JSON values map to, so that every client can send them.
ENTRIES = {
    "name": ["string", "Zoë 🚢"],
    "count": ["int", 7],
    "big": ["long", 2**40],
    "ratio": ["double", 0.5],
    "rush": ["boolean", True],
}
PLAIN_ENTRIES = {name: value for name, (_, value) in ENTRIES.items()}

PROPERTIES = {
    "colour": ["string", "blå: 🌊"],
    "rush": ["boolean", True],
    "deck": ["byte", -3],
    "cabin": ["short", 300],
    "seats": ["int", 70000],
    "count": ["long", 3],
    "length": ["float", 1.5],
    "price": ["double", -0.25],
}
PROPERTY_TYPES = {name: kind for name, (kind, _) in PROPERTIES.items() if kind != "string"}
FIELDS = {
    "durable": True,
    "priority": 7,
    "subject": "order",
    "correlation_id": "c-17",
    "group_id": "g-1",
}
HEADERS = {
    "persistent": "true",
    "priority": "7",
    "type": "order",
    "correlation-id": "c-17",
    "JMSXGroupID": "g-1",
    "colour": "blå: 🌊",
    "rush": "true",
    "deck": "-3",
    "cabin": "300",
    "seats": "70000",
    "count": "3",
    "length": "1.5",
    "price": "-0.25",
}


@dataclass
class Body:
    """One JMS body, in the representation of each protocol."""

    kind: str
    jms_code: int  # This is the value of x-opt-jms-msg-type.
    section: str
    amqp: list
    stomp: bytes
    stomp_headers: dict = field(default_factory=dict)
    # This is set where Java sees something other than the AMQP value.
    java: list | None = None

    @property
    def content_type(self):
        """Returns the AMQP content type, which only a data section has."""
        return self.stomp_headers["content-type"] if self.section == "data" else None


def binary(content: bytes) -> Body:
    headers = {"content-type": "application/octet-stream"}
    return Body("bytes", 3, "data", ["binary", content.hex()], content, headers)


def structured(kind: str, jms_code: int, section: str, amqp: list, plain) -> Body:
    headers = {"content-type": "application/json", "body-type": kind}
    return Body(kind, jms_code, section, amqp, json.dumps(plain).encode(), headers)


EMPTY = Body("message", 0, "value", ["null", None], b"", {"body-type": "message"})
BODIES = [
    EMPTY,
    Body(
        "text",
        5,
        "value",
        ["string", TEXT],
        TEXT.encode(),
        {"content-type": "text/plain;charset=utf-8"},
    ),
    binary(BYTES),
    structured("map", 2, "value", ["map", ENTRIES], PLAIN_ENTRIES),
    structured("stream", 4, "sequence", ["list", [*ENTRIES.values()]], [*PLAIN_ENTRIES.values()]),
    Body(
        "object",
        1,
        "data",
        ["binary", SERIALIZED.hex()],
        SERIALIZED,
        {"content-type": SERIALIZED_TYPE, "body-type": "object"},
        java=["string", "ticket"],
    ),
]


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with Broker(tmp_path_factory.mktemp("matrix")) as broker:
        yield broker


@pytest.fixture(scope="module")
def drivers():
    drivers = Drivers()
    yield drivers
    drivers.close()


def address(client: str, queue: str) -> str:
    """Returns the queue's address in the form that is usual for this client."""
    return f"/queue/{queue}" if client in STOMP_DRIVERS else queue


def message_from(sender: str, body: Body, receiver: str, reply_to=None) -> dict:
    if sender in STOMP_DRIVERS:
        types = ",".join(f"{name}={kind}" for name, kind in PROPERTY_TYPES.items())
        headers = HEADERS | body.stomp_headers | {"property-types": types}
        if reply_to:
            headers["reply-to"] = reply_to
        return {"headers": headers, "body": body.stomp.hex()}
    message = FIELDS | {"properties": ["map", PROPERTIES], "reply_to": reply_to}
    if sender in JMS_DRIVERS:
        return message | {"kind": body.kind, "body": body.java or body.amqp}
    # Qpid JMS reads a plain AMQP map or list as an ObjectMessage, unless an annotation gives its
    # type.
    hint = {"x-opt-jms-msg-type": ["byte", body.jms_code]} if receiver == "qpid-jms" else {}
    return message | {
        "section": body.section,
        "body": body.amqp,
        "content_type": body.content_type,
        "annotations": ["map", hint],
    }


def as_javascript(pair):
    """Converts a typed value to what rhea reports, because JavaScript has one number type."""
    match pair:
        case ["byte" | "short" | "int" | "long" | "float" | "double", value]:
            return ["number", value]
        case ["list", items]:
            return ["list", [as_javascript(item) for item in items]]
        case ["map", entries]:
            return ["map", {key: as_javascript(item) for key, item in entries.items()}]
    return pair


def check_stomp(received: dict, body: Body, sender: str):
    headers, content = received["headers"], bytes.fromhex(received["body"])
    expected = HEADERS | body.stomp_headers
    assert {name: headers.get(name) for name in expected} == expected
    assert dict(pair.split("=") for pair in headers["property-types"].split(",")) == PROPERTY_TYPES
    assert headers.get("body-type", body.kind) == body.kind
    if body.kind in ("map", "stream") and sender not in STOMP_DRIVERS:
        # The broker generated this JSON, so its whitespace and key order are not compared.
        canonical = json.JSONEncoder(sort_keys=True).encode
        assert canonical(json.loads(content)) == canonical(json.loads(body.stomp))
    else:
        assert content == body.stomp
    if body.section == "data":
        assert headers["content-length"] == str(len(content))


def check_typed(received: dict, body: Body, sender: str, receiver: str):
    expected = FIELDS | {"body": body.amqp, "properties": ["map", PROPERTIES]}
    if receiver == "activemq" and body.kind in ("text", "bytes"):
        # OpenWire has no field for a content type, so it is a property if the sender gave one.
        given = received["properties"][1].pop("content-type", None)
        assert given in (None, ["string", body.stomp_headers["content-type"]])
        assert given or sender not in STOMP_DRIVERS
    if receiver in JMS_DRIVERS:
        expected |= {"kind": body.kind, "body": body.java or body.amqp}
    else:
        expected |= {"section": body.section}
        if body.content_type:
            expected["content_type"] = body.content_type
    if receiver == "rhea":
        expected |= {name: as_javascript(expected[name]) for name in ("body", "properties")}
    assert {name: received[name] for name in expected} == expected


def exchange(broker, drivers, sender: str, receiver: str, body: Body, reply_to=None) -> dict:
    queue = uuid.uuid4().hex
    message = message_from(sender, body, receiver, reply_to)
    drivers[sender].send(broker.port, address(sender, queue), message)
    received = drivers[receiver].receive(broker.port, address(receiver, queue))
    check(received, body, sender, receiver)
    return received


def as_activemq_sends(body: Body) -> Body:
    """ActiveMQ's client gives bytes no content type, and ends an object with a reset marker."""
    if body.kind == "object":
        return replace(body, amqp=["binary", body.amqp[1] + "79"], stomp=body.stomp + b"\x79")
    if body.kind == "bytes":
        return replace(body, stomp_headers={"content-type": None})
    return body


def check(received: dict, body: Body, sender: str, receiver: str):
    if sender == "activemq":
        body = as_activemq_sends(body)
    if receiver in STOMP_DRIVERS:
        check_stomp(received, body, sender)
    else:
        check_typed(received, body, sender, receiver)


@pytest.mark.parametrize("body", BODIES, ids=lambda body: body.kind)
@pytest.mark.parametrize("receiver", DRIVERS)
@pytest.mark.parametrize("sender", DRIVERS)
def test_a_message_keeps_its_body_properties_and_headers(broker, drivers, sender, receiver, body):
    exchange(broker, drivers, sender, receiver, body)


@pytest.mark.parametrize("responder", DRIVERS)
@pytest.mark.parametrize("requester", DRIVERS)
def test_a_reply_to_can_be_used_as_it_arrives(broker, drivers, requester, responder):
    replies = address(requester, uuid.uuid4().hex)
    request = exchange(broker, drivers, requester, responder, EMPTY, reply_to=replies)
    reply_to = request["headers"]["reply-to"] if "headers" in request else request["reply_to"]
    drivers[responder].send(broker.port, reply_to, message_from(responder, EMPTY, requester))
    check(drivers[requester].receive(broker.port, replies), EMPTY, responder, requester)


@pytest.mark.parametrize("client", DRIVERS)
def test_a_message_of_many_frames_crosses_in_both_directions(broker, drivers, client):
    # The body is larger than every client's frame size.
    body = binary(random.Random(1).randbytes(1_200_000))
    partner = "proton" if client in STOMP_DRIVERS else "stompit"
    exchange(broker, drivers, client, partner, body)
    exchange(broker, drivers, partner, client, body)
