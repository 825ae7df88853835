"""RabbitMQ, with an Erlang port mapper of its own."""

import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ..install import PEERS, conda_package
from ..process import LOOPBACK, START_SECONDS, Command, free_ports, server
from .base import Broker, Feature, Instance, write_settings


class RabbitMQ(Broker):
    name = "rabbitmq"
    version = "4.2.5"
    features = stomp_only = frozenset({Feature.TRANSACTIONS, Feature.TOPICS, Feature.NEW_QUEUES})
    # Otherwise a non-persistent SEND asks for an exclusive queue.
    new_queue_options = ("--send-header=durable:true",)
    # Its heart-beat monitor crashes when a WebSocket's producer is slowed down.
    websocket_options = ("--connect-header=heart-beat:0,0",)
    login = "race:race@"

    def __init__(self, queues: Mapping[str, bool] | None = None) -> None:
        """AMQP 1.0 links make no queues, so it needs their names, and whether each is to sync."""
        self.queues = {"transient": False, "replies": False, "persistent": True, **(queues or {})}
        self.arguments: dict[str, Mapping[str, object]] = {}
        """More queues, each with the arguments that it is declared with."""

    @contextmanager
    def running(self, directory: Path) -> Iterator[Instance]:
        prefix = conda_package("rabbitmq-server", self.version)
        stomp, amqp, mapper, distribution, stomps, amqps, websocket, http = free_ports(8)
        settings = write_settings(
            "rabbitmq/rabbitmq.conf",
            directory,
            stomp=stomp,
            amqp=amqp,
            definitions=self._write_definitions(directory),
        )
        ports, plugins = {"stomp": stomp, "amqp": amqp}, "rabbitmq_stomp"
        if self.certificate:
            more = {"stomps": stomps, "amqps": amqps, "http": http}
            files = {"certificate": self.certificate.pem, "key": self.certificate.key}
            transports = write_settings(
                "rabbitmq/transports.conf", directory, websocket=websocket, **more, **files
            )
            settings.write_text(settings.read_text() + transports.read_text())
            ports |= {**more, "stomp+ws": websocket}
            plugins += ", rabbitmq_web_stomp, rabbitmq_management"
        (directory / "plugins").write_text(f"[{plugins}].")
        environment = {
            "PATH": f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(directory),
            "ERL_EPMD_ADDRESS": LOOPBACK,
            "ERL_EPMD_PORT": str(mapper),
            "RABBITMQ_NODENAME": "race@localhost",
            "RABBITMQ_DIST_PORT": str(distribution),
            "RABBITMQ_CONFIG_FILE": str(settings),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(directory / "plugins"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(PEERS / "rabbitmq/advanced.config"),
            "RABBITMQ_MNESIA_BASE": str(directory / "data"),
            "RABBITMQ_LOG_BASE": str(directory / "logs"),
        }
        # Left to itself, Erlang would start a mapper that outlives the broker.
        epmd: Command = [prefix / "bin/epmd"]
        rabbit: Command = [prefix / "lib/rabbitmq/sbin/rabbitmq-server"]
        with (
            server(epmd, directory / "epmd.log", [mapper], environment),
            server(rabbit, directory / "log", [*ports.values()], environment) as process,
        ):
            yield Instance(ports, process, directory / "data")

    def before_crash(self, instance: Instance) -> None:
        """Its recovery fails if its write-ahead logs hold over a million entries for one queue.

        They can while older logs wait to be turned into segments, so this waits for that.
        """
        deadline = time.monotonic() + START_SECONDS
        while len([*instance.data.glob("*/quorum/*/*.wal")]) > 1 and time.monotonic() < deadline:
            time.sleep(0.1)

    def queue(self, protocol: str, name: str) -> str:
        return f"/queues/{name}" if protocol == "amqp" else f"/amq/queue/{name}"

    def new_queue(self, protocol: str, name: str) -> str:
        return f"/queue/{name}"

    def _write_definitions(self, directory: Path) -> Path:
        """Only a quorum queue syncs before it confirms."""
        definitions = json.loads((PEERS / "rabbitmq/definitions.json").read_text())
        lasting = {"vhost": "/", "durable": True, "auto_delete": False}
        queues = {
            name: {"x-queue-type": "quorum"} if syncs else {} for name, syncs in self.queues.items()
        }
        definitions["queues"] = [
            {**lasting, "name": name, "arguments": arguments}
            for name, arguments in (queues | self.arguments).items()
        ]
        path = directory / "definitions.json"
        path.write_text(json.dumps(definitions))
        return path
