"""Tests that producers wait, and nothing is lost, when messages reach the memory limit."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from proton import Message

from harness.client import Refused

PADDING = "." * 20_000
# These texts total four times the memory limit.
TEXTS = [f"{number}{PADDING}" for number in range(200)]


def small_memory(send_wait: str):
    limits = f'[limits]\nmemory = "1 MiB"\nsend_wait = "{send_wait}"'
    return pytest.mark.settings(limits, in_memory=True)


@small_memory(send_wait="30s")
def test_a_waiting_producer_resumes_as_a_consumer_catches_up(broker, stomp, amqp):
    with ThreadPoolExecutor() as pool:
        sending = pool.submit(stomp.send_each, "/queue/a", *TEXTS)
        broker.await_log("memory")
        assert not sending.done()
        amqp.subscribe("a", prefetch=10).expect(*TEXTS)
        sending.result()


@small_memory(send_wait="100ms")
def test_a_send_that_has_waited_too_long_is_refused_with_the_reason(pair, producer, consumer):
    confirmed = []

    def send_all():
        for text in TEXTS:
            producer.send("/queue/a", text)
            confirmed.append(text)

    with pytest.raises(Refused, match="memory"):
        send_all()
    assert len(confirmed) > 10
    subscription = consumer.subscribe("/queue/a")
    subscription.expect(*confirmed)
    pair.producer().send("/queue/a", "room again")
    subscription.expect("room again")


@small_memory(send_wait="1h")
def test_a_stomp_client_that_produces_and_consumes_does_not_deadlock(stomp):
    subscription = stomp.subscribe("/queue/a")
    # These texts exceed the limit, so the first ACK is queued behind blocked sends.
    texts = TEXTS[:70]
    for text in texts:
        stomp.connection.send("/queue/a", text)
    for text in texts:
        [message] = subscription.expect_unacked(text)
        # The ACK asks for no receipt, because a receipt would wait for the blocked sends.
        stomp.connection.ack(message.headers["ack"])
    stomp.round_trip()


@small_memory(send_wait="1h")
def test_an_amqp_client_that_produces_and_consumes_does_not_deadlock(amqp):
    subscription, sender = amqp.subscribe("a"), amqp.sender("a")
    for text in TEXTS:
        sender.send(Message(text))
    subscription.expect(*TEXTS)
