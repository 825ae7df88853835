"""Tests Ruby's `stomp` gem and PHP's `stomp` extension, against a requester that uses AMQP."""

import subprocess

import pytest
from proton import Message

from harness.amqp_client import DATA
from harness.client import TIMEOUT_SECONDS
from harness.drivers import HERE

BODY = b"\x00\xfe\xff\n\x00"
WORKERS = {
    "ruby-1.0": ("ruby", "ruby/worker.rb", "1.0"),
    "ruby-1.1": ("ruby", "ruby/worker.rb", "1.1"),
    "ruby-1.2": ("ruby", "ruby/worker.rb", "1.2"),
    "php": ("php", "php/worker.php"),
}


@pytest.mark.parametrize("worker", WORKERS)
def test_a_worker_replies_in_a_transaction_and_resumes_a_subscription(broker, amqp, worker):
    request = Message(BODY, inferred=True, reply_to="replies", correlation_id="c-17")
    amqp.send_message("requests", request)
    interpreter, script, *options = WORKERS[worker]
    command = [interpreter, HERE / script, str(broker.port), *options]
    output = subprocess.check_output(command, text=True, timeout=TIMEOUT_SECONDS)
    assert output == "kept\n"

    [reply] = amqp.subscribe("replies").available()
    assert (reply.body, reply.correlation_id, reply.amqp.durable) == ((DATA, BODY), "c-17", True)
    # PHP writes the word in ISO 8859-1, and Ruby in UTF-8.
    assert reply.properties == {"class": "Shop\\Order", "word": "déjà", "ending": "commit"}
    amqp.subscribe("requests").expect_nothing()
