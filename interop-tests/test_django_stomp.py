"""Tests django-stomp, which puts RabbitMQ's and ActiveMQ's headers on every frame."""

import json
import os
import subprocess
import sys

import pytest

from harness.broker import ROOT
from harness.client import TIMEOUT_SECONDS, wait_until
from harness.drivers import HERE


@pytest.mark.parametrize(
    ("publish_to", "consume_from"),
    [
        ("/queue/jobs", "/queue/jobs"),
        ("/topic/VirtualTopic.jobs", "Consumer.app.VirtualTopic.jobs"),
    ],
)
def test_it_publishes_consumes_and_finds_its_dead_letters(broker, publish_to, consume_from):
    command = [sys.executable, HERE / "django_app" / "app.py", str(broker.port)]
    output = subprocess.check_output(
        [*command, publish_to, consume_from],
        env=os.environ | {"PYTHONPATH": str(ROOT / ".venv" / "django")},
        timeout=3 * TIMEOUT_SECONDS,
    )
    assert [json.loads(line)["fails"] for line in output.splitlines()] == [False, True, True]
    wait_until(lambda: broker.count("messages") == 0, "every copy to be acknowledged")
