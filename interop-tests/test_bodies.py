"""Tests of body translation between STOMP and AMQP, beyond the cases in test_matrix.py."""

import json
import math
import uuid

import pytest
from proton import (
    UNDESCRIBED,
    Array,
    Data,
    Described,
    Message,
    byte,
    char,
    decimal32,
    decimal64,
    decimal128,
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

from harness.amqp_client import (
    ANNOTATIONS,
    APPLICATION_PROPERTIES,
    DATA,
    DELIVERY_ANNOTATIONS,
    FOOTER,
    HEADER,
    PROPERTIES,
    SEQUENCE,
    VALUE,
    section,
    typed,
)
from harness.client import Refused

SERIALIZED_TYPE = "application/x-java-serialized-object"
UUID = uuid.UUID("00112233-4455-6677-8899-aabbccddeeff")
# These are the values of the x-opt-jms-msg-type annotation.
MESSAGE, OBJECT, MAP, BYTES, STREAM, TEXT = range(6)
LENGTH = {"content-length": 0}  # stomp.py replaces the 0 with the actual length.


def content_type(name: str) -> bytes:
    return section(PROPERTIES, [None] * 6 + [symbol(name)])


def jms_type(code: int) -> bytes:
    return section(ANNOTATIONS, {symbol("x-opt-jms-msg-type"): byte(code)})


@pytest.fixture
def to_amqp(stomp, amqp):
    """Sends a STOMP frame and returns what an AMQP consumer gets."""

    def to_amqp(body, headers):
        stomp.send_frame("/queue/a", body, headers)
        return amqp.subscribe("a").take()

    return to_amqp


@pytest.fixture
def to_stomp(stomp, amqp):
    """Sends an AMQP message and returns what a STOMP consumer gets."""

    def to_stomp(message, **subscribe_headers):
        amqp.send_message("b", message)
        return stomp.subscribe("/queue/b", headers=subscribe_headers).take()

    return to_stomp


@pytest.mark.parametrize(
    ("headers", "body", "kind", "arrives"),
    [
        # The body-type header has the highest precedence.
        ({"body-type": "message"}, b"", MESSAGE, (VALUE, None)),
        ({"body-type": "text", "amq-msg-type": "bytes"} | LENGTH, b"a", TEXT, (VALUE, "a")),
        ({"body-type": "bytes", "content-type": "text/plain"}, b"a", BYTES, (DATA, b"a")),
        ({"body-type": "text", "transformation": "jms-map-json"}, b"{}", TEXT, (VALUE, "{}")),
        ({"body-type": "map"}, b"{}", MAP, (VALUE, {})),
        ({"body-type": "stream"}, b'["a"]', STREAM, (SEQUENCE, ["a"])),
        ({"body-type": "object", "content-type": SERIALIZED_TYPE}, b"?", OBJECT, (DATA, b"?")),
        # The transformation header is next, followed by amq-msg-type.
        ({"transformation": "jms-map-json", "amq-msg-type": "text"}, b"{}", MAP, (VALUE, {})),
        ({"amq-msg-type": "text", "content-type": "image/png"} | LENGTH, b"a", TEXT, (VALUE, "a")),
        ({"amq-msg-type": "bytes", "content-type": "text/plain"}, b"a", BYTES, (DATA, b"a")),
        # The content-type header is next, followed by content-length.
        ({"content-type": "text/csv"} | LENGTH, b"a", TEXT, (VALUE, "a")),
        ({"content-type": "text/plain; charset=UTF-8"} | LENGTH, b"a", TEXT, (VALUE, "a")),
        ({"content-type": "application/json"} | LENGTH, b"{}", TEXT, (VALUE, "{}")),
        ({"content-type": "application/atom+xml"} | LENGTH, b"<a/>", TEXT, (VALUE, "<a/>")),
        ({"content-type": "image/png"}, b"a", BYTES, (DATA, b"a")),
        (LENGTH, b"a", BYTES, (DATA, b"a")),
        ({}, b"a", TEXT, (VALUE, "a")),
        ({}, b"", TEXT, (VALUE, "")),
        # The broker never guesses a type from the body, but a body that is not UTF-8 cannot be
        # Text.
        (LENGTH, b'{"a":1}', BYTES, (DATA, b'{"a":1}')),
        ({}, b'{"a":1}', TEXT, (VALUE, '{"a":1}')),
        ({}, b"\xff", BYTES, (DATA, b"\xff")),
        ({"content-type": "text/plain"}, b"\xff", BYTES, (DATA, b"\xff")),
        ({"amq-msg-type": "text"}, b"\xff", BYTES, (DATA, b"\xff")),
    ],
    ids=str,
)
def test_a_send_takes_its_type_from_the_first_rule_that_applies(
    to_amqp, headers, body, kind, arrives
):
    message = to_amqp(body, headers)
    assert message.body == arrives
    assert typed(message.annotations["x-opt-jms-msg-type"]) == typed(byte(kind))


@pytest.mark.parametrize(
    ("body_type", "body"),
    [("map", "[1]"), ("map", '{"a":'), ("map", ""), ("stream", "{}"), ("stream", "1"), ("x", "")],
)
def test_a_body_that_does_not_fit_its_type_is_refused(stomp, amqp, body_type, body):
    with pytest.raises(Refused, match=f"{body_type}|JSON"):
        stomp.send_frame("/queue/a", body, {"body-type": body_type})
    amqp.subscribe("a").expect_nothing()


def test_json_numbers_become_the_narrowest_of_int_long_and_double(to_amqp):
    body = "[0, 2147483647, -2147483648, 2147483648, -2147483649, 9223372036854775807, 0.5, -1e-3]"
    ints = [int32(0), int32(2**31 - 1), int32(-(2**31))]
    expected = [*ints, 2**31, -(2**31) - 1, 2**63 - 1, 0.5, -0.001]
    assert typed(to_amqp(body, {"body-type": "stream"}).body[1]) == typed(expected)


def test_nested_json_becomes_nested_amqp(to_amqp):
    body = r'{"none": null, "list": [true, {"text": "\u00e9\n\ud83d\udea2"}], "empty": {}}'
    expected = {"none": None, "list": [True, {"text": "é\n🚢"}], "empty": {}}
    assert typed(to_amqp(body, {"body-type": "map"}).body[1]) == typed(expected)


def test_amqp_types_that_json_lacks_have_a_plain_form(to_stomp):
    forms = {
        "binary": (b"\x00\xfb\xff\x01", "APv/AQ=="),
        "timestamp": (timestamp(1_700_000_000_123), 1_700_000_000_123),
        "uuid": (UUID, "00112233-4455-6677-8899-aabbccddeeff"),
        "nan": (math.nan, "NaN"),
        "infinity": (math.inf, "Infinity"),
        "negative infinity": (float32(-math.inf), "-Infinity"),
        "ulong": (ulong(2**64 - 1), 2**64 - 1),
        "symbol": (symbol("s"), "s"),
        "char": (char("é"), "é"),
        "array": (Array(UNDESCRIBED, Data.INT, 1, 2), [1, 2]),
        "nested": ({"a": [None, '"\\\x01']}, {"a": [None, '"\\\x01']}),
    }
    message = to_stomp(Message({name: value for name, (value, _) in forms.items()}))
    assert typed(json.loads(message.body)) == typed({name: j for name, (_, j) in forms.items()})


@pytest.mark.parametrize(
    ("sections", "body", "headers"),
    [
        (section(PROPERTIES, []), b"", {"body-type": "message"}),
        (section(VALUE, None), b"", {"body-type": "message"}),
        (section(VALUE, "é"), "é".encode(), {"content-type": "text/plain;charset=utf-8"}),
        (content_type("text/csv") + section(VALUE, "a"), b"a", {"content-type": "text/csv"}),
        (section(VALUE, "a\0b"), b"a\0b", {"content-length": "3"}),
        (section(DATA, b"\0a"), b"\0a", {"content-length": "2"}),
        (section(DATA, b"a") + section(DATA, b"b"), b"ab", {"content-length": "2"}),
        (section(VALUE, b"\0a"), b"\0a", {"content-length": "2"}),
        (section(VALUE, ["a"]), b'["a"]', {"body-type": "stream"}),
        (section(SEQUENCE, [1]) + section(SEQUENCE, [2]), b"[1,2]", {"body-type": "stream"}),
        (section(VALUE, 42), b"42", {"body-type": "object", "content-type": "application/json"}),
        (jms_type(OBJECT) + section(VALUE, "a"), b'"a"', {"body-type": "object"}),
        (
            content_type(SERIALIZED_TYPE) + section(DATA, b"not even Java"),
            b"not even Java",
            {"body-type": "object", "content-type": SERIALIZED_TYPE},
        ),
    ],
    ids=[
        "no body",
        "null",
        "string",
        "string with a content type",
        "string with a NUL",
        "data",
        "two data sections",
        "binary value",
        "list value",
        "two sequences",
        "another value",
        "a string as an Object",
        "an opaque serialized object",
    ],
)
def test_every_amqp_body_reaches_stomp(to_stomp, sections, body, headers):
    message = to_stomp(sections)
    assert message.body == body
    assert {name: message.headers.get(name) for name in headers} == headers


@pytest.mark.parametrize(
    ("before", "body", "kind"),
    [
        (b"", (VALUE, None), MESSAGE),
        (b"", (VALUE, "text"), TEXT),
        (b"", (VALUE, ""), TEXT),
        (content_type("application/x-custom"), (VALUE, "text"), TEXT),
        (b"", (DATA, b"looks like text"), BYTES),
        (b"", (DATA, b""), BYTES),
        (jms_type(BYTES) + content_type("text/plain"), (DATA, b"bytes all the same"), BYTES),
        (b"", (VALUE, {"a": "b"}), MAP),
        (b"", (SEQUENCE, ["a", True]), STREAM),
        (content_type(SERIALIZED_TYPE), (DATA, b"\xac\xed\x00\x05\x70"), OBJECT),
        (b"", (VALUE, 0.5), OBJECT),
    ],
    ids=str,
)
def test_a_relay_that_copies_headers_keeps_the_type(to_stomp, stomp, amqp, before, body, kind):
    stomp.relay(to_stomp(before + section(*body)), "/queue/relayed")
    message = amqp.subscribe("relayed").take()
    assert (message.annotations["x-opt-jms-msg-type"], message.body) == (kind, body)


EVERY_TYPE = {
    "null": None,
    "boolean": True,
    "signed": [byte(-1), short(-2), int32(-3), -(2**63)],
    "unsigned": [ubyte(1), ushort(2), uint(3), ulong(2**64 - 1)],
    "floats": [float32(1.5), 0.1, 2.0, math.inf],
    "decimals": [decimal32(1), decimal64(2), decimal128(bytes(range(16)))],
    "text": [char("⛴"), "NaN", symbol("symbol")],
    "timestamp": timestamp(-1),
    "uuid": UUID,
    "binary": b"\x00\xff",
    "array": Array(UNDESCRIBED, Data.SHORT, short(1), short(2)),
    "described": Described(symbol("example:thing"), ["a"]),
    "keys that are not strings": {int32(1): "one", UUID: {}},
}


@pytest.mark.parametrize(
    "body",
    [(VALUE, EVERY_TYPE), (SEQUENCE, [*EVERY_TYPE.values()]), (VALUE, ushort(7))],
    ids=["map", "stream", "object"],
)
def test_typed_json_keeps_every_amqp_type_through_stomp(to_stomp, stomp, amqp, body):
    message = to_stomp(section(*body), **{"body-format": "typed-json"})
    assert message.headers["body-format"] == "typed-json"
    json.loads(message.body)
    stomp.relay(message, "/queue/relayed")
    code, value = amqp.subscribe("relayed").take().body
    assert (code, typed(value)) == (body[0], typed(body[1]))


@pytest.mark.parametrize("crash", [False, True], ids=["live", "from the journal"])
def test_amqp_to_amqp_the_bare_message_and_footer_arrive_byte_for_byte(broker, connect, crash):
    # The message uses wide encodings and a symbolic descriptor, which re-encoding would change.
    wide_text = b"\xb1\x00\x00\x00\x02hi"
    bare = (
        section(PROPERTIES, [UUID, None, "elsewhere", None, None, None, None])
        + section(APPLICATION_PROPERTIES, {"b": ubyte(1), "a": symbol("s")})
        + b"\x00\xa3\x11amqp:amqp-value:*"
        + wide_text
        + section(FOOTER, {symbol("x-checksum"): b"\x01\x02"})
    )
    outer = (
        section(HEADER, [True])
        + section(DELIVERY_ANNOTATIONS, {symbol("x-opt-this-hop"): 1})
        + section(ANNOTATIONS, {symbol("x-opt-trace"): "t-1"})
    )
    connect("amqp").send_message("a", outer + bare)
    if crash:
        broker.crash()
    message = connect("amqp").subscribe("a").take()
    assert message.encoded.endswith(bare)
    assert message.annotations["x-opt-trace"] == "t-1"
    assert message.sections(DELIVERY_ANNOTATIONS) == []


def test_amqp_to_amqp_no_section_is_added_to_the_bare_message(amqp):
    amqp.send_message("a", section(DATA, b"alone"))
    message = amqp.subscribe("a").take()
    assert message.sections(PROPERTIES, APPLICATION_PROPERTIES, DATA) == [(DATA, b"alone")]


def test_stomp_to_stomp_the_body_and_headers_arrive_unchanged(stomp):
    body = b'{ "spaced" :\t1.50 }\n'
    headers = {
        "body-type": "map",
        "content-type": "application/JSON; v=2",
        "padded": "  x ",
        "Padded": "",
        "escaped": "a:b\nc\\d\re",
        "count": "007",
        "property-types": "count=long",
        "reply-to": "queue://replies",
    }
    stomp.send_frame("/queue/a", body, headers)
    message = stomp.subscribe("/queue/a").take()
    assert message.body == body
    assert {name: message.headers.get(name) for name in headers} == headers
    assert "receipt" not in message.headers


CLASSIC_MAP = {"map": {"entry": [{"string": ["k", "v"]}, {"string": "n", "int": 7}]}}
CLASSIC_XML = (
    "<map><entry><string>k</string><string>v</string></entry>"
    "<entry><string>n</string><int>7</int></entry></map>"
)


@pytest.mark.parametrize("length", [{}, LENGTH], ids=["", "with content-length"])
@pytest.mark.parametrize(
    ("transformation", "body"),
    [
        ("jms-map-json", json.dumps(CLASSIC_MAP)),
        ("jms-map-json", '{"k": "v", "n": 7}'),
        ("jms-map-xml", CLASSIC_XML),
    ],
    ids=["ActiveMQ's JSON", "plain JSON", "XML"],
)
def test_a_transformation_on_a_send_makes_a_map(stomp, amqp, transformation, body, length):
    amqp_side, stomp_side = amqp.subscribe("/topic/t"), stomp.subscribe("/topic/t")
    stomp.send_frame("/topic/t", body, {"transformation": transformation} | length)
    assert typed(amqp_side.take().body[1]) == typed({"k": "v", "n": int32(7)})
    assert stomp_side.take().text == body


@pytest.mark.parametrize("asked", ["jms-map-json", "jms-json"])
def test_a_subscriber_can_ask_for_activemqs_json_map(to_stomp, asked):
    message = to_stomp(Message({"k": "v", "n": int32(7)}), transformation=asked)
    assert json.loads(message.body) == CLASSIC_MAP
    assert message.headers["transformation"] == "jms-map-json"


@pytest.mark.parametrize("asked", ["jms-map-xml", "jms-xml"])
def test_a_subscriber_can_ask_for_activemqs_xml_map(to_stomp, asked):
    message = to_stomp(Message({"k": "v", "n": int32(7)}), transformation=asked)
    assert "".join(message.text.split()) == CLASSIC_XML
    assert message.headers["transformation"] == "jms-map-xml"


def test_a_map_transformation_leaves_text_alone(to_stomp):
    assert to_stomp(Message("plain"), transformation="jms-map-json").text == "plain"
