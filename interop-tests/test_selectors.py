"""Tests of selectors on queues, topics and browsers, with messages from both protocols."""

import pytest
from proton import Described, float32, int32, symbol, uint

from harness.amqp_client import AmqpSubscription
from harness.client import Refused, texts
from harness.protocol_pairs import each_dialect

# AMQP sends numbers with a type and STOMP sends them as text. Selectors must match both alike.
MESSAGES = {
    "red": {"properties": {"colour": "red", "n": 1, "rush": True}, "correlation_id": "c-1"},
    "green": {"properties": {"colour": "green", "n": 20, "rush": False}, "group": "g"},
    "o'range": {"properties": {"colour": "o'range 5%", "n": 2.5}, "persistent": False},
    "plain": {"priority": 1},
}
SELECTORS = {
    "colour = 'red'": ["red"],
    "colour <> 'red'": ["green", "o'range"],
    "colour IN ('red', 'green') AND NOT rush": ["green"],
    "colour LIKE '_re%'": ["green"],
    "colour like 'o''%!%' escape '!'": ["o'range"],
    "colour IS NULL": ["plain"],
    "Colour IS NOT NULL": [],
    "n > 2": ["green", "o'range"],
    "n BETWEEN 1 AND 3": ["red", "o'range"],
    "n * 2 + 1 = 41 OR rush = TRUE": ["red", "green"],
    "NOT (n = 1)": ["green", "o'range"],
    "n / 0 > 1 AND n < 2": [],
    "colour > 1": [],
    "JMSPriority < 4": ["plain"],
    "JMSDeliveryMode = 'NON_PERSISTENT'": ["o'range"],
    "JMSCorrelationID = 'c-1'": ["red"],
    "JMSXGroupID = 'g'": ["green"],
}


def send_samples(producer, address: str):
    for text, options in MESSAGES.items():
        producer.send(address, text, **options)


def test_each_topic_subscriber_gets_the_messages_that_match_its_selector(producer, consumer):
    subscriptions = {each: consumer.subscribe("/topic/t", selector=each) for each in SELECTORS}
    everything = consumer.subscribe("/topic/t")
    send_samples(producer, "/topic/t")
    everything.expect(*MESSAGES)
    for selector, subscription in subscriptions.items():
        subscription.expect_unacked(*SELECTORS[selector])
    assert [each for each, subscription in subscriptions.items() if subscription.inbox] == []


def test_a_browser_shows_the_messages_that_match_its_selector(producer, consumer):
    send_samples(producer, "/queue/a")
    assert {each: texts(consumer.browse("/queue/a", each)) for each in SELECTORS} == SELECTORS


@each_dialect
def test_a_selector_on_a_queue_leaves_the_rest_for_others(pair, producer, consumer):
    send_samples(producer, "/queue/a")
    subscription = consumer.subscribe("/queue/a", selector="n > 2")
    subscription.expect("green", "o'range")
    producer.send("/queue/a", "later", properties={"n": 3})
    subscription.expect("later")
    pair.consumer().subscribe("/queue/a").expect("red", "plain")


def test_a_selector_consumer_gets_a_message_that_another_consumer_returns(pair, producer):
    producer.send("/queue/a", "x", properties={"n": 1})
    holder = pair.consumer().subscribe("/queue/a")
    holder.expect_unacked("x")
    selective = pair.consumer().subscribe("/queue/a", selector="n = 1")
    selective.expect_nothing()
    holder.close()
    selective.expect("x")


def test_a_typed_string_is_a_number_only_to_a_stomp_subscriber(stomp, amqp):
    by_jms_rules = amqp.subscribe("/topic/t", selector="n > 1")
    converting = [
        stomp.subscribe("/topic/t", selector="n > 1"),
        amqp.subscribe("/topic/t", selector="convert_string_expressions:n > 1"),
    ]
    amqp.send("/topic/t", "from AMQP", properties={"n": "5"})
    stomp.send("/topic/t", "declared", properties={"n": "5", "property-types": "n=string"})
    stomp.send("/topic/t", "undeclared", properties={"n": "5"})
    by_jms_rules.expect("undeclared")
    for subscription in converting:
        subscription.expect("from AMQP", "declared", "undeclared")


def test_a_header_that_is_no_number_does_not_match_and_does_not_fail_its_producer(stomp, amqp):
    subscription = amqp.subscribe("a", selector="n + 1 > 0")
    stomp.send("/queue/a", "words", properties={"n": "many"})
    stomp.send("/queue/a", "digits", properties={"n": "7"})
    subscription.expect("digits")


def test_numbers_of_every_amqp_type_compare(stomp, amqp):
    subscription = stomp.subscribe("/queue/a", selector="n = 3")
    for number in uint(3), int32(3), float32(3), 4:
        amqp.send("a", type(number).__name__, properties={"n": number})
    subscription.expect("uint", "int32", "float32")


def test_jms_type_is_the_stomp_type_and_the_amqp_subject(stomp, amqp):
    subscriptions = [c.subscribe("/topic/t", selector="JMSType = 'order'") for c in (stomp, amqp)]
    stomp.send("/topic/t", "type", properties={"type": "order"})
    amqp.send("/topic/t", "subject", subject="order")
    amqp.send("/topic/t", "other", subject="invoice")
    for subscription in subscriptions:
        subscription.expect("type", "subject")


@pytest.mark.parametrize("selector", ["hyphenated_props:x-n = 1", '"x-n" = 1', "[x-n] != 2"])
def test_each_syntax_of_other_brokers_selects_a_header_with_a_hyphen(producer, consumer, selector):
    producer.send("/queue/a", "unwanted", properties={"x-n": 2})
    producer.send("/queue/a", "wanted", properties={"x-n": 1})
    consumer.subscribe("/queue/a", selector=selector).expect("wanted")


def test_bad_syntax_is_refused_with_its_position(consumer):
    with pytest.raises(Refused, match=r"selector.*\b1[78]\b") as refusal:
        consumer.subscribe("/queue/a", selector="n = 1 AND size = = 2")
    assert refusal.value.condition in ("amqp:invalid-field", None)


def test_an_unknown_amqp_filter_is_refused_rather_than_ignored(amqp):
    def unknown_filter(link):
        link.source.filter.put_dict({symbol("f"): Described(symbol("example:filter"), "x")})

    with pytest.raises(Refused) as refusal:
        AmqpSubscription(amqp, 1, unknown_filter, source="a")
    assert refusal.value.condition == "amqp:not-implemented"


@pytest.mark.parametrize("selector", ["p NOT IN ('a')", "p NOT LIKE 'a%'"])
def test_a_negated_string_test_does_not_match_a_number(amqp, selector):
    amqp.send("a", "number", properties={"p": int32(0)})
    amqp.send("a", "string", properties={"p": "b"})
    assert texts(amqp.browse("a", selector)) == ["string"]


def test_a_subscription_recovered_with_a_null_source_keeps_its_selector(broker, connect):
    connect("amqp", client_id="me").subscribe("/topic/t", durable="s", selector="n = 1").close()
    broker.restart()
    producer = connect("stomp")
    producer.send("/topic/t", "while away", properties={"n": 1})
    subscription = connect("amqp", client_id="me").recover_subscription("s")
    producer.send("/topic/t", "unwanted", properties={"n": 2})
    producer.send("/topic/t", "later", properties={"n": 1})
    subscription.expect("while away", "later")
