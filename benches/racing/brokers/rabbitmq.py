"""Starts RabbitMQ with a private Erlang port mapper."""

import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ..install import PEERS, conda_package
from ..process import LOOPBACK, START_SECONDS, Command, free_ports, server
from .base import Broker, Feature, Instance, write_settings

DEFINITIONS = PEERS / "rabbitmq/definitions.json"


class RabbitMQ(Broker):
    name = "rabbitmq"
    version = "4.2.5"
    stomp_only = frozenset(
        {
            Feature.TRANSACTIONS,
            Feature.TOPICS,
            Feature.NEW_QUEUES,
            Feature.QUEUE_ARGUMENTS,
            Feature.ACK_TIMEOUT,
        }
    )
    features = stomp_only | {Feature.DROP_OLDEST}
    # Otherwise a non-persistent SEND asks for an exclusive queue.
    new_queue_options = ("--send-header=durable:true",)
    # RabbitMQ's heart-beat monitor crashes when a WebSocket producer is under back-pressure.
    websocket_options = ("--connect-header=heart-beat:0,0",)
    login = "race:race@"

    def __init__(
        self, queues: Mapping[str, bool] | None = None, streams: Iterable[str] = ()
    ) -> None:
        """Takes the queues to declare, because RabbitMQ's AMQP 1.0 links do not create queues.

        `queues` maps each name to whether the queue must sync to disk.
        """
        self.queues = {"transient": False, "replies": False, "persistent": True, **(queues or {})}
        self.arguments: dict[str, Mapping[str, object]] = {
            name: {"x-queue-type": "stream"} for name in streams
        }
        """Additional queues to declare, each with its arguments."""

    @contextmanager
    def running(self, directory: Path) -> Iterator[Instance]:
        with (
            self._port_mapper(directory) as erlang,
            self._node(directory, "race@localhost", erlang) as instance,
        ):
            yield instance

    @property
    def _prefix(self) -> Path:
        return conda_package("rabbitmq-server", self.version)

    @contextmanager
    def _port_mapper(self, directory: Path) -> Iterator[Mapping[str, str]]:
        """Yields the environment in which Erlang nodes share this port mapper and one cookie.

        Erlang would otherwise start its own port mapper, which outlives the broker.
        """
        (port,) = free_ports(1)
        erlang = {
            "PATH": f"{self._prefix / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(directory),
            "ERL_EPMD_ADDRESS": LOOPBACK,
            "ERL_EPMD_PORT": str(port),
        }
        with server([self._prefix / "bin/epmd"], directory / "epmd.log", [port], erlang):
            yield erlang

    @contextmanager
    def _node(
        self,
        directory: Path,
        name: str,
        erlang: Mapping[str, str],
        more_settings: str = "",
        *,
        declares_queues: bool = True,
    ) -> Iterator[Instance]:
        stomp, amqp, distribution, stomps, amqps, websocket, http = free_ports(7)
        settings = write_settings(
            "rabbitmq/rabbitmq.conf",
            directory,
            stomp=stomp,
            amqp=amqp,
            definitions=self._write_definitions(directory) if declares_queues else DEFINITIONS,
            more_settings=more_settings,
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
            **erlang,
            "RABBITMQ_NODENAME": name,
            "RABBITMQ_DIST_PORT": str(distribution),
            "RABBITMQ_CONFIG_FILE": str(settings),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(directory / "plugins"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(PEERS / "rabbitmq/advanced.config"),
            "RABBITMQ_MNESIA_BASE": str(directory / "data"),
            "RABBITMQ_LOG_BASE": str(directory / "logs"),
        }
        rabbit: Command = [self._prefix / "lib/rabbitmq/sbin/rabbitmq-server"]
        with server(rabbit, directory / "log", [*ports.values()], environment) as process:
            yield Instance(ports, process, directory / "data")

    def before_crash(self, instance: Instance) -> None:
        """Waits until RabbitMQ has only one write-ahead log.

        Its recovery fails if the logs hold over a million entries for one queue, which can happen
        while older logs are waiting to be converted into segments.
        """
        deadline = time.monotonic() + START_SECONDS
        while len([*instance.data.glob("*/quorum/*/*.wal")]) > 1 and time.monotonic() < deadline:
            time.sleep(0.1)

    def queue(self, protocol: str, name: str) -> str:
        return f"/queues/{name}" if protocol == "amqp" else f"/amq/queue/{name}"

    def new_queue(self, protocol: str, name: str) -> str:
        return f"/queue/{name}"

    def stream(self, protocol: str, name: str) -> str:
        return self.queue(protocol, name)

    def _write_definitions(self, directory: Path) -> Path:
        """Writes the queue definitions. Only a quorum queue syncs before it confirms a send."""
        definitions = json.loads(DEFINITIONS.read_text())
        durable = {"vhost": "/", "durable": True, "auto_delete": False}
        queues = {
            name: {"x-queue-type": "quorum"} if syncs else {} for name, syncs in self.queues.items()
        }
        definitions["queues"] = [
            {**durable, "name": name, "arguments": arguments}
            for name, arguments in (queues | self.arguments).items()
        ]
        path = directory / "definitions.json"
        path.write_text(json.dumps(definitions))
        return path
