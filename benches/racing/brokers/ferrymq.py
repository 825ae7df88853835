"""Starts a FerryMQ binary with its default settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..process import LOOPBACK, Command, free_ports, run, server
from .base import Broker, Instance


class FerryMQ(Broker):
    name = "ferrymq"

    def __init__(self, binary: Path) -> None:
        self.binary = binary
        self.version = run([binary, "--version"], capture=True).split()[-1]

    @contextmanager
    def running(self, directory: Path) -> Iterator[Instance]:
        port, http = free_ports(2)
        addresses = ["--listen", f"{LOOPBACK}:{port}", "--http", f"{LOOPBACK}:{http}"]
        data = directory / "data"
        command: Command = [self.binary, "serve", *addresses, "--data-dir", data]
        ports = dict.fromkeys(["stomp", "amqp", "stomp+ws", "amqp+ws"], port) | {"http": http}
        if self.certificate:
            command = [
                *command,
                "--tls-cert",
                self.certificate.pem,
                "--tls-key",
                self.certificate.key,
            ]
            ports |= dict.fromkeys(["stomps", "amqps"], port)
        with server(command, directory / "log", [port]) as process:
            yield Instance(ports, process, data)
