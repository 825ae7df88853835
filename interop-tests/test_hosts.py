"""Tests that need host names and non-loopback addresses, in a private network namespace."""

import subprocess
from contextlib import ExitStack

import pytest

from harness.broker import BINARY, Broker
from harness.client import TIMEOUT_SECONDS
from harness.client_config import Certificate
from harness.namespace import namespace
from harness.secured import tls_settings

ADDRESSES = {"berlin": "10.0.0.1", "paris": "10.0.0.2", "oslo": "10.0.0.3"}


class Hosts:
    def __init__(self, launcher: list[str], directory, brokers: ExitStack):
        # Without RESOLV_MULTI, the C library may return only a name's first address in /etc/hosts.
        self._launcher = [*launcher, "env", "RESOLV_MULTI=on"]
        self._directory, self._brokers = directory, brokers

    def serve(self, name: str, settings: str, address: str | None = None) -> Broker:
        listener = f"[[listener]]\naddress = '{address or ADDRESSES[name]}:5672'"
        (broker_directory := self._directory / name).mkdir()
        settings = f"allow_anonymous = true\n{settings}\n{listener}"
        return self._brokers.enter_context(
            Broker(broker_directory, settings, launcher=self._launcher)
        )

    def run(self, *arguments, fails: bool = False) -> str:
        """Runs a command, and returns its output, or its error output if it must fail."""
        command = [*self._launcher, BINARY, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
        assert (done.returncode != 0) == fails, done.stderr
        return (done.stderr if fails else done.stdout).strip()


@pytest.fixture
def hosts(tmp_path):
    names = tmp_path / "hosts"
    names.write_text("10.0.0.1 nodes\n10.0.0.2 nodes\n127.0.0.1 localhost\n")
    steps = ["ip link set lo up", 'mount --bind "$0" /etc/hosts']
    steps += [f"ip address add {address}/32 dev lo" for address in ADDRESSES.values()]
    with namespace(" && ".join(steps), names, network=True) as inside, ExitStack() as brokers:
        yield Hosts(inside.launcher, tmp_path, brokers)


def test_a_peer_host_name_with_several_addresses_links_to_every_node(hosts):
    # These two nodes have no peers configured, so Oslo cannot learn of one from the other.
    for name in ("berlin", "paris"):
        hosts.serve(name, f"[network]\nnode = '{name}'")
    known = "nodes = ['berlin', 'paris']"
    hosts.serve("oslo", f"[network]\nnode = 'oslo'\npeers = ['amqp://nodes']\n{known}")
    for name in ("berlin", "paris"):
        hosts.run("send", f"--url=amqp://{ADDRESSES['oslo']}", f"orders@{name}", f"for {name}")
        received = hosts.run("receive", f"--url=amqp://{ADDRESSES[name]}", "orders")
        assert received == f"for {name}"


def test_with_a_certificate_only_loopback_clients_may_connect_without_tls(hosts, tmp_path):
    certificate = Certificate(tmp_path, "authority", is_ca=True).issue("broker")
    hosts.serve("berlin", tls_settings(certificate), address="0.0.0.0")
    remote_url = f"--url=amqp://{ADDRESSES['berlin']}"
    assert "TLS is needed" in hosts.run("send", remote_url, "orders", "from afar", fails=True)
    hosts.run("send", "--url=amqp://127.0.0.1", "orders", "from here")
    assert hosts.run("receive", "--url=amqp://127.0.0.1", "orders") == "from here"
