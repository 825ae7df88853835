"""Tests that permissions are enforced for every way of reaching a destination."""

import pytest
from proton import Message

from harness.client import Refused, texts

SPELLINGS = [
    *["/queue/{}", "queue://{}", "/queues/{}", "/amq/queue/{}", "{}", "/exchange//{}"],
    *["/topic/{}", "topic://{}", "/exchange/amq.topic/{}", "/exchanges/amq.topic/{}", "{}::q"],
]


def denied(permission: str, name: str = ""):
    return pytest.raises(Refused, match=f"no {permission} permission on .*{name}")


def owned_by_another_user():
    return pytest.raises(Refused, match="another user's, and needs the manage permission")


@pytest.fixture
def ann(broker):
    return broker.add("ann", "--send open.> --consume open.>")


@pytest.fixture
def bob(broker):
    return broker.add("bob", "--send open.> --consume open.>")


@pytest.fixture
def connect_as(connect, kind):
    """Connects as a user in the test's protocol.

    A refusal closes a STOMP connection, so the tests open a new one for each attempt.
    """
    return lambda user, **options: connect(kind, config=user, **options)


def test_a_new_user_may_do_nothing(broker, connect_as):
    nobody = broker.add("nobody")
    with denied("send", "/queue/a"):
        connect_as(nobody).send("/queue/a", "no")
    with denied("consume", "/topic/a"):
        connect_as(nobody).subscribe("/topic/a")
    broker.await_log('the user "nobody" has no consume permission on /topic/a')


def test_amqp_refuses_the_link_as_unauthorized_and_keeps_the_connection(connect, ann):
    client = connect("amqp", config=ann)
    with denied("send") as refusal:
        client.send("shut", "no")
    assert refusal.value.condition == "amqp:unauthorized-access"
    client.send("open", "yes")
    client.subscribe("open").expect("yes")


def test_no_permission_implies_another(broker, connect_as):
    sender, consumer, manager = (
        broker.add(permission, f"--{permission} a") for permission in ("send", "consume", "manage")
    )
    for user in consumer, manager:
        with denied("send"):
            connect_as(user).send("a", "no")
    for user in sender, manager:
        with denied("consume"):
            connect_as(user).subscribe("a")
    connect_as(sender).send("a", "yes")
    connect_as(consumer).subscribe("a").expect("yes")


def test_every_spelling_has_the_same_permissions(connect_as, ann):
    for spelling in SPELLINGS:
        with denied("send", "shut"):
            connect_as(ann).send(spelling.format("shut"), "no")
        with denied("consume", "shut"):
            connect_as(ann).subscribe(spelling.format("shut"))
        client = connect_as(ann)
        subscription = client.subscribe(spelling.format("open.a"))
        client.send(spelling.format("open.a"), spelling)
        assert subscription.take().text == spelling
        subscription.close()


@pytest.mark.parametrize(
    "address", ["/queues/%73hut", "/queues/open%2Fshut", "Open.a", "opened", "shut::open"]
)
def test_a_name_that_only_looks_granted_is_denied(connect_as, ann, address):
    with denied("send"):
        connect_as(ann).send(address, "no")


def test_a_grant_with_a_prefix_covers_only_that_destination_type(broker, connect, connect_as):
    user = broker.add("ann", "--send /queue/a --consume /queue/a")
    connect_as(user).send("a", "yes")
    with denied("send", "/topic/a"):
        connect_as(user).send("/topic/a", "no")
    with denied("consume", "/topic/a"):
        # The Artemis dialect sends a bare name and a routing type header.
        connect("artemis", config=user).subscribe("/topic/a")
    with denied("consume", "/topic/a"):
        connect("amqp", config=user).subscribe("a", capabilities=["topic"])


def test_a_wildcard_must_lie_within_a_grant(broker, connect_as, root):
    user = broker.add("ann", "--consume open.*")
    for pattern in ">", "#", "*.a", "open.>", "open.#", "open.*.*", "#.open.a":
        with denied("consume"):
            connect_as(user).subscribe(f"/topic/{pattern}")
    subscription = connect_as(user).subscribe("/topic/open.*")
    for topic in "shut.a", "open.a.b", "open.a":
        connect_as(root).send(f"/topic/{topic}", topic)
    subscription.expect("open.a")


def test_a_composite_destination_needs_permission_on_every_part(connect_as, ann, root):
    with denied("send", "shut"):
        connect_as(ann).send("/queue/open.a,/queue/shut", "no")
    with denied("consume", "shut"):
        connect_as(ann).subscribe("/topic/open.a,/topic/shut")
    connect_as(ann).send("/queue/open.a,/queue/open.b", "yes")
    connect_as(root).subscribe("open.a").expect("yes")
    connect_as(root).subscribe("shut").expect_nothing()


def test_a_virtual_topic_is_not_reached_through_a_grant_on_queues(broker, connect_as):
    user = broker.add("ann", "--consume /queue/> --send /queue/>")
    with denied("consume", "VirtualTopic.x"):
        connect_as(user).subscribe("/queue/Consumer.ann.VirtualTopic.x")
    with denied("send", "VirtualTopic.x"):
        connect_as(user).send("/queue/Consumer.ann.VirtualTopic.x", "no")


def test_a_grant_can_name_one_consumer_of_a_virtual_topic_or_any(broker, connect_as, root):
    one = broker.add("ann", "--consume Consumer.ann.VirtualTopic.>")
    every = broker.add("bob", "--consume Consumer.*.VirtualTopic.>")
    for user, address in (one, "Consumer.bob.VirtualTopic.x"), (every, "/topic/VirtualTopic.x"):
        with denied("consume"):
            connect_as(user).subscribe(address)
    queues = [
        connect_as(grantee).subscribe(f"/queue/Consumer.{grantee.user}.VirtualTopic.x")
        for grantee in (one, every)
    ]
    connect_as(root).send("/topic/VirtualTopic.x", "yes")
    for queue in queues:
        queue.expect("yes")


def test_each_send_of_the_anonymous_relay_is_checked(connect, ann, root):
    client = connect("amqp", config=ann)
    for text in "first", "second":
        client.send_message(None, Message(text, address="open.a"))
        with denied("send", "shut"):
            client.send_message(None, Message("no", address="shut"))
    client.subscribe("open.a").expect("first", "second")
    connect("amqp", config=root).subscribe("shut").expect_nothing()


def test_a_messages_own_address_does_not_override_its_link(connect, ann, root):
    connect("amqp", config=ann).send_message("open.a", Message("stays", address="shut"))
    watcher = connect("amqp", config=root)
    watcher.subscribe("shut").expect_nothing()
    watcher.subscribe("open.a").expect("stays")


def test_a_transaction_with_a_denied_send_commits_nothing(connect_as, kind, ann, root):
    client = connect_as(ann)
    transaction = client.begin()
    client.send("open.a", "no", transaction=transaction)
    with denied("send", "shut"):
        if kind == "amqp":
            client.send_message(None, Message("no", address="shut"), transaction=transaction)
        else:
            client.send("shut", "no", transaction=transaction)
        transaction.commit()
    for queue in "open.a", "shut":
        connect_as(root).subscribe(queue).expect_nothing()


def test_browsing_needs_the_consume_permission(connect_as, ann, root):
    for queue in "shut", "open.a":
        connect_as(root).send(queue, queue)
    with denied("consume", "shut"):
        connect_as(ann).browse("shut")
    assert texts(connect_as(ann).browse("open.a")) == ["open.a"]


def test_dead_letters_need_a_grant_of_their_own(broker, connect_as):
    user = broker.add("ann", "--send a --consume a --send *.a --consume *.a")
    client = connect_as(user)
    client.send("a", "dead")
    client.subscribe("a").receive().reject()
    with denied("consume", "DLQ.a"):
        connect_as(user).subscribe("DLQ.a")
    with denied("send", "DLQ.a"):
        connect_as(user).send("DLQ.a", "planted")
    broker.user("grant", "ann", "--consume", "DLQ.a")
    connect_as(user).subscribe("DLQ.a").expect("dead")
    client.round_trip()  # A user who only gains permissions stays connected.


@pytest.mark.parametrize("shape", ["queue", "topic"])
def test_anyone_may_reply_to_a_temporary_destination_but_only_its_creator_consumes(
    broker, connect_as, ann, root, shape
):
    requester, responder = connect_as(ann), broker.add("bob", "--consume open.>")
    replies = requester.temporary(shape)
    requester.send("open.requests", "?", reply_to=replies.address)
    reply_to = connect_as(responder).subscribe("open.requests").take().reply_to
    everything = connect_as(root).subscribe("/topic/>")
    for user in responder, ann, root:
        with pytest.raises(Refused, match="only the connection that made it"):
            connect_as(user).subscribe(reply_to)
    connect_as(responder).send(reply_to, "!")
    replies.expect("!")
    everything.expect_nothing()


def test_nobody_can_block_another_users_client_id(connect_as, ann, bob):
    connect_as(bob, client_id="app")
    connect_as(ann, client_id="app")
    with pytest.raises(Refused, match="in use"):
        connect_as(ann, client_id="app")


@pytest.mark.parametrize("restart", [False, True], ids=["running", "after a crash"])
def test_a_durable_subscription_belongs_to_its_user(broker, connect_as, kind, ann, bob, restart):
    owner = connect_as(ann, client_id="app")
    owner.subscribe("/topic/open.a", durable="mine").close()
    owner.send("/topic/open.a", "kept")
    owner.close()
    if restart:
        broker.crash()
    for attempt in [
        lambda client: client.subscribe("/topic/open.a", durable="mine"),
        lambda client: client.subscribe("/topic/open.other", durable="mine"),
        lambda client: client.delete_subscription("mine", "/topic/open.a"),
    ]:
        stranger = connect_as(bob, client_id="app")
        with owned_by_another_user():
            attempt(stranger)
        if kind == "amqp":
            stranger.close()
    connect_as(ann, client_id="app").subscribe("/topic/open.a", durable="mine").expect("kept")


def test_another_user_cannot_take_over_a_durable_subscription(connect_as, ann, bob):
    subscription = connect_as(ann, client_id="app").subscribe("/topic/open.a", durable="mine")
    with owned_by_another_user():
        connect_as(bob, client_id="app").subscribe("/topic/open.a", durable="mine")
    connect_as(bob).send("/topic/open.a", "still")
    subscription.expect("still")


def test_only_its_owner_or_a_manager_consumes_from_a_shared_subscription(
    broker, connect_as, ann, bob
):
    connect_as(bob).send("open.a::q", "first")  # Sending does not make Bob the owner.
    mine = connect_as(ann).subscribe("open.a::q")
    mine.expect("first")
    mine.close()
    connect_as(bob).send("/topic/open.a", "second")
    broker.restart()
    with owned_by_another_user():
        connect_as(bob).subscribe("open.a::q")
    broker.user("grant", "bob", "--manage", "open.a::q")
    connect_as(bob).subscribe("open.a::q").expect("second")


def test_a_subscription_from_before_there_were_users_goes_to_its_first_consumer(broker, connect):
    early = connect("amqp", client_id="app")
    early.subscribe("/topic/open.a", durable="old").close()
    early.send("/topic/open.a", "kept")
    early.close()
    ann, bob = (broker.add(name, "--consume open.a") for name in ("ann", "bob"))
    outsider = connect("amqp", client_id="app", config=broker.add("eve", "--consume other"))
    with owned_by_another_user():
        outsider.subscribe("/topic/other", durable="old")
    owner = connect("amqp", client_id="app", config=ann)
    owner.subscribe("/topic/open.a", durable="old").expect("kept")
    broker.crash()
    with owned_by_another_user():
        connect("amqp", client_id="app", config=bob).subscribe("/topic/open.a", durable="old")


def test_a_durable_subscription_cannot_be_resumed_after_its_permission_is_revoked(
    broker, connect_as, ann
):
    owner = connect_as(ann, client_id="app")
    owner.subscribe("/topic/open.a", durable="mine").close()
    owner.close()
    broker.user("revoke", "ann", "--consume", "open.>")
    with denied("consume"):
        connect_as(ann, client_id="app").subscribe("/topic/open.a", durable="mine")
