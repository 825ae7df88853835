"""Runs commands and servers as child processes, and allocates ports for them."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import cycle, filterfalse, islice
from pathlib import Path

LOOPBACK = "127.0.0.1"
START_SECONDS = 120

# These ports are below the kernel's ephemeral range. Another socket could take an ephemeral port
# before a slow server has bound it.
PORT_BLOCKS = range(20_000, 32_000, 250)

Command = Sequence[str | Path]


class SetupError(Exception):
    """Something could not be installed, built or started."""


@dataclass(frozen=True)
class Server:
    program: str | Path
    process: subprocess.Popen[bytes]
    log: Path
    spawned: float
    """The time at which the process was spawned, in seconds since 1970."""

    @property
    def pid(self) -> int:
        """The process id, which is also the id of the server's process group."""
        return self.process.pid


def run(
    command: Command,
    cwd: Path | None = None,
    *,
    capture: bool = False,
    environment: Mapping[str, str] | None = None,
) -> str:
    """Runs a command that must succeed. Output that is not captured goes to standard error."""
    stdout = subprocess.PIPE if capture else sys.stderr
    env = {**os.environ, **(environment or {})}
    try:
        done = subprocess.run(command, cwd=cwd, env=env, stdout=stdout, text=True, check=True)
        return done.stdout or ""
    except FileNotFoundError:
        raise SetupError(f"`{command[0]}` is needed, and is not on the PATH") from None
    except subprocess.CalledProcessError as failure:
        raise SetupError(f"`{command[0]}` failed with status {failure.returncode}") from None


def free_ports(count: int) -> list[int]:
    """Returns distinct loopback ports that nothing listens on."""
    _claim, ports = _own_ports()
    return list(islice(filterfalse(_accepts, ports), count))


@cache
def _own_ports() -> tuple[socket.socket, Iterator[int]]:
    """Reserves a block of ports. A socket on its first port keeps other harness processes out."""
    for first in PORT_BLOCKS:
        with suppress(OSError):
            claim = socket.create_server((LOOPBACK, first))
            return claim, cycle(range(first + 1, first + PORT_BLOCKS.step))
    raise SetupError(f"every block of ports from {PORT_BLOCKS.start} on is taken")


@contextmanager
def server(
    command: Command,
    log: Path,
    ports: Sequence[int],
    environment: Mapping[str, str] | None = None,
) -> Iterator[Server]:
    """Runs a server in its log's directory, and yields once all its ports accept connections."""
    with log.open("wb") as output:
        spawned = time.time()
        process = subprocess.Popen(
            command,
            cwd=log.parent,
            env={**os.environ, **(environment or {})},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        started = Server(command[0], process, log, spawned)
        await_ports(started, ports)
        yield started
    finally:
        # SIGKILL is safe here: the data is either discarded or used to test crash recovery.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def await_ports(started: Server, ports: Sequence[int]) -> None:
    await_ready([started], lambda: None if all(map(_accepts, ports)) else "a port is closed")


def await_ready(servers: Sequence[Server], problem: Callable[[], str | None]) -> None:
    """Waits until `problem` returns `None`. Fails if a server exits or takes too long to start."""
    deadline = time.monotonic() + START_SECONDS
    while reason := problem():
        exited = next((each for each in servers if each.process.poll() is not None), None)
        if exited or time.monotonic() > deadline:
            failed = exited or servers[0]
            log_tail = failed.log.read_text(errors="replace")[-2000:]
            outcome = "it exited" if exited else reason
            raise SetupError(f"`{failed.program}` did not start ({outcome}):\n{log_tail}")
        # This interval measures the start-up time to 1% without slowing the start-up.
        time.sleep(max(0.0005, (time.time() - servers[0].spawned) / 100))


def _accepts(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0
