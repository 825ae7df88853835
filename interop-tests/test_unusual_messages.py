"""Tests of AMQP messages that violate the standard."""

import shutil
import subprocess
from pathlib import Path

import pytest
from proton import symbol, ulong

from harness.amqp_client import ANNOTATIONS, APPLICATION_PROPERTIES, HEADER, VALUE, section
from harness.broker import BINARY
from harness.client import Refused

DURABLE = section(HEADER, [True])
# FerryMQ 0.1.0 wrote this export. Its queue "a" holds the messages of REPAIRED in order, and then
# one with the text "scheduled" and the annotation x-opt-delivery-cron.
EXPORT = Path(__file__).with_name("unusual_messages_0.1.0.jsonl")
REPAIRED = {
    "string key": section(ANNOTATIONS, {"x-opt-k": 1}),
    "numeric key": section(ANNOTATIONS, {ulong(7): 1}),
    "symbol name": section(APPLICATION_PROPERTIES, {symbol("k"): 1}),
}


def expect_repaired(subscription, *later: str):
    string_key, numeric_key, symbol_name, *_ = subscription.expect(*REPAIRED, *later)
    assert [(type(key), key) for key in string_key.annotations] == [(symbol, "x-opt-k")]
    assert numeric_key.annotations == {}
    assert [(type(name), name) for name in symbol_name.properties] == [(str, "k")]


@pytest.mark.parametrize("crash", [False, True], ids=["live", "from the journal"])
def test_keys_of_the_wrong_type_are_repaired(broker, connect, crash):
    producer = connect("amqp")
    for text, keys in REPAIRED.items():
        producer.send_message("a", DURABLE + keys + section(VALUE, text))
    if crash:
        broker.crash()
    expect_repaired(connect("amqp").subscribe("a"))


def test_what_an_earlier_release_accepted_is_imported_and_delivered(broker, connect):
    broker.stop()
    shutil.rmtree(broker.data)
    subprocess.run([BINARY, "store", "import", EXPORT, "--data-dir", broker.data], check=True)
    broker.start()
    expect_repaired(connect("amqp").subscribe("a"), "scheduled")


def test_sections_with_symbolic_descriptors_are_readable(amqp):
    properties = b"\x00\xa3\x14amqp:properties:list\xc0\x05\x01\xa1\x02id"
    amqp.send_message("a", properties + b"\x00\xa3\x11amqp:amqp-value:*\xa1\x01m")
    message = amqp.subscribe("a").take()
    assert (message.amqp.id, message.text) == ("id", "m")


def test_a_symbol_that_is_not_ascii_is_rejected(amqp):
    as_string, as_symbol = b"\xa1\x02\xc3\xa9", b"\xa3\x02\xc3\xa9"
    for encoded in [
        section(ANNOTATIONS, {"é": 1}),
        section(ANNOTATIONS, {symbol("k"): "é"}).replace(as_string, as_symbol),
        section(APPLICATION_PROPERTIES, {"k": "é"}).replace(as_string, as_symbol),
        section(VALUE, [["é"]]).replace(as_string, as_symbol),
    ]:
        with pytest.raises(Refused, match="not ASCII"):
            amqp.send_message("a", encoded)


def test_a_transfer_of_no_bytes_is_rejected(amqp):
    with pytest.raises(Refused, match="the message is empty") as refusal:
        amqp.send_message("a", b"")
    assert refusal.value.condition == "amqp:decode-error"
    amqp.subscribe("a").expect_nothing()
