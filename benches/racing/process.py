"""Runs commands and servers as child processes, and allocates ports for them."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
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
    pid: int
    """The process id, which is also the id of the server's process group."""
    spawned: float
    """The time at which the process was spawned, in seconds since 1970."""


def run(command: Command, cwd: Path | None = None, *, capture: bool = False) -> str:
    """Runs a command that must succeed. Output that is not captured goes to standard error."""
    stdout = subprocess.PIPE if capture else sys.stderr
    try:
        return subprocess.run(command, cwd=cwd, stdout=stdout, text=True, check=True).stdout or ""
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
        deadline = time.monotonic() + START_SECONDS
        while not all(map(_accepts, ports)):
            if process.poll() is not None or time.monotonic() > deadline:
                log_tail = log.read_text(errors="replace")[-2000:]
                raise SetupError(f"`{command[0]}` did not start:\n{log_tail}")
            # This interval measures the start-up time to 1% without slowing the start-up.
            time.sleep(max(0.0005, (time.time() - spawned) / 100))
        yield Server(process.pid, spawned)
    finally:
        # SIGKILL is safe here: the data is either discarded or used to test crash recovery.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _accepts(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0
