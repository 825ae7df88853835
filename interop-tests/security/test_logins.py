"""Tests of authentication: passwords, SASL mechanisms, throttling and changes to users."""

import resource
import time
from base64 import b64decode
from contextlib import ExitStack
from dataclasses import replace

import pytest

from harness.client import Refused
from harness.client_config import ANONYMOUS, ClientConfig
from harness.sasl import AUTH, CHALLENGE, OK, OUTCOME, Sasl
from harness.secured import (
    connect_frame,
    dial,
    frame,
    log_in,
    read_frame,
    read_to_end,
    send_and_read,
)

WRONG = "the user or the password is wrong"


def plain(broker, response: str) -> tuple[int, list]:
    with Sasl(broker.port) as sasl:
        return sasl.begin("PLAIN", response.encode())


def scram(broker, user: str, password: str) -> tuple[dict, int]:
    with Sasl(broker.port) as sasl:
        return sasl.scram(user, password)


def is_disconnected(stream, why: str) -> bool:
    return why in read_to_end(stream).decode()


def test_with_no_users_any_login_or_none_is_accepted(connect, kind):
    for config in ANONYMOUS, ClientConfig("guest", "anything"):
        connect(kind, config=config).send("a", "text")


def test_with_users_only_the_right_password_is_accepted(connect, kind, root):
    for config in ANONYMOUS, ClientConfig("root", "wrong"), ClientConfig("Root", root.password):
        with pytest.raises(Refused, match=r"login is needed|is wrong|Authentication failed"):
            connect(kind, config=config)
    connect(kind, config=root).send("a", "text")


def test_amqp_without_sasl_is_told_that_a_login_is_needed(connect, root):
    with pytest.raises(Refused, match="a login is needed") as refusal:
        connect("amqp", sasl_enabled=False)
    assert refusal.value.condition == "amqp:unauthorized-access"


def test_frames_pipelined_after_a_login_are_processed_only_if_it_succeeds(broker, connect, root):
    for config in ANONYMOUS, replace(root, password="wrong"), root:
        with dial(broker.port) as stream:
            send = frame("SEND", {"destination": "a"}, str(config.password).encode())
            stream.sendall(connect_frame(config) + send + frame("DISCONNECT"))
            read_to_end(stream)
    connect("stomp", config=root).subscribe("a").expect(root.password)


def test_only_mechanisms_that_can_succeed_are_offered(broker):
    with Sasl(broker.port) as sasl:
        assert sasl.offer == ["PLAIN", "ANONYMOUS"]
    broker.add("ann")
    for mechanism in "ANONYMOUS", "EXTERNAL", "CRAM-MD5":
        with Sasl(broker.port) as sasl:
            assert sasl.offer == ["SCRAM-SHA-256", "PLAIN"]
            assert sasl.begin(mechanism, b"ann") == (OUTCOME, [AUTH])


def test_plain_cannot_authorize_as_another_user(broker, root):
    ann = broker.add("ann")
    for act_as, code in ("", OK), ("ann", OK), ("root", AUTH):
        assert plain(broker, f"{act_as}\0ann\0{ann.password}") == (OUTCOME, [code])
    for response in "", ann.password, "\0ann\0", f"\0ann\0{ann.password}\0more":
        assert plain(broker, response) == (OUTCOME, [AUTH])


def test_plain_may_wait_for_a_challenge(broker, root):
    with Sasl(broker.port) as sasl:
        assert sasl.begin("PLAIN", None)[0] == CHALLENGE
        assert sasl.respond(f"\0root\0{root.password}".encode()) == (OUTCOME, [OK])


def test_scram_authenticates_both_client_and_server(broker, root):
    assert scram(broker, "root", root.password)[1] == OK
    assert scram(broker, "root", "wrong")[1] == AUTH
    for first in b"", b"n,,", b"n,,n=root", b"p=tls-unique,,n=root,r=a", b"n,,n=\xff,r=a":
        with Sasl(broker.port) as sasl:
            assert sasl.begin("SCRAM-SHA-256", first) == (OUTCOME, [AUTH])


@pytest.mark.parametrize("has_seed", [True, False], ids=["as written", "edited"])
def test_no_answer_shows_whether_a_user_exists(broker, root, has_seed):
    broker.user("add", "certified", "--no-password")
    if not has_seed:
        broker.users_file.write_text(broker.users_file.read_text().replace("seed =", "#"))
    names = "root", "certified", "nobody", "somebody"
    [response] = {log_in(broker.port, ClientConfig(name, "wrong")) for name in names}
    assert WRONG in response
    challenges = [scram(broker, name, "wrong")[0] for name in names]
    assert len({(len(b64decode(challenge["s"])), challenge["i"]) for challenge in challenges}) == 1
    assert len({challenge["s"] for challenge in challenges}) == len(names)
    broker.restart()
    assert scram(broker, "nobody", "wrong")[0]["s"] == challenges[2]["s"]


def test_failed_logins_are_throttled_per_address_across_connections(broker, root):
    with ExitStack() as stack:
        streams = [stack.enter_context(dial(broker.port, "127.0.0.2")) for _ in range(4)]
        start = time.monotonic()
        for guess, stream in enumerate(streams):
            stream.sendall(connect_frame(ClientConfig("root", f"guess {guess}")))
        assert log_in(broker.port, root).startswith("CONNECTED")
        assert all(WRONG in read_frame(stream) for stream in streams)
    assert time.monotonic() - start >= 0.1 + 0.2 + 0.4 + 0.8
    broker.await_log('a login failed.*127.0.0.2.*user="root"')


@pytest.mark.settings("[limits]\nlogin_time = '60s'")
def test_a_thousand_clients_log_in_at_once_under_one_name(broker, root):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with ExitStack() as stack:
        start = time.monotonic()
        streams = [stack.enter_context(dial(broker.port)) for _ in range(1000)]
        for stream in streams:
            stream.sendall(connect_frame(root))
        assert all(stream.recv(9) == b"CONNECTED" for stream in streams)
        print(f"all were in after {time.monotonic() - start:.2f} s")


def test_no_password_reaches_an_error_or_the_log(broker, root):
    secret = root.password
    for request in [
        connect_frame(ClientConfig(secret, "root")),
        connect_frame(ClientConfig("root", secret), **{"heart-beat": "soon"}),
        connect_frame(ClientConfig("root", secret), **{"accept-version": "9"}),
        f"CONNECT\nlogin:root\npasscode {secret}\n\n\0".encode(),
        f"CONNECT\rlogin:root\rpasscode:{secret}\r\r\n\n\0".encode(),
        f"CONNECT\nlogin:root\npasscode:\n{secret}\n\n\0".encode(),
        f"CONNECT\npasscode:{secret}".encode() + b"\xff\n\n\0",
        f"SEND\npasscode:{secret}\n\n\0".encode(),
        f"GET /?passcode={secret} HTTP/1.1\r\nAuthorization: {secret}\r\n\r\n".encode(),
    ]:
        with dial(broker.port) as stream:
            stream.sendall(request)
            response = read_to_end(stream).decode()
        assert response.startswith(("ERROR", "HTTP/1.1 400"))
        assert secret not in response
    plain(broker, f"\0{secret}\0root")
    with Sasl(broker.port) as sasl:
        sasl.begin(secret, secret.encode())


@pytest.mark.parametrize(
    "change", [["remove", "ann"], ["passwd", "ann"], ["revoke", "ann", "--consume", "a"]]
)
def test_a_user_is_disconnected_on_removal_password_change_or_revocation(
    broker, connect, kind, root, change
):
    bystander = connect(kind, config=root)
    client = connect(kind, config=broker.add("ann", "--consume a"))
    bystander.send("a", "held")
    client.subscribe("a").expect_unacked("held")
    broker.user(*change, password="a new secret")
    with pytest.raises(Refused, match="was removed, or has a new password or fewer permissions"):
        client.wait(lambda: False, "the end")
    bystander.subscribe("a").expect("held")


def test_a_new_password_takes_effect_at_once(broker, root):
    assert log_in(broker.port, root).startswith("CONNECTED")
    broker.user("passwd", "root", password="a new secret")
    assert WRONG in log_in(broker.port, root)
    assert log_in(broker.port, ClientConfig("root", "a new secret")).startswith("CONNECTED")


def test_logins_are_required_from_the_first_user_on_even_after_the_last_is_removed(broker):
    with dial(broker.port) as stream:
        assert send_and_read(stream, connect_frame()).startswith("CONNECTED")
        broker.add("ann")
        assert is_disconnected(stream, "a login is needed from now on")
    broker.user("remove", "ann")
    assert "a login is needed" in log_in(broker.port)
    broker.restart()
    assert "a login is needed" in log_in(broker.port)


@pytest.mark.parametrize("damage", ["deleted", "mistyped"])
def test_a_damaged_file_leaves_the_users_as_they_were(broker, root, damage):
    assert log_in(broker.port, root).startswith("CONNECTED")
    if damage == "deleted":
        broker.users_file.unlink()
    else:
        with broker.users_file.open("a") as file:
            file.write("sned = ['a']\n")
    broker.await_log("keeping the previous users")
    assert log_in(broker.port, root).startswith("CONNECTED")
    assert "a login is needed" in log_in(broker.port)


@pytest.mark.settings("allow_anonymous = true")
def test_anonymous_clients_have_only_the_permissions_of_the_anonymous_user(
    broker, connect, kind, root
):
    with pytest.raises(Refused, match='"anonymous" has no consume permission'):
        connect(kind).subscribe("/topic/news")
    broker.user("add", "anonymous", "--no-password", "--consume", "/topic/news")
    news = connect(kind).subscribe("/topic/news")
    connect(kind, config=root).send("/topic/news", "public")
    news.expect("public")
    assert WRONG in log_in(broker.port, ClientConfig("root", "wrong"))
