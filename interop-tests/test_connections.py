"""Tests of the three STOMP versions, and of heartbeats in both protocols."""

import time

import pytest

from harness.client import Disconnected, Refused

VERSIONS = pytest.mark.parametrize("version", ["1.0", "1.1", "1.2"])


@VERSIONS
def test_each_stomp_version_sends_receives_and_acknowledges(connect, amqp, version):
    stomp = connect("stomp", version=version)
    assert stomp.connected["version"] == version
    assert stomp.connected["server"].startswith("FerryMQ/")
    stomp.send("/queue/out", "to AMQP")
    amqp.subscribe("out").expect("to AMQP")
    amqp.send_each("in", "1", "2")
    stomp.subscribe("/queue/in", ack="client").expect_unacked("1", "2")[0].ack()
    stomp.close()
    amqp.subscribe("in").expect("2")


@pytest.mark.parametrize(
    ("version", "value"),
    [("1.0", "http://host:80/é"), ("1.1", " a:b\nc\\n "), ("1.2", " a:b\nc\\n\r ")],
)
def test_headers_are_escaped_as_each_version_says(connect, amqp, version, value):
    stomp = connect("stomp", version=version)
    stomp.send("/queue/out", "x", properties={"note": value})
    assert amqp.subscribe("out").take().properties == {"note": value}
    amqp.send("in", "x", properties={"note": value})
    assert stomp.subscribe("/queue/in", ack="client").take().headers["note"] == value


@VERSIONS
def test_a_property_cannot_forge_a_header(connect, amqp, version):
    amqp.send("a", "x", properties={"note": "a\nforged:yes", "b\nforged": "yes"})
    message = connect("stomp", version=version).subscribe("/queue/a", ack="client").take()
    assert "forged" not in message.headers
    assert (message.headers["note"], message.text) == ("a\nforged:yes", "x")


@pytest.mark.parametrize("version", ["1.1", "1.2"])
def test_a_nack_redelivers_in_stomp_1_1_and_1_2(connect, amqp, version):
    amqp.send("a", "x")
    subscription = connect("stomp", version=version).subscribe("/queue/a")
    subscription.receive().fail()
    assert subscription.take().redelivered


def test_frames_sent_just_before_the_socket_closes_are_processed(stomp, amqp):
    numbers = [str(number) for number in range(200)]
    for number in numbers:
        stomp.connection.send("/queue/a", number)
    stomp.drop()
    amqp.subscribe("a").expect_unacked(*numbers)


def test_the_broker_sends_the_heart_beats_that_a_client_asks_for(connect):
    stomp = connect("stomp", heartbeats=(0, 100), heart_beat_receive_scale=100)
    assert stomp.connected["heart-beat"].endswith(",0")
    stomp.wait(lambda: stomp.heartbeats >= 3, "heart-beats")


def test_only_a_client_that_misses_its_negotiated_heart_beats_is_dropped(connect, amqp):
    without_heartbeats = connect("stomp")
    with_heartbeats = connect("stomp", heartbeats=(500, 0))
    silent = connect("stomp", heartbeats=(1000, 0))
    amqp.send("a", "x")
    silent.subscribe("/queue/a").expect_unacked("x")
    silent.connection.heartbeat_terminate_event.set()

    with pytest.raises((Refused, Disconnected)):
        silent.wait(lambda: False, "the broker to give up")
    assert amqp.subscribe("a").take().redelivered
    without_heartbeats.round_trip()
    with_heartbeats.round_trip()


def test_the_broker_keeps_an_amqp_client_with_an_idle_time_out_alive(connect):
    amqp = connect("amqp", heartbeat=2)
    transport = amqp.connection.conn.transport
    frames, deadline = transport.frames_input, time.monotonic() + 2.5
    amqp.wait(lambda: time.monotonic() > deadline, "the time-out to pass")
    assert transport.frames_input > frames
    amqp.round_trip()


@pytest.mark.parametrize(
    "options",
    [
        {"sasl_enabled": False},
        {"allowed_mechs": "ANONYMOUS"},
        {"allowed_mechs": "PLAIN", "allow_insecure_mechs": True, "user": "a", "password": "b"},
        {"max_frame_size": 512},
    ],
    ids=["no SASL", "ANONYMOUS", "PLAIN", "the smallest frames"],
)
def test_an_amqp_connection_opens_with_each_sasl_and_frame_size_option(connect, stomp, options):
    text = "0123456789" * 1000
    stomp.send("/queue/a", text)
    connect("amqp", **options).subscribe("a").expect(text)
