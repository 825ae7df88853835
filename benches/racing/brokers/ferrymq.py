"""Starts a FerryMQ binary with its default settings, or with one row's policy."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from typing import Self

from ..process import LOOPBACK, Command, await_ports, free_ports, run, server
from .base import Broker, Instance


class FerryMQ(Broker):
    name = "ferrymq"
    policy = ""

    def __init__(self, binary: Path) -> None:
        self.binary = binary
        self.version = run([binary, "--version"], capture=True).split()[-1]

    def with_policy(self, policy: str) -> Self:
        """Takes the keys of one `[[policy]]` table, in TOML."""
        configured = copy(self)
        configured.policy = policy
        return configured

    @contextmanager
    def running(self, directory: Path) -> Iterator[Instance]:
        with self._spawned(directory) as instance:
            await_ports(instance.server, [instance.ports["amqp"]])
            yield instance

    @contextmanager
    def _spawned(self, directory: Path, *options: str) -> Iterator[Instance]:
        """Runs one process, and yields without waiting for its ports."""
        port, http = free_ports(2)
        addresses = ["--listen", f"{LOOPBACK}:{port}", "--http", f"{LOOPBACK}:{http}"]
        data = directory / "data"
        command: Command = [self.binary, "serve", *addresses, "--data-dir", data, *options]
        schemes = ["stomp", "amqp", "openwire", "stomp+ws", "amqp+ws"]
        ports = dict.fromkeys(schemes, port) | {"http": http}
        if self.policy:
            settings = directory / "ferrymq.toml"
            settings.write_text(f"[[policy]]\n{self.policy}\n")
            command = [*command, "--config", settings]
        if self.certificate:
            command = [
                *command,
                "--tls-cert",
                self.certificate.pem,
                "--tls-key",
                self.certificate.key,
            ]
            ports |= dict.fromkeys(["stomps", "amqps"], port)
        with server(command, directory / "log", []) as process:
            yield Instance(ports, process, data)
