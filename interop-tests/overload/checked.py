"""Persistent messages that take each path through the brokers, and must all arrive intact."""

import asyncio
import random
from contextlib import suppress
from dataclasses import dataclass

from .actor import RETRY_SECONDS
from .client import INTERRUPTIONS, Message
from .ledger import Ledger
from .route import EVERY, MESSAGING
from .topology import BRIDGE_ROUTES, KIB, LARGEST, MIB, SmallBroker, Topology

REJECTED = "/queue/checked.rejected"
LARGE_SIZES = [100 * KIB, 100 * KIB, 600 * KIB, 2 * MIB, LARGEST]


@dataclass(frozen=True)
class Path:
    """A message that is sent to `address` on `source` arrives at `queue` on `target`."""

    source: SmallBroker
    address: str
    target: SmallBroker
    queue: str


class Checked:
    def __init__(self, topology: Topology, ledger: Ledger):
        self._main, self._ledger = topology.main, ledger
        main, peer = topology.main, topology.peer
        local = {
            "/queue/checked.kept": "/queue/checked.kept",
            REJECTED: "/queue/DLQ.checked.rejected",
            # Purging the junk must not take a body that a checked queue also refers to.
            "/queue/checked.shared,/queue/junk.shared": "/queue/checked.shared",
            "/topic/checked.topic::durable": "/topic/checked.topic::durable",
        }
        for route in BRIDGE_ROUTES:
            local[f"/queue/checked.bridge.out.{route}"] = f"/queue/checked.bridge.in.{route}"
        self.paths = [Path(main, address, main, queue) for address, queue in local.items()]
        for source, target in (main, peer), (peer, main):
            queue = f"/queue/checked.to-{target.name}"
            self.paths.append(Path(source, f"{queue}@{target.name}", target, queue))

    async def send(self, path: Path, rng: random.Random, seconds: float):
        """Spreads a few small messages and a large one over `seconds`, and retries each."""
        sizes = [rng.randrange(2 * KIB) for _ in range(5)] + [rng.choice(LARGE_SIZES)]
        route = rng.choice(EVERY if path.address.count("/queue/") == 1 else MESSAGING)
        for size in rng.sample(sizes, len(sizes)):
            while True:
                body = self._ledger.new_body(path.queue, size)
                with suppress(*INTERRUPTIONS), await route.connect(path.source) as client:
                    await client.send(path.address, Message(body))
                    await client.confirm()
                    self._ledger.confirmed(body)
                    break
                await asyncio.sleep(RETRY_SECONDS)
            await asyncio.sleep(seconds / len(sizes))

    async def receive(self, path: Path, rng: random.Random):
        """Checks and acknowledges the messages at the end of a path, until it is cancelled."""
        await self._consume(path.target, path.queue, rng, reject=False)

    async def reject(self, rng: random.Random):
        """Moves the messages of one path to their dead-letter queue, until it is cancelled."""
        await self._consume(self._main, REJECTED, rng, reject=True)

    async def _consume(self, broker: SmallBroker, queue: str, rng: random.Random, reject: bool):
        while True:
            with suppress(*INTERRUPTIONS), await rng.choice(MESSAGING).connect(broker) as client:
                await client.subscribe([queue], prefetch=4)
                while True:
                    delivery = await client.receive()
                    if not reject:
                        self._ledger.received(queue, delivery.body)
                    await client.settle(delivery, reject)
            await asyncio.sleep(RETRY_SECONDS)
