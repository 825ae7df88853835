"""Tests of temporary destinations, and of request and reply across protocols."""

import pytest

from harness.client import Refused

KINDS = pytest.mark.parametrize("kind", ["queue", "topic"])


def send_request(requester, responder, kind="queue"):
    """Sends a request, and returns the reply subscription and the responder's `reply-to`."""
    replies = requester.temporary(kind)
    requester.send("/queue/requests", "?", reply_to=replies.address, correlation_id="c-1")
    requests = responder.subscribe("/queue/requests")
    request = requests.take()
    requests.close()
    assert request.correlation_id == "c-1"
    return replies, request.reply_to


@KINDS
def test_a_reply_reaches_a_temporary_destination(producer, consumer, kind):
    replies, reply_to = send_request(producer, consumer, kind)
    consumer.send(reply_to, "!", correlation_id="c-1")
    assert replies.expect("!")[0].correlation_id == "c-1"


def test_stomp_clients_that_choose_the_same_name_get_their_own_replies(connect, amqp):
    requesters = [connect("stomp") for _ in range(2)]
    for number, requester in enumerate(requesters):
        requester.send("/queue/requests", str(number), reply_to="/temp-queue/replies")
    for request in amqp.subscribe("requests").expect("0", "1"):
        amqp.send(request.reply_to, request.text)
    # The replies stay queued until the requesters subscribe.
    for number, requester in enumerate(requesters):
        requester.subscribe("/temp-queue/replies").expect(str(number))


@KINDS
def test_only_its_creator_may_consume_from_a_temporary_destination(producer, consumer, kind):
    _, reply_to = send_request(producer, consumer, kind)
    with pytest.raises(Refused, match="only the connection that made it"):
        consumer.subscribe(reply_to)


def test_a_temporary_topic_matches_no_wildcard(pair, producer, consumer):
    eavesdropper = pair.consumer().subscribe("/topic/>")
    replies, reply_to = send_request(producer, consumer, "topic")
    consumer.send(reply_to, "private")
    replies.expect("private")
    eavesdropper.expect_nothing()


def test_a_temporary_queue_has_no_dead_letter_queue(broker, producer, consumer):
    replies, reply_to = send_request(producer, consumer)
    consumer.send(reply_to, "x")
    replies.receive().reject()
    replies.expect_nothing()
    assert (broker.count("dropped"), broker.count("dead-lettered")) == (1, 0)


@KINDS
def test_an_amqp_reply_to_a_requester_that_left_is_rejected(stomp, amqp, kind):
    _, reply_to = send_request(stomp, amqp, kind)
    amqp.send(reply_to, "in time")
    stomp.close()
    with pytest.raises(Refused) as refusal:
        amqp.send(reply_to, "too late")
    assert refusal.value.condition in ("amqp:not-found", "amqp:resource-deleted")
    amqp.send("a", "the connection is unharmed")


@pytest.mark.parametrize("what_ends", ["link", "connection"])
def test_a_stomp_reply_to_a_requester_that_left_is_dropped_counted_and_logged(
    broker, stomp, amqp, what_ends
):
    replies, reply_to = send_request(amqp, stomp)
    (replies.destroy if what_ends == "link" else amqp.close)()
    stomp.send(reply_to, "too late")
    stomp.send("/queue/a", "the connection is unharmed")
    assert broker.count("dropped") == 1
    broker.await_log(reply_to.rpartition("/")[2])


def test_a_temporary_queue_does_not_survive_a_crash(broker, connect):
    _, reply_to = send_request(connect("stomp"), connect("amqp"))
    broker.crash()
    with pytest.raises(Refused):
        connect("amqp").send(reply_to, "x")
