"""Tests of repeating and cron schedules with stock clients."""

import pytest
from proton import Message, symbol

from harness.api import call
from harness.client import Refused, wait_until


def schedules(broker) -> list[dict]:
    return call(broker, "GET", "schedules")[1]["items"]


def annotated(text: str, **values) -> Message:
    annotations = {symbol(f"x-opt-delivery-{name}"): value for name, value in values.items()}
    return Message(text, durable=True, id="mine", annotations={**annotations, symbol("x-k"): 1})


def test_properties_repeat_a_message_across_protocols(broker, producer, consumer):
    timing = {"AMQ_SCHEDULED_PERIOD": 20, "AMQ_SCHEDULED_REPEAT": 2}
    producer.send("/queue/a", "tick", properties={**timing, "colour": "red"})
    subscription = consumer.subscribe("/queue/a")
    for firing in subscription.expect("tick", "tick", "tick"):
        assert firing.properties["colour"] == "red"
        assert firing.properties["scheduledJobId"].startswith("ID:ferrymq-")
        assert not timing.keys() & firing.properties.keys()
    assert schedules(broker) == []


def test_annotations_repeat_a_message_that_a_consumer_can_forward(broker, amqp):
    amqp.send_message("a", annotated("tick", delay=30, period=20.0, repeat=1))
    first, second = (firing.amqp for firing in amqp.subscribe("a").expect("tick", "tick"))
    assert len({"mine", first.id, second.id}) == 3
    assert first.annotations == {"x-k": 1}
    amqp.send_message("b", first)
    assert schedules(broker) == []
    amqp.subscribe("b").expect("tick")


def test_a_cron_annotation_is_validated_and_fires(amqp):
    with pytest.raises(Refused, match="cron expression") as refusal:
        amqp.send_message("a", annotated("never", cron="0 0 30 2 *"))
    assert refusal.value.condition == "amqp:invalid-field"
    amqp.send_message("a", annotated("tick", cron="* * * * * *"))
    assert amqp.subscribe("a").take().text == "tick"


def test_a_standby_takes_a_schedule_over_where_it_stopped(cluster):
    old = cluster.add().await_active()
    new = cluster.add().await_standby()
    timing = "AMQ_SCHEDULED_PERIOD=20&AMQ_SCHEDULED_REPEAT=99"
    status, sent = call(old, "POST", f"queues/q/messages?{timing}", "tick")
    assert status == 201
    assert call(old, "GET", f"schedules/{sent['id']}")[1]["repeat"] == 99
    wait_until(lambda: call(old, "GET", "queues/q")[1]["messages"] > 0, "a firing")
    old.kill()
    new.await_active()
    wait_until(lambda: not schedules(new), "the schedule to end")
    assert call(new, "GET", "queues/q")[1]["messages"] == 100
