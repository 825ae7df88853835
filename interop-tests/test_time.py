"""Tests of time to live, absolute expiry, the expiry queue and delivery delay."""

import pytest
from proton import symbol, timestamp

from harness.client import now_ms, sleep_until
from harness.protocol_pairs import each_dialect

HOUR = 3_600_000
EXPIRY_QUEUE = pytest.mark.settings('[[policy]]\nqueues = "a"\nexpiry_queue = "expired"')


@each_dialect
def test_an_expired_message_is_counted_and_never_delivered(broker, producer, consumer):
    producer.send("/queue/a", "stale", ttl=50)
    expiry = now_ms() + 50
    producer.send("/queue/a", "fresh", ttl=HOUR)
    sleep_until(expiry)
    assert [message.text for message in consumer.browse("/queue/a")] == ["fresh"]
    consumer.subscribe("/queue/a").expect("fresh")
    assert broker.count("expired") == 1


@each_dialect
def test_a_consumer_is_told_when_a_message_expires(producer, consumer):
    before = now_ms()
    producer.send("/queue/a", "x", ttl=HOUR)
    message = consumer.subscribe("/queue/a").take()
    assert before + HOUR - 1 <= message.expires <= now_ms() + HOUR + 1


def test_amqp_to_amqp_the_remaining_time_to_live_is_forwarded(amqp):
    amqp.send("a", "x", ttl=HOUR)
    sleep_until(now_ms() + 20)
    assert HOUR - 60_000 < amqp.subscribe("a").take().amqp.ttl * 1000 <= HOUR - 19


def test_a_message_that_arrives_expired_is_confirmed_and_not_delivered(stomp, amqp):
    subscriptions = [stomp.subscribe("/topic/t"), amqp.subscribe("/topic/t")]
    stomp.send("/topic/t", "stale", properties={"expires": 1000})
    stomp.send("/topic/t", "the earlier wins", properties={"expires": 1000, "expiration": HOUR})
    amqp.send("/topic/t", "the absolute time wins", expiry_time=1, ttl=HOUR)
    stomp.send("/topic/t", "never", properties={"expires": 0})
    for subscription in subscriptions:
        subscription.expect("never")


def test_a_message_expires_while_the_broker_is_down(broker, pair):
    producer = pair.producer()
    producer.send("/queue/a", "stale", ttl=200)
    expiry = now_ms() + 200
    producer.send("/queue/a", "fresh", ttl=HOUR)
    broker.kill()
    sleep_until(expiry)
    broker.start()
    pair.consumer().subscribe("/queue/a").expect("fresh")


@EXPIRY_QUEUE
def test_an_expired_message_goes_to_the_expiry_queue_though_nobody_consumes(producer, consumer):
    producer.send("/queue/a", "x", ttl=20, properties={"colour": "red"})
    [message] = consumer.subscribe("/queue/expired").expect("x")
    assert message.annotation("original-destination") == "/queue/a"
    assert (message.properties["colour"], message.expires) == ("red", 0)
    consumer.subscribe("/queue/a").expect_nothing()


@each_dialect
def test_a_delayed_message_waits_and_holds_back_no_other(producer, consumer):
    subscription = consumer.subscribe("/queue/a")
    producer.send("/queue/a", "next hour", delay=HOUR)
    producer.send("/queue/a", "now")
    sent = now_ms()
    producer.send("/queue/a", "soon", delay=200)
    subscription.expect_unacked("now", "soon")
    assert now_ms() >= sent + 199
    subscription.expect_nothing()


@pytest.mark.parametrize("kind", [int, timestamp])
def test_amqp_can_give_the_time_of_delivery(stomp, amqp, kind):
    subscription = stomp.subscribe("/topic/t")
    due = now_ms() + 200
    annotations = {symbol("x-opt-delivery-time"): kind(due), symbol("x-opt-delivery-delay"): HOUR}
    amqp.send("/topic/t", "x", annotations=annotations)
    subscription.expect_unacked("x")
    assert now_ms() >= due - 1


@pytest.mark.parametrize("how", ["crash", "restart"])
def test_a_delay_survives_a_crash_or_restart(broker, pair, how):
    producer = pair.producer()
    producer.send("/queue/a", "next hour", delay=HOUR)
    sent = now_ms()
    producer.send("/queue/a", "soon", delay=700)
    getattr(broker, how)()
    subscription = pair.consumer().subscribe("/queue/a")
    subscription.expect_unacked("soon")
    assert now_ms() >= sent + 699
    subscription.expect_nothing()
