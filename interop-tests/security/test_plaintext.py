"""Tests of passwords sent without TLS from a non-loopback address in a network namespace."""

import subprocess
import sys

import pytest

from harness.broker import BINARY
from harness.client import TIMEOUT_SECONDS
from harness.namespace import namespace
from harness.secured import SecuredBroker

REMOTE_ADDRESS = "10.0.0.1"
LISTENER = "[[listener]]\naddress = '0.0.0.0:5672'"
PASSWORD = "a secret of root's"

# This script opens a connection, and logs in on it only when its standard input closes.
SLOW_LOGIN = f"""
import socket, sys
slow = socket.create_connection(("{REMOTE_ADDRESS}", 5672))
slow.sendall(b"CONNECT\\n")
print("open", flush=True)
sys.stdin.read()
slow.sendall(b"login:root\\npasscode:{PASSWORD}\\n\\n\\0")
print(slow.recv(4096))
"""


@pytest.fixture
def launcher():
    set_up = f"ip link set lo up && ip address add {REMOTE_ADDRESS}/32 dev lo"
    with namespace(set_up, network=True) as inside:
        yield inside.launcher


def run(launcher, *arguments) -> tuple[int, str]:
    command = [*launcher, "env", f"FERRYMQ_PASSWORD={PASSWORD}", BINARY, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    return done.returncode, done.stderr


def send(launcher, host: str, *login: str) -> tuple[int, str]:
    return run(launcher, "send", f"--url=amqp://{host}", *login, "orders", "text")


def test_adding_the_first_user_makes_remote_clients_need_tls(launcher, tmp_path):
    settings = f"allow_anonymous = true\n{LISTENER}"
    with SecuredBroker(tmp_path, settings, launcher=launcher) as broker:
        assert send(launcher, REMOTE_ADDRESS)[0] == 0
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([*launcher, sys.executable, "-c", SLOW_LOGIN], **pipes) as slow:
            assert slow.stdout.readline() == "open\n"
            broker.add("root", "--admin", PASSWORD)
            assert "TLS is needed" in slow.communicate(timeout=TIMEOUT_SECONDS)[0]
        assert "TLS is needed" in send(launcher, REMOTE_ADDRESS)[1]
        assert send(launcher, REMOTE_ADDRESS, "--user=root")[0] != 0
        broker.await_log("--plaintext always")
        assert send(launcher, "127.0.0.1", "--user=root")[0] == 0
    for exposed in "--listen=0.0.0.0:0", "--http=0.0.0.0:0":
        status, error_output = run(launcher, "serve", "--data-dir", broker.data, exposed)
        assert (status, "passwords would cross the network" in error_output) == (1, True)


def test_the_operator_may_allow_plain_text(launcher, tmp_path):
    settings = f"allow_anonymous = true\n[tls]\nplaintext = 'always'\n{LISTENER}"
    with SecuredBroker(tmp_path, settings, launcher=launcher) as broker:
        broker.add("root", "--admin", PASSWORD)
        assert send(launcher, REMOTE_ADDRESS, "--user=root")[0] == 0
        broker.restart()
        assert send(launcher, REMOTE_ADDRESS, "--user=root")[0] == 0
