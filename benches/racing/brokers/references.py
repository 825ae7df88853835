"""Servers that show what is possible on some rows. They are not peers, since they do less."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..install import Programs, go_program
from ..process import LOOPBACK, await_ports, free_ports, server
from .base import Broker, Instance


class Floor(Broker):
    """The smallest server that makes a row's unavoidable system calls."""

    name = "floor"
    version = ""
    is_reference = True
    faster_protocol = "stomp"

    def __init__(self, programs: Programs) -> None:
        self.programs = programs

    @contextmanager
    def running(self, directory: Path) -> Iterator[Instance]:
        (port,), file = free_ports(1), directory / "journal"
        program = self.programs.example(self.name)
        with server([program, f"{LOOPBACK}:{port}", file], directory / "log", []) as process:
            await_ports(process, [port])
            yield Instance({"stomp": port}, process, directory)


class Nats(Broker):
    """Core NATS on its defaults. It stores nothing, and has no credit or acknowledgements."""

    name = "nats"
    version = "2.14.10"
    is_reference = True
    generator_options = ("--nats",)

    @contextmanager
    def running(self, directory: Path) -> Iterator[Instance]:
        (port,) = free_ports(1)
        program = go_program("nats-server", "github.com/nats-io/nats-server/v2", self.version)
        with server([program, "-a", LOOPBACK, "-p", str(port)], directory / "log", []) as process:
            await_ports(process, [port])
            # With `--nats`, the generator takes only the host and the port from a URL.
            yield Instance({"stomp": port, "amqp": port}, process, directory)

    def queue(self, protocol: str, name: str) -> str:
        return name
