"""Tests that the console explains why messages are not being delivered."""

import pytest
from proton import Delivery

from harness.client import Refused
from harness.console import PREVIEWS, REASON_BADGES, queue, queued_texts

pytestmark = pytest.mark.xdist_group("console")

SLOW_RETRIES = '[[policy]]\nqueues = ">"\nretry_delay = "1h"\nmax_retry_delay = "1h"'


@pytest.mark.settings(SLOW_RETRIES)
def test_a_repeatedly_released_message_shows_its_release_count(page, amqp):
    amqp.send("q", "released")
    subscription = amqp.subscribe("q")
    subscription.receive().release()
    subscription.receive().release()
    subscription.expect_nothing()
    page.go(queue("q"))
    assert page.texts("td.why") == ["Released 2 times in a row, again in 59 min"]


@pytest.mark.settings(SLOW_RETRIES)
def test_each_waiting_message_shows_why_it_is_not_delivered(page, connect, stomp):
    stomp.send("/queue/q", "failing", group="g", properties={"kind": "a"})
    page.go(queue("q"))
    page.expect(REASON_BADGES, "No consumer")
    page.wait_for("#diagnosis", "Nobody consumes from here")

    worker = connect("stomp", client_id="worker-1")
    subscription = worker.subscribe("/queue/q", selector="kind = 'a'", prefetch=1)
    subscription.receive().fail()
    subscription.receive().fail()
    stomp.send("/queue/q", "follower", group="g", properties={"kind": "a"})
    stomp.send_each("/queue/q", "held", "next", properties={"kind": "a"})
    stomp.send("/queue/q", "other", properties={"kind": "b"})
    stomp.send("/queue/q", "later", delay=7_200_000)
    subscription.expect_unacked("held")
    page.go(queue("q"))
    assert dict(zip(page.texts(PREVIEWS), page.texts("td.why"), strict=True)) == {
        "held": "Held by worker-1",
        "failing": "Failing 2 failures of 10, again in 59 min",
        "later": "Scheduled due in 119 min",
        "follower": "Behind its group",
        "next": "Consumers full waits for worker-1",
        "other": "No selector matches",
    }

    page.press("Pause")
    page.expect(REASON_BADGES, "Held", "Failing", "Scheduled", "Paused", "Paused", "Paused")
    page.press("Resume")
    page.wait_for(REASON_BADGES, "Consumers full")

    page.go("/")
    page.wait_for("#stuck", "Behind its group")
    page.go(queue("q"))
    page.click("td.why a:text-is('worker-1') >> nth=0")
    page.press("Close connection")
    page.press("Close", "dialog")
    page.wait_for("#toast", "Closed the connection of worker-1")
    with pytest.raises(Refused, match="an operator closed"):
        worker.wait(lambda: False, "the end")


def test_groups_exclusive_consumers_and_undeliverable_here_are_shown_as_reasons(
    page, connect, stomp, amqp
):
    stomp.subscribe("/queue/solo", prefetch=1, headers={"activemq.exclusive": True})
    stomp.subscribe("/queue/solo")
    stomp.send_each("/queue/solo", "a", "b")
    stomp.subscribe("/queue/grouped", prefetch=1)
    stomp.send_each("/queue/grouped", "a", "b", group="g")
    stomp.subscribe("/queue/grouped")
    amqp.send("shunned", "a")
    amqp.subscribe("shunned").receive().settle(Delivery.MODIFIED, undeliverable=True)
    for name, reasons in {
        "solo": ["Held", "Exclusive consumer"],
        "grouped": ["Held", "Group is taken"],
        "shunned": ["Turned down"],
    }.items():
        page.go(queue(name))
        page.expect(REASON_BADGES, *reasons)


def test_messages_on_disk_are_explained_paged_and_copied(page, broker, connect):
    bodies = [f"m{number}" for number in range(30)]
    connect("stomp").send_each("/queue/q", *bodies)
    broker.restart()
    stomp = connect("stomp")
    stomp.subscribe("/queue/q", selector="kind = 'a'")
    stomp.send("/queue/q", "later", delay=7_200_000)
    page.new_tab(broker.origin)
    page.go(queue("q") + "&state=ready")
    page.expect("#diagnosis .badge", "No selector matches", "Scheduled")
    page.expect(PREVIEWS, *bodies[:25])
    page.click("a:text-is('Next')")
    page.expect(PREVIEWS, *bodies[25:])
    page.click("[data-all]")
    page.press("Copy")
    page.fill("dialog [name=to]", "samples")
    page.keys("Enter")
    page.press("Create and copy", "dialog")
    page.expect("#toast", "Copied 5 messages to the new queue samples.")
    assert (queued_texts(stomp, "q"), queued_texts(stomp, "samples")) == (bodies, bodies[25:])


def test_a_damaged_message_is_reported_on_the_overview(page, broker, connect):
    connect("stomp").send_each("/queue/q", "precious", "intact")
    broker.kill()
    for segment in broker.data.glob("*.journal"):
        segment.write_bytes(segment.read_bytes().replace(b"precious", b"precioux"))
    broker.start()
    connect("stomp").subscribe("/queue/q").expect_unacked("intact")
    page.new_tab(broker.origin)
    page.go("/")
    page.wait_for("#shortage", "Stored data is damaged. 1 damaged message")
