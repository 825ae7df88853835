"""Starts brokers on fresh directories, and runs `ferrymq perf` against them."""

import json
import subprocess
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ..brokers import Broker, Instance
from .report import GIB, MIB

GeneratorReport = dict[str, Any]
"""The output of `ferrymq perf --json`."""

STALL_SECONDS = 60


class RunError(Exception):
    """A broker lost, altered or refused something, or stopped answering."""


@dataclass(frozen=True)
class Scale:
    """The sizes and time limits of the storage rows."""

    backlog: int
    small_backlog: int
    """The size of a backlog that FerryMQ keeps in memory."""
    peer_fill_seconds: float
    peer_drain_seconds: float
    seconds: float
    """The length of a timed run."""
    tries: int
    """The number of times that a short measurement is taken. The best result counts."""
    queues: int
    stalled_messages: int
    large_message: int
    transaction: int
    passed: int
    settled_seconds: float
    """Disk use has settled once it stays the same for this long."""


FULL = Scale(
    backlog=10_000_000,
    small_backlog=80_000,
    peer_fill_seconds=60,
    peer_drain_seconds=20,
    seconds=3,
    tries=3,
    queues=10_000,
    stalled_messages=600_000,
    large_message=100 * MIB,
    transaction=2 * GIB,
    passed=5 * GIB,
    settled_seconds=10,
)
QUICK = Scale(
    backlog=20_000,
    small_backlog=2_000,
    peer_fill_seconds=3,
    peer_drain_seconds=10,
    seconds=1,
    tries=1,
    queues=1000,
    stalled_messages=10_000,
    large_message=2 * MIB,
    transaction=16 * MIB,
    passed=32 * MIB,
    settled_seconds=1,
)


@dataclass(frozen=True)
class Perf:
    """Runs `ferrymq perf` against one running broker."""

    binary: Path
    broker: Broker
    instance: Instance
    protocol: str

    def run(self, queue: str, options: str) -> GeneratorReport:
        """Runs a load to its end. Any error raises, except a time limit that `options` sets."""
        return checked(self.attempt(self.broker.queue(self.protocol, queue), options))

    def attempt(self, address: str, options: str) -> GeneratorReport:
        with self._started(address, options) as process:
            return _report(process)

    @contextmanager
    def in_background(self, queue: str, options: str) -> Iterator[Future[GeneratorReport]]:
        """Runs a load in the background until the block ends, and then completes the future."""
        report: Future[GeneratorReport] = Future()
        address = self.broker.queue(self.protocol, queue)
        with self._started(address, f"{options} --until-eof") as process:
            yield report
            report.set_result(_report(process))

    @contextmanager
    def _started(self, address: str, options: str) -> Iterator[subprocess.Popen[str]]:
        url = self.broker.url(self.protocol, self.instance.ports)
        fixed = [f"--url={url}", f"--to={address}", f"--stall={STALL_SECONDS}", "--json"]
        command = [str(self.binary), "perf", *fixed, *options.split()]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as process:
            try:
                yield process
            finally:
                process.kill()


def _report(process: subprocess.Popen[str]) -> GeneratorReport:
    output, stderr = process.communicate()
    if not output:
        raise RunError(f"ferrymq perf gave no report: {stderr.strip()}")
    report: GeneratorReport = json.loads(output)
    return report


def checked(report: GeneratorReport) -> GeneratorReport:
    if report["error"] and not (report["timed_out"] and report["received"]):
        raise RunError(report["error"])
    return report


@dataclass(frozen=True)
class Runner:
    """Starts brokers with the settings that are the same for all of them."""

    binary: Path
    scale: Scale
    data: Path

    @contextmanager
    def directory(self, name: str) -> Iterator[Path]:
        self.data.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=f"{name}-", dir=self.data) as directory:
            yield Path(directory)

    @contextmanager
    def running(self, broker: Broker, directory: Path) -> Iterator[Perf]:
        """Runs a broker on `directory`. It is stopped with `kill -9`, and its data is kept."""
        with broker.running(directory) as instance:
            yield Perf(self.binary, broker, instance, broker.faster_protocol)

    @contextmanager
    def fresh(self, broker: Broker) -> Iterator[Perf]:
        with self.directory(broker.name) as directory, self.running(broker, directory) as perf:
            yield perf
