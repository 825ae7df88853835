"""Tests of the console's content security policy, and of the actions it offers each user."""

import pytest

from harness.console import NAMES, queue
from harness.secured import SecuredBroker

pytestmark = pytest.mark.xdist_group("console")


def test_the_harness_detects_a_content_security_policy_violation(chromium, broker):
    chromium.new_tab(broker.origin)
    chromium.go("/")
    chromium.run("document.body.insertAdjacentHTML('beforeend', '<p style=\"color: red\">')")
    assert any("Content Security Policy" in error for error in chromium.errors)


def test_a_user_is_offered_only_what_they_may_do(chromium, tmp_path):
    page = chromium
    with SecuredBroker(tmp_path) as broker:
        broker.add("root", "--admin", "a long password")
        broker.add("reader", "--consume orders", "a long password")
        page.new_tab(broker.origin)
        page.go("/queues")
        page.log_in("root", "a long password")
        page.press("New queue")
        page.fill("dialog [name=name]", "secrets")
        page.keys("Enter")
        page.wait_for("#toast", "Created secrets.")
        page.expect("#actions :is(a, button)", "Send", "Pause", "Purge", "Delete")
        page.go("/send?to=orders")
        page.press("Send")
        page.wait_for("#toast", "Sent")
        assert page.errors == []

        page.new_tab(broker.origin)
        page.go("/")
        page.log_in("reader", "a long password")
        page.expect(NAMES, "orders")
        sections = ["Queues", "Topics", "Subscriptions", "Dead letters", "Schedules", "Consumers"]
        assert page.texts(".sidebar nav a") == sections
        assert page.texts("main button") == []
        page.go(queue("orders"))
        assert page.texts("main button") == ["Copy"]
        assert [page.go(path) for path in (queue("secrets"), "/connections")] == [403, 403]
        purge = "{method: 'POST', body: new URLSearchParams({confirmed: 'yes'})}"
        answer = page.run(f"fetch('act?name=orders&verb=purge', {purge}).then((r) => r.text())")
        assert "has no manage permission" in answer
        assert page.errors == []
