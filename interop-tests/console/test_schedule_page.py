"""Tests of the console's page of schedules."""

import pytest

pytestmark = pytest.mark.xdist_group("console")


@pytest.mark.settings('[[policy]]\nqueues = "full"\nmax_messages = 1')
def test_schedules_are_listed_with_their_problems_and_can_be_deleted(page, stomp):
    stomp.send("/queue/<b>", "x", properties={"AMQ_SCHEDULED_CRON": "0 6 29 2 *"})
    timing = {"AMQ_SCHEDULED_PERIOD": 10, "AMQ_SCHEDULED_REPEAT": 4}
    stomp.send("/queue/full", "x", properties=timing)
    page.go("/")
    page.click("nav a:text-is('Schedules')")
    page.expect("#list td:nth-child(2)", "0 6 29 2 *", "5 times, every 10ms")
    page.expect("#list .badge", "Blocked")

    page.click("#list tr:first-child button")
    page.press("Delete", "dialog")
    page.expect("#toast", "Deleted the schedule for /queue/<b>.")
    page.expect("#list td:nth-child(2)", "5 times, every 10ms")
