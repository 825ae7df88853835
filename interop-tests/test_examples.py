"""Runs every file in examples/, and checks that the manual shows each one as it is."""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness.broker import ROOT
from harness.browser import Browser
from harness.client import TIMEOUT_SECONDS

EXAMPLES = ROOT / "examples"
GETTING_STARTED = ROOT / "docs" / "getting-started.md"
JARS = ROOT / "interop-tests" / "java" / "target" / "dependency" / "*"
INTERPRETERS = {
    ".py": [sys.executable],
    ".js": ["node"],
    ".java": ["java", "-XX:TieredStopAtLevel=1", "-cp", JARS],
}
ORDER = {"item": "ferry ticket", "count": 2, "return": True}
# The entries that each receiver prints for the order. Java's `Map.of` has no fixed order.
PRINTED = {
    "receive.py": {"'item': 'ferry ticket'", "'count': 2", "'return': True"},
    "receive.js": {"item: 'ferry ticket'", "count: 2", "return: true"},
    "Receive.java": {"item=ferry ticket", "count=2", "return=true"},
}


@contextmanager
def running(name: str, broker, **streams):
    """Starts an example against the broker, and kills it when the block ends."""
    path = EXAMPLES / name
    environment = os.environ | {"FERRYMQ_PORT": str(broker.port), "FORCE_COLOR": "0"}
    command = [*INTERPRETERS[path.suffix], path]
    with subprocess.Popen(command, env=environment, text=True, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def await_acknowledgement(broker):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while broker.count("acknowledged") != 1:
        assert time.monotonic() < deadline, "the receiver did not acknowledge the order"
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("sender", "receiver"),
    [("send.py", "receive.js"), ("send.js", "Receive.java"), ("Send.java", "receive.py")],
)
def test_a_persistent_order_reaches_a_receiver_in_another_language(broker, sender, receiver):
    with running(sender, broker) as process:
        assert process.wait() == 0
    broker.crash()
    with running(receiver, broker, stdout=subprocess.PIPE) as process:
        printed = process.stdout.readline()
        assert set(printed.strip("{ }\n").split(", ")) == PRINTED[receiver]
        await_acknowledgement(broker)
    if receiver == "receive.js":
        assert f"// {printed}" in (EXAMPLES / receiver).read_text()


@pytest.mark.settings('[[policy]]\nqueues = "orders"\nmax_bytes = 1')
@pytest.mark.parametrize("sender", ["send.py", "send.js", "Send.java"])
def test_a_sender_reports_a_refusal_and_fails(broker, sender):
    with running(sender, broker, stderr=subprocess.PIPE) as process:
        assert "can never fit in /queue/orders" in process.communicate()[1]
        assert process.returncode == 1


@pytest.fixture
def site():
    """Serves the checkout on loopback, as the manual's `python3 -m http.server` does."""
    handler = partial(SimpleHTTPRequestHandler, directory=ROOT)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://localhost:{server.server_port}"
        server.shutdown()


def test_the_browser_page_sends_an_order_and_receives_it(broker, site):
    with closing(Browser()) as browser:
        browser.new_tab(site)
        assert browser.go(f"/examples/browser.html?port={broker.port}") == 200
        browser.click("#send")
        browser.wait_for("#received", "ferry ticket")
        assert json.loads(browser.text("#received")) == ORDER
        await_acknowledgement(broker)
        assert browser.errors == []


@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES.glob("*.*")))
def test_the_getting_started_page_shows_the_example(name):
    assert f"\n{(EXAMPLES / name).read_text()}```\n" in GETTING_STARTED.read_text()


@pytest.mark.parametrize("name", ["send.py", "receive.js"])
def test_the_readme_shows_the_example(name):
    assert (EXAMPLES / name).read_text() in (ROOT / "README.md").read_text()
