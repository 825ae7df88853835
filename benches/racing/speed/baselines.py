"""Baselines that measure the machine without a broker: a TCP relay and the disk's sync rate."""

import mmap
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from ..process import SetupError
from .record import Figures
from .run import finish, started

BUFFERS = [1 << 16, 1 << 17, 1 << 18, 1 << 20]
BLOCK = 4096
BLOCKS = 4096


@dataclass(frozen=True)
class Baseline:
    name: str
    """`relay`, `disk`, or the relay's command-line option for a latency measurement."""
    size: int = 1024
    """The message size in bytes, which converts the relay's throughput into a message rate."""

    def figures(self, measured: dict[str, Figures]) -> Figures:
        figures = measured.get(self.name, {})
        if figures and self.name == "relay":
            return {"rate": figures["rate"] * 1024 / self.size}
        return figures


RELAY = Baseline("relay")
DISK = Baseline("disk")
WITH_NEIGHBOUR = " beside a flood"


@dataclass(frozen=True)
class BaselineRunner:
    relay: Path
    data: Path
    seconds: float

    def measure(self, name: str) -> Figures:
        if name == DISK.name:
            return {"rate": self._sync_rate()}
        if name == RELAY.name:
            reports = (self._run(f"--buffer={size}", self.seconds / 2) for size in BUFFERS)
            return {"rate": max(report["rate"] for report in reports)}
        if name.endswith(WITH_NEIGHBOUR):
            with started([self.relay, "--millis=60000"]):
                return self._run(name.removesuffix(WITH_NEIGHBOUR), self.seconds)
        return self._run(name, self.seconds)

    def _run(self, option: str, seconds: float) -> Figures:
        with started([self.relay, option, f"--millis={seconds * 1000:.0f}"]) as process:
            report = finish(process, seconds + 30)
        if report["error"]:
            raise SetupError(f"the relay failed: {report['error']}")
        return {"rate": report["rate"], **report["latency_micros"]}

    def _sync_rate(self) -> float:
        """Returns the syncs per second when overwriting a block, with or without `O_DIRECT`."""
        self.data.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=self.data) as directory:
            path = Path(directory) / "blocks"
            path.write_bytes(os.urandom(BLOCK * BLOCKS))
            rate = self._overwrite(path, 0)
            # Some file systems do not support O_DIRECT.
            with suppress(OSError):
                rate = max(rate, self._overwrite(path, os.O_DIRECT))
            return rate

    def _overwrite(self, path: Path, flags: int) -> float:
        with _opened(path, os.O_WRONLY | flags) as file, mmap.mmap(-1, BLOCK) as block:
            block.write(os.urandom(BLOCK))
            os.fsync(file)
            syncs, start = 0, time.monotonic()
            while (elapsed := time.monotonic() - start) < self.seconds / 2:
                os.pwrite(file, block, syncs % BLOCKS * BLOCK)
                os.fdatasync(file)
                syncs += 1
        return syncs / elapsed


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    file = os.open(path, flags)
    try:
        yield file
    finally:
        os.close(file)
