"""Checks that a broker keeps running, within its memory bound and above `disk_free`."""

import asyncio
import re
from pathlib import Path

from .topology import DISK_FREE, DISK_SIZE, KIB, MEMORY, METADATA, MIB, SmallBroker

MEMORY_BOUND = MEMORY * 5 // 4 + METADATA + 32 * MIB
PER_CONNECTION = 16 * KIB
SAMPLE_SECONDS = 0.01


def mib(size: float) -> str:
    return f"{size / MIB:.1f} MiB"


def memory_status(pid: int) -> dict[str, int]:
    """Returns the sizes in a process's status file, which has none once the process has ended."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return {}
    return {name: int(size) * KIB for name, size in re.findall(r"(\w+):\s+(\d+) kB", status)}


class Resources:
    def __init__(self, broker: SmallBroker):
        self._broker = broker
        self._most_memory = self._most_resident = self._most_file_backed = 0
        self._least_free = DISK_SIZE

    def __str__(self):
        return (
            f"{self._broker.name}: memory at most {mib(self._most_memory)} of {mib(self._bound)}, "
            f"VmHWM {mib(self._most_resident)}, at least {mib(self._least_free)} of disk free"
        )

    @property
    def _bound(self) -> int:
        return MEMORY_BOUND + PER_CONNECTION * self._broker.most_connections

    async def watch(self):
        while True:
            self._broker.assert_running()
            self._check_memory()
            self._check_disk()
            await asyncio.sleep(SAMPLE_SECONDS)

    def _check_memory(self):
        """Checks the resident memory without the program's code, which is large in a debug build.

        The high-water mark, less the most code that was ever resident, reveals a peak that fell
        between two samples.
        """
        if "VmHWM" not in (status := memory_status(self._broker.pid)):
            return
        self._most_resident = max(self._most_resident, status["VmHWM"])
        self._most_file_backed = max(self._most_file_backed, status["RssFile"])
        used = max(status["RssAnon"] + status["RssShmem"], status["VmHWM"] - self._most_file_backed)
        self._most_memory = max(self._most_memory, used)
        assert used <= self._bound, (
            f"memory: {self._broker.name} took {mib(used)}, and its bound is {mib(self._bound)}"
        )

    def _check_disk(self):
        self._least_free = min(self._least_free, free := self._broker.free_bytes())
        assert free >= DISK_FREE, (
            f"disk: {self._broker.name} left {free} bytes free, and disk_free is {DISK_FREE}"
        )
