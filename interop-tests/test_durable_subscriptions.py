"""Tests of durable and shared subscriptions, and of client ids."""

import pytest

from harness.client import Refused, receive_across, texts
from harness.protocol_pairs import both_directions, each_dialect


def resume(pair, topic="/topic/t", **options):
    return pair.consumer(client_id="app").subscribe(topic, durable="s", **options)


def create(pair, **options):
    resume(pair, **options).client.close()


@each_dialect
def test_a_durable_subscription_collects_while_its_client_is_away(pair, producer):
    producer.send("/topic/t", "too early")
    create(pair)
    producer.send_each("/topic/t", "1", "2")
    subscription = resume(pair)
    subscription.expect("1", "2")
    subscription.close()
    producer.send("/topic/t", "3")
    subscription.client.close()
    resume(pair).expect("3")


@each_dialect
@pytest.mark.parametrize("how", ["crash", "restart"])
def test_a_durable_subscription_survives_with_its_selector(broker, pair, how):
    create(pair, topic="/topic/t.*", selector="JMSPriority = 4")
    pair.producer().send("/topic/t.a", "before")
    getattr(broker, how)()
    producer = pair.producer()
    producer.send("/topic/t.b", "unwanted", priority=5)
    producer.send("/topic/t.b", "after")
    resume(pair, topic="/topic/t.*", selector="JMSPriority = 4").expect("before", "after")


@pytest.mark.parametrize("pair", both_directions("stomp", "artemis"), indirect=True)
def test_a_changed_selector_starts_the_subscription_afresh(pair, producer):
    create(pair)
    producer.send("/topic/t", "old", priority=9)
    subscription = resume(pair, selector="JMSPriority = 9")
    producer.send("/topic/t", "unwanted")
    producer.send("/topic/t", "new", priority=9)
    subscription.expect("new")


def test_a_changed_topic_starts_the_subscription_afresh(pair, producer):
    create(pair)
    producer.send("/topic/t", "old")
    subscription = resume(pair, topic="/topic/u")
    producer.send("/topic/t", "unwanted")
    producer.send("/topic/u", "new")
    subscription.expect("new")


@each_dialect
@pytest.mark.parametrize("crash", [False, True], ids=["live", "then a crash"])
def test_an_idle_subscription_can_be_deleted(broker, pair, crash):
    create(pair)
    pair.producer().send("/topic/t", "before")
    owner = pair.consumer(client_id="app")
    owner.delete_subscription("s", "/topic/t")
    owner.close()
    if crash:
        broker.crash()
    pair.producer().send("/topic/t", "after")
    resume(pair).expect_nothing()


@each_dialect
def test_a_subscription_can_be_deleted_by_its_own_consumer(pair, producer):
    subscription = resume(pair)
    producer.send("/topic/t", "before")
    subscription.expect_unacked("before")
    if pair.consumer_kind == "amqp":
        subscription.destroy()
    else:
        subscription.client.delete_subscription("s", "/topic/t")
    subscription.client.close()
    producer.send("/topic/t", "after")
    resume(pair).expect_nothing()


def test_deleting_an_unknown_subscription_is_refused_in_amqp(amqp):
    with pytest.raises(Refused) as refusal:
        amqp.delete_subscription("unknown", "/topic/t")
    assert refusal.value.condition == "amqp:not-found"


def test_a_subscription_made_in_one_protocol_resumes_in_the_other(pair, producer):
    create(pair)
    producer.send("/topic/t", "x")
    pair.producer(client_id="app").subscribe("/topic/t", durable="s").expect("x")


def test_each_client_id_has_its_own_subscription_names(pair, producer):
    create(pair)
    other = pair.consumer(client_id="other").subscribe("/topic/t", durable="s")
    producer.send("/topic/t", "x")
    other.expect("x")
    resume(pair).expect("x")


def test_no_local_on_a_durable_subscription_goes_by_client_id(pair, producer):
    create(pair, no_local=True)
    same_client = pair.producer(client_id="app")
    same_client.send("/topic/t", "mine")
    same_client.close()
    producer.send("/topic/t", "theirs")
    resume(pair, no_local=True).expect("theirs")


@pytest.mark.parametrize("first", ["stomp", "amqp"])
@pytest.mark.parametrize("second", ["stomp", "amqp"])
def test_a_client_id_has_one_connection_at_a_time(connect, first, second):
    holder = connect(first, client_id="app")
    with pytest.raises(Refused, match="app") as refusal:
        connect(second, client_id="app")
    assert refusal.value.condition == {"amqp": "amqp:invalid-field", "stomp": None}[second]
    holder.send("/queue/a", "still connected")
    holder.close()
    connect(second, client_id="app").subscribe("/queue/a").expect("still connected")


def test_amqp_container_ids_may_repeat_without_sole_connection(connect):
    connect("amqp", container_id="same").send("a", "x")
    connect("amqp", container_id="same").subscribe("a").expect("x")


def join(connect, link: str, durable: bool):
    """Attaches to a JMS 2 shared subscription without a client id, as Qpid JMS does."""
    return connect("amqp").subscribe(
        "t", name=link, durable=durable, capabilities=["topic", "shared", "global"]
    )


def test_a_shared_durable_subscription_is_shared_and_outlives_its_consumers(broker, connect, stomp):
    members = [join(connect, link, durable=True) for link in ("s|global", "s|global2")]
    stomp.send_each("/topic/t", "1", "2", "3", "4")
    shares = receive_across(members, 4)
    assert sorted(map(texts, shares)) == [["1", "3"], ["2", "4"]]
    for member, (first, _) in zip(members, shares, strict=True):
        first.ack()
        member.close()
    stomp.send("/topic/t", "5")
    broker.crash()
    join(connect, "s|global", durable=True).expect("3", "4", "5")


def test_a_shared_non_durable_subscription_lasts_until_its_last_consumer_leaves(connect, stomp):
    first, last = (join(connect, f"s|global-volatile{n}", durable=False) for n in (1, 2))
    stomp.send_each("/topic/t", "1", "2")
    assert sorted(map(texts, receive_across([first, last], 2))) == [["1"], ["2"]]
    first.destroy()
    last.receive()
    last.destroy()
    stomp.send("/topic/t", "3")
    join(connect, "s|global-volatile1", durable=False).expect_nothing()


def test_a_shared_subscription_in_use_cannot_be_changed(connect, stomp):
    member = join(connect, "s|global", durable=True)
    with pytest.raises(Refused):
        connect("amqp").subscribe(
            "u", name="s|global2", durable=True, capabilities=["topic", "shared", "global"]
        )
    stomp.send("/topic/t", "x")
    member.expect("x")


def test_rabbitmq_style_durable_subscribers_with_one_id_share(connect, amqp):
    members = [connect("rabbitmq").subscribe("/topic/t", durable="s") for _ in range(2)]
    amqp.send_each("/topic/t", "1", "2", "3", "4")
    assert sorted(map(texts, receive_across(members, 4))) == [["1", "3"], ["2", "4"]]


def test_a_rabbitmq_style_subscription_is_a_queue_so_a_selector_discards_nothing(connect, amqp):
    rabbit = connect("rabbitmq")
    rabbit.subscribe("/topic/t", durable="s").close()
    amqp.send("/topic/t", "ordinary")
    amqp.send("/topic/t", "urgent", priority=9)
    rabbit.subscribe("/topic/t", durable="s", selector="JMSPriority = 9").expect("urgent")
    amqp.subscribe("t::s").expect("ordinary")


def test_x_queue_name_names_a_rabbitmq_style_subscription(connect, amqp):
    named = {"x-queue-name": "billing"}
    connect("rabbitmq").subscribe("/topic/t", durable="one", headers=named).close()
    amqp.send("/topic/t", "x")
    connect("rabbitmq").subscribe("/topic/t", durable="another", headers=named).expect("x")
