"""Tests of message groups and exclusive consumers."""

import pytest

from harness.client import Refused, receive_across, texts
from harness.protocol_pairs import each_dialect


@each_dialect
def test_a_group_goes_to_one_consumer_in_order(pair, producer):
    subscriptions = [pair.consumer().subscribe("/queue/a") for _ in range(2)]
    for text in "x1", "x2", "y1", "x3", "y2", "y3":
        producer.send("/queue/a", text, group=text[0])
    shares = receive_across(subscriptions, 6)
    assert sorted(map(texts, shares)) == [["x1", "x2", "x3"], ["y1", "y2", "y3"]]
    assert all(message.group == message.text[0] for share in shares for message in share)


def test_a_group_waits_for_its_busy_consumer_and_others_pass_it(pair, producer):
    owner = pair.consumer().subscribe("/queue/a", prefetch=1)
    producer.send_each("/queue/a", "x1", "x2", group="x")
    owner.expect_unacked("x1")
    other = pair.consumer().subscribe("/queue/a")
    producer.send("/queue/a", "y1", group="y")
    producer.send("/queue/a", "no group")
    other.expect("y1", "no group")


@pytest.mark.parametrize("how", ["close", "drop"])
def test_a_group_is_handed_over_in_order_to_the_other_protocol(pair, producer, consumer, how):
    owner = consumer.subscribe("/queue/a")
    producer.send_each("/queue/a", "1", "2", "3", group="x")
    first, *_ = owner.expect_unacked("1", "2", "3")
    successor = pair.producer().subscribe("/queue/a")
    first.ack()
    producer.send("/queue/a", "4", group="x")
    successor.expect_nothing()
    getattr(consumer, how)()
    successor.expect("2", "3", "4")


@pytest.mark.settings('[[policy]]\nqueues = "a"\nretry_delay = "1h"\nmax_retry_delay = "1h"')
def test_a_message_that_waits_for_a_retry_holds_back_its_group_and_nothing_else(producer, consumer):
    producer.send_each("/queue/a", "x1", "x2", group="x")
    subscription = consumer.subscribe("/queue/a", prefetch=1)
    for _ in range(2):
        subscription.expect_unacked("x1")[0].fail()
    producer.send("/queue/a", "y1", group="y")
    producer.send("/queue/a", "no group")
    subscription.expect("y1", "no group")


def test_a_group_stays_in_order_through_retries(producer, consumer):
    producer.send_each("/queue/a", "1", "2", group="x")
    subscription = consumer.subscribe("/queue/a", prefetch=1)
    for _ in range(3):
        subscription.expect_unacked("1")[0].fail()
    subscription.expect("1", "2")


def test_a_dead_letter_frees_its_group(producer, consumer):
    producer.send_each("/queue/a", "1", "2", group="x")
    subscription = consumer.subscribe("/queue/a", prefetch=1)
    subscription.expect_unacked("1")[0].reject()
    subscription.expect("2")


def test_a_negative_sequence_number_closes_a_group(connect, stomp):
    owner = connect("amqp").subscribe("a", prefetch=1)
    stomp.send("/queue/a", "last", group="x", properties={"JMSXGroupSeq": -1})
    owner.expect("last")
    stomp.send("/queue/a", "fills the owner", group="y")
    owner.expect_unacked("fills the owner")
    other = connect("amqp").subscribe("a")
    stomp.send("/queue/a", "a new group", group="x")
    other.expect("a new group")


def exclusive(pair, **options):
    """Opens an exclusive consumer, which STOMP requests in a header and AMQP in the address."""
    if pair.consumer_kind == "amqp":
        return pair.consumer().subscribe("a?consumer.exclusive=true", **options)
    return pair.consumer().subscribe("/queue/a", headers={"activemq.exclusive": True}, **options)


@pytest.mark.parametrize("how", ["close", "drop"])
def test_an_exclusive_consumer_gets_everything_until_the_next_takes_over(pair, producer, how):
    bystander = producer.subscribe("/queue/a")
    first, second = exclusive(pair), exclusive(pair)
    producer.send_each("/queue/a", "1", "2", "3")
    first.expect_unacked("1", "2", "3")[0].ack()
    second.expect_nothing()
    getattr(first.client, how)()
    second.expect("2", "3")
    bystander.expect_nothing()
    second.close()
    producer.send("/queue/a", "4")
    bystander.expect("4")


def test_messages_wait_for_a_busy_exclusive_consumer(pair, producer):
    busy = exclusive(pair, prefetch=1)
    bystander = producer.subscribe("/queue/a")
    producer.send_each("/queue/a", "1", "2")
    bystander.expect_nothing()
    busy.expect("1", "2")


def test_rabbitmqs_exclusive_keeps_other_consumers_out(stomp, amqp):
    private = stomp.subscribe("/queue/a", headers={"exclusive": True})
    with pytest.raises(Refused) as refusal:
        amqp.subscribe("a")
    assert refusal.value.condition == "amqp:resource-locked"
    amqp.send("a", "x")
    private.expect("x")
