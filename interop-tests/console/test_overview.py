"""Tests of the overview's rates, history and notices."""

import re
import socket

import pytest

from harness.api import call
from harness.broker import Broker
from harness.client import wait_until
from harness.console import logged_in, queue
from harness.protocol_pairs import CLIENTS
from harness.secured import SecuredBroker

pytestmark = pytest.mark.xdist_group("console")

LEGEND = ".chart:first-child .key"


def number(text: str) -> float:
    digits, thousands = re.search(r"([\d.,]+)(k?)", text).groups()
    return float(digits.replace(",", "")) * (1000 if thousands else 1)


def test_a_published_message_counts_once_however_many_subscriptions_get_it(page, broker, stomp):
    subscriptions = [stomp.subscribe("/topic/prices") for _ in range(3)]
    sent = 0

    def shows_three_deliveries_each(selector: str) -> bool:
        nonlocal sent
        stomp.send("/topic/prices", "x", persistent=False)
        sent += 1
        for subscription in subscriptions:
            subscription.expect("x")
        page.update_now()
        published, delivered = map(number, page.texts(selector)[:2])
        return published > 0 and delivered == pytest.approx(3 * published, rel=0.1)

    for path, selector in {
        "/": LEGEND,
        "/topics": "#list td:nth-last-child(-n + 2)",
        "/topic?name=prices": ".tile:has(dt:text-is('Published')) dd",
    }.items():
        page.go(path)
        wait_until(lambda at=selector: shows_three_deliveries_each(at), f"the rates at {path}")
    assert (broker.count("published"), broker.count("enqueued")) == (sent, 3 * sent)


def test_a_topic_whose_subscriptions_all_select_shows_only_a_lower_limit(page, stomp):
    stomp.subscribe("/topic/prices", selector="kind = 'a'")
    page.go("/topics")
    page.expect("#list td:nth-last-child(2)", "≥ 0")


def test_the_charts_show_what_happened_while_nobody_looked(page, broker, stomp):
    stomp.send_each("/queue/q", *["x"] * 30, persistent=False)

    def hour(path: str = "") -> list[dict]:
        return call(broker, "GET", f"{path}history?span=hour")[1]

    wait_until(lambda: hour()[-1:] and hour()[-1]["messages"] == 30, "the end of an interval")
    assert any(point["published"] > 0 for point in hour())
    assert any(point["rates"]["enqueued"] > 0 for point in hour("queues/q/"))
    call(broker, "POST", "queues/q/purge")
    for path in "/", queue("q"):
        page.go(path)
        assert page.texts(".plot p") == []
        assert page.texts(".chart:last-child :is(.key, .scale span:first-child)") == [
            "Messages 0",
            "40",
        ]


TROUBLE = """
[[policy]]
queues = "full"
max_messages = 1

[[policy]]
topics = "prices"
retain_messages = 10

[[bridge]]
name = "out"
direction = "out"
local = "outbox"
url = "amqp://127.0.0.1:{port}"
"""


def test_the_overview_leads_to_everything_that_needs_attention(chromium, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        settings = TROUBLE.format(port=silent.getsockname()[1])
        with Broker(tmp_path, settings) as broker:
            timing = "AMQ_SCHEDULED_PERIOD=10&AMQ_SCHEDULED_REPEAT=4"
            call(broker, "POST", f"queues/full/messages?{timing}", "x")
            call(broker, "POST", "topics/prices/messages", "x")
            chromium.new_tab(broker.origin)
            chromium.go("/")
            chromium.expect("#shortage b", "1 of 1 bridge is down.", "1 of 1 schedule is blocked.")
            chromium.expect("#stuck td.why", "Full No consumer")
            chromium.click("#resources a:text-is('1 message')")
            chromium.expect("#list td.minor .badge", "Retained")
            chromium.go(queue("full"))
            chromium.wait_for("#cautions", "It is full, and refuses sends.")
            assert chromium.errors == []


def test_a_replica_that_is_down_is_reported_on_the_overview(chromium, group):
    leader, follower, _ = group.by_role()
    chromium.new_tab(leader.origin)
    chromium.go("/")
    chromium.expect("#shortage b")
    follower.kill()
    chromium.expect("#shortage b", "1 of 3 replicas is down.")
    assert chromium.errors == []


QUOTAS = "[quotas]\nshop = { destinations = 2, stored = '1 MiB' }\nidle = { destinations = 9 }"


def test_quotas_are_listed_fullest_first(chromium, tmp_path):
    with SecuredBroker(tmp_path, QUOTAS) as broker:
        root = broker.add("root", "--admin")
        for name, queues in {"idle": "c", "shop": "ab"}.items():
            config = broker.add(name, "--send >")
            client = CLIENTS["stomp"](broker.port, config=config)
            for letter in queues:
                client.send(f"/queue/{letter}", "x")
            client.drop()
        chromium.new_tab(broker.origin, extraHTTPHeaders=logged_in(root))
        chromium.go("/")
        chromium.expect("#shortage b", "1 user is at or near a quota.")
        chromium.click("#shortage a")
        chromium.expect("#list td:nth-child(odd)", "shop", "2 of 2", "idle", "1 of 9")
        chromium.wait_for("#list td:last-child", "of 1.0 MiB")
        assert chromium.errors == []
