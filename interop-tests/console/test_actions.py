"""Tests of the console's buttons and forms."""

import pytest

from harness.console import (
    FOCUSED,
    NAMES,
    PREVIEWS,
    REASON_BADGES,
    dead_letter,
    queue,
    queued_texts,
)

pytestmark = pytest.mark.xdist_group("console")


def test_one_click_replays_the_dead_letters_that_share_a_reason(page, amqp, stomp):
    dead_letter(amqp, "orders", "a", "b", reason="the database is down")
    dead_letter(amqp, "orders", "c", "d", "e", reason="no such customer")
    page.go("/")
    page.wait_for("#stuck", "DLQ.orders")
    page.click("nav a:text-is('Dead letters')")
    causes = ["no such customer", "the database is down"]
    page.wait_for(".cause")
    assert [cause.rpartition(": ")[2] for cause in page.texts(".cause")] == causes

    page.call(("locator", "button:text-is('Replay 2')"), ("dblclick", {"delay": 100}))
    page.expect("#toast", "Replayed 2 messages.")
    assert (queued_texts(stomp, "orders"), queued_texts(stomp, "DLQ.orders")) == (
        ["a", "b"],
        ["c", "d", "e"],
    )

    page.click("h2 a:text-is('DLQ.orders')")
    page.call(("locator", "tr:has(code:text-is('d')) button"), ("press", "Enter"))
    page.expect(PREVIEWS, "c", "e")
    assert page.run("document.activeElement.closest('tr').cells[1].innerText") == "e"
    page.press("Replay all")
    page.press("Replay", "dialog")
    page.wait_for("#rows", "No messages")
    assert queued_texts(stomp, "orders") == ["a", "b", "d", "c", "e"]


def test_a_replayed_dead_letter_returns_only_to_its_own_subscription(page, stomp):
    failing, other = (stomp.subscribe(f"prices::{name}") for name in ("audit", "ticker"))
    stomp.send("/topic/prices", "a")
    failing.receive().reject()
    other.expect("a")
    page.go("/dead-letters")
    page.press("Replay 1")
    page.wait_for("main", "No dead letters")
    failing.expect_unacked("a")
    other.expect_nothing()

    page.go("/topics")
    page.click("a:text-is('prices')")
    page.click("a:text-is('prices::audit')")
    page.expect(REASON_BADGES, "Held")


def test_destructive_actions_ask_for_confirmation(page, stomp):
    for number in range(6):
        stomp.send("/queue/q", f"m{number}", properties={"n": number})
    page.go(queue("q"))
    for label in "Purge", "Delete":
        page.press(label, "#actions")
        page.wait_for("dialog", "6 ")
        assert page.run(FOCUSED) == "Cancel"
        page.keys("Escape")
    assert len(queued_texts(stomp, "q")) == 6

    page.click("tr:has(code:text-is('m1')) input")
    page.press("Delete", "#chosen")
    page.wait_for("dialog", "Delete 1 message from q?")
    page.press("Delete", "dialog")
    page.expect(PREVIEWS, "m0", "m2", "m3", "m4", "m5")

    page.fill("[name=selector]", "n >")
    page.keys("Enter")
    page.wait_for("#rows .callout", "selector")
    page.fill("[name=selector]", "n > 3")
    page.keys("Enter")
    page.expect(PREVIEWS, "m4", "m5")
    page.choose("scope", "all")
    page.press("Move", "#chosen")
    page.fill("dialog [name=to]", "/topic/t")
    page.keys("Enter")
    page.wait_for("dialog .callout", "is not one queue")
    page.fill("dialog [name=to]", "parked")
    page.keys("Enter")
    page.press("Create and move", "dialog")
    page.expect("#toast", "Moved 2 messages to the new queue parked.")
    assert (queued_texts(stomp, "q"), queued_texts(stomp, "parked")) == (
        ["m0", "m2", "m3"],
        ["m4", "m5"],
    )

    page.press("Purge")
    page.press("Purge", "dialog")
    page.expect("#toast", "Deleted 3 messages.")
    page.press("Delete", "#actions")
    page.press("Delete", "dialog")
    page.wait_for("#toast", "Deleted q.")
    page.expect(NAMES, "parked")


def test_the_console_works_without_javascript_and_a_get_changes_nothing(page, broker, stomp):
    stomp.send("/queue/q", "a")
    page.new_tab(broker.origin, javaScriptEnabled=False)
    assert page.call("request", ("get", "/act?name=q&verb=purge&confirmed=yes"), ("status",)) == 405
    page.go(queue("q"))
    page.press("Purge")
    page.wait_for("h1", "Purge q?")
    assert queued_texts(stomp, "q") == ["a"]
    page.press("Purge")
    page.wait_for("h1", "Deleted 1 message.")
    assert queued_texts(stomp, "q") == []


def test_the_send_form_sends_its_body_headers_and_priority(page, amqp):
    subscription = amqp.subscribe("orders")
    page.go("/send?to=orders")
    page.fill("[name=body]", "two\nlines ✓")
    page.fill("[name=headers]", "count: 3\n\nproperty-types: count=long\ncorrelation-id: a:b")
    page.fill("[name=priority]", "7")
    page.press("Send")
    message = subscription.take()
    assert (message.text, message.properties, message.priority) == ("two\nlines ✓", {"count": 3}, 7)
    assert (message.correlation_id, message.amqp.durable) == ("a:b", True)
    page.wait_for("#toast", "to /queue/orders")

    page.choose("body-type", "map")
    page.press("Send")
    page.wait_for("form .callout")
    assert page.call(("inputValue", "[name=body]")) == "two\nlines ✓"
    page.fill("[name=body]", '{"a": [1]}')
    page.press("Send")
    assert subscription.take().text == {"a": [1]}
