"""Tests that the console's pages update as the broker's state changes."""

import pytest

from harness.broker import Broker
from harness.console import FOCUSED, LISTS, NAMES, PREVIEWS, queue

pytestmark = pytest.mark.xdist_group("console")


def test_an_empty_broker_says_how_to_connect_under_a_strict_policy(page, broker):
    for path in [*LISTS, "/attention", "/quotas", "/links", "/send", queue("missing")]:
        policy = page.call(("goto", path), ("headers",))["content-security-policy"]
        assert "default-src 'none'" in policy
        assert "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy
    page.wait_for("main", 'There is no queue named "missing"')

    page.go("/queues")
    command = page.text(".recipes code:has([data-base])").split()
    assert command == ["curl", "-d", "hello", f"{broker.origin}/api/queues/orders/messages"]
    page.call("request", ("post", command[-1], {"data": "hello"}), ("status",))
    page.expect(NAMES, "orders")  # The page's own timer triggers this update.

    page.call("request", ("put", "/api/queues/new"), ("status",))
    page.go(queue("new"))
    page.wait_for("#rows .recipes", "/queue/new")
    page.call("request", ("post", "/api/queues/new/messages", {"data": "first"}), ("status",))
    page.update_now()
    page.expect(PREVIEWS, "first")


def test_updates_keep_focus_selection_scroll_and_checkboxes(page, broker, stomp):
    for number in range(30):
        stomp.send(f"/queue/q{number:02}", "a")
    page.go("/queues?sort=depth")
    page.call(("focus", "a:text-is('q25')"))
    scrolled = page.run("scrollY")
    assert scrolled > 0
    stomp.send_each("/queue/q24", "b")
    stomp.send_each("/queue/q26", "b", "c")
    stomp.send_each("/queue/q25", "b", "c", "d")
    page.update_now()
    page.expect(f"{NAMES} >> nth=0", "q25")
    assert page.run(f"[{FOCUSED}, scrollY]") == ["q25", scrolled]

    page.go(queue("q25"))
    page.click("tbody input >> nth=1")
    page.run("getSelection().selectAllChildren(document.querySelector('.tile .detail'))")
    selected = page.run("String(getSelection())")
    stomp.send("/queue/q25", "e")
    page.update_now()
    page.expect(".tile dd >> nth=0", "5")
    assert page.run("String(getSelection())") == selected
    assert page.texts("tr:has(:checked) td.preview") == ["b"]
    assert page.texts(PREVIEWS) == ["a", "b", "c", "d"]
    page.click(".stale")
    page.expect(PREVIEWS, "a", "b", "c", "d", "e")
    assert page.texts("tr:has(:checked) td.preview") == ["b"]


def test_updates_stop_while_hidden_or_paused_and_report_an_unreachable_broker(page, broker, stomp):
    page.call("clock", ("install",))
    page.go("/")
    hide = "Object.defineProperty(document, 'hidden', {{value: {}, configurable: true}}), 0"

    def fetches_within_a_minute() -> bool:
        page.run("window.asked = false; window.realFetch ??= fetch; 0")
        page.run("window.fetch = (...args) => (window.asked = true) && realFetch(...args); 0")
        page.call("clock", ("runFor", 60_000))
        return page.run("window.asked")

    page.run(hide.format("true"))
    page.update_now()
    assert not fetches_within_a_minute()
    page.run(hide.format("false"))
    page.click("#pulse")
    assert not fetches_within_a_minute()

    stomp.send("/queue/q", "a")
    page.click("#pulse")
    page.expect(".tile dd >> nth=0", "1")
    page.wait_for(".plot svg")
    broker.stop()
    page.update_now()
    page.wait_for("#away", "The broker is not answering")


def test_a_standby_shows_a_notice_and_then_the_console_after_it_takes_over(chromium, cluster):
    active = cluster.add().await_active()
    standby = cluster.add().await_standby()
    chromium.new_tab(standby.origin)
    assert chromium.go("/queues") == 503
    chromium.wait_for("main", "standing by: another broker is active")
    active.stop()
    chromium.wait_for("main", "No queues yet")
    assert chromium.errors == []


@pytest.mark.settings('network.node = "berlin"')
def test_links_show_their_state_and_a_node_can_be_forgotten(page, broker, stomp, tmp_path):
    berlin, directory = f"amqp://127.0.0.1:{broker.port}", tmp_path / "paris"
    directory.mkdir()
    bridge = f"name = 'b'\ndirection = 'in'\nlocal = 'l'\nurl = '{berlin}'\nremote = 'r'"
    settings = f"network = {{ node = 'paris', peers = ['{berlin}'] }}\n[[bridge]]\n{bridge}"
    with Broker(directory, settings) as paris:
        stomp.send("/queue/r", "across")
        page.go(f"{paris.origin}/links")
        page.expect("#bridges td.number", "Remote", "1", "0", "0")
        page.expect(".badge", "Up", "Up")
        page.new_tab(broker.origin)
        page.go("/links")
        page.expect("#nodes td.name", "paris")
    stomp.send("/queue/q@paris", "stranded")
    page.update_now()
    page.expect("#nodes .badge", "Down")
    page.press("Forget")
    page.press("Forget", "dialog")
    page.wait_for("#toast", "Forgot the node paris, and dead-lettered 1 message.")
    page.wait_for("#nodes", "It has met no other.")
