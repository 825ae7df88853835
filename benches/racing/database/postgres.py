"""A private PostgreSQL server on loopback. The interoperability tests use it too."""

import itertools
import os
import pwd
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from ..process import LOOPBACK, SetupError, free_ports

USER = "ferry"
"""The role that owns each database. It has no other privileges."""
PASSWORD = "tide-and-harbour"

ADMIN = "admin"
ACCESS = f"""
local all {ADMIN} trust
hostssl all certified {LOOPBACK}/32 cert
host all {USER} {LOOPBACK}/32 scram-sha-256
"""


def programs() -> Path:
    """Returns the directory of the server's programs, which Debian does not put on the PATH."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    initdb = shutil.which("initdb") or next(reversed(debian), None)
    if initdb is None:
        raise SetupError("PostgreSQL 14 or later is needed, such as Debian's `postgresql`")
    return Path(initdb).resolve().parent


class Postgres:
    """A PostgreSQL server. It refuses to run as root, so root runs it as `nobody`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        (self.port,) = free_ports(1)
        self._owner = pwd.getpwnam("nobody") if os.geteuid() == 0 else None
        self._names = (f"store{number}" for number in itertools.count(1))
        self._chown(directory)
        self._run("initdb", "--no-sync", "--no-locale", "--encoding=UTF8", f"--username={ADMIN}")
        self.write("pg_hba.conf", ACCESS)
        place = f"listen_addresses = '{LOOPBACK}'\nport = {self.port}\n"
        self.write("postgresql.conf", f"{place}unix_socket_directories = '{directory}'\n")

    @classmethod
    @contextmanager
    def running(cls, parent: Path | None = None, settings: str = "") -> Iterator["Postgres"]:
        with TemporaryDirectory(prefix="ferrymq-postgres-", dir=parent) as directory:
            server = cls(Path(directory))
            server.write("postgresql.auto.conf", settings)
            server.start()
            try:
                server.sql(f"CREATE ROLE {USER} LOGIN PASSWORD '{PASSWORD}'")
                yield server
            finally:
                server.stop("immediate")

    @property
    def version(self) -> str:
        return self.sql("SHOW server_version").split()[0]

    def start(self) -> None:
        self._run("pg_ctl", "start", f"--log={self.directory / 'log'}")

    def stop(self, mode: str) -> None:
        """Stops the server. The mode `immediate` simulates a crash."""
        self._run("pg_ctl", "stop", f"--mode={mode}")

    def create_database(self) -> str:
        name = next(self._names)
        self.sql(f"CREATE DATABASE {name} OWNER {USER}")
        return name

    def url(self, database: str, port: int | None = None) -> str:
        return f"postgres://{USER}:{PASSWORD}@{LOOPBACK}:{port or self.port}/{database}"

    def sql(self, statements: str, database: str = "postgres") -> str:
        return self._output([*self.psql(database), f"--command={statements}"]).strip()

    def psql(self, database: str) -> list[str]:
        """Returns the command for a superuser's session that prints unformatted values."""
        place = [f"--host={self.directory}", f"--port={self.port}", f"--dbname={database}"]
        return [str(programs() / "psql"), "-XAtq", "--set=ON_ERROR_STOP=1", "-U", ADMIN, *place]

    def write(self, name: str, text: str) -> None:
        """Writes a file in the data directory that only the server can read."""
        path = self.directory / "data" / name
        path.write_text(text)
        path.chmod(0o600)
        self._chown(path)

    def _chown(self, path: Path) -> None:
        if self._owner:
            os.chown(path, self._owner.pw_uid, self._owner.pw_gid)

    def _run(self, program: str, *arguments: str) -> None:
        self._output([str(programs() / program), f"--pgdata={self.directory / 'data'}", *arguments])

    def _output(self, command: list[str]) -> str:
        done = subprocess.run(
            command,
            cwd=self.directory,
            user=self._owner and self._owner.pw_uid,
            group=self._owner and self._owner.pw_gid,
            extra_groups=self._owner and [],
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode != 0:
            raise SetupError(f"`{command[0]}` failed:\n{done.stdout}{done.stderr}")
        return done.stdout
