"""Tests of searching and sorting the lists, and of the ids in them."""

from contextlib import closing
from urllib.parse import quote

import pytest
from proton.reactor import LinkOption
from proton.utils import BlockingConnection

from harness.api import call
from harness.console import NAMES, logged_in, queue
from harness.protocol_pairs import CLIENTS
from harness.secured import SecuredBroker

pytestmark = pytest.mark.xdist_group("console")


def test_a_search_finds_a_name_as_it_is_shown_or_pasted(page, broker, connect):
    worker, other = connect("stomp", client_id="Worker-1"), connect("stomp")
    worker.subscribe("/queue/orders")
    other.subscribe("/queue/invoices")
    other.subscribe("/topic/prices")
    call(broker, "PUT", "topics/prices/subscriptions/audit")
    other.send("/queue/jobs", "x", properties={"AMQ_SCHEDULED_CRON": "0 6 29 2 *"})
    page.go("/subscriptions")
    unnamed, _ = page.texts(NAMES)
    for path, search, found in [
        ("subscriptions", "prices::audit", "prices::audit"),
        ("subscriptions", unnamed, unnamed),
        ("queues", "orders ", "orders"),
        ("queues", "\t/queue/orders\n", "orders"),
        ("topics", " /topic/prices", "prices"),
        ("connections", "worker-1 ", "Worker-1"),
        ("consumers", "worker-1 ", "orders Worker-1"),
    ]:
        page.go(f"/{path}?search={quote(search)}")
        assert " ".join(page.texts(NAMES)) == found, (path, search)
    page.go("/schedules?search=jobs%20")
    page.expect("#pager span", "1\N{EN DASH}1 of 1")
    page.go("/consumers?name=invoices&search=worker")
    page.wait_for("#list", "Nothing matches")


@pytest.mark.parametrize(
    "storage",
    ["disk", pytest.param("memory", marks=pytest.mark.settings("", in_memory=True))],
)
def test_a_page_from_before_a_restart_acts_on_nothing_else(page, broker, connect, storage):
    def subscribe() -> list[int]:
        connect("stomp").subscribe("/topic/prices")
        lists = [call(broker, "GET", path)[1]["items"] for path in ("connections", "subscriptions")]
        return [items[0]["id"] for items in lists]

    connection, subscription = subscribe()
    assert page.run(f"Number.isSafeInteger({max(connection, subscription)})")
    broker.crash()
    assert {connection, subscription}.isdisjoint(subscribe())
    call(broker, "PUT", "topics/prices/subscriptions/audit")
    page.new_tab(broker.origin)
    for action in f"/close?id={connection}", f"/act?subscription={subscription}&verb=pause":
        form = {"form": {"confirmed": "yes"}}
        assert page.call("request", ("post", action, form), ("status",)) == 404, (storage, action)
    page.go("/subscriptions")
    page.expect("#list td.minor .badge", "Empty", "Empty")
    assert broker.count("connections") == 1


def test_a_temporary_queue_is_listed_before_it_is_used(page, broker):
    class DynamicTarget(LinkOption):
        def apply(self, link):
            link.target.dynamic = True

    page.go("/queues")
    with closing(BlockingConnection(f"amqp://127.0.0.1:{broker.port}")) as connection:
        sender = connection.create_sender(None, name="unused", options=DynamicTarget())
        page.update_now()
        page.expect("#list .tag", "temporary")
        assert page.texts(NAMES)[0] in sender.remote_target.address


def test_a_phone_can_sort_by_every_order_and_sees_what_it_sorts_by(page, broker, stomp):
    stomp.send("/queue/older", "x")
    stomp.subscribe("/queue/newer")
    page.new_tab(broker.origin, viewport={"width": 375, "height": 700})
    page.go("/queues")
    for order, column, names in [
        ("Oldest", "Oldest", ["older", "newer"]),
        ("Consumers", "Consumers", ["newer", "older"]),
    ]:
        page.click(f"#sorts a:text-is('{order}')")
        page.expect("th[aria-sort]:visible", column)
        assert page.texts(NAMES) == names
        assert page.run("list.scrollWidth <= list.clientWidth")


def test_a_message_under_an_http_lease_names_no_connection(page, broker, stomp):
    stomp.send("/queue/q", "x")
    call(broker, "POST", "queues/q/receive?lease=1h")
    page.go(queue("q"))
    page.expect("td.why", "Held by an HTTP client")
    page.expect("#consumers td.name", "an HTTP client")
    assert call(broker, "GET", "consumers")[1]["items"][0]["client_kind"] == "http"


def test_the_page_of_a_connection_follows_it_until_it_closes(page, connect):
    worker = connect("stomp", client_id="worker")
    page.go("/connections")
    page.click(NAMES)
    page.wait_for("#list", "It consumes nothing")
    for number in range(51):
        worker.subscribe(f"/queue/q{number}")
    page.expect("#pager span", "1\N{EN DASH}50 of 51")
    worker.close()
    page.update_now()
    page.wait_for("#away", "There is no connection")


def test_only_an_administrator_sees_or_searches_the_names_of_clients(chromium, tmp_path):
    with SecuredBroker(tmp_path) as broker:
        shop = broker.add("shop", "--consume >")
        worker = CLIENTS["stomp"](broker.port, client_id="worker-1", config=shop)
        worker.subscribe("/queue/orders")
        chromium.new_tab(broker.origin, extraHTTPHeaders=logged_in(shop))
        chromium.go("/consumers")
        chromium.wait_for("#list", "orders")
        assert "worker-1" not in chromium.text("#list")
        chromium.go("/consumers?search=worker")
        chromium.wait_for("#list", "Nothing matches")
        assert chromium.go("/quotas") == 403
        worker.drop()
