"""Tests of redelivery and dead-lettering of messages that a consumer does not acknowledge."""

import pytest
from proton import Delivery

from harness.amqp_client import APPLICATION_PROPERTIES, PROPERTIES, VALUE, section
from harness.client import now_ms, sleep_until

HOUR = 3_600_000


def policy(**settings):
    lines = (f"{name} = {value!r}" for name, value in settings.items())
    return pytest.mark.settings("\n".join(["[[policy]]", "queues = '>'", *lines]))


# With this policy one failure dead-letters a message, so a redelivery proves that no failure was
# counted.
ONE_FAILURE = policy(max_failures=1)


def redelivered_flags(messages) -> list[bool]:
    return [message.redelivered for message in messages]


@ONE_FAILURE
@pytest.mark.parametrize("outcome", [Delivery.RELEASED, Delivery.MODIFIED], ids=str)
def test_a_released_message_is_requeued_in_order_and_not_marked_redelivered(stomp, amqp, outcome):
    stomp.send_each("/queue/a", "1", "2")
    subscription = amqp.subscribe("a", prefetch=1)
    [message] = subscription.expect_unacked("1")
    message.settle(outcome)
    assert redelivered_flags(subscription.expect("1", "2")) == [False, False]


@policy(max_failures=1, retry_delay="1h")
@pytest.mark.parametrize("outcome", [Delivery.RELEASED, Delivery.MODIFIED], ids=str)
def test_a_message_that_is_released_again_waits_and_does_not_fail(broker, stomp, amqp, outcome):
    stomp.send_each("/queue/a", "1", "2")
    subscription = amqp.subscribe("a", prefetch=1)
    for _ in range(2):
        [message] = subscription.expect_unacked("1")
        message.settle(outcome)
    subscription.expect("2")
    assert '"delayed":1' in broker.get("/api/queues/a")


@ONE_FAILURE
@pytest.mark.parametrize("leave", ["detach", "closing detach", "close"])
def test_a_clean_amqp_close_requeues_messages_without_marking_them_redelivered(stomp, amqp, leave):
    stomp.send_each("/queue/a", "1", "2", "3")
    subscription = amqp.subscribe("a", prefetch=2)
    subscription.expect_unacked("1", "2")
    closers = {"detach": subscription.close, "closing detach": subscription.destroy}
    closers.get(leave, amqp.close)()
    assert redelivered_flags(stomp.subscribe("/queue/a").expect("1", "2", "3")) == [
        False,
        False,
        False,
    ]


@ONE_FAILURE
@pytest.mark.parametrize("frame", ["UNSUBSCRIBE", "DISCONNECT"])
def test_a_clean_stomp_close_requeues_messages_marked_redelivered(stomp, amqp, frame):
    amqp.send_each("a", "1", "2", "3")
    subscription = stomp.subscribe("/queue/a", prefetch=2)
    subscription.expect_unacked("1", "2")
    (subscription if frame == "UNSUBSCRIBE" else stomp).close()
    assert redelivered_flags(amqp.subscribe("a").expect("1", "2", "3")) == [True, True, False]


@ONE_FAILURE
def test_a_lost_connection_marks_all_messages_redelivered_and_fails_only_the_oldest(
    producer, consumer
):
    producer.send_each("/queue/a", "1", "2", "3")
    consumer.subscribe("/queue/a").expect_unacked("1", "2", "3")
    consumer.drop()
    assert redelivered_flags(producer.subscribe("/queue/a").expect("2", "3")) == [True, True]
    producer.subscribe("/queue/DLQ.a").expect("1")


@ONE_FAILURE
def test_a_broker_shutdown_marks_messages_redelivered_and_counts_no_failure(broker, pair):
    pair.producer().send_each("/queue/a", "1", "2")
    pair.consumer().subscribe("/queue/a").expect_unacked("1", "2")
    broker.restart()
    assert redelivered_flags(pair.consumer().subscribe("/queue/a").expect("1", "2")) == [True, True]


@policy(retry_delay="1h", max_retry_delay="1h")
def test_the_first_retry_is_immediate_and_the_second_is_delayed(producer, consumer):
    producer.send_each("/queue/a", "1", "2")
    subscription = consumer.subscribe("/queue/a", prefetch=1)
    for count in 1, 2:
        [message] = subscription.expect_unacked("1")
        assert (message.delivery_count, message.redelivered) == (count, count > 1)
        message.fail()
    subscription.expect("2")


def test_retries_wait_100_ms_and_then_twice_as_long_each_time(producer, consumer):
    producer.send("/queue/a", "x")
    subscription = consumer.subscribe("/queue/a")
    message = subscription.receive()
    for delay in 0, 100, 200, 400:
        failed = now_ms()
        message.fail()
        message = subscription.receive()
        assert now_ms() >= failed + delay - 1


@policy(retry_delay="1ms", max_retry_delay="2ms", max_failures=40)
def test_the_retry_delay_stops_doubling_at_its_limit(producer, consumer):
    producer.send("/queue/a", "x")
    subscription = consumer.subscribe("/queue/a")
    for _ in range(39):  # Without the limit, the last delay would be years.
        subscription.receive().fail()
    assert subscription.take().delivery_count == 40


@policy(retry_delay="1ms", max_retry_delay="1ms")
def test_the_tenth_failure_dead_letters(producer, consumer):
    producer.send("/queue/a", "x", properties={"colour": "red"}, correlation_id="c-1")
    subscription = consumer.subscribe("/queue/a")
    for count in range(1, 11):
        message = subscription.receive()
        assert message.delivery_count == count
        message.fail()
    for client in producer, consumer:
        [dead] = client.browse("/queue/DLQ.a")
        assert (dead.text, dead.properties["colour"], dead.correlation_id) == ("x", "red", "c-1")
        assert dead.annotation("original-destination") == "/queue/a"
        assert "fail" in dead.annotation("dead-letter-reason")
    subscription.expect_nothing()


@policy(max_failures=2)
def test_an_amqp_rollback_of_a_settled_delivery_is_a_failure(stomp, amqp):
    stomp.send("/queue/a", "x")
    subscription = amqp.subscribe("a")
    for _ in range(2):
        transaction = amqp.begin()
        subscription.receive().ack(transaction)
        transaction.abort()
    stomp.subscribe("/queue/DLQ.a").expect("x")
    subscription.expect_nothing()


def test_a_rejected_message_is_dead_lettered_now_and_stays_so_after_a_crash(broker, pair):
    producer = pair.producer()
    producer.send("/queue/a", "x")
    pair.consumer().subscribe("/queue/a").receive().reject()
    producer.send("/queue/sync", "its confirmation puts the move on disk")
    broker.crash()
    consumer = pair.consumer()
    [dead] = consumer.subscribe("/queue/DLQ.a").expect("x")
    assert dead.annotation("original-destination") == "/queue/a"
    assert "reject" in dead.annotation("dead-letter-reason")
    consumer.subscribe("/queue/a").expect_nothing()


def test_undeliverable_here_passes_the_message_to_another_consumer(stomp, amqp):
    stomp.send_each("/queue/a", "1", "2")
    refusing = amqp.subscribe("a", prefetch=1)
    refusing.expect_unacked("1")[0].settle(Delivery.MODIFIED, undeliverable=True)
    refusing.expect("2")
    stomp.subscribe("/queue/a").expect("1")


def test_undeliverable_here_dead_letters_where_there_can_be_no_other_consumer(connect, stomp):
    subscription = connect("amqp", client_id="app").subscribe("/topic/t", durable="s")
    stomp.send("/topic/t", "x")
    subscription.receive().settle(Delivery.MODIFIED, undeliverable=True)
    [dead] = stomp.subscribe("/queue/DLQ.t").expect("x")
    assert dead.annotation("original-destination") == "/topic/t"
    subscription.expect_nothing()


@policy(max_failures=1, retry_delay="1ms", max_retry_delay="1ms")
def test_a_dead_letter_is_not_dead_lettered_again(producer, consumer):
    producer.send("/queue/a", "x")
    consumer.subscribe("/queue/a").receive().fail()
    dead_letters = consumer.subscribe("/queue/DLQ.a")
    for _ in range(3):
        dead_letters.receive().fail()
    dead_letters.expect("x")
    consumer.subscribe("/queue/DLQ.DLQ.a").expect_nothing()


def test_a_dead_letter_does_not_expire(producer, consumer):
    subscription = consumer.subscribe("/queue/a")
    producer.send("/queue/a", "x", ttl=1500)
    expiry = now_ms() + 1500
    subscription.receive().reject()
    sleep_until(expiry)
    assert consumer.subscribe("/queue/DLQ.a").expect("x")[0].expires == 0


def test_an_amqp_dead_letter_changes_only_in_its_expiry_which_an_annotation_keeps(amqp):
    expiry = now_ms() // 1000 + 3600
    amqp.send("a", "x", id="m-1", expiry_time=expiry, ttl=HOUR, properties={"n": 1})
    original = amqp.subscribe("a").receive()
    original.reject()
    dead = amqp.subscribe("DLQ.a").take()
    assert (dead.amqp.id, dead.expires, dead.amqp.ttl) == ("m-1", 0, 0)
    assert expiry * 1000 in dead.annotations.values()
    assert dead.encoded.endswith(section(APPLICATION_PROPERTIES, {"n": 1}) + section(VALUE, "x"))
    assert len(dead.sections(PROPERTIES)) == 1


@policy(max_failures=3, retry_delay="1ms")
@pytest.mark.parametrize("how", ["crash", "restart"])
def test_failure_counts_survive_a_crash_or_restart(broker, pair, how):
    producer = pair.producer()
    producer.send("/queue/a", "x")
    subscription = pair.consumer().subscribe("/queue/a")
    for _ in range(2):
        subscription.receive().fail()
    producer.send("/queue/sync", "its confirmation puts the failures on disk")
    getattr(broker, how)()
    consumer = pair.consumer()
    consumer.subscribe("/queue/a").receive().fail()
    consumer.subscribe("/queue/DLQ.a").expect("x")


@policy(max_failures=2)
def test_the_delivery_count_is_not_the_failure_count(connect, amqp):
    amqp.send("a", "x")
    stomp = connect("stomp")
    for count in range(1, 5):
        subscription = stomp.subscribe("/queue/a")
        assert subscription.receive().delivery_count == count
        subscription.close()
    subscription = amqp.subscribe("a")
    subscription.receive().fail()
    assert subscription.take().delivery_count == 6


def test_a_failure_on_a_topic_affects_only_that_subscriber(pair, producer):
    failing, healthy = (pair.consumer().subscribe("/topic/t") for _ in range(2))
    producer.send("/topic/t", "x")
    failing.receive().fail()
    assert redelivered_flags(failing.expect("x") + healthy.expect("x")) == [True, False]
