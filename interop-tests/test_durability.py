"""Tests that confirmed messages survive `kill -9`, and that SIGTERM stops the broker cleanly."""

import itertools
import random
import threading
from functools import partial

import pytest

from harness.client import Disconnected, Refused, texts

CRASH_OR_RESTART = pytest.mark.parametrize("how", ["crash", "restart"])


def repeat_until_killed(broker, step, kill_after: int) -> list:
    """Repeats `step` until another thread kills the broker, and returns the confirmed results."""
    killer = threading.Timer(random.Random(kill_after).uniform(0, 0.02), broker.kill)
    confirmed = []
    try:
        for number in itertools.count():
            confirmed.append(step(number))
            if number == kill_after:
                killer.start()
    except Disconnected:
        killer.join()
    broker.start()
    return confirmed


def contents(pair, queue: str) -> list[str]:
    pair.producer().send(queue, "end")
    subscription = pair.consumer().subscribe(queue, prefetch=100_000)
    return list(iter(lambda: subscription.receive().text, "end"))


def send_numbered(producer, prefix: str, number: int) -> str:
    producer.send("/queue/a", f"{prefix}-{number}")
    return f"{prefix}-{number}"


def test_kill_9_in_mid_flow_loses_nothing_that_was_confirmed(broker, pair):
    confirmed, in_doubt = [], set()
    for prefix, kill_after in ("a", 100), ("b", 0), ("c", 37):
        step = partial(send_numbered, pair.producer(), prefix)
        confirmed_now = repeat_until_killed(broker, step, kill_after)
        confirmed += confirmed_now
        in_doubt.add(f"{prefix}-{len(confirmed_now)}")
    assert [text for text in contents(pair, "/queue/a") if text not in in_doubt] == confirmed


def move_one(subscription, _number: int) -> str:
    """Moves a message to the back of its own queue, and copies it to two others."""
    message, client = subscription.receive(), subscription.client
    transaction = client.begin()
    message.ack(transaction)
    for queue in "/queue/ring", "/queue/left", "/queue/right":
        client.send(queue, message.text, transaction=transaction)
    transaction.commit()
    return message.text


def test_kill_9_in_mid_flow_never_splits_a_transaction(broker, pair):
    pair.producer().send_each("/queue/ring", "0", "1", "2")
    kills, confirmed = range(5), 0
    for kill_after in kills:
        step = partial(move_one, pair.consumer().subscribe("/queue/ring"))
        confirmed += len(repeat_until_killed(broker, step, kill_after))
    moves = contents(pair, "/queue/left")
    assert confirmed <= len(moves) <= confirmed + len(kills)
    assert contents(pair, "/queue/right") == moves
    history = moves + contents(pair, "/queue/ring")
    assert history == [str(number % 3) for number in range(len(moves) + 3)]


def test_one_receipt_covers_every_earlier_frame(broker, connect):
    stomp = connect("stomp")
    numbers = [str(number) for number in range(500)]
    for number in numbers:
        stomp.connection.send("/queue/a", number)
    stomp.send("/queue/b", "not itself persistent", persistent=False)
    broker.crash()
    connect("amqp").subscribe("a").expect_unacked(*numbers)


def test_an_acknowledgement_with_a_receipt_survives_kill_9(broker, connect):
    connect("amqp").send_each("a", "1", "2", "3")
    connect("stomp").subscribe("/queue/a").expect_unacked("1", "2", "3")[1].ack()
    broker.crash()
    messages = connect("amqp").subscribe("a").expect("1", "3")
    assert all(message.redelivered for message in messages)


@CRASH_OR_RESTART
def test_a_message_is_intact_after_a_crash_or_restart(broker, pair, how):
    options = {"priority": 8, "group": "g", "correlation_id": "c-1", "reply_to": "/queue/r"}
    producer = pair.producer()
    producer.send("/queue/a", "ordinary")
    producer.send("/queue/a", "é" * 100_000, properties={"colour": "red"}, **options)
    getattr(broker, how)()
    message, _ = pair.consumer().subscribe("/queue/a").expect("é" * 100_000, "ordinary")
    assert {name: getattr(message, name) for name in options} == options
    assert message.properties["colour"] == "red"


@CRASH_OR_RESTART
def test_non_persistent_messages_do_not_survive(broker, pair, how):
    producer = pair.producer()
    producer.send("/queue/a", "lost", persistent=False)
    producer.send("/queue/a", "kept")
    getattr(broker, how)()
    pair.consumer().subscribe("/queue/a").expect("kept")


def test_after_a_crash_a_message_that_was_delivered_is_marked(broker, pair):
    pair.producer().send("/queue/a", "x")
    pair.consumer().subscribe("/queue/a").expect_unacked("x")
    broker.crash()
    assert pair.consumer().subscribe("/queue/a").take().redelivered


def test_a_clean_stop_keeps_acknowledgements_and_marks_only_what_was_delivered(broker, pair):
    pair.producer().send_each("/queue/a", "1", "2", "3")
    subscription = pair.consumer().subscribe("/queue/a", prefetch=1)
    subscription.take()
    subscription.expect_unacked("2")
    broker.restart()
    messages = pair.consumer().subscribe("/queue/a").expect("2", "3")
    assert texts([message for message in messages if message.redelivered]) == ["2"]


def test_sigterm_tells_connected_clients_why(broker, stomp, amqp):
    broker.stop()
    with pytest.raises(Refused, match="shut"):
        stomp.wait(lambda: False, "an ERROR")
    with pytest.raises(Refused) as refusal:
        amqp.wait(lambda: False, "a close")
    assert refusal.value.condition == "amqp:connection:forced"
