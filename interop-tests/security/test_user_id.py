"""Tests that `JMSXUserID` is either the sender's login or absent."""

import pytest
from proton import Message

from harness.client import Refused
from harness.secured import connect_frame, dial, ferrymq, frame, read_frame, send_and_read

PADDED = ["JMSXUserID", "JMSXUserID ", "\tJMSXUserID", "\ufeffJMSXUserID"]


@pytest.fixture
def ann(broker):
    return broker.add("ann", "--send > --consume >")


def sender_of(message) -> str | None:
    if hasattr(message, "amqp"):
        return bytes(message.amqp.user_id or b"").decode() or None
    return message.headers.get("JMSXUserID")


def forged():
    return pytest.raises(Refused, match=r'"ann" may not send as "root".*trusted permission')


@pytest.mark.parametrize("claim", [{}, {"JMSXUserID": "root"}], ids=["unclaimed", "forged"])
def test_a_stomp_message_carries_the_senders_login(connect, kind, ann, claim):
    connect("stomp", config=ann).send("a", "text", properties=claim)
    consumer = connect(kind, config=ann)
    consumer.subscribe("a", selector="JMSXUserID = 'root'").expect_nothing()
    [message] = consumer.subscribe("a", selector="JMSXUserID = 'ann'").expect("text")
    assert sender_of(message) == "ann"
    assert "root" not in str(message.properties)


def test_a_repeated_user_id_header_is_dropped(broker, ann):
    with dial(broker.port) as stream:
        send_and_read(
            stream, connect_frame(ann) + frame("SUBSCRIBE", {"destination": "a", "id": "0"})
        )
        message = send_and_read(
            stream, b"SEND\nJMSXUserID:ann\ndestination:a\nJMSXUserID:root\n\n\0"
        )
    assert "JMSXUserID:ann\n" in message
    assert "root" not in message


def test_an_amqp_message_may_name_its_sender_or_nobody(connect, kind, ann):
    producer = connect("amqp", config=ann)
    with forged() as refusal:
        producer.send("a", "forged", user_id=b"root")
    assert refusal.value.condition == "amqp:unauthorized-access"
    producer.send("a", "named", user_id=b"ann")
    producer.send("a", "nameless")
    messages = connect(kind, config=ann).subscribe("a").expect("named", "nameless")
    assert [sender_of(message) for message in messages] == ["ann", None]


def test_a_user_id_that_is_not_utf_8_is_refused(connect, ann):
    with pytest.raises(Refused, match="may not send as"):
        connect("amqp", config=ann).send("a", "forged", user_id=b"root\xff")


def test_a_property_cannot_stand_in_for_the_header(connect, ann):
    for name in PADDED:
        with forged():
            connect("amqp", config=ann).send("a", "forged", properties={name: "root"})
    for name in "property.JMSXUserID", *PADDED[1:]:
        with forged():
            connect("stomp", config=ann).send("a", "forged", properties={name: "root"})


@pytest.mark.parametrize("version", ["1.0", "1.2"])
def test_a_property_cannot_inject_a_user_id_header(broker, connect, ann, version):
    properties = {"a": "\nJMSXUserID:root", "b\nJMSXUserID": "root", "JMSXUserID:root": ""}
    connect("amqp", config=ann).send_message("a", Message("text", properties=properties))
    with dial(broker.port) as stream:
        send_and_read(stream, connect_frame(ann, **{"accept-version": version}))
        stream.sendall(frame("SUBSCRIBE", {"destination": "a", "id": "0"}))
        message = read_frame(stream)
    assert message.startswith("MESSAGE")
    assert "\nJMSXUserID:" not in message


def test_only_a_trusted_user_may_send_with_another_user_id(broker, connect, root):
    bridge = broker.add("bridge", "--trusted --send a")
    with pytest.raises(Refused, match="trusted permission"):
        connect("amqp", config=root).send("a", "forged", user_id=b"ann")
    connect("amqp", config=bridge).send("a", "1", user_id=b"ann")
    connect("stomp", config=bridge).send("a", "2", properties={"JMSXUserID": "bob"})
    connect("stomp", config=bridge).send("a", "3")
    messages = connect("stomp", config=root).subscribe("a").expect("1", "2", "3")
    assert [sender_of(message) for message in messages] == ["ann", "bob", "bridge"]


@pytest.mark.settings("[limits]\nmemory = '256 KiB'")
@pytest.mark.parametrize("persistent", [True, False])
def test_the_user_id_survives_paging(connect, kind, ann, persistent):
    producer, bodies = connect("stomp", config=ann), ["x" * 20_000] * 60 + ["y" * 2_000_000]
    producer.send_each("a", *bodies, persistent=persistent, properties={"JMSXUserID": "root"})
    subscription = connect(kind, config=ann).subscribe("a")
    assert {sender_of(subscription.take()) for _ in bodies} == {"ann"}


def test_the_user_id_survives_a_crash_dead_lettering_and_an_export(
    broker, connect, kind, ann, root
):
    connect("stomp", config=ann).send("a", "text", properties={"JMSXUserID": "root"})
    owner = connect(kind, config=ann)
    owner.subscribe("t::q").close()
    broker.crash()
    message = connect(kind, config=root).subscribe("a").receive()
    assert sender_of(message) == "ann"
    message.reject()
    broker.stop()

    old, archive = broker.data.rename(broker.data.with_name("old")), broker.data.with_name("all")
    for verb, directory in ("export", old), ("import", broker.data):
        status, printed = ferrymq("store", verb, "--data-dir", directory, archive)
        assert status == 0, printed
    (old / "users.toml").rename(broker.users_file)
    broker.start()
    [dead_letter] = connect(kind, config=root).subscribe("DLQ.a").expect("text")
    assert sender_of(dead_letter) == "ann"
    with pytest.raises(Refused, match="another user's"):
        connect(kind, config=broker.add("bob", "--consume >")).subscribe("t::q")
