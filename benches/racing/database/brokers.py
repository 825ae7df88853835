"""FerryMQ and Artemis, each set up to keep its journal in a new PostgreSQL database."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..brokers import Artemis, FerryMQ, Instance
from ..brokers.activemq import acceptor
from ..brokers.base import write_settings
from ..install import maven_jars
from ..process import LOOPBACK, Command, free_ports, server
from .postgres import PASSWORD, USER, Postgres

DRIVER_VERSION = "42.7.8"


class FerryMQOnPostgres(FerryMQ):
    def __init__(self, binary: Path, postgres: Postgres) -> None:
        super().__init__(binary)
        self.postgres = postgres
        self.version += f" on PostgreSQL {postgres.version}"

    @contextmanager
    def running(self, directory: Path) -> Iterator[Instance]:
        port, http = free_ports(2)
        addresses = ["--listen", f"{LOOPBACK}:{port}", "--http", f"{LOOPBACK}:{http}"]
        with _database(self.postgres) as name:
            command: Command = [
                self.binary,
                "serve",
                *addresses,
                "--store",
                self.postgres.url(name),
            ]
            with server(command, directory / "log", [port]) as process:
                yield Instance({"stomp": port, "amqp": port}, process, directory)


class ArtemisOnJdbc(Artemis):
    def __init__(self, postgres: Postgres) -> None:
        super().__init__()
        self.postgres = postgres

    @contextmanager
    def running(self, directory: Path) -> Iterator[Instance]:
        jars = directory / "jars"
        jars.mkdir()
        for source in (
            maven_jars(self.name, self.version),
            maven_jars("artemis-jdbc", DRIVER_VERSION),
        ):
            for jar in source.glob("*.jar"):
                (jars / jar.name).symlink_to(jar)
        ports = dict(zip(["stomp", "amqp"], free_ports(2), strict=True))
        with _database(self.postgres) as name:
            settings = write_settings(
                "artemis-jdbc/broker.xml",
                directory,
                acceptors="".join(acceptor(*pair) for pair in ports.items()),
                server=f"{LOOPBACK}:{self.postgres.port}",
                database=name,
                user=USER,
                password=PASSWORD,
            )
            command: Command = [*self._launch(jars, directory), settings.as_uri()]
            with server(command, directory / "log", [*ports.values()]) as process:
                yield Instance(ports, process, directory)


@contextmanager
def _database(postgres: Postgres) -> Iterator[str]:
    """Creates a database, and drops it afterwards so that its cleanup cannot slow the next run."""
    name = postgres.create_database()
    yield name
    postgres.sql(f"DROP DATABASE {name} (FORCE)")
