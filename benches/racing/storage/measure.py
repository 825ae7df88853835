"""Measures the disk's speed, a directory's size and a process group's resident memory."""

import os
import time
from contextlib import suppress
from pathlib import Path

from .report import KIB

IN_FLIGHT = 1000


def synced_write_rate(directory: Path, seconds: float) -> float:
    """Returns the messages of 1 KiB per second that can be appended and synced in batches."""
    batch = os.urandom(IN_FLIGHT * KIB)
    with (directory / "batches").open("wb", buffering=0) as file:
        written, started = 0, time.monotonic()
        while (elapsed := time.monotonic() - started) < seconds:
            written += file.write(batch)
            os.fdatasync(file)
    return written / KIB / elapsed


def disk_use(directory: Path) -> int:
    """Returns the bytes allocated to a directory, as `du` counts them."""
    blocks = directory.stat().st_blocks
    for path in directory.rglob("*"):
        with suppress(FileNotFoundError):
            blocks += path.lstat().st_blocks
    return 512 * blocks


def peak_memory(group: int) -> int:
    """Returns the peak resident bytes (`VmHWM`), summed over a process group."""
    kibibytes = 0
    for status in Path("/proc").glob("[0-9]*/status"):
        with suppress(ProcessLookupError, FileNotFoundError):
            if os.getpgid(int(status.parent.name)) == group:
                lines = status.read_text().splitlines()
                kibibytes += sum(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))
    return kibibytes * KIB
