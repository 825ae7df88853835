"""Brokers with fixed ports, and a cluster of them that shares one PostgreSQL database."""

import signal
import socket
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path

from racing.database.postgres import PASSWORD, Postgres

from .broker import BINARY
from .client import TIMEOUT_SECONDS, wait_until
from .fault_proxy import FaultProxy


def ferrymq(*arguments, **options) -> subprocess.CompletedProcess:
    """Runs a `ferrymq` command, and asserts that it does not print the database password."""
    done = subprocess.run([BINARY, *arguments], capture_output=True, text=True, **options)
    assert PASSWORD not in done.stdout + done.stderr
    return done


def expect_failure(*arguments, **options) -> str:
    """Runs a command that must fail, and returns its error."""
    done = ferrymq(*arguments, timeout=TIMEOUT_SECONDS, **options)
    assert done.returncode == 1, done.stdout + done.stderr
    return done.stderr


def serve(url: str, directory: Path) -> list:
    """Returns the arguments that start a broker on the database at `url`."""
    options = ["--listen=127.0.0.1:0", "--http=127.0.0.1:0", f"--data-dir={directory / 'data'}"]
    return ["serve", "--store", url, *options]


def reserve_port() -> socket.socket:
    """Binds a free port, so that other tests cannot take it while the broker is down."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


class Node:
    """A broker whose ports stay the same from one start to the next."""

    def __init__(
        self,
        directory: Path,
        *arguments: str | Path,
        environment=None,
        host: str = "127.0.0.1",
        launcher: Sequence[str] = (),
    ):
        """Does not start the broker. A `launcher` is a command prefix that must `exec` it."""
        directory.mkdir()
        self.host, self.data, self.environment = host, directory / "data", environment
        self.process, self._reserved = None, []
        self.port, self._http = self._reserve_port(), self._reserve_port()
        self.endpoint, self.origin = (host, self.port), f"http://{host}:{self._http}"
        self._log = directory / "broker.log"
        self._log.touch()
        self._command = [*launcher, BINARY, "serve", "--data-dir", self.data]
        self._command += [f"--listen={host}:{self.port}", f"--http={host}:{self._http}"]
        self._command += arguments

    def _reserve_port(self) -> int:
        self._reserved.append(reserve_port())
        return self._reserved[-1].getsockname()[1]

    @property
    def log(self) -> str:
        return self._log.read_text()

    def get(self, path: str, timeout: float = TIMEOUT_SECONDS) -> tuple[int, str]:
        """Returns the status and body of a page. The status is 0 if there is no response."""
        page = HTTPConnection(self.host, self._http, timeout=timeout)
        try:
            page.request("GET", path)
            response = page.getresponse()
            return response.status, response.read().decode()
        except OSError:
            return 0, ""
        finally:
            page.close()

    def readiness(self, timeout: float = TIMEOUT_SECONDS) -> tuple[int, str]:
        return self.get("/readyz", timeout)

    def is_active(self) -> bool:
        return self.readiness(timeout=0.2)[0] == 200

    def await_active(self) -> "Node":
        wait_until(self.is_active, "a broker to be active")
        return self

    def await_standby(self) -> "Node":
        wait_until(lambda: "standing by" in self.readiness()[1], "a broker to stand by")
        return self

    def start(self, *flags: str):
        """Starts the broker without waiting for it. The `flags` apply to this run only."""
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                [*self._command, *flags], stdout=log, stderr=log, env=self.environment
            )

    def stop(self):
        self.process.terminate()
        assert self.process.wait(TIMEOUT_SECONDS) == 0

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        if self.process:
            self.kill()
        for holder in self._reserved:
            holder.close()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        status = Path(f"/proc/{self.process.pid}/status")
        wait_until(lambda: "(stopped)" in status.read_text(), "a broker to freeze")

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)


class Cluster:
    """A new database and its brokers, each connected through its own fault proxy."""

    def __init__(self, postgres: Postgres, directory: Path):
        self.postgres, self._directory = postgres, directory
        self.database = postgres.create_database()
        self.url = postgres.url(self.database)
        self.nodes, self.proxies = [], {}

    def add(self, *arguments: str, url: str | None = None, environment=None) -> Node:
        proxy = FaultProxy(self.postgres.port)
        url = url or self.postgres.url(self.database, proxy.port)
        directory = self._directory / f"node-{len(self.nodes)}"
        node = Node(directory, "--store", url, *arguments, environment=environment)
        self.nodes.append(node)
        self.proxies[node] = proxy
        node.start()
        return node

    def sql(self, statements: str) -> str:
        return self.postgres.sql(statements, self.database)

    def break_lock(self):
        """Terminates the session that holds the leader lock, as a server timeout would."""
        holder = f"""SELECT pg_terminate_backend(pid) FROM pg_locks WHERE locktype = 'advisory'
            AND mode = 'ExclusiveLock' AND classid = 'ferrymq_store'::regclass
            AND database = (SELECT oid FROM pg_database WHERE datname = '{self.database}')"""
        assert self.sql(holder) == "t"

    @contextmanager
    def commits_blocked(self) -> Iterator[None]:
        """Locks the journal table, so that the broker's commits wait until the block ends."""
        psql = self.postgres.psql(self.database)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(psql, **pipes) as session:
            print("BEGIN; LOCK ferrymq_journal; SELECT 'held';", file=session.stdin, flush=True)
            assert session.stdout.readline() == "held\n"
            yield

    def close(self):
        for node in self.nodes:
            node.close()
            self.proxies[node].close()
            # pytest shows this output only for a failed test.
            print(f"== the broker on port {node.port}\n{node.log}")
        for node in self.nodes:
            assert "panicked" not in node.log
            assert PASSWORD not in node.log
