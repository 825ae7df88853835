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
    assert page.texts("#settings .facts div") == [
        "Max messages 1",
        "When full Drop the oldest messages",
        "Message TTL 1m 30s",
        "Dead letters <b>failed",
    ]
    page.wait_for("#figures", "0 expired, 2 dropped")
    page.wait_for("#consumers", "priority 4")
    page.wait_for("#consumers", "Timed out")
