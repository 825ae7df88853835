"""Tests of multicast discovery and the default ports, in a network namespace of their own."""

from contextlib import closing

import pytest

from harness.broker import Broker
from harness.drivers import activemq_driver
from harness.namespace import namespace

DISCOVERY = 'discovery = "multicast://default"\n'
MESSAGE = {
    "kind": "text",
    "body": ["string", "found"],
    "properties": ["map", {}],
    "durable": True,
    "priority": 4,
}


@pytest.fixture
def launcher():
    # ActiveMQ's client does not listen on a loopback interface.
    set_up = (
        "ip link set lo up && ip link add one type veth peer name two && ip link set two up"
        " && ip address add 192.0.2.1/24 dev one && ip link set one up"
        " && ip route add default dev one"
    )
    with namespace(set_up, network=True) as network:
        yield network.launcher


@pytest.fixture
def java(launcher):
    with closing(activemq_driver(launcher)) as driver:
        yield driver


def test_a_client_with_a_discovery_url_finds_the_broker(tmp_path, launcher, java):
    with Broker(tmp_path, DISCOVERY, launcher=launcher) as broker:
        java.call(op="send", uri="discovery:(multicast://default)", address="q", message=MESSAGE)
        assert java.receive(broker.port, "q")["body"] == MESSAGE["body"]


def test_nodes_find_each_other(tmp_path, launcher, java):
    def node(name: str) -> Broker:
        (tmp_path / name).mkdir()
        return Broker(
            tmp_path / name, f'{DISCOVERY}[network]\nnode = "{name}"\n', launcher=launcher
        )

    with node("paris") as paris, node("berlin") as berlin:
        paris.await_log('linked to a node node="?berlin')
        java.send(paris.port, "q", MESSAGE)
        assert java.receive(berlin.port, "q")["body"] == MESSAGE["body"]


def test_the_openwire_port_is_a_default_that_may_be_taken(tmp_path, launcher, java):
    def broker(name: str, settings: str) -> Broker:
        (tmp_path / name).mkdir()
        return Broker(tmp_path / name, settings, launcher=launcher)

    no_listener = "# There is no [[listener]].\n"
    with broker("alone", no_listener):
        java.call(op="send", uri="failover://tcp://localhost:61616", address="q", message=MESSAGE)
    with (
        broker("first", '[[listener]]\naddress = "127.0.0.1:61616"\n'),
        broker("second", no_listener) as second,
    ):
        second.await_log("WARN.*61616 is in use")
        java.send(5672, "q", MESSAGE)
