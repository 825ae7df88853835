"""Tests of the translation of JMS headers, ids and properties between STOMP and AMQP."""

import uuid

import pytest
from proton import (
    Message,
    byte,
    char,
    float32,
    int32,
    short,
    symbol,
    timestamp,
    ubyte,
    uint,
    ulong,
    ushort,
)

from harness.amqp_client import DATA, HEADER, PROPERTIES, section, typed
from harness.client import Refused, now_ms

UUID = uuid.UUID("00112233-4455-6677-8899-aabbccddeeff")
CREATED, EXPIRES = 1_700_000_000_123, 4_000_000_000_456
HEADERS = {
    "persistent": "true",
    "priority": "8",
    "expires": str(EXPIRES),
    "timestamp": str(CREATED),
    "type": "order",
    "correlation-id": "c-17",
    "reply-to": "/queue/replies",
    "JMSXGroupID": "g-1",
    "JMSXGroupSeq": "5",
    "JMSXUserID": "zoë",
    "content-type": "application/x-tar",
    "content-encoding": "gzip",
}
# These are the fields of the AMQP properties section, in the order of the specification.
FIELDS = {
    "message-id": "m-1",
    "user-id": "zoë".encode(),
    "to": "a",
    "subject": "order",
    "reply-to": "/queue/replies",
    "correlation-id": "c-17",
    "content-type": symbol("application/x-tar"),
    "content-encoding": symbol("gzip"),
    "absolute-expiry-time": timestamp(EXPIRES),
    "creation-time": timestamp(CREATED),
    "group-id": "g-1",
    "group-sequence": uint(5),
}


def test_stomp_headers_become_amqp_fields(stomp, amqp):
    stomp.send_frame("/queue/a", b"x", HEADERS)
    message = amqp.subscribe("a").take()
    [(_, values)] = message.sections(PROPERTIES)
    chosen_by_the_broker = {"message-id": None, "to": None}
    fields = dict(zip(FIELDS, values, strict=False))
    assert typed(fields | chosen_by_the_broker) == typed(FIELDS | chosen_by_the_broker)
    assert (message.amqp.durable, message.priority, message.delivery_count) == (True, 8, 1)
    assert message.properties == {}


def test_amqp_fields_become_stomp_headers(stomp, amqp):
    header = section(HEADER, [True, ubyte(8)])
    amqp.send_message("a", header + section(PROPERTIES, [*FIELDS.values()]) + section(DATA, b"x"))
    message = stomp.subscribe("/queue/a").take()
    assert {name: message.headers.get(name) for name in HEADERS} == HEADERS
    assert message.headers["amqp-message-id"] == "m-1"
    assert (message.headers["redelivered"], message.delivery_count) == ("false", 1)


def test_a_bare_stomp_send_is_persistent_with_normal_priority_and_the_time_now(stomp, amqp):
    before = now_ms()
    stomp.send_frame("/queue/a", "x")
    message = amqp.subscribe("a").take()
    assert (message.amqp.durable, message.priority, message.expires) == (True, 4, 0)
    assert before - 1 <= round(message.amqp.creation_time * 1000) <= now_ms() + 1


def test_a_stomp_send_can_be_non_persistent(stomp, amqp):
    stomp.send("/queue/a", "x", persistent=False)
    assert amqp.subscribe("a").take().amqp.durable is False


def test_a_bare_amqp_message_is_non_persistent_with_normal_priority(stomp, amqp):
    amqp.send_message("a", section(DATA, b"x"))
    message = stomp.subscribe("/queue/a").take()
    assert message.headers.get("persistent", "false") == "false"
    assert (message.priority, message.expires) == (4, 0)
    assert "amqp-message-id" not in message.headers


def test_stomp_message_ids_are_unique_though_senders_repeat_theirs(broker, connect):
    ids = []
    for _ in range(2):
        connect("amqp").send_each("a", "1", "2", id="same")
        connect("stomp").send_each("/queue/a", "3", "4", properties={"message-id": "same"})
        messages = connect("stomp").subscribe("/queue/a").expect("1", "2", "3", "4")
        ids += [message.headers["message-id"] for message in messages]
        broker.crash()
    assert len(set(ids)) == 8


IDS = [
    ("plain", "plain"),
    ("ID:jms-1:2", "ID:jms-1:2"),
    (UUID, "ID:AMQP_UUID:00112233-4455-6677-8899-aabbccddeeff"),
    (2**64 - 1, "ID:AMQP_ULONG:18446744073709551615"),
    (b"\x00\xab\xff", "ID:AMQP_BINARY:00ABFF"),
    ("ID:AMQP_ULONG:7", "ID:AMQP_STRING:ID:AMQP_ULONG:7"),
]


@pytest.mark.parametrize(("amqp_id", "text"), IDS, ids=[text for _, text in IDS])
def test_an_id_regains_its_type_whichever_header_a_responder_copies(stomp, amqp, amqp_id, text):
    amqp.send("requests", "?", id=amqp_id, correlation_id=amqp_id, reply_to="replies")
    request = stomp.subscribe("/queue/requests").take()
    assert request.headers["amqp-message-id"] == request.correlation_id == text
    replies = amqp.subscribe("replies")
    for copied in "message-id", "amqp-message-id", "correlation-id":
        stomp.send(request.reply_to, copied, correlation_id=request.headers[copied])
        assert typed(replies.take().correlation_id) == typed(amqp_id), copied


def test_a_stomp_requester_gets_its_correlation_id_back_from_amqp(stomp, amqp):
    stomp.send("/queue/requests", "?", correlation_id="17", reply_to="/queue/replies")
    request = amqp.subscribe("requests").take()
    assert request.correlation_id == "17"
    amqp.send(request.reply_to, "!", correlation_id=request.correlation_id)
    assert stomp.subscribe("/queue/replies").take().correlation_id == "17"


def test_other_stomp_headers_are_string_properties(stomp, amqp):
    properties = {"count": "3", "rush": "true", "empty": "", "x-note": " a:b\nc\\ é "}
    stomp.send("/queue/a", "x", properties=properties)
    assert typed(amqp.subscribe("a").take().properties) == typed(properties)


# Each entry is a value of one property type and its text in a STOMP header.
TYPED = {
    "boolean": (False, "false"),
    "byte": (byte(-128), "-128"),
    "short": (short(-300), "-300"),
    "int": (int32(70000), "70000"),
    "long": (-(2**63), "-9223372036854775808"),
    "ubyte": (ubyte(255), "255"),
    "ushort": (ushort(65535), "65535"),
    "uint": (uint(2**32 - 1), "4294967295"),
    "ulong": (ulong(2**64 - 1), "18446744073709551615"),
    "float": (float32(1.5), "1.5"),
    "double": (0.1, "0.1"),
    "char": (char("é"), "é"),
    "symbol": (symbol("s"), "s"),
    "timestamp": (timestamp(CREATED), str(CREATED)),
    "uuid": (UUID, str(UUID)),
    "binary": (b"\x00\xfb\xff\x01", "APv/AQ=="),
}
VALUES = {f"my-{kind}": value for kind, (value, _) in TYPED.items()}
TEXTS = {f"my-{kind}": text for kind, (_, text) in TYPED.items()}
TYPES = {f"my-{kind}": kind for kind in TYPED}


def test_typed_properties_reach_stomp_as_text_with_their_types(stomp, amqp):
    amqp.send("a", "x", properties=VALUES | {"colour": "blue"})
    message = stomp.subscribe("/queue/a").take()
    assert {name: message.headers.get(name) for name in TEXTS} == TEXTS
    assert message.headers["colour"] == "blue"
    assert message.property_types == TYPES


def test_a_send_can_declare_the_types_of_its_properties(stomp, amqp):
    declared = ",".join(f"{name}={kind}" for name, kind in TYPES.items())
    stomp.send("/queue/a", "x", properties=TEXTS | {"property-types": declared})
    assert typed(amqp.subscribe("a").take().properties) == typed(VALUES)


@pytest.mark.parametrize(
    ("declared", "text"), [("n=long", "three"), ("n=byte", "128"), ("n=integer", "3")]
)
def test_a_property_that_does_not_fit_its_declared_type_is_refused(stomp, amqp, declared, text):
    with pytest.raises(Refused, match=declared.removeprefix("n=")):
        stomp.send("/queue/a", "x", properties={"n": text, "property-types": declared})
    amqp.subscribe("a").expect_nothing()


FRAME_HEADERS = ["destination", "message-id", "subscription", "ack", "content-length", "receipt"]
JMS_HEADERS = ["priority", "type", "expires", "body-type", "property-types", "transaction"]


def test_a_property_named_like_a_frame_header_gets_a_prefix(stomp, amqp):
    names = FRAME_HEADERS + JMS_HEADERS
    amqp.send("a", "x", properties=dict.fromkeys(names, "mine"))
    headers = stomp.subscribe("/queue/a").take().headers
    assert [name for name in names if headers.get(f"property.{name}") != "mine"] == []
    assert [name for name in names if headers.get(name) == "mine"] == []
    assert (headers["destination"], headers["priority"]) == ("/queue/a", "4")


def test_the_property_prefix_is_removed_for_amqp_consumers(stomp, amqp):
    stomp.send("/queue/a", "x", properties={"property.priority": "urgent"})
    message = amqp.subscribe("a").take()
    assert (message.properties, message.priority) == ({"priority": "urgent"}, 4)


def test_a_relay_that_copies_headers_changes_nothing(stomp, amqp):
    properties = VALUES | {
        "colour": "a:b\nc",
        "nothing": None,
        "priority": int32(1),
        "destination": "Åland",
        "property.type": "already has the prefix",
        "odd,name=": 1,
    }
    fields = {"subject": "order", "correlation_id": UUID, "priority": 7, "group_id": "g-1"}
    amqp.send_message("a", Message("x", id=7, durable=True, properties=properties, **fields))
    stomp.relay(stomp.subscribe("/queue/a").take(), "/queue/relayed")
    message = amqp.subscribe("relayed").take()
    assert typed(message.properties) == typed(properties)
    assert {name: getattr(message.amqp, name) for name in fields} == fields
    assert (message.amqp.id, message.amqp.durable, message.text) == (7, True, "x")


def test_a_relay_keeps_a_non_persistent_message_non_persistent(stomp, amqp):
    amqp.send("a", "x", persistent=False)
    stomp.relay(stomp.subscribe("/queue/a").take(), "/queue/relayed")
    assert amqp.subscribe("relayed").take().amqp.durable is False
