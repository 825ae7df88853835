"""Follows what a broker says about itself in `/healthz` and `/api/overview`."""

import asyncio
import bisect
import json
import time
from collections.abc import Callable
from contextlib import suppress

from .client import INTERRUPTIONS
from .resources import mib
from .route import API
from .topology import SmallBroker

DISK_FULL = "the data directory's disk has less than"
POLL_SECONDS = 0.1
# A report of a full disk counts for this long before and after it, because polls are not instant.
MARGIN_SECONDS = 1


class Health:
    def __init__(self, broker: SmallBroker):
        self._broker = broker
        self.text = ""
        self._polls = 0
        self._full_at: list[float] = []
        self._most_used: dict[str, int] = {}

    def __str__(self):
        peaks = "".join(f"{name} at most {mib(size)}, " for name, size in self._most_used.items())
        return (
            f"{self._broker.name}: {peaks}disk full in {len(self._full_at)} of {self._polls} "
            f"health checks, and the last said {self.text.strip()!r}"
        )

    def was_disk_full(self, start: float, end: float) -> bool:
        index = bisect.bisect_left(self._full_at, start - MARGIN_SECONDS)
        return index < len(self._full_at) and self._full_at[index] <= end + MARGIN_SECONDS

    async def watch(self):
        # These are separate connections, so that a slow overview cannot hide a full disk.
        await asyncio.gather(
            self._poll("/healthz", POLL_SECONDS, self._note_health),
            self._poll("/api/overview", 5 * POLL_SECONDS, self._note_budgets),
        )

    async def _poll(self, path: str, seconds: float, note: Callable[[bytes], None]):
        while True:
            with suppress(*INTERRUPTIONS), await API.connect(self._broker) as client:
                while True:
                    note(await client.request("GET", path))
                    await asyncio.sleep(seconds)
            await asyncio.sleep(seconds)

    def _note_health(self, response: bytes):
        self.text = response.decode()
        self._polls += 1
        if DISK_FULL in self.text:
            self._full_at.append(time.monotonic())

    def _note_budgets(self, response: bytes):
        for name, size in json.loads(response).items():
            if name.endswith("_used"):
                self._most_used[name] = max(self._most_used.get(name, 0), size)
