"""Tests of the settings that clients can observe: listener dialects, policies and limits."""

import pytest

from harness.amqp_client import DATA, VALUE
from harness.client import Refused, now_ms, sleep_until

HOUR = 3_600_000


def dialect(name: str):
    """Configures listener 0 with the default behaviour and listener 1 with the dialect."""
    listener = '[[listener]]\naddress = "127.0.0.1:0"\n'
    return pytest.mark.settings(f'{listener}{listener}dialect = "{name}"')


@dialect("rabbitmq")
def test_the_rabbitmq_dialect_subscribes_a_client_to_its_reply_to(connect, amqp):
    plain, rabbit = connect("stomp"), connect("stomp", listener=1)
    requests = amqp.subscribe("requests")
    for requester in plain, rabbit:
        requester.send("/queue/requests", "?", reply_to="/temp-queue/r")
        amqp.send(requests.take().reply_to, "!")
    rabbit.subscription("/temp-queue/r").expect_unacked("!")
    plain.subscription("/temp-queue/r").expect_nothing()


@dialect("artemis")
def test_the_artemis_dialect_reads_bare_stomp_names_as_topics(connect):
    artemis, amqp = connect("stomp", listener=1), connect("amqp", listener=1)
    subscriptions = [artemis.subscribe("a"), amqp.subscribe("/topic/a")]
    artemis.send("a", "topic")
    artemis.send("a", "anycast", properties={"destination-type": "ANYCAST"})
    connect("stomp").send("a", "another listener")
    amqp.send("a", "AMQP")
    for subscription in subscriptions:
        subscription.expect("topic")
    amqp.subscribe("/queue/a").expect("anycast", "another listener", "AMQP")


@dialect("activemq")
def test_the_activemq_dialect_treats_a_send_with_a_content_length_as_bytes(connect, amqp):
    plain, classic = connect("stomp"), connect("stomp", listener=1)
    text, length = {"content-type": "text/plain"}, {"content-length": 1}
    classic.send_frame("/queue/a", "x", text | length)
    classic.send_frame("/queue/a", "x", text)
    plain.send_frame("/queue/a", "x", text | length)
    subscription = amqp.subscribe("a")
    bodies = [subscription.take().body for _ in range(3)]
    assert bodies == [(DATA, b"x"), (VALUE, "x"), (VALUE, "x")]


@pytest.mark.settings('[[policy]]\nqueues = "orders.>"\nmax_messages = 2')
def test_a_full_queue_refuses_and_drops_nothing(pair, producer, consumer):
    producer.send_each("/queue/other", "1", "2", "3")
    producer.send_each("/queue/orders.eu", "1", "2")
    with pytest.raises(Refused, match=r"orders\.eu") as refusal:
        producer.send("/queue/orders.eu", "3")
    assert refusal.value.condition in ("amqp:resource-limit-exceeded", None)
    subscription = consumer.subscribe("/queue/orders.eu")
    subscription.expect("1", "2")
    pair.producer().send("/queue/orders.eu", "4")
    subscription.expect("4")


@pytest.mark.settings('[[policy]]\nqueues = "a"\nmax_bytes = "10 KiB"')
def test_a_queue_can_be_limited_in_bytes(producer, consumer):
    producer.send("/queue/a", "x" * 6000)
    with pytest.raises(Refused, match="bytes"):
        producer.send("/queue/a", "y" * 6000)
    consumer.subscribe("/queue/a").expect("x" * 6000)


@pytest.mark.settings('[[policy]]\nqueues = "full"\nmax_messages = 1')
def test_a_transaction_that_meets_a_full_queue_fails_whole(producer, consumer):
    def send_to_both():
        transaction = producer.begin()
        producer.send("/queue/a", "x", transaction=transaction)
        producer.send_each("/queue/full", "1", "2", transaction=transaction)
        transaction.commit()

    with pytest.raises(Refused, match="full"):
        send_to_both()
    consumer.subscribe("/queue/a").expect_nothing()
    consumer.subscribe("/queue/full").expect_nothing()


@pytest.mark.settings('[[policy]]\nqueues = "full"\nmax_messages = 1')
def test_a_composite_send_that_meets_a_full_queue_fails_whole(producer, consumer):
    producer.send("/queue/full", "1")
    with pytest.raises(Refused, match="full"):
        producer.send("/queue/a,/queue/full", "2")
    consumer.subscribe("/queue/a").expect_nothing()


@pytest.mark.settings('[[policy]]\nqueues = "a"\ndefault_ttl = "50ms"')
def test_a_default_time_to_live_applies_to_messages_without_one(producer, consumer):
    producer.send("/queue/a", "default")
    expiry = now_ms() + 50
    producer.send("/queue/a", "its own", ttl=HOUR)
    producer.send("/queue/b", "another queue")
    sleep_until(expiry)
    consumer.subscribe("/queue/a").expect("its own")
    consumer.subscribe("/queue/b").expect("another queue")


@pytest.mark.settings('[[policy]]\ntopics = "t.*"\ndefault_content_type = "text/plain"')
def test_a_default_content_type_applies_to_sends_without_one(stomp, amqp):
    subscription = amqp.subscribe("/topic/>")
    stomp.send_frame("/topic/t.a", "x", {"content-length": 1})
    stomp.send_frame("/topic/t.a", "x", {"content-type": "image/png"})
    stomp.send_frame("/topic/u", "x", {"content-length": 1})
    bodies = [subscription.take().body for _ in range(3)]
    assert bodies == [(VALUE, "x"), (DATA, b"x"), (DATA, b"x")]


@pytest.mark.settings('[[policy]]\nqueues = ">"\ntopics = ">"\nidle_timeout = "100ms"')
def test_only_an_empty_unused_queue_is_deleted_when_idle(broker, pair, producer, consumer):
    producer.send("/queue/backlog", "kept")
    listening = consumer.subscribe("/queue/listening")
    consumer.subscribe("t::q").close()
    consumer.subscribe("/queue/Consumer.q.VirtualTopic.x").close()
    passer_by = pair.consumer()
    passer_by.subscribe("/queue/forgotten")
    passer_by.close()

    broker.await_log("idle.*forgotten|forgotten.*idle")
    for address in "/queue/forgotten", "/queue/listening", "/topic/t", "/topic/VirtualTopic.x":
        producer.send(address, "new")
    listening.expect("new")
    consumer.subscribe("/queue/backlog").expect("kept")
    for address in "/queue/forgotten", "t::q", "/queue/Consumer.q.VirtualTopic.x":
        consumer.subscribe(address).expect("new")


@pytest.mark.settings('[limits]\nmessage_size = "64 KiB"')
def test_an_oversized_message_is_refused_and_harms_nothing(producer, consumer):
    producer.send("/queue/a", "small")
    with pytest.raises(Refused, match=r"65536|64 KiB") as refusal:
        producer.send("/queue/a", "x" * 70_000)
    assert refusal.value.condition in ("amqp:link:message-size-exceeded", None)
    consumer.subscribe("/queue/a").expect("small")
