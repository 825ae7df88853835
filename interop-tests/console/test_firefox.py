"""Runs the console's main pages in Firefox."""

from contextlib import closing

import pytest

from harness.browser import Browser
from harness.client import wait_until
from harness.console import LISTS, NAMES, PREVIEWS, queue
from harness.secured import SecuredBroker

pytestmark = pytest.mark.xdist_group("console")


@pytest.fixture
def broker(tmp_path):
    with SecuredBroker(tmp_path) as broker:
        yield broker


def test_an_operator_logs_in_watches_acts_and_logs_out(broker, connect):
    root = broker.add("root", "--admin")
    client = connect("stomp", config=root)
    client.send("/queue/orders", "first")
    with closing(Browser("firefox")) as page:
        page.new_tab(broker.origin)
        page.go("/queues")
        assert "Firefox/" in page.run("navigator.userAgent")
        page.log_in(root.user, root.password)
        page.expect(NAMES, "orders")
        client.send("/queue/prices", "second")
        page.wait_for(NAMES, "prices")

        for path in *LISTS, "/schedules", "/transactions", "/links", "/send", queue("orders"):
            assert page.go(path) == 200, path
            page.wait_for("html[data-pulse=live] main h1")
        page.click(f"{PREVIEWS} a")
        page.wait_for("main pre", "first")

        page.go(queue("orders"))
        page.press("Purge")
        page.press("Purge", "dialog")
        page.wait_for("#toast:not(:empty):not(.bad)")
        assert client.browse("/queue/orders") == []

        page.press("Log out", ".sidebar")
        page.wait_for(".login", "You have logged out.")
        assert page.errors == []

        # The checks above would pass if Firefox did not report its errors.
        page.run("void setTimeout(() => { throw new Error('on purpose') })")
        assert "on purpose" in wait_until(lambda: page.errors, "the script error")[0]
