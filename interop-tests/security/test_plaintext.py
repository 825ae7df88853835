"""Passwords without TLS from another machine, which is an address in the test's own network."""

import subprocess
import sys

import pytest

from harness.broker import BINARY
from harness.client import PATIENCE
from harness.namespace import namespace
from harness.secured import SecuredBroker

AFAR = "10.0.0.1"
LISTENER = "[[listener]]\naddress = '0.0.0.0:5672'"
PASSWORD = "a secret of root's"

# Opens a connection, and logs in on it only when its standard input ends.
SLOW_LOGIN = f"""
import socket, sys
slow = socket.create_connection(("{AFAR}", 5672))
slow.sendall(b"CONNECT\\n")
print("open", flush=True)
sys.stdin.read()
slow.sendall(b"login:root\\npasscode:{PASSWORD}\\n\\n\\0")
print(slow.recv(4096))
"""


@pytest.fixture
def launcher():
    set_up = f"ip link set lo up && ip address add {AFAR}/32 dev lo"
    with namespace(set_up, network=True) as inside:
        yield inside.launcher


def run(launcher, *arguments) -> tuple[int, str]:
    command = [*launcher, "env", f"FERRYMQ_PASSWORD={PASSWORD}", BINARY, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    return done.returncode, done.stderr


def send(launcher, host: str, *login: str) -> tuple[int, str]:
    return run(launcher, "send", f"--url=amqp://{host}", *login, "orders", "text")


def test_the_first_user_ends_plain_text_from_other_machines(launcher, tmp_path):
    settings = f"allow_anonymous = true\n{LISTENER}"
    with SecuredBroker(tmp_path, settings, launcher=launcher) as broker:
        assert send(launcher, AFAR)[0] == 0
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([*launcher, sys.executable, "-c", SLOW_LOGIN], **pipes) as slow:
            assert slow.stdout.readline() == "open\n"
            broker.add("root", "--admin", PASSWORD)
            assert "TLS is needed" in slow.communicate(timeout=PATIENCE)[0]
        assert "TLS is needed" in send(launcher, AFAR)[1]
        assert send(launcher, AFAR, "--user=root")[0] != 0
        broker.await_log("--plaintext always")
        assert send(launcher, "127.0.0.1", "--user=root")[0] == 0
    for exposed in "--listen=0.0.0.0:0", "--http=0.0.0.0:0":
        status, complaint = run(launcher, "serve", "--data-dir", broker.data, exposed)
        assert (status, "passwords would cross the network" in complaint) == (1, True)


def test_the_operator_may_allow_plain_text(launcher, tmp_path):
    settings = f"allow_anonymous = true\n[tls]\nplaintext = 'always'\n{LISTENER}"
    with SecuredBroker(tmp_path, settings, launcher=launcher) as broker:
        broker.add("root", "--admin", PASSWORD)
        assert send(launcher, AFAR, "--user=root")[0] == 0
        broker.restart()
        assert send(launcher, AFAR, "--user=root")[0] == 0
