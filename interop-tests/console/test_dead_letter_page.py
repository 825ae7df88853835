"""Tests of the page that counts dead letters by reason."""

import base64
import itertools
import uuid

import pytest

from harness.api import call
from harness.backlog import depths, fill, reject
from harness.client import wait_until
from harness.console import PREVIEWS, dead_letter, queue
from harness.secured import SecuredBroker

pytestmark = pytest.mark.xdist_group("console")

REASONS, COUNTS = ".cause b", "td.count"


def test_every_reason_has_its_true_count_and_is_replayed_whole(page, broker):
    reject(broker, "orders", ["timeout"] * 210 + ["no stock", "no price"] * 20 + ["timeout"] * 16)
    page.go("/dead-letters")
    page.expect(COUNTS, "226", "20", "20")
    assert sorted(page.texts(REASONS)) == ["no price", "no stock", "timeout"]

    reject(broker, "orders", ["no price"] * 3)
    page.update_now()
    page.expect(COUNTS, "226", "23", "20")
    page.press("Replay 226")
    page.expect("#toast", "Replayed 226 messages.")
    page.expect(REASONS, "no price", "no stock")
    assert depths(broker) == {"orders": 226, "DLQ.orders": 43}

    call(broker, "POST", "queues/DLQ.orders/delete", '{"text": "price", "limit": 18}')
    page.expect(COUNTS, "20", "5")
    page.click(f"{COUNTS} a:text-is('5')")
    page.expect(PREVIEWS, *["no price"] * 5)
    page.choose("scope", "all")
    page.press("Delete", "#chosen")
    page.expect("dialog h1", "Delete all 5 matching messages from DLQ.orders?")


def test_reasons_that_differ_only_by_a_number_or_an_id_are_one_group(page, broker):
    missing = [f"order {7**power} of {uuid.UUID(int=5**power)} is missing" for power in range(30)]
    reject(broker, "orders", [*missing, "order 1 is late", "order 1 is late"])
    page.go("/dead-letters")
    page.expect(REASONS, "order # of # is missing", "order 1 is late")
    page.wait_for("td.why small", missing[0])
    page.press("Replay 30")
    page.expect("#toast", "Replayed 30 messages.")
    assert depths(broker) == {"orders": 30, "DLQ.orders": 2}


def test_a_list_of_too_many_reasons_says_that_it_is_cut_and_keeps_the_largest(page, broker):
    words = ["".join(word) for word in itertools.product("ghijklmnop", repeat=3)]
    reject(broker, "orders", words[:520] + ["the common one"] * 30)
    page.go("/dead-letters")
    page.expect(COUNTS, "30", *["1"] * 9)
    page.click("a:text-is('511 more letters with more than 490 other reasons')")
    page.wait_for(".remark", "cut at 500 reasons, and leaves out 21 letters")
    assert len(page.texts(COUNTS)) == 500


def test_a_dead_letter_names_the_subscription_that_failed(page, broker, stomp):
    subscriptions = [stomp.subscribe(f"prices::{name}") for name in ("audit", "ticker")]
    stomp.send("/topic/prices", "a")
    for subscription in subscriptions:
        subscription.receive().reject()
    wait_until(lambda: depths(broker) == {"DLQ.prices": 2}, "both letters")
    page.go("/dead-letters")
    page.expect(COUNTS, "1", "1")
    assert sorted(page.texts(".origin a")) == ["prices::audit", "prices::ticker"]
    page.go(queue("DLQ.prices"))
    page.expect("td.why a", "prices::audit", "prices::ticker")
    page.click("td.preview a >> nth=1")
    page.wait_for(".callout", "from the subscription prices::ticker")


@pytest.mark.settings("[[policy]]\nqueues = 'offers'\nexpiry_queue = 'stale'")
def test_expiry_queues_and_chosen_dead_letter_queues_are_listed(page, broker, amqp):
    call(broker, "PUT", "queues/orders", '{"dead_letter_queue": "failed"}')
    dead_letter(amqp, "orders", "a", reason="no stock")
    fill(broker, "/queue/offers", "abc", "expiration:1\n")
    fill(broker, "/queue/ordinary", "abcd")
    page.go("/")
    page.expect("#figures a[href=dead-letters]", "4")
    page.go("/dead-letters?search=/queue/Failed+")
    page.expect("#letters h2", "failed")
    page.go("/dead-letters")
    page.expect("#letters h2", "stale", "failed")
    page.expect(COUNTS, "3", "1")
    page.press("Replay 3")
    page.expect("#letters h2", "failed")
    assert depths(broker)["offers"] == 3


def test_a_user_is_told_which_permission_is_missing(chromium, tmp_path):
    def open_as(name: str, rights: str):
        config = broker.add(name, rights)
        login = base64.b64encode(f"{config.user}:{config.password}".encode()).decode()
        chromium.new_tab(broker.origin, extraHTTPHeaders={"authorization": f"Basic {login}"})
        chromium.go("/dead-letters")

    with SecuredBroker(tmp_path) as broker:
        for name in "orders.eu", "secrets":
            reject(broker, name, ["no stock"])
        broker.add("root", "--admin")
        open_as("shop", "--consume orders.> --manage orders.>")
        chromium.wait_for("#forbidden", "DLQ.orders.eu. You need the consume permission")
        assert "secrets" not in chromium.text("main")
        assert "No dead letters" not in chromium.text("main")

        open_as("manager", "--manage DLQ.orders.>")
        chromium.wait_for("#letters", "no consume permission on /queue/DLQ.orders.eu")
        open_as("reader", "--consume DLQ.orders.>")
        chromium.expect(REASONS, "no stock")
        chromium.wait_for("#letters", "Replaying takes the manage permission")
        open_as("operator", "--consume DLQ.orders.> --manage DLQ.orders.>")
        chromium.press("Replay 1")
        chromium.wait_for("#toast", "no send permission on /queue/orders.eu")
        assert chromium.errors == []


@pytest.mark.settings("[[policy]]\nqueues = 'offers'\nexpiry_queue = 'stale'")
def test_counts_are_true_or_else_marked_as_incomplete(page, broker):
    def shows(count: str) -> bool:
        script = "['td.count', '.counting'].map((it) => document.querySelector(it)?.innerText)"
        shown, notice = page.run(script)
        assert notice or shown in ("40,000", count)
        return not notice and shown == count

    fill(broker, "/queue/offers", [""] * 40_000, "expiration:1\n")
    wait_until(lambda: depths(broker).get("stale") == 40_000, "the messages to expire")
    page.go("/dead-letters")
    wait_until(lambda: shows("40,000"), "the first count")
    page.click("#pulse")
    call(broker, "POST", "queues/stale/delete", '{"limit": 30000}')
    page.click("#pulse")
    wait_until(lambda: shows("10,000"), "the second count")


def test_a_reason_that_the_broker_has_cut_says_so(page, broker):
    reject(broker, "orders", ["é" * 500, "é" * 501])
    for index, reason in enumerate(["é" * 500, "é" * 500 + "…"]):
        page.go(queue("DLQ.orders"))
        page.click(f"td.preview a >> nth={index}")
        page.wait_for(".callout", reason)
        assert ("…" in page.text(".callout")) == reason.endswith("…")
