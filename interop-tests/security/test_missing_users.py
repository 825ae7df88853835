"""Tests that data once protected by users is not served without them, unless by request."""

import shutil

import pytest

from harness.broker import ROOT
from harness.client import TIMEOUT_SECONDS
from harness.client_config import ClientConfig
from harness.secured import SecuredBroker, ferrymq, log_in

MISSING = "this data has been protected by users"
PORTS = "--listen=127.0.0.1:0", "--http=127.0.0.1:0"


def assert_refused(data):
    for command in ["serve"], ["serve", "--allow-anonymous"], ["check", "--allow-anonymous"]:
        status, printed = ferrymq(*command, *PORTS, "--data-dir", data)
        assert (status, MISSING in printed, "ready" in printed) == (1, True, False), printed
        assert str(data / "users.toml") in printed
        assert "--forget-users" in printed


def succeed(*arguments):
    status, printed = ferrymq(*arguments, stdin=b"secret\n")
    assert status == 0, printed


@pytest.mark.parametrize("method", ["import", "repair"])
def test_imported_or_repaired_data_still_needs_the_users(broker, connect, root, tmp_path, method):
    connect("stomp", config=root).send("pay", "payroll")
    broker.stop()
    old = broker.data.rename(tmp_path / "old")
    if method == "import":
        succeed("store", "export", tmp_path / "export", "--data-dir", old)
        succeed("store", "import", tmp_path / "export", "--data-dir", broker.data)
    else:
        succeed("store", "repair", "--into", broker.data, "--data-dir", old)
    assert_refused(broker.data)
    (old / "users.toml").rename(broker.users_file)
    broker.start()
    assert "a login is needed" in log_in(broker.port)
    connect("stomp", config=root).subscribe("pay").expect("payroll")


def test_a_repair_that_loses_the_marker_still_needs_the_users(broker, connect, root, tmp_path):
    connect("stomp", config=root).send("pay", "payroll")
    broker.stop()
    broker.users_file.rename(tmp_path / "users.toml")
    for segment in broker.data.glob("*.journal"):
        # This destroys the first frames of every batch except the one that holds the message.
        data = bytearray(segment.read_bytes())
        for offset in range(4096 + 28, len(data), 4096):
            if b"payroll" not in data[offset : offset + 4000]:
                data[offset : offset + 64] = bytes(64)
        segment.write_bytes(data)
    succeed("store", "repair", "--into", tmp_path / "repaired", "--data-dir", broker.data)
    assert_refused(tmp_path / "repaired")


@pytest.mark.parametrize("has_users", [False, True])
def test_a_copy_of_format_1_needs_users_if_the_original_has_them(tmp_path, has_users):
    old = shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "old")
    if has_users:
        succeed("user", "add", "root", "--admin", "--data-dir", old)
    succeed("store", "export", tmp_path / "export", "--data-dir", old)
    succeed("store", "import", tmp_path / "export", "--data-dir", tmp_path / "imported")
    succeed("store", "repair", "--into", tmp_path / "repaired", "--data-dir", old)
    for copy in tmp_path / "imported", tmp_path / "repaired":
        if has_users:
            assert_refused(copy)
        else:
            succeed("check", "--data-dir", copy)


@pytest.mark.parametrize("added", ["before the start", "before a stop", "before a crash"])
def test_users_are_recorded_whenever_they_are_added(broker, connect, added):
    if added == "before the start":
        broker.stop()
        broker.add("root", "--admin")
        broker.start()
        broker.kill()
    elif added == "before a stop":
        broker.add("root", "--admin")
        broker.stop()
    else:
        connect("stomp", config=broker.add("root", "--admin")).send("pay", "payroll")
        broker.kill()
    broker.users_file.unlink()
    assert_refused(broker.data)
    broker.add("successor", "--admin")
    broker.start()


def test_forget_users_lets_the_operator_serve_the_data_without_users(
    broker, connect, root, tmp_path
):
    connect("stomp", config=root).send("pay", "payroll")
    broker.stop()
    status, printed = ferrymq("serve", *PORTS, "--data-dir", broker.data, "--forget-users")
    assert (status, f"remove {broker.users_file}" in printed) == (1, True), printed
    broker.users_file.unlink()
    broker.start("--forget-users")
    assert "no longer needs users" in broker.log
    broker.crash()
    connect("stomp").subscribe("pay").expect("payroll")


@pytest.mark.parametrize("loss", ["deleted", "emptied"])
def test_a_running_broker_grants_no_access_when_its_users_file_is_lost(tmp_path, loss):
    with SecuredBroker(tmp_path, "allow_anonymous = true") as broker:
        assert log_in(broker.port, broker.add("root", "--admin")).startswith("CONNECTED")
        if loss == "deleted":
            broker.users_file.unlink()
        else:
            broker.users_file.write_text("")
        status, printed = ferrymq("send", f"--url=amqp://127.0.0.1:{broker.port}", "pay", "text")
        assert (status, '"anonymous" has no send permission' in printed) == (4, True), printed


def test_a_standby_without_the_users_does_not_take_over(cluster, tmp_path):
    users = tmp_path / "users.toml"
    succeed("user", "add", "root", "--admin", "--users", users)
    active = cluster.add("--users", users).await_active()
    standby = cluster.add("--allow-anonymous").await_standby()
    active.stop()
    assert standby.process.wait(TIMEOUT_SECONDS) == 1
    assert MISSING in standby.log
    assert "ready for" not in standby.log

    active.start()
    assert log_in(active.await_active().port, ClientConfig("root", "secret")).startswith(
        "CONNECTED"
    )
    active.stop()
    cluster.add("--forget-users").await_active().stop()
    standby.start()
    assert log_in(standby.await_active().port).startswith("CONNECTED")
