"""Tests of actions whose session, dialog, user or broker ends before they do."""

import pytest

from harness.api import call
from harness.backlog import SLOW_SELECTOR, fill_slow
from harness.client import wait_until
from harness.console import queue
from harness.secured import SecuredBroker

pytestmark = pytest.mark.xdist_group("console")

ENDED = "Your session has ended."
ALERT = "dialog[open] [role=alert]"


@pytest.fixture
def broker(tmp_path):
    with SecuredBroker(tmp_path, "[console]\nsession_idle_time = '1h'") as broker:
        fill_slow(broker)
        yield broker


def start_slow_deletion(page):
    page.fill("[name=selector]", SLOW_SELECTOR)
    page.choose("scope", "all")
    page.press("Delete", "#chosen")
    page.wait_for("dialog:has(progress)", "Found 3 messages so far")
    page.press("Stop", "dialog")
    page.press("Delete", "dialog")
    page.wait_for("dialog:has(progress)", "Deleted 3 messages so far")


def enter_as_new_user(page, broker, name: str, rights: str = "--consume q --manage q"):
    user = broker.add(name, rights)
    page.new_tab(broker.origin)
    page.go(queue("q"))
    page.log_in(user.user, user.password)
    return user


def test_a_progress_dialog_does_not_keep_its_session(page, broker, tmp_path):
    ann = enter_as_new_user(page, broker, "ann")
    start_slow_deletion(page)
    (tmp_path / "ferrymq.toml").write_text("[console]\nsession_idle_time = '3s'")
    page.wait_for(".login [role=status]", ENDED)
    page.log_in(ann.user, ann.password)
    page.wait_for("#jobs:has(progress)", "Deleted 3 messages so far")


def test_a_user_with_a_new_password_learns_that_the_action_was_cut_short(page, broker):
    enter_as_new_user(page, broker, "ann")
    start_slow_deletion(page)
    broker.user("passwd", "ann", password="another password")
    page.log_in("ann", "another password")
    page.wait_for("#jobs", "has a new password or fewer permissions. Deleted 3 messages.")
    assert "Started by" not in page.text("#jobs")

    enter_as_new_user(page, broker, "bob")
    assert page.texts("#jobs .job") == []
    enter_as_new_user(page, broker, "root", "--admin")
    page.wait_for("#jobs", "Started by ann")


def test_stop_takes_effect_although_the_dialog_is_closed_at_once(page, broker):
    page.go(queue("q"))
    start_slow_deletion(page)
    page.run(
        "for (const control of ['[name=stop]', '[data-cancel]']) "
        "document.querySelector(`dialog ${control}`).click()"
    )
    wait_until(
        lambda: (
            [job["state"] for job in call(broker, "GET", "jobs")[1]["items"]] == ["stopped"] * 2
        ),
        "the deletion to stop",
    )


def test_the_dialog_says_that_a_restart_has_cut_its_action_short(page, broker):
    page.go(queue("q"))
    start_slow_deletion(page)
    broker.kill()
    page.expect(ALERT, "The broker is not answering, so this progress is out of date.")
    broker.start_on_same_http_port()
    page.wait_for(ALERT, "a restart has cut it short")
    assert page.texts("dialog :is(progress, button)") == []
