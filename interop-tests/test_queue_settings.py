"""Tests of consumer priority, acknowledgement time-outs and drop-oldest in both protocols."""

import pytest


def test_a_consumer_with_a_higher_priority_is_served_first(pair, producer):
    low = pair.consumer().subscribe("/queue/a")
    high = pair.consumer().subscribe("/queue/a?consumer.priority=5")
    producer.send_each("/queue/a", "1", "2", "3")
    high.expect("1", "2", "3")
    low.expect_nothing()


@pytest.mark.settings('[[policy]]\nqueues = "a"\nack_timeout = "200ms"\nmax_failures = 1')
def test_a_hung_consumer_loses_its_message_and_can_go_on_after_a_late_ack(producer, consumer):
    subscription = consumer.subscribe("/queue/a")
    producer.send("/queue/a", "1")
    [overdue] = subscription.expect_unacked("1")
    producer.subscribe("/queue/DLQ.a").expect("1")
    overdue.ack()
    producer.send("/queue/a", "2")
    subscription.expect_unacked("2")


def test_a_producers_ring_size_keeps_the_newest_messages(producer, consumer):
    producer.send_each("/queue/a?ring-size=2", "1", "2", "3")
    consumer.subscribe("/queue/a").expect("2", "3")
