"""Tests of queues: order, competing consumers, prefetch, browsers, duplicates and last values."""

import pytest

from harness.client import receive_across, texts
from harness.protocol_pairs import each_dialect

NUMBERS = [str(number) for number in range(10)]


@each_dialect
def test_a_queue_keeps_messages_in_order_until_they_are_acknowledged(pair, producer, consumer):
    producer.send_each("/queue/a", *NUMBERS)
    consumer.subscribe("/queue/a").expect(*NUMBERS)
    consumer.close()
    pair.consumer().subscribe("/queue/a").expect_nothing()


def test_consumers_of_both_protocols_take_turns(producer, stomp, amqp):
    subscriptions = [stomp.subscribe("/queue/a"), amqp.subscribe("a")]
    producer.send_each("/queue/a", *NUMBERS)
    shares = sorted(texts(share) for share in receive_across(subscriptions, len(NUMBERS)))
    assert shares == [NUMBERS[0::2], NUMBERS[1::2]]


@each_dialect
def test_a_consumer_holds_no_more_than_its_prefetch(pair, producer, consumer):
    subscription = consumer.subscribe("/queue/a", prefetch=1)
    producer.send_each("/queue/a", "1", "2")
    [first] = subscription.expect_unacked("1")
    subscription.expect_nothing()
    first.ack()
    subscription.expect_unacked("2")
    producer.send_each("/queue/a", "3", "4")
    pair.consumer().subscribe("/queue/a").expect("3", "4")


def test_the_default_stomp_prefetch_is_1000(stomp, amqp):
    numbers = [str(number) for number in range(1001)]
    amqp.send_each("a", *numbers, persistent=False)
    subscription = stomp.subscribe("/queue/a")
    first, *_ = subscription.expect_unacked(*numbers[:1000])
    subscription.expect_nothing()
    first.ack()
    subscription.expect_unacked("1000")


def test_ack_auto_needs_no_acknowledgement(stomp, amqp):
    amqp.send_each("a", "1", "2")
    stomp.subscribe("/queue/a", ack="auto").expect_unacked("1", "2")
    stomp.close()
    amqp.subscribe("a").expect_nothing()


@pytest.mark.parametrize(("mode", "left"), [("client", ["3"]), ("client-individual", ["1", "3"])])
def test_a_stomp_ack_is_cumulative_only_in_client_mode(stomp, amqp, mode, left):
    amqp.send("other", "untouched")
    stomp.subscribe("/queue/other", ack=mode).expect_unacked("untouched")
    amqp.send_each("a", "1", "2", "3")
    stomp.subscribe("/queue/a", ack=mode).expect_unacked("1", "2", "3")[1].ack()
    stomp.close()
    amqp.subscribe("a").expect(*left)
    amqp.subscribe("other").expect("untouched")


def test_higher_priorities_go_first_and_equals_keep_their_order(producer, consumer):
    for text, priority in ("0", 0), ("4a", 4), ("9a", 9), ("4b", 4), ("9b", 200), ("5", 5):
        producer.send("/queue/a", text, priority=priority)
    consumer.subscribe("/queue/a").expect("9a", "9b", "5", "4a", "4b", "0")


def test_an_urgent_message_overtakes_a_backlog(producer, consumer):
    producer.send_each("/queue/a", "1", "2")
    subscription = consumer.subscribe("/queue/a", prefetch=1)
    [first] = subscription.expect_unacked("1")
    producer.send("/queue/a", "urgent", priority=9)
    first.ack()
    subscription.expect("urgent", "2")


def test_a_browser_sees_the_queue_and_takes_nothing(producer, consumer):
    assert consumer.browse("/queue/a") == []
    producer.send_each("/queue/a", "1", "2")
    producer.send("/queue/a", "urgent", priority=9)
    for _ in range(2):
        assert texts(consumer.browse("/queue/a")) == ["urgent", "1", "2"]
    messages = consumer.subscribe("/queue/a").expect("urgent", "1", "2")
    assert not any(message.redelivered for message in messages)


def send_with(client, address: str, name: str, values: str):
    """Sends one message for each character of `values`, which becomes the property `name`.

    The text is the character followed by its position.
    """
    for position, value in enumerate(values):
        client.send(address, f"{value}{position}", properties={name: value})


def test_a_duplicate_is_confirmed_and_not_stored_whichever_protocol_repeats_it(producer, consumer):
    send_with(producer, "/queue/a", "_AMQ_DUPL_ID", "xyx")
    subscription = consumer.subscribe("/queue/a")
    subscription.expect("x0", "y1")
    send_with(consumer, "/queue/a", "_AMQ_DUPL_ID", "yz")
    subscription.expect("z1")


def test_each_destination_has_its_own_duplicate_ids(producer, consumer):
    subscriptions = [consumer.subscribe(name) for name in ("/queue/a", "/queue/b", "/topic/a")]
    for address in "/queue/a", "/queue/b", "/topic/a":
        send_with(producer, address, "_AMQ_DUPL_ID", "xx")
    for subscription in subscriptions:
        subscription.expect("x0")


@pytest.mark.parametrize("how", ["crash", "restart"])
def test_duplicate_ids_are_remembered_after_consumption_and_a_restart(broker, pair, how):
    send_with(pair.producer(), "/queue/a", "_AMQ_DUPL_ID", "x")
    pair.consumer().subscribe("/queue/a").expect("x0")
    pair.producer().send("/queue/sync", "its confirmation puts the acknowledgement on disk")
    getattr(broker, how)()
    send_with(pair.producer(), "/queue/a", "_AMQ_DUPL_ID", "xy")
    pair.consumer().subscribe("/queue/a").expect("y1")


@pytest.mark.settings('[[policy]]\nqueues = "a"\nduplicate_window = 2')
def test_the_duplicate_window_is_bounded(producer, consumer):
    send_with(producer, "/queue/a", "_AMQ_DUPL_ID", "xyzzx")
    consumer.subscribe("/queue/a").expect("x0", "y1", "z2", "x4")


def test_a_duplicate_id_that_was_rolled_back_is_still_free(producer, consumer):
    transaction = producer.begin()
    producer.send("/queue/a", "undone", properties={"_AMQ_DUPL_ID": "x"}, transaction=transaction)
    transaction.abort()
    send_with(producer, "/queue/a", "_AMQ_DUPL_ID", "x")
    consumer.subscribe("/queue/a").expect("x0")


@pytest.mark.parametrize("crash", [False, True], ids=["live", "from the journal"])
def test_a_last_value_replaces_the_waiting_message_of_its_name(broker, pair, crash):
    producer = pair.producer()
    send_with(producer, "/queue/a", "_AMQ_LVQ_NAME", "xyx")
    producer.send_each("/queue/a", "plain", "plain")
    if crash:
        broker.crash()
    pair.producer().send("/queue/a", "y-new", properties={"_AMQ_LVQ_NAME": "y"})
    subscription = pair.consumer().subscribe("/queue/a")
    assert sorted(subscription.take().text for _ in range(4)) == ["plain", "plain", "x2", "y-new"]
    subscription.expect_nothing()


def test_a_last_value_does_not_replace_a_message_that_a_consumer_holds(producer, consumer):
    subscription = consumer.subscribe("/queue/a", prefetch=1)
    producer.send("/queue/a", "held", properties={"_AMQ_LVQ_NAME": "x"})
    [held] = subscription.expect_unacked("held")
    send_with(producer, "/queue/a", "_AMQ_LVQ_NAME", "xx")
    held.ack()
    subscription.expect("x1")
