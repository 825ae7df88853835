"""One run of one row on one broker, and the code that runs a load generator for it."""

import json
import shlex
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from ..brokers import Broker, Instance
from ..install import Programs
from ..process import Command
from .record import Result
from .sampling import group_pids, traced

GeneratorReport = dict[str, Any]
"""The output of `ferrymq perf --json`. The other generators print some of the same keys."""


class UnsupportedError(Exception):
    """The broker cannot run the row. The message says what it lacks."""


@dataclass(frozen=True)
class Timing:
    """The durations and sizes of a run."""

    seconds: float
    """The length of the measured part of a timed run."""
    warm_up: float
    """The factor that scales every warm-up."""
    grace: float
    """The extra seconds that a run may take to connect and to drain."""
    divisor: int
    """The divisor for the message count of rows that send a fixed count."""


@dataclass(frozen=True)
class Run:
    """Everything that a workload needs in order to run one row on one broker."""

    programs: Programs
    broker: Broker
    instance: Instance
    timing: Timing
    queue: str
    """Each row has its own queue, so that messages left by a failed row cannot affect another."""
    protocol: str
    """The protocol to use if the row does not name one."""
    warm_up: float
    """The length of the warm-up, in seconds."""
    time_limit: float

    def url(self, scheme: str) -> str:
        if scheme not in self.instance.ports:
            raise UnsupportedError(f"no {scheme}://")
        return self.broker.url(scheme, self.instance.ports)

    def measure(
        self, command: Command, *, rate: str = "rate", embedded: bool = False
    ) -> tuple[Result, GeneratorReport]:
        """Runs a generator, and measures the broker's CPU time and memory over the reported period.

        With `embedded`, the broker runs inside the generator's process.
        """
        servers = [self.instance.server, *self.instance.other_replicas]
        broker = [pid for server in servers for pid in group_pids(server.pid)]
        with (
            started(command) as process,
            traced(broker, [process.pid]) as (broker_usage, generator_usage),
        ):
            report = finish(process, self.time_limit + 2)
        figures, broker_usage = {}, generator_usage if embedded else broker_usage
        if report.get(rate) and (not report["error"] or report.get("timed_out")):
            figures = {"rate": report[rate], **(report.get("latency_micros") or {})}
            span = report["started"], report["started"] + report["seconds"]
            millions = report[rate] * report["seconds"] / 1e6
            figures["cpu"] = broker_usage.cpu(*span) / millions
            figures["generator_cpu"] = generator_usage.cpu(*span) / millions
            figures["memory"] = broker_usage.memory(*span)
        error = report["error"] or (None if figures else "nothing arrived in the measured time")
        words = [Path(command[0]).name, *map(str, command[1:])]
        return Result(figures, error, shlex.join(words)), report


class Workload(Protocol):
    @property
    def persistent(self) -> bool:
        """Whether the workload needs a queue that syncs to disk."""

    def run(self, run: Run) -> Result: ...


@contextmanager
def started(command: Command) -> Iterator[subprocess.Popen[str]]:
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process: subprocess.Popen[str], timeout: float) -> GeneratorReport:
    """Closes the generator's input, and parses the report on the last line of its output."""
    try:
        output, stderr = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        return {"error": f"the generator had not finished after {timeout:.0f} seconds"}
    try:
        return {"error": None, **json.loads(output.splitlines()[-1])}
    except (IndexError, ValueError):
        return {"error": f"the generator gave no report: {' '.join(stderr.split())[-300:]}"}
