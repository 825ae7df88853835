"""Tests of the client commands on a terminal, over TLS and WebSocket, and with stock clients."""

import json
import os
import pty
import select
import subprocess

import pytest
from proton import UNDESCRIBED, Array, Data, Message, int32, symbol

from harness.amqp_client import ANNOTATIONS, DATA, SEQUENCE, VALUE, section
from harness.broker import BINARY
from harness.client import TIMEOUT_SECONDS
from harness.client_config import Certificate
from harness.secured import SecuredBroker, tls_settings


@pytest.fixture
def certificates(tmp_path):
    authority = Certificate(tmp_path, "authority", is_ca=True)
    return authority, authority.issue("broker")


@pytest.fixture
def broker(tmp_path, certificates):
    authority, own = certificates
    with SecuredBroker(tmp_path, tls_settings(own, f"client_ca = '{authority.path}'")) as broker:
        yield broker


def environment(broker, amqp="amqp", http="http") -> dict:
    return {
        "FERRYMQ_URL": f"{amqp}://127.0.0.1:{broker.port}",
        "FERRYMQ_API": f"{http}://127.0.0.1:{broker.http_port}",
    }


def run(env: dict, *arguments, stdin=b"", status=0) -> bytes:
    """Runs a command, and returns its output, or its error output if `status` is not 0."""
    done = subprocess.run(
        [BINARY, *arguments], env=env, input=stdin, capture_output=True, timeout=TIMEOUT_SECONDS
    )
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


def at_terminal(env: dict, *arguments, prompt=b"", answer=b"") -> tuple[int, bytes]:
    """Runs a command on a pseudo-terminal, and returns its exit status and the output."""
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", BINARY, *arguments]
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    process = subprocess.Popen(command, env=env | {"PATH": os.environ["PATH"]}, **streams)
    os.close(theirs)
    shown = b""
    try:
        while select.select([ours], [], [], TIMEOUT_SECONDS)[0] and (more := os.read(ours, 4096)):
            shown += more
            if answer and prompt in shown:
                answer = answer[os.write(ours, answer) :]
    except OSError:  # Linux reports EIO when the other end has closed.
        process.wait(TIMEOUT_SECONDS)
    finally:
        process.kill()
        os.close(ours)
    return process.wait(), shown


@pytest.mark.parametrize("scheme", ["amqps", "amqp+ws", "amqp+wss"])
def test_every_transport_carries_a_large_binary_body(broker, certificates, scheme):
    env = environment(broker, scheme)
    env |= {} if scheme == "amqp+ws" else {"FERRYMQ_CA": certificates[0].path}
    body = bytes(range(256)) * 4000
    run(env, "send", "q", stdin=body)
    assert run(env, "receive", "q") == body


def test_a_certificate_is_checked_and_can_be_a_login(broker, certificates):
    authority, _ = certificates
    shop, env = authority.issue("shop"), environment(broker, "amqps", "https")
    broker.user("add", "shop", "--admin", "--no-password")
    for command in (["send", "q", "x"], ["queues"]):
        assert b"--ca" in run(env, *command, status=3)
        command += ["--ca", authority.path]
        assert b"has none" in run(environment(broker), *command, status=2)
        assert b"--user" in run(env, *command, status=4)
        run(env, *command, "--cert", shop.path, "--key", shop.key)


def test_a_self_signed_certificate_that_is_not_trusted_is_called_unknown(tmp_path):
    (broker_directory := tmp_path / "own").mkdir()
    own = Certificate(broker_directory, "broker", is_ca=True)
    with SecuredBroker(broker_directory, tls_settings(own)) as broker:
        env = environment(broker, "amqps")
        assert b"UnknownIssuer" in run(env, "send", "q", "x", status=3)


def test_a_purge_at_a_terminal_asks_first(broker):
    env = environment(broker)
    run(env, "send", "q", "a", "b")
    for answer, status, left in [(b"\n", 1, 2), (b"no\n", 1, 2), (b"Y\n", 0, 0)]:
        ended, shown = at_terminal(env, "purge", "q", prompt=b"[y/N]", answer=answer)
        assert (ended, b"has 2 messages waiting" in shown) == (status, True)
        assert len(run(env, "browse", "q", "--json").splitlines()) == left
    assert at_terminal(env, "purge", "q", "--yes") == (0, b"deleted 0 messages\r\n")


def test_a_password_comes_from_a_prompt(broker):
    answer = broker.add("root", "--admin").password.encode() + b"\n"
    command = "status", "--user", "root"
    status, shown = at_terminal(environment(broker), *command, prompt=b"root: ", answer=answer)
    assert (status, b"connections" in shown) == (0, True), shown


def test_escape_sequences_in_a_body_are_not_passed_to_a_terminal(broker):
    run(environment(broker), "send", "q", stdin=b"a\x1b]0;title\x07\xff\nb")
    shown = b"a\\u{1b}]0;title\\u{7}\\xff\r\nb\r\n"
    assert at_terminal(environment(broker), "receive", "q") == (0, shown)


def test_a_stock_client_gets_each_type_of_body(broker, amqp):
    env, messages = environment(broker), amqp.subscribe("q")
    for flags, body in [
        (["--lines"], (VALUE, "{}")),
        (["--content-type", "application/json"], (VALUE, "{}")),
        ([], (DATA, b"{}")),
        (["--body-type", "map"], (VALUE, {})),
    ]:
        run(env, "send", "q", *flags, stdin=b"{}")
        assert messages.take().body == body


def test_receive_prints_every_type_of_body_from_a_stock_client(broker, amqp):
    annotated = section(ANNOTATIONS, {symbol("x-list"): [1]})
    for message, written in [
        (annotated + section(VALUE, "a"), b"a\n"),
        (section(DATA, b"a") + section(DATA, b"b"), b"ab"),
        (section(SEQUENCE, [1, "a"]) + section(SEQUENCE, [None]), b'[1,"a",null]\n'),
        (section(VALUE, {symbol("a"): [{"b": b"\xff"}]}), b'{"a":[{"b":"/w=="}]}\n'),
        (section(VALUE, {"long": "x" * 600_000}), b'{"long":"' + b"x" * 600_000 + b'"}\n'),
        (section(VALUE, "x" * 600_000), b"x" * 600_000 + b"\n"),
        (section(VALUE, [Array(UNDESCRIBED, Data.INT)]), b"[[]]\n"),
        (section(VALUE, None), b"\n"),
        (Message(subject="no body"), b"\n"),
    ]:
        amqp.send_message("q", message)
        assert run(environment(broker), "receive", "q") == written
    amqp.send_message("q", Message(body="a", correlation_id="c", properties={"n": int32(1)}))
    shown = json.loads(run(environment(broker), "receive", "q", "--json"))
    assert (shown["headers"]["correlation_id"], shown["headers"]["timestamp"]) == ("c", None)
    assert shown["properties"] == [{"name": "n", "type": "int", "value": 1}]
