"""What a misbehaving client needs: connections that last for its round, and a way to flood."""

import asyncio
import random
import re
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from .client import INTERRUPTIONS, Message, RawClient
from .route import Route
from .stream import PIECE
from .topology import KIB, LARGEST, MIB, SmallBroker, Topology

RETRY_SECONDS = 0.2
# The approximate size of a message's headers, which counts towards the volume of a flood.
OVERHEAD = 80


@dataclass(frozen=True)
class Behaviour:
    """One way to misbehave, with the routes on which it is possible."""

    act: Callable[["Actor"], Awaitable]
    routes: list[Route]


def over(routes: list[Route]) -> Callable[..., Behaviour]:
    return lambda act: Behaviour(act, routes)


class Actor:
    """One misbehaving client in one round. The names of all its destinations begin with `junk`."""

    def __init__(self, topology: Topology, route: Route, name: str, seed: int, refusals: Counter):
        self.main, self.peer = topology.main, topology.peer
        self.route, self.rng = route, random.Random(seed)
        self.queue, self.topic = f"/queue/junk.{name}", f"/topic/junk.{name}"
        # The bytes that this client may still flood. Without a quota, the disk would be full for
        # most of the run, and a full disk excuses the broker from serving other clients.
        self.quota = self.rng.choice([4, 12, 12, 48]) * MIB
        self._refusals = refusals
        self._connections = ExitStack()

    async def run(self, behaviour: Behaviour):
        """Misbehaves until it is cancelled, and starts again if the broker interrupts it."""
        while True:
            with self._connections, self.tolerating_refusals():
                await behaviour.act(self)
                await asyncio.Event().wait()
            await asyncio.sleep(RETRY_SECONDS)

    @contextmanager
    def tolerating_refusals(self):
        try:
            yield
        except* INTERRUPTIONS as group:
            error = group
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            self._refusals[re.sub(r"\S*junk\S*|\d+", "_", str(error) or repr(error))[:160]] += 1

    async def connect(self, broker: SmallBroker | None = None, **options) -> RawClient:
        """Opens a connection that is reset when the round ends."""
        client = await self.route.connect(broker or self.main, **options)
        return self._connections.enter_context(client)

    async def together(self, *steps: Awaitable):
        async with asyncio.TaskGroup() as group:
            for step in steps:
                group.create_task(step)

    def message(self, *sizes: int, **headers) -> Message:
        """Returns a message that has one of the sizes, and is persistent or not."""
        return Message(b"\xff" * self.rng.choice(sizes), self.rng.random() < 0.5, headers)

    def small(self, **headers) -> Message:
        return self.message(1, 16, 200, **headers)

    def medium(self) -> Message:
        return self.message(16 * KIB, 100 * KIB, 600 * KIB)

    def large(self) -> Message:
        return self.message(MIB, 3 * MIB, LARGEST)

    async def flood(self, address: str, message: Message, broker: SmallBroker | None = None):
        """Sends copies of a message until the quota is spent, and reconnects after a refusal."""
        while self.quota > 0:
            with self.tolerating_refusals():
                with await self.route.connect(broker or self.main) as client:
                    await self.pour(client, address, message)
                return
            await asyncio.sleep(RETRY_SECONDS)

    async def pour(self, client: RawClient, address: str, message: Message):
        """Sends until the quota is spent, and waits for confirmations only after that."""
        size = len(message.body) + OVERHEAD
        count = max(1, PIECE // size)
        while self.quota > 0:
            self.quota -= count * size
            await client.send(address, message, count)
        await client.confirm()
