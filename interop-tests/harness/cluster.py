"""Brokers that share one PostgreSQL database, each by a cable of its own."""

import signal
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path

from racing.database.postgres import PASSWORD, Postgres

from .broker import BINARY
from .cable import Cable
from .client import PATIENCE, until


def ferrymq(*arguments, **options) -> subprocess.CompletedProcess:
    """Runs a command to its end, and sees that it does not give the password away."""
    done = subprocess.run([BINARY, *arguments], capture_output=True, text=True, **options)
    assert PASSWORD not in done.stdout + done.stderr
    return done


def refusal(*arguments, **options) -> str:
    """Runs a command that must fail, and returns its error."""
    done = ferrymq(*arguments, timeout=PATIENCE, **options)
    assert done.returncode == 1, done.stdout + done.stderr
    return done.stderr


def serve(url: str, directory: Path) -> list:
    """The arguments that start a broker on a database."""
    places = ["--listen=127.0.0.1:0", "--http=127.0.0.1:0", f"--data-dir={directory / 'data'}"]
    return ["serve", "--store", url, *places]


def reserve_port() -> socket.socket:
    """Keeps other tests off a port while no broker listens on it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


class Node:
    """A broker whose ports stay the same from one start to the next."""

    def __init__(self, directory: Path, url: str, *arguments: str, environment=None):
        directory.mkdir()
        self._reserved = [reserve_port(), reserve_port()]
        self.port, self._http = (it.getsockname()[1] for it in self._reserved)
        self.origin = f"http://127.0.0.1:{self._http}"
        self._log, self._environment = directory / "broker.log", environment
        self._command = [BINARY, "serve", "--store", url, "--data-dir", directory / "data"]
        self._command += [f"--listen=127.0.0.1:{self.port}", f"--http=127.0.0.1:{self._http}"]
        self._command += arguments
        self.start()

    @property
    def log(self) -> str:
        return self._log.read_text()

    def readiness(self, patience: float = PATIENCE) -> tuple[int, str]:
        """The answer of `/readyz`, with a status of 0 if there is none."""
        page = HTTPConnection("127.0.0.1", self._http, timeout=patience)
        try:
            page.request("GET", "/readyz")
            answer = page.getresponse()
            return answer.status, answer.read().decode()
        except OSError:
            return 0, ""
        finally:
            page.close()

    def is_active(self) -> bool:
        return self.readiness(patience=0.2)[0] == 200

    def await_active(self) -> "Node":
        until(self.is_active, "a broker to be active")
        return self

    def await_standby(self) -> "Node":
        until(lambda: "standing by" in self.readiness()[1], "a broker to stand by")
        return self

    def start(self):
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                self._command, stdout=log, stderr=log, env=self._environment
            )

    def stop(self):
        self.process.terminate()
        assert self.process.wait(PATIENCE) == 0

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        self.kill()
        for holder in self._reserved:
            holder.close()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        status = Path(f"/proc/{self.process.pid}/status")
        until(lambda: "(stopped)" in status.read_text(), "a broker to freeze")

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)


class Cluster:
    def __init__(self, postgres: Postgres, directory: Path):
        self.postgres, self._directory = postgres, directory
        self.database = postgres.create_database()
        self.url = postgres.url(self.database)
        self.nodes, self.cables = [], {}

    def add(self, *arguments: str, url: str | None = None, environment=None) -> Node:
        cable = Cable(self.postgres.port)
        url = url or self.postgres.url(self.database, cable.port)
        directory = self._directory / f"node-{len(self.nodes)}"
        self.nodes.append(node := Node(directory, url, *arguments, environment=environment))
        self.cables[node] = cable
        return node

    def sql(self, statements: str) -> str:
        return self.postgres.sql(statements, self.database)

    def break_lock(self):
        """Ends the active broker's hold on the lock at once, as the server would in time."""
        holder = f"""SELECT pg_terminate_backend(pid) FROM pg_locks WHERE locktype = 'advisory'
            AND mode = 'ExclusiveLock' AND classid = 'ferrymq_store'::regclass
            AND database = (SELECT oid FROM pg_database WHERE datname = '{self.database}')"""
        assert self.sql(holder) == "t"

    @contextmanager
    def commits_held_up(self) -> Iterator[None]:
        psql = self.postgres.psql(self.database)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(psql, **pipes) as session:
            print("BEGIN; LOCK ferrymq_journal; SELECT 'held';", file=session.stdin, flush=True)
            assert session.stdout.readline() == "held\n"
            yield

    def close(self):
        for node in self.nodes:
            node.close()
            self.cables[node].close()
            print(f"== the broker on port {node.port}\n{node.log}")  # shown only beside a failure
        for node in self.nodes:
            assert "panicked" not in node.log
            assert PASSWORD not in node.log
