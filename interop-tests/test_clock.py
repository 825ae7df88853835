"""Tests of wall-clock steps, made with libfaketime.

Delays keep their length across a step, while absolute times follow the clock.
"""

import pytest

from harness.client import now_ms
from harness.clock import SteppedBroker

HOUR = 3_600_000


@pytest.fixture
def broker(tmp_path):
    with SteppedBroker(tmp_path) as broker:
        yield broker
        broker.drop_clients()


@pytest.mark.parametrize("step", ["+1h", "-1h"])
def test_a_delay_keeps_its_length_when_the_clock_steps(broker, step):
    client = broker.client()
    client.send("/queue/a", "in half an hour", properties={"x-delay": HOUR // 2})
    client.send("/queue/a", "sent before", properties={"x-delay": 500})
    broker.step(step)
    client.send("/queue/a", "sent after", properties={"x-delay": 700})
    client.subscribe("/queue/a").expect("sent before", "sent after")


@pytest.mark.parametrize("step", ["+1h", "-1h"])
def test_a_period_keeps_its_length_when_the_clock_steps(broker, step):
    client = broker.client()
    for text, period in [("rare", HOUR // 2), ("frequent", 500)]:
        timing = {"AMQ_SCHEDULED_PERIOD": period, "AMQ_SCHEDULED_REPEAT": 1}
        client.send("/queue/a", text, properties=timing)
    broker.step(step)
    client.subscribe("/queue/a").expect("frequent", "frequent")


def test_a_retry_comes_after_a_step_back(broker):
    client = broker.client()
    client.send("/queue/a", "retried")
    subscription = client.subscribe("/queue/a")
    for _ in range(4):
        subscription.receive().fail()
    broker.step("-1h")
    assert subscription.take().text == "retried"


def test_a_delivery_time_follows_the_wall_clock(broker):
    client = broker.client()
    client.send("/queue/a", "in a day", properties={"AMQ_SCHEDULED_TIME": now_ms() + 24 * HOUR})
    client.send("/queue/a", "in an hour", properties={"AMQ_SCHEDULED_TIME": now_ms() + HOUR})
    subscription = client.subscribe("/queue/a")
    broker.step("+2h")
    subscription.expect("in an hour")


def test_a_redelivery_is_marked_after_a_restart_with_an_earlier_clock(broker):
    client = broker.client()
    client.send("/queue/a", "delivered", properties={"x-delay": 100})
    client.send("/queue/a", "waiting", properties={"AMQ_SCHEDULED_TIME": now_ms() + HOUR})
    assert not client.subscribe("/queue/a").receive().redelivered
    broker.kill()
    broker.step("-1h")
    broker.start()
    subscription = broker.client().subscribe("/queue/a")
    repeat = subscription.take()
    assert (repeat.text, repeat.redelivered) == ("delivered", True)
    broker.step("+2h")
    first = subscription.take()
    assert (first.text, first.redelivered) == ("waiting", False)
