"""Fixtures of a real RabbitMQ, Artemis and ActiveMQ Classic.

They are slow to start, so the tests of bridges and of migration share one of each.
"""

import json
import sys
from contextlib import ExitStack
from functools import cache

import pytest

from racing.brokers import Artemis, Classic, RabbitMQ
from racing.brokers.certificate import Certificate
from racing.install import maven_jars
from racing.process import free_ports

from .broker import ROOT

JOLOKIA_VERSION = "2.2.9"
BRIDGED_QUEUES = ["via-amqp", "via-stomp", "sink", "mixed", "bodies"]

on_rabbitmq, on_artemis, on_classic = map(
    pytest.mark.xdist_group, ("rabbitmq", "artemis", "classic")
)


class RemoteBroker:
    """The remote broker, which restarts on the same ports and data after a `kill -9`."""

    def __init__(self, kind, directory):
        self.kind, self._directory, self._process = kind, directory, ExitStack()
        self._free_ports = cache(free_ports)
        self.start()

    def start(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys.modules[type(self.kind).__module__], "free_ports", self._free_ports)
            self.ports = self._process.enter_context(self.kind.running(self._directory)).ports

    def kill(self):
        self._process.close()

    def inbound(self, protocol):
        """Returns `protocol` if an inbound bridge can use it with this broker, or else AMQP."""
        return protocol if isinstance(self.kind, RabbitMQ) else "amqp"

    def bridge(self, direction, protocol, local, queue=None, **keys):
        """Returns the TOML of one `[[bridge]]`, which is named after its local queue."""
        keys = {
            "name": local,
            "direction": direction,
            "local": local,
            "url": self.kind.url(protocol, self.ports),
            "remote": self.kind.queue(protocol, queue),
            **keys,
        }
        return "[[bridge]]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in keys.items())


@pytest.fixture(scope="session")
def rabbitmq(tmp_path_factory):
    kind = RabbitMQ(dict.fromkeys(BRIDGED_QUEUES, True))
    for protocol in ("amqp", "stomp"):
        kind.arguments[f"small-{protocol}"] = {"x-max-length": 5, "x-overflow": "reject-publish"}
    directory = tmp_path_factory.mktemp(kind.name)
    # The further transports include the management API.
    remote = RemoteBroker(kind.with_transports(Certificate.make(directory)), directory)
    remote.api = f"http://127.0.0.1:{remote.ports['http']}"
    yield remote
    remote.kill()


@pytest.fixture(scope="session")
def artemis(tmp_path_factory):
    kind = Artemis(paging=True)
    # Artemis 2.57.0 keeps a pending delivery's callback in its `MessageReferenceImpl`. If a
    # consumer is replaced while its thread lags, that thread runs or clears the new consumer's
    # callback, so a message is held back or joined to another. With one thread, that cannot happen.
    kind.amqp_options = ";remotingThreads=1"
    kind.properties = {
        "addressSettings.failing.deadLetterAddress": "DLA",
        "addressSettings.failing.autoCreateDeadLetterResources": "true",
    }
    remote = RemoteBroker(kind, tmp_path_factory.mktemp("artemis"))
    yield remote
    remote.kill()


@pytest.fixture(scope="session")
def classic(tmp_path_factory):
    kind, (port,) = Classic(paging=True), free_ports(1)
    (agent,) = maven_jars("jolokia", JOLOKIA_VERSION, ROOT / "interop-tests").glob("*.jar")
    kind.java_options = (
        f"-javaagent:{agent}=host=127.0.0.1,port={port},discoveryEnabled=false",
        "-Drace.jmx=true",
        # Classic shows the times of its scheduled jobs in this zone, without naming it.
        "-Duser.timezone=Asia/Kolkata",
    )
    remote = RemoteBroker(kind, tmp_path_factory.mktemp(kind.name))
    remote.api = f"http://127.0.0.1:{port}/jolokia"
    yield remote
    remote.kill()
