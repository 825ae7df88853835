"""Tests of transactions over sends and acknowledgements, in both protocols."""

import pytest

from harness.client import Refused


def test_sends_appear_everywhere_at_the_commit_and_not_before(producer, consumer):
    addresses = ["/queue/a", "/queue/b", "/topic/t"]
    subscriptions = [consumer.subscribe(address) for address in addresses]
    transaction = producer.begin()
    for address in addresses:
        producer.send_each(address, "1", "2", transaction=transaction)
    for subscription in subscriptions:
        subscription.expect_nothing()
    transaction.commit()
    for subscription in subscriptions:
        subscription.expect("1", "2")


def test_transactions_on_one_connection_are_independent(producer, consumer):
    undone, done = producer.begin(), producer.begin()
    producer.send("/queue/a", "undone", transaction=undone)
    producer.send("/queue/a", "done", transaction=done)
    producer.send("/queue/a", "outside")
    undone.abort()
    done.commit()
    consumer.subscribe("/queue/a").expect("outside", "done")


def move(pair):
    """Moves a message from `in` to `out` and `copy` in a transaction, without committing it."""
    pair.producer().send("/queue/in", "x")
    mover = pair.consumer()
    [message] = mover.subscribe("/queue/in").expect_unacked("x")
    transaction = mover.begin()
    message.ack(transaction)
    mover.send("/queue/out", "x", transaction=transaction)
    mover.send("/queue/copy", "x", transaction=transaction)
    return mover, transaction


def expect_message_in(pair, *queues: str):
    observer = pair.producer()
    for queue in sorted(("in", "out", "copy"), key=queues.__contains__, reverse=True):
        observer.subscribe(f"/queue/{queue}").expect(*["x"] * (queue in queues))


def test_a_commit_covers_acknowledgements_and_sends(pair):
    mover, transaction = move(pair)
    transaction.commit()
    mover.close()
    expect_message_in(pair, "out", "copy")


def test_an_abort_undoes_acknowledgements_and_sends(pair):
    mover, transaction = move(pair)
    transaction.abort()
    mover.close()
    expect_message_in(pair, "in")


@pytest.mark.parametrize("how", ["drop", "close"])
def test_a_disconnect_rolls_back_an_open_transaction(pair, how):
    mover, _ = move(pair)
    getattr(mover, how)()
    expect_message_in(pair, "in")


def test_a_crash_after_the_commit_keeps_the_whole_transaction(broker, pair):
    _, transaction = move(pair)
    transaction.commit()
    broker.crash()
    expect_message_in(pair, "out", "copy")


def test_a_crash_before_the_commit_discards_the_whole_transaction(broker, pair):
    move(pair)
    pair.producer().send("/queue/sync", "its confirmation puts all earlier writes on disk")
    broker.crash()
    expect_message_in(pair, "in")


def test_after_a_stomp_abort_the_message_stays_with_its_consumer(stomp, amqp):
    amqp.send("a", "x")
    subscription = stomp.subscribe("/queue/a")
    [message] = subscription.expect_unacked("x")
    rival = amqp.subscribe("a")
    transaction = stomp.begin()
    message.ack(transaction)
    transaction.abort()
    subscription.expect_nothing()
    message.ack()
    stomp.close()
    rival.expect_nothing()


def test_an_amqp_rollback_returns_settled_deliveries_in_order_as_failures(stomp, amqp):
    stomp.send_each("/queue/a", "1", "2")
    subscription = amqp.subscribe("a")
    transaction = amqp.begin()
    for message in subscription.expect_unacked("1", "2"):
        message.ack(transaction)
    transaction.abort()
    assert [message.delivery_count for message in subscription.expect("1", "2")] == [2, 2]


def test_an_amqp_rollback_leaves_unsettled_deliveries_to_their_consumer(stomp, amqp):
    stomp.send("/queue/a", "x")
    subscription = amqp.subscribe("a")
    transaction = amqp.begin(settles=False)
    subscription.receive().ack(transaction)
    # After the abort proton releases the delivery, which is possible only if it is still unsettled.
    transaction.abort()
    assert subscription.expect("x")[0].delivery_count == 1


def test_an_amqp_commit_settles_unsettled_deliveries(stomp, amqp):
    stomp.send("/queue/a", "x")
    message = amqp.subscribe("a").receive()
    transaction = amqp.begin(settles=False)
    message.ack(transaction)
    transaction.commit()
    amqp.wait(lambda: message.delivery.settled, "the broker to settle")
    amqp.close()
    stomp.subscribe("/queue/a").expect_nothing()


def test_an_empty_transaction_writes_nothing(broker, producer):
    def written():
        files = (path for path in broker.data.rglob("*") if path.is_file())
        return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in files}

    def commit_changes_nothing():
        before = written()
        producer.begin().commit()
        return written() == before

    # The journal may be preparing a file in the background, but not during every attempt.
    assert any(all(commit_changes_nothing() for _ in range(20)) for _ in range(200))


def test_a_stomp_commit_of_an_unknown_transaction_is_refused(stomp):
    with pytest.raises(Refused, match="nonesuch"):
        stomp.request(stomp.connection.commit, "nonesuch")


def test_an_amqp_commit_of_a_finished_transaction_is_refused(amqp):
    transaction = amqp.begin()
    transaction.commit()
    with pytest.raises(Refused) as refusal:
        transaction.commit()
    assert refusal.value.condition == "amqp:transaction:unknown-id"
