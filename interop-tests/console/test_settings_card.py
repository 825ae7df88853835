"""Tests of how the console shows a queue's settings, its drops and its consumers' state."""

import pytest

from harness.console import queue

pytestmark = pytest.mark.xdist_group("console")


@pytest.mark.settings('[[policy]]\nqueues = "q"\nack_timeout = "50ms"\nmax_failures = 1')
def test_a_queue_shows_its_settings_its_drops_and_a_consumer_that_timed_out(page, stomp):
    arguments = {
        "x-max-length": 1,
        "x-message-ttl": 90_000,
        "x-dead-letter-exchange": "",
        "x-dead-letter-routing-key": "<b>failed",
    }
    stomp.send_each("/queue/q", "1", "2", "3", properties=arguments)
    stomp.subscribe("/queue/q?consumer.priority=4").expect_unacked("3")
    page.go(queue("q"))
    rows = [" ".join(row.split()) for row in page.texts("#settings tbody tr")]
    assert rows[:8] == [
        "max_messages 1 A client",
        "overflow drop-oldest A client",
        "message_ttl 1m 30s A client",
        "expiry_queue <b>failed A client",
        "dead_letter_queue <b>failed A client",
        "max_failures 1 Policy q at line 1",
        "retry_delay 100ms Default",
        "max_retry_delay 30s Default",
    ]
    page.wait_for("#figures", "0 expired, 2 dropped")
    page.wait_for("#consumers", "priority 4")
    page.wait_for("#consumers", "Timed out")
