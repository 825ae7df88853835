"""Tests of what the console says of bridges and nodes that are in trouble."""

from contextlib import closing

import pytest

from harness.api import call
from harness.broker import Broker
from harness.client import wait_until
from harness.console import queue
from harness.fault_proxy import FaultProxy
from harness.secured import SecuredBroker

pytestmark = pytest.mark.xdist_group("console")

# The columns are Waiting, Moved, Refused and Outages.
COUNTS = "#bridges td.number"


def directory(tmp_path, name: str):
    (tmp_path / name).mkdir()
    return tmp_path / name


def bridge(local: str, authority: str) -> str:
    return (
        f"[[bridge]]\nname = 'b'\ndirection = 'out'\nlocal = '{local}'\nurl = 'amqp://{authority}'"
    )


def failed_attempts(broker) -> int:
    return call(broker, "GET", "bridges")[1]["items"][0]["outages"]


@pytest.mark.parametrize("kind", ["queue", "topic"])
def test_a_wrong_password_is_one_outage_with_its_backlog(chromium, tmp_path, kind):
    with SecuredBroker(directory(tmp_path, "far")) as far:
        far.add("shop", "--send >")
        settings = bridge(f"/{kind}/orders", f"shop:wrong@127.0.0.1:{far.port}")
        with Broker(directory(tmp_path, "near"), settings) as near:
            for _ in range(3):
                call(near, "POST", f"{kind}s/orders/messages", "x")
            wait_until(lambda: failed_attempts(near) >= 3, "the bridge to dial again")
            chromium.new_tab(near.origin)
            chromium.go("/links")
            chromium.expect(COUNTS, "3", "0", "0", "1")
            chromium.wait_for("#bridges td", "Down for")
            chromium.wait_for("#bridges .explanation", "the user name or password is wrong")
            assert chromium.errors == []


def test_a_bridge_is_named_as_the_holder_and_each_outage_counts(page, broker, tmp_path):
    with closing(FaultProxy(broker.port)) as proxy:
        settings = bridge("orders", f"127.0.0.1:{proxy.port}")
        with Broker(directory(tmp_path, "near"), settings) as near:
            page.new_tab(near.origin)
            for outages in 1, 2:
                call(near, "POST", "queues/orders/messages", "x")
                page.go("/links")
                page.expect(COUNTS, "0", str(outages), "0", str(outages - 1))
                (connection,) = call(broker, "GET", "connections")[1]["items"]
                call(broker, "DELETE", f"connections/{connection['id']}")
                wait_until(lambda n=outages: failed_attempts(near) >= n, "the outage")
            page.go("/links")
            page.expect("#bridges .badge", "Up")
            proxy.cut()
            call(near, "POST", "queues/orders/messages", "x")
            page.go(queue("orders"))
            page.expect("td.why", "Held by the bridge b")
            proxy.restore()


@pytest.mark.settings('network.node = "berlin"')
def test_the_node_that_was_dialled_says_why_a_link_ended_or_was_refused(page, broker, tmp_path):
    peers = f"network.peers = ['amqp://127.0.0.1:{broker.port}']"
    with Broker(directory(tmp_path, "paris"), f"network.node = 'paris'\n{peers}"):
        page.go("/links")
        page.expect("#nodes .badge", "Up")
    page.update_now()
    page.wait_for("#nodes .explanation", "the broker is shutting down")
    with Broker(directory(tmp_path, "twin"), f"network.node = 'berlin'\n{peers}"):
        page.wait_for(
            "#nodes .remark", 'from 127.0.0.1: two brokers are running as the node "berlin"'
        )
    page.go("/")
    page.expect("#shortage b", "1 of 1 other node is not linked.")
