"""Tests of topics: fan-out, wildcards, no-local, virtual topics and composite destinations."""

import pytest

from harness.client import receive_across, texts
from harness.protocol_pairs import each_dialect


@each_dialect
def test_every_subscriber_gets_what_is_published_while_it_listens(pair, producer):
    producer.send("/topic/t", "too early")
    subscriptions = [client.subscribe("/topic/t") for client in (pair.consumer(), pair.producer())]
    producer.send_each("/topic/t", "1", "2")
    for subscription in subscriptions:
        subscription.expect("1", "2")
        subscription.close()
    producer.send("/topic/t", "too late")
    pair.consumer().subscribe("/topic/t").expect_nothing()


def test_a_stalled_subscriber_holds_back_nobody(pair, producer):
    stalled = pair.consumer().subscribe("/topic/t", prefetch=1)
    lively = pair.consumer().subscribe("/topic/t")
    numbers = [str(number) for number in range(30)]
    producer.send_each("/topic/t", *numbers)
    lively.expect(*numbers)
    stalled.expect(*numbers)


TOPICS = ["a", "a.b", "a.c", "a.b.c", "b.b", "ab"]
WILDCARDS = {
    "a.b": ["a.b"],
    "*": ["a", "ab"],
    "a.*": ["a.b", "a.c"],
    "*.b": ["a.b", "b.b"],
    "a.*.c": ["a.b.c"],
    "a.>": ["a", "a.b", "a.c", "a.b.c"],
    "a.#": ["a", "a.b", "a.c", "a.b.c"],
    "#.c": ["a.c", "a.b.c"],
    "a.#.c": ["a.c", "a.b.c"],
    "#.#": TOPICS,
    ">": TOPICS,
}


@each_dialect
def test_wildcards_match_words_between_dots(producer, consumer):
    subscriptions = {pattern: consumer.subscribe(f"/topic/{pattern}") for pattern in WILDCARDS}
    for topic in TOPICS:
        producer.send(f"/topic/{topic}", topic)
    producer.send("/queue/a.b", "a queue")
    for pattern, matches in WILDCARDS.items():
        subscriptions[pattern].expect_unacked(*matches)
    subscriptions[">"].expect_nothing()
    assert [pattern for pattern, subscription in subscriptions.items() if subscription.inbox] == []


def test_a_new_wildcard_subscriber_receives_from_an_existing_producer(producer, consumer):
    producer.send("/topic/a.b", "before")
    subscription = consumer.subscribe("/topic/a.*")
    producer.send("/topic/a.b", "after")
    subscription.expect("after")


def test_a_stomp_wildcard_subscriber_is_told_the_real_topic(stomp, amqp):
    subscription = stomp.subscribe("/topic/prices.>")
    amqp.send("topic://prices.ferry.adult", "x")
    assert subscription.take().headers["destination"] == "/topic/prices.ferry.adult"


@each_dialect
def test_no_local_leaves_out_the_connections_own_messages(producer, consumer):
    others_only = consumer.subscribe("/topic/t", no_local=True)
    everything = consumer.subscribe("/topic/t")
    consumer.send("/topic/t", "mine")
    producer.send("/topic/t", "theirs")
    others_only.expect("theirs")
    everything.expect("mine", "theirs")


QUEUES_ON_A_TOPIC = pytest.mark.parametrize(
    ("topic", "queue"),
    [("/topic/VirtualTopic.x", "/queue/Consumer.{}.VirtualTopic.x"), ("/topic/t", "t::{}")],
    ids=["virtual topic", "topic::queue"],
)


@QUEUES_ON_A_TOPIC
def test_each_queue_on_a_topic_gets_a_copy_that_its_consumers_share(
    producer, stomp, amqp, topic, queue
):
    billing = [client.subscribe(queue.format("billing")) for client in (stomp, amqp)]
    audit, listener = stomp.subscribe(queue.format("audit")), amqp.subscribe(topic)
    producer.send_each(topic, "1", "2", "3", "4")
    assert sorted(texts(share) for share in receive_across(billing, 4)) == [["1", "3"], ["2", "4"]]
    audit.expect("1", "2", "3", "4")
    listener.expect("1", "2", "3", "4")


@QUEUES_ON_A_TOPIC
def test_a_queue_on_a_topic_collects_without_consumers_and_through_a_crash(
    broker, pair, topic, queue
):
    pair.consumer().subscribe(queue.format("billing")).close()
    pair.producer().send(topic, "before")
    broker.crash()
    pair.producer().send(topic, "after")
    pair.consumer().subscribe(queue.format("billing")).expect("before", "after")


def test_both_spellings_name_one_queue_on_a_topic(producer, consumer):
    consumer.subscribe("VirtualTopic.x::q").close()
    producer.send("/topic/VirtualTopic.x", "x")
    consumer.subscribe("/queue/Consumer.q.VirtualTopic.x").expect("x")
    consumer.subscribe("VirtualTopic.x::q").expect_nothing()


def test_a_composite_destination_sends_to_each_of_its_parts(producer, consumer):
    topic = consumer.subscribe("/topic/t")
    producer.send("/queue/a,/topic/t,queue://b", "x")
    for subscription in consumer.subscribe("/queue/a"), consumer.subscribe("/queue/b"), topic:
        subscription.expect("x")
