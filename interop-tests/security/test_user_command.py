"""Tests of the `ferrymq user` command and of the users file that it writes."""

import os
import pty
import stat
import subprocess
import termios
import time
import tomllib
from base64 import b64decode, b64encode
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.broker import BINARY
from harness.sasl import scram_keys
from harness.secured import ferrymq


@pytest.fixture
def file(tmp_path):
    return tmp_path / "data" / "users.toml"


@pytest.fixture
def user(file):
    return lambda *words, stdin=b"secret\n": ferrymq("user", *words, "--users", file, stdin=stdin)


def has_password(file, name: str, password: str) -> bool:
    scheme, cost, keys = tomllib.loads(file.read_text())["users"][name]["password"].split("$")
    iterations, salt = cost.split(":")
    expected = scram_keys(password, b64decode(salt), int(iterations))[1:]
    return (scheme, keys) == ("SCRAM-SHA-256", b":".join(map(b64encode, expected)).decode())


def test_add_stores_a_salted_hash_that_only_the_owner_can_read(user, file):
    for name in "ann", "bob":
        assert user("add", name)[0] == 0
        assert has_password(file, name, "secret")
    assert "secret" not in file.read_text()
    assert (
        len({entry["password"] for entry in tomllib.loads(file.read_text())["users"].values()}) == 2
    )
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file, file.parent)] == [0o600, 0o700]


@pytest.mark.parametrize(
    ("typed", "password"),
    [
        (b"a b", "a b"),
        (b"a b\r\n", "a b"),
        (b"\xef\xbb\xbfa b\r\n\r\n", "a b"),
        (b"a b\nsome notes\n", "a b"),
        ("cafe\u0301\n".encode(), "caf\u00e9"),
    ],
)
def test_a_password_is_the_first_line_of_standard_input(user, file, typed, password):
    assert user("add", "ann", stdin=typed)[0] == 0
    assert has_password(file, "ann", password)


@pytest.mark.parametrize(
    ("words", "stdin", "cause"),
    [
        ("add ann", b"other\n", "already a user"),
        ("add bob", b"", "the password is empty"),
        ("add bob", b"a\tb\n", "a character that SASL forbids"),
        ("add bob", "secret\n".encode("utf-16"), "UTF-8"),
        ("add bob", b"secret \r\n", "ends with a space"),
        ("add a:b", b"secret\n", "expected a name"),
        ("passwd bob", b"secret\n", 'no user "bob"'),
        ("remove bob", b"", 'no user "bob"'),
        ("grant ann", b"", "name a permission"),
        ("grant ann --send orders*", b"", "a wildcard is a whole word"),
        ("grant ann --send /queue/orders*", b"", "a wildcard is a whole word"),
        ("grant ann --send a,b", b"", "expected one pattern"),
        ("revoke ann --send a.b", b"", "no such permission"),
        ("revoke ann --admin", b"", "no such permission"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(user, file, words, stdin, cause):
    user("add", "ann", "--send", "a.>")
    before = file.read_text()
    status, printed = user(*words.split(), stdin=stdin)
    assert (status != 0, cause in printed, file.read_text()) == (True, True, before), printed


def test_the_list_shows_permissions_and_no_hash(user):
    user("add", "root", "--admin")
    user("add", "shop", "--no-password", "--send", "orders.>", "--consume", "topic://prices")
    user("grant", "shop", "--manage", "x", "--manage", "y")
    user("revoke", "shop", "--manage", "x")
    assert [line.split() for line in user("list")[1].splitlines()[1:]] == [
        ["root", "password", "admin"],
        ["shop", "certificate", "orders.>", "/topic/prices", "y"],
    ]


def test_changes_at_the_same_time_are_all_kept(user, file):
    names = [f"user{number}" for number in range(12)]
    with ThreadPoolExecutor(len(names)) as pool:
        assert {status for status, _ in pool.map(lambda name: user("add", name), names)} == {0}
    assert set(tomllib.loads(file.read_text())["users"]) == set(names)


@pytest.mark.parametrize(("again", "status"), [(b"secret\n", 0), (b"secrte\n", 1)])
def test_a_terminal_prompts_twice_and_does_not_echo_the_password(file, again, status):
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", "--wait", BINARY, "user", "add", "ann", "--users", file]
    process, shown = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs), b""
    for prompt, answer in (b"Password: ", b"secret\n"), (b"Again: ", again):
        while prompt not in shown:
            shown += os.read(ours, 1000)
        while termios.tcgetattr(theirs)[3] & termios.ECHO:
            time.sleep(0.01)
        os.write(ours, answer)
    assert process.wait() == status
    shown += os.read(ours, 1000)
    os.close(ours)
    os.close(theirs)
    assert b"secr" not in shown
    assert has_password(file, "ann", "secret") if status == 0 else not file.exists()


@pytest.mark.parametrize("value", ["'271828'", "271828", "271828x", "['271828']"])
def test_a_password_that_was_typed_into_the_file_is_refused_and_not_shown(tmp_path, value):
    (tmp_path / "users.toml").write_text(f"[users.ann]\npassword = {value}\n")
    status, printed = ferrymq("check", "--data-dir", tmp_path)
    assert (status, "line 2" in printed, "271828" in printed) == (1, True, False), printed


def test_a_users_file_with_a_bom_and_crlf_is_read(user, file):
    user("add", "ann", "--admin")
    listed = user("list")
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert user("list") == listed


def test_an_address_beyond_loopback_needs_users(user, file):
    def check(*flags):
        return ferrymq("check", "--data-dir", file.parent, "--listen", "0.0.0.0:5672", *flags)

    assert "ferrymq user add NAME --admin" in check()[1]
    assert "there is no file of users" in check("--allow-anonymous", "--users", file)[1]
    assert check("--allow-anonymous")[0] == 0
    user("add", "ann")
    assert "--plaintext always" in check()[1]
    assert check("--plaintext", "always")[0] == 0
