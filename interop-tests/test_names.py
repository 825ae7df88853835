"""Tests that every form of an address names the same destination in both protocols."""

import pytest
from proton import Message, byte, symbol

QUEUES = ["/queue/a", "queue://a", "/queues/a", "/amq/queue/a", "a"]
TOPICS = ["/topic/a", "topic://a", "/exchange/amq.topic/a", "/exchanges/amq.topic/a"]


def test_every_spelling_of_a_queue_reaches_it(producer, consumer):
    for listening in QUEUES:
        for spelling in QUEUES:
            producer.send(spelling, spelling)
        subscription = consumer.subscribe(listening)
        subscription.expect(*QUEUES)
        subscription.close()


def test_every_spelling_of_a_topic_reaches_it(producer, consumer):
    subscriptions = [consumer.subscribe(spelling) for spelling in TOPICS]
    for spelling in TOPICS:
        producer.send(spelling, spelling)
    for subscription in subscriptions:
        subscription.expect(*TOPICS)


def test_queues_and_topics_are_separate_namespaces(producer, consumer):
    queue, topic = consumer.subscribe("/queue/a"), consumer.subscribe("/topic/a")
    producer.send("/queue/a", "for the queue")
    producer.send("/topic/a", "for the topic")
    queue.expect("for the queue")
    topic.expect("for the topic")


def test_a_bare_name_is_a_queue_even_if_a_topic_came_first(producer, consumer):
    topic = consumer.subscribe("/topic/a")
    producer.send("a", "x")
    topic.expect_nothing()
    consumer.subscribe("a").expect("x")


@pytest.mark.settings('topics = ["prices"]')
def test_a_bare_name_is_a_topic_if_the_settings_say_so(producer, consumer):
    subscriptions = [consumer.subscribe(name) for name in ("prices", "prices", "/topic/prices")]
    producer.send("prices", "x")
    for subscription in subscriptions:
        subscription.expect("x")
    consumer.subscribe("/queue/prices").expect_nothing()


def test_a_hint_makes_a_bare_name_a_topic(stomp, amqp):
    subscriptions = [
        stomp.subscribe("/topic/a"),
        stomp.subscribe("a", headers={"subscription-type": "MULTICAST"}),
        amqp.subscribe("a", capabilities=["topic"]),
    ]
    stomp.send("a", "type header", properties={"destination-type": "MULTICAST"})
    amqp.send_message("a", Message("capability"), capabilities=["topic"])
    annotations = {symbol("x-opt-jms-dest"): byte(1)}
    amqp.send_message(None, Message("annotation", address="a", annotations=annotations))
    for subscription in subscriptions:
        subscription.expect("type header", "capability", "annotation")
    amqp.subscribe("a").expect_nothing()


def test_the_anonymous_relay_routes_each_message_by_its_address(stomp, amqp):
    topic = stomp.subscribe("/topic/t")
    for address in "a", "/topic/t", "queue://b":
        amqp.send_message(None, Message(address, address=address))
    stomp.subscribe("/queue/a").expect("a")
    stomp.subscribe("/queue/b").expect("queue://b")
    topic.expect("/topic/t")


@pytest.mark.parametrize("spelling", ["/queue/a", "a", "/topic/a"])
def test_a_stomp_subscriber_sees_its_own_spelling(stomp, amqp, spelling):
    subscription = stomp.subscribe(spelling)
    amqp.send("topic://a" if "topic" in spelling else "queue://a", "x")
    assert subscription.take().headers["destination"] == spelling


def test_names_may_hold_any_text(producer, consumer):
    producer.send("/queue/färjor till Åland", "x")
    consumer.subscribe("queue://färjor till Åland").expect("x")


def test_a_topic_as_reply_to_stays_a_topic(stomp, amqp):
    replies = amqp.subscribe("replies", capabilities=["topic"])
    annotations = {symbol("x-opt-jms-reply-to"): byte(1)}
    amqp.send("a", "?", reply_to="replies", annotations=annotations)
    stomp.send(stomp.subscribe("/queue/a").take().reply_to, "to AMQP")
    replies.expect("to AMQP")

    stomp.send("/queue/b", "?", reply_to="/topic/replies")
    amqp.send(amqp.subscribe("b").take().reply_to, "to STOMP")
    replies.expect("to STOMP")
