"""Tests of what the console shows of OpenWire: its messages, and XA branches."""

from contextlib import closing
from urllib.parse import quote

import pytest

from harness.api import call
from harness.drivers import activemq_driver

pytestmark = pytest.mark.xdist_group("console")


def test_a_branch_in_doubt_is_listed_and_can_be_committed(page, broker, stomp):
    stomp.send("/queue/in", "<b>order</b>", persistent=True)
    with closing(activemq_driver()) as java:
        java.call(op="prepare", uri=f"tcp://127.0.0.1:{broker.port}", address="in")
    page.go("/")
    page.click("nav a:text-is('Transactions')")
    page.expect("#list .badge", "In doubt")

    page.click("#list button:text-is('Commit')")
    page.press("Commit", "dialog")
    page.expect("#toast", "Committed the XA branch 1:696e:01.")
    page.expect("#list .badge", "Committed by an operator")

    [message] = call(broker, "GET", "queues/in.out/messages")[1]["items"]
    assert message["format"] == "openwire"
    page.go(f"/message?name=in.out&id={quote(message['id'])}")
    page.wait_for("pre", "<b>order</b>")
