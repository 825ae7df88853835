"""A well-behaved sender and its consumer, whom the broker must serve whatever others do."""

import asyncio
import random
import statistics
import time

from .client import INTERRUPTIONS, Message
from .health import MARGIN_SECONDS, Health
from .ledger import Ledger
from .route import EVERY, MESSAGING
from .topology import SmallBroker

# This bound detects a sender that is stuck. It is far above any delay that a busy machine causes.
CONFIRM_SECONDS = 10
PAUSE_SECONDS = 0.05
SENDS_PER_CONNECTION = 40


class Bystander:
    """Only a full disk or a SIGKILL excuses a refusal, a disconnection or a late confirmation."""

    def __init__(self, broker: SmallBroker, persistent: bool, health: Health, ledger: Ledger):
        self._broker, self._persistent = broker, persistent
        self._health, self._ledger = health, ledger
        self._name = "persistent" if persistent else "non-persistent"
        self._queue = f"/queue/checked.bystander.{self._name}"
        self._confirmations: list[tuple[float, float]] = []
        self._excused = 0
        self.stopping = False

    def __str__(self):
        delays = self._delays_ms()
        return (
            f"{self._name} sender: {len(delays)} sends confirmed while the disk had room, median "
            f"{statistics.median(delays or [0]):.1f} ms, worst {max(delays, default=0):.0f} ms; "
            f"{self._excused} failures excused by a full disk"
        )

    def assert_tested(self):
        assert self._delays_ms(), "isolation was never tested, because the disk was always full"

    async def send(self, rng: random.Random):
        """Sends until `stopping` is set, and moves to another route now and then."""
        while not self.stopping:
            route, kills = rng.choice(EVERY), await self._kills_when_up()
            start = time.monotonic()
            try:
                async with asyncio.timeout(CONFIRM_SECONDS):
                    client = await route.connect(self._broker)
                with client:
                    for _ in range(SENDS_PER_CONNECTION):
                        if self.stopping:
                            return
                        body, start = self._ledger.new_body(self._queue, 100), time.monotonic()
                        async with asyncio.timeout(CONFIRM_SECONDS):
                            await client.send(self._queue, Message(body, self._persistent))
                            await client.confirm()
                        self._confirmations.append((start, time.monotonic()))
                        if self._persistent:
                            self._ledger.confirmed(body)
                        await asyncio.sleep(PAUSE_SECONDS)
            except INTERRUPTIONS as error:
                await self._judge(f"sender on {route}", error, start, kills)

    async def consume(self, rng: random.Random):
        while True:
            route, kills = rng.choice(MESSAGING), await self._kills_when_up()
            try:
                with await route.connect(self._broker) as client:
                    await client.subscribe([self._queue], prefetch=10)
                    while True:
                        delivery = await client.receive()
                        self._ledger.received(self._queue, delivery.body)
                        await client.settle(delivery)
            except INTERRUPTIONS as error:
                await self._judge(f"consumer on {route}", error, time.monotonic(), kills)

    def _delays_ms(self) -> list[float]:
        spans = [span for span in self._confirmations if not self._health.was_disk_full(*span)]
        return [1000 * (end - start) for start, end in spans]

    async def _kills_when_up(self) -> int:
        async with self._broker.ports_lock:
            return self._broker.kills

    async def _judge(self, who: str, error: Exception, start: float, kills: int):
        if self._broker.kills != kills:
            return
        end = time.monotonic()
        await asyncio.sleep(MARGIN_SECONDS)
        assert self._health.was_disk_full(start, end), (
            f"isolation: the {self._name} {who} failed after {end - start:.1f} s with {error!r}"
        )
        self._excused += 1
