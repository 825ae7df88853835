"""Tests that the console finds what is stuck, however much of it there is.

The broker's wall clock is stepped forward to make messages old.
"""

import json
from contextlib import closing

import pytest

from harness.api import call
from harness.client import wait_until
from harness.clock import SteppedBroker
from harness.console import NAMES, REASON_BADGES, queue
from harness.drivers import activemq_driver

pytestmark = pytest.mark.xdist_group("console")

OLDEST = ".tile:has(dt:text-is('Oldest')) dd >> nth=0"


@pytest.fixture
def broker(tmp_path):
    with SteppedBroker(tmp_path) as broker:
        yield broker


def test_the_worst_queues_come_first_and_all_are_counted(page, broker, stomp):
    abandoned = [f"abandoned.{number:02}" for number in range(60)]
    for name in abandoned:
        stomp.send(f"/queue/{name}", "old", persistent=False)
    broker.step("+1h")
    for name, depth in {"stalled.a": 20, "stalled.b": 30}.items():
        stomp.subscribe(f"/queue/{name}", prefetch=1)
        stomp.send_each(f"/queue/{name}", *["x"] * depth, persistent=False)
    broker.step("+2h")

    page.go("/")
    page.expect(f"#stuck {NAMES}", "stalled.b", "stalled.a", *abandoned[:5])
    page.expect("#tally .badge", "Stalled: 2", "No consumer: 60")
    page.wait_for("#stuck", "These are the worst 7 of 62.")
    page.click("a:text-is('See all 62')")
    page.expect("#pager span", "1\N{EN DASH}50 of 62")
    page.click("a:text-is('Next')")
    page.expect(NAMES, *abandoned[48:])
    page.go("/attention?search=abandoned")
    page.expect("#pager span", "1\N{EN DASH}50 of 60")


def test_a_large_message_on_disk_never_counts_as_on_its_way(page, broker, connect):
    producer = connect("stomp")
    producer.send_each("/queue/large", *["x" * 300_000] * 3)
    producer.send("/queue/huge", "x" * 5_000_000)
    broker.step("+2m")
    broker.restart()
    consumer = connect("stomp")
    for name in "large", "huge":
        consumer.subscribe(f"/queue/{name}", selector="kind = 'a'")

    page.new_tab(broker.origin)
    page.go("/")
    page.expect(f"#stuck {NAMES}", "large", "huge")
    page.expect("#stuck tr:has-text('large') .badge", "Stalled", "No selector matches")
    # The message may still be in memory, where the consumer's selector has had it read.
    assert page.texts("#stuck tr:has-text('huge') td.why")[0] in (
        "Stalled Not examined",
        "Stalled No selector matches",
    )
    page.go(queue("huge"))
    page.expect(REASON_BADGES, "No selector matches")


def test_a_slow_consumer_is_behind_and_not_stalled(page, broker, stomp):
    stomp.send_each("/queue/q", "a", "b", "c")
    subscription = stomp.subscribe("/queue/q", prefetch=1)
    broker.step("+2m")
    page.go(queue("q"))
    page.expect("#status .badge", "Stalled")

    def is_between_acknowledgements():
        figures = call(broker, "GET", "queues/q")[1]
        rates = [point["rates"] for point in call(broker, "GET", "queues/q/history")[1]]
        return figures["rates"]["acknowledged"] == 0 and any(r["acknowledged"] for r in rates)

    assert not is_between_acknowledgements()
    subscription.receive().ack()
    wait_until(is_between_acknowledgements, "a second without an acknowledgement")
    page.go(queue("q"))
    assert page.texts("#status .badge") == ["Behind"]


@pytest.mark.parametrize("is_held", [False, True], ids=["ready", "held"])
def test_the_oldest_message_may_be_one_that_was_moved_in(page, broker, connect, is_held):
    stomp = connect("stomp")
    stomp.send("/queue/from", "old")
    broker.step("+150")
    stomp.send("/queue/to", "before")
    assert call(broker, "POST", "queues/from/move", json.dumps({"all": True, "to": "to"}))[0] == 200
    stomp.send("/queue/to", "after")
    if is_held:
        stomp.subscribe("/queue/to").expect_unacked("before", "old", "after")
    page.go(queue("to"))
    page.expect(OLDEST, "2 min")

    broker.restart()
    page.new_tab(broker.origin)
    page.go(queue("to"))
    page.expect(OLDEST, "2 min")
    held = connect("stomp").subscribe("/queue/to").expect_unacked("before", "old", "after")
    held[1].ack()
    wait_until(lambda: page.texts(OLDEST)[0].endswith(" s"), "the age of a recent message")


def test_a_transaction_that_stays_in_doubt_is_reported(page, broker, stomp):
    stomp.send("/queue/in", "order")
    with closing(activemq_driver()) as java:
        java.call(op="prepare", uri=f"tcp://127.0.0.1:{broker.port}", address="in")
    broker.step("+2h")
    page.go("/")
    page.expect("#shortage b", "1 XA transaction is in doubt, the oldest for 2 h.")
    page.expect("#stuck .badge", "No consumer", "In doubt")
    page.click("#shortage a")
    page.expect("#list .badge", "In doubt")
