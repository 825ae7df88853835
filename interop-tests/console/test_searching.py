"""Tests of searching a queue's messages, and of acting on what a search selects."""

import json

import pytest

from harness.api import call
from harness.backlog import SLOW_SELECTOR, depths, fill, fill_slow
from harness.client import wait_until
from harness.console import PREVIEWS, queue

pytestmark = pytest.mark.xdist_group("console")


def search(page, **fields: str):
    for name, value in fields.items():
        page.fill(f"#messages [name={name}]", value)
    page.keys("Enter")


def test_a_search_runs_to_the_end_and_has_no_empty_page(page, broker):
    # The matches lie far enough apart, and from the end, for a browse to return empty pages.
    bodies = [f"{n} {'Needle' if n < 26 or n == 21_000 else 'hay'}" for n in range(42_000)]
    fill(broker, "/queue/q", bodies)
    page.go(queue("q"))
    search(page, selector="n = 0 OR n = 21000")
    page.expect("#search", "Searched to the end, and found 2 matching messages among 42,000.")
    assert page.texts(PREVIEWS) == ["0 Needle", "21000 Needle"]

    search(page, selector="", text="nEEDLE")
    page.wait_for("#search", "to the end, and found 27 matching messages")
    assert page.texts(PREVIEWS) == bodies[:25]
    page.click(".pager a:text-is('Next')")
    page.expect("#search", "These are the last messages that match.")
    assert page.texts(PREVIEWS) == ["25 Needle", "21000 Needle"]


def test_a_long_search_shows_its_progress_and_can_be_stopped(page, broker):
    fill_slow(broker)
    page.go(queue("q"))
    search(page, selector=SLOW_SELECTOR)
    page.wait_for("#search:has(progress)", "of 20,003 messages, and found 3 matching messages")
    page.expect(PREVIEWS, *["first"] * 3)
    page.click("#search a:text-is('Stop')")
    page.wait_for("#search", "Stopped after")
    assert [job["state"] for job in call(broker, "GET", "jobs")[1]["items"]] == ["stopped"]


def test_a_long_count_and_a_long_action_show_their_progress_and_can_be_stopped(page, broker):
    fill_slow(broker)
    page.go(queue("q"))
    page.fill("[name=selector]", SLOW_SELECTOR)
    page.choose("scope", "all")
    page.press("Delete", "#chosen")
    page.wait_for("dialog:has(progress)", "Found 3 messages so far")
    page.press("Stop", "dialog")
    page.wait_for("dialog h1", "Delete at least 3 matching messages from q?")
    page.press("Delete", "dialog")
    page.wait_for("dialog:has(progress)", "Deleted 3 messages so far")
    page.press("Stop", "dialog")
    page.wait_for("#toast", "Stopped before the end. Deleted 3 messages.")

    request = {"selector": SLOW_SELECTOR, "background": True}
    assert call(broker, "POST", "queues/q/delete", json.dumps(request))[0] == 202
    page.wait_for("#jobs:has(progress)", "so far")
    page.press("Stop", "#jobs")
    page.expect("#jobs .job")


@pytest.mark.parametrize("scripted", [True, False])
def test_an_action_counts_and_honours_what_was_typed_and_not_submitted(page, broker, scripted):
    fill(broker, "/queue/q", ["red", "blue"] * 30)
    page.new_tab(broker.origin, javaScriptEnabled=scripted)
    page.go(queue("q"))
    page.fill("[name=selector]", "n >= 50")
    page.fill("[name=text]", "blue")
    page.choose("scope", "all")
    page.press("Delete", "#chosen")
    page.expect("#question", "Delete all 5 matching messages from q?")
    page.press("Delete", "[data-question]")
    page.wait_for("#toast, h1", "Deleted 5 messages.")
    assert depths(broker) == {"q": 55}


def test_a_confirmation_says_which_messages_it_leaves_out(page, broker, stomp):
    fill(broker, "/queue/q", ["a", "b", "c"])
    stomp.subscribe("/queue/q", prefetch=1).receive()
    page.go(queue("q"))
    page.choose("scope", "all")
    page.press("Delete", "#chosen")
    page.wait_for("dialog", "Consumers hold 1 of them")
    page.keys("Escape")

    page.choose("scope", "ticked")
    page.click("[data-all]")
    page.fill("[name=text]", "c")
    page.press("Delete", "#chosen")
    page.expect("dialog h1", "Delete 1 message from q?")
    page.wait_for("dialog", "leaves out 2 of the ticked messages")


@pytest.mark.settings("[[policy]]\nqueues = 'tiny'\nmax_bytes = 1")
def test_a_move_asks_before_it_creates_its_target_and_leaves_none_if_it_fails(page, broker):
    fill(broker, "/queue/q", "abc")
    page.go(queue("q"))
    page.click("tbody input >> nth=0")
    page.press("Move", "#chosen")
    page.fill("dialog [name=to]", "tiny")
    page.keys("Enter")
    page.expect("dialog h1", "Create the queue tiny?")
    page.press("Create and move", "dialog")
    page.wait_for("dialog .callout", "can never fit")
    assert depths(broker) == {"q": 3}

    page.fill("dialog [name=to]", "parked")
    page.keys("Enter")
    page.expect("dialog h1", "Create the queue parked?")
    page.press("Create and move", "dialog")
    page.expect("#toast", "Moved 1 message to the new queue parked.")
    page.choose("scope", "all")
    page.press("Copy", "#chosen")
    page.fill("dialog [name=to]", "parked")
    page.keys("Enter")
    page.expect("#toast", "Copied 2 messages to parked.")
    assert depths(broker) == {"q": 2, "parked": 3}


def test_an_empty_list_shows_the_messages_that_arrive_although_the_queue_has_consumers(
    page, broker, stomp
):
    stomp.subscribe("/queue/q")
    call(broker, "POST", "queues/q/pause")
    page.go(queue("q"))
    page.wait_for("#rows", "No messages")
    stomp.send("/queue/q", "waits")
    page.update_now()
    page.expect(PREVIEWS, "waits")

    page.go(queue("q") + "&state=delayed")
    page.wait_for("#rows", "No delayed messages")
    stomp.send("/queue/q", "later", delay=600_000)
    page.update_now()
    page.expect(PREVIEWS, "later")


@pytest.mark.parametrize("action", ["count", "copy"])
def test_a_message_that_is_requeued_during_a_job_is_taken_once(broker, stomp, action):
    fill(broker, "/queue/q", ["other"] * 400, f"pad:{'a' * 500}\n")
    fill(broker, "/queue/q", ["last"])
    consumer = stomp.subscribe("/queue/q", selector="pad IS NULL")
    consumer.receive()
    request = {"selector": SLOW_SELECTOR, "background": True}
    request |= {"to": "copies"} if action == "copy" else {}
    job = "jobs/" + call(broker, "POST", f"queues/q/{action}", json.dumps(request))[1]["id"]
    wait_until(lambda: call(broker, "GET", job)[1]["done"] > 0, "the held message to be found")
    consumer.close()
    wait_until(lambda: call(broker, "GET", job)[1]["state"] == "finished", "the end of the job")
    result = call(broker, "GET", job)[1]
    assert (result["done"], result["examined"]) == (1, 401)
