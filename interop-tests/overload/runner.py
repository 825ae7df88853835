"""Runs the rounds of an overload test while its checks run beside them, and reports the result."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager
from pathlib import Path

from .actor import Actor
from .bystander import Bystander
from .checked import Checked
from .health import DISK_FULL, Health
from .junk import remove_junk
from .ledger import Ledger
from .plan import Round, plan
from .resources import Resources, mib
from .route import fork
from .topology import Topology

# The checked messages are received after this many rounds, so that they never fill the disk.
AUDIT_ROUNDS = 5
# How long an audit waits while no missing message arrives. Only a failing run waits this long.
PATIENCE_SECONDS = 60
FREEZE_AFTER_SECONDS = 1
LOG_LINES = 25
# Every client ends with a reset, so these lines would crowd all others out of a failure's report.
RESET = "Connection reset by peer"


@asynccontextmanager
async def background(*steps: Coroutine) -> AsyncIterator[None]:
    """Runs the steps until the block ends. If one of them fails, so does the block."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(step) for step in steps]
        yield
        for task in tasks:
            task.cancel()


def causes(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [cause for inner in error.exceptions for cause in causes(inner)]
    return [error]


class Overload:
    """One run. A broken promise ends it at once with an `AssertionError`."""

    def __init__(self, topology: Topology, seed: int):
        self.topology, self.ledger = topology, Ledger()
        self._seed, self._rng = seed, random.Random(f"{seed} checks")
        self._resources = [Resources(broker) for broker in topology.brokers]
        self._health = Health(topology.main)
        self._bystanders = [
            Bystander(topology.main, persistent, self._health, self.ledger)
            for persistent in (True, False)
        ]
        self._checked = Checked(topology, self.ledger)
        self._refusals = Counter()
        self._rounds: list[Round] = []

    def run(self, load: Callable[[], Coroutine]):
        """Runs `load` under all the checks, and then audits and stops the brokers."""
        try:
            asyncio.run(self._run(load))
            for broker in self.topology.brokers:
                broker.stop()
                assert "panicked" not in broker.log, f"{broker.name} panicked"
        except Exception as error:
            faults = causes(error)
            raise AssertionError(self._failure(faults)) from faults[0]
        print(self.summary())

    async def play(self, rounds: Iterable[Round]):
        for round_ in rounds:
            print(round_)
            self._rounds.append(round_)
            await self._play(round_)
            if round_.junk != "keep":
                await self._remove_junk(delete=round_.junk == "delete")
            if round_.number % AUDIT_ROUNDS == 0:
                await self._audit()
        for bystander in self._bystanders:
            bystander.assert_tested()

    def summary(self) -> str:
        ledger = self.ledger
        confirmed = f"{ledger.confirmed_count} checked messages, {mib(ledger.confirmed_bytes)}"
        lines = [*self._resources, self._health, *self._bystanders, confirmed]
        lines += ["misbehaving clients were interrupted with:"] * bool(self._refusals)
        lines += [f"{count:7} {reason}" for reason, count in self._refusals.most_common(20)]
        return "\n".join(map(str, lines))

    async def _run(self, load: Callable[[], Coroutine]):
        watchers = [watcher.watch() for watcher in (*self._resources, self._health)]
        consumers = [bystander.consume(fork(self._rng)) for bystander in self._bystanders]
        async with background(*watchers, *consumers):
            async with asyncio.TaskGroup() as senders:
                for bystander in self._bystanders:
                    senders.create_task(bystander.send(fork(self._rng)))
                await load()
                await self._audit()
                await self._send_on_every_path()
                for bystander in self._bystanders:
                    bystander.stopping = True
            await self._audit()

    async def _play(self, round_: Round):
        main, peer = self.topology.main, self.topology.peer
        steps = [*self._checked_senders(round_.seconds), self._checked.reject(fork(self._rng))]
        for index, (behaviour, route, seed) in enumerate(round_.clients):
            actor = Actor(self.topology, route, f"{round_.number}.{index}", seed, self._refusals)
            steps.append(actor.run(behaviour))
        peer.freeze(peer.frozen and round_.freeze)
        async with background(*steps):
            await asyncio.sleep(FREEZE_AFTER_SECONDS)
            peer.freeze(round_.freeze)
            elapsed = FREEZE_AFTER_SECONDS
            if round_.crash_at:
                await asyncio.sleep(round_.crash_at - elapsed)
                await main.crash_and_start()
                elapsed = round_.crash_at
            await asyncio.sleep(round_.seconds - elapsed)

    def _checked_senders(self, seconds: float) -> list[Coroutine]:
        return [self._checked.send(path, fork(self._rng), seconds) for path in self._checked.paths]

    async def _send_on_every_path(self):
        """Proves that the brokers have recovered, and gives every path something to check."""
        try:
            async with asyncio.timeout(PATIENCE_SECONDS), background(self._keep_removing_junk()):
                await asyncio.gather(*self._checked_senders(seconds=0))
        except TimeoutError:
            raise AssertionError("sends are not confirmed, although the junk is gone") from None

    async def _remove_junk(self, delete: bool):
        for broker in self.topology.brokers:
            if not broker.frozen:
                await remove_junk(broker, delete)

    async def _keep_removing_junk(self):
        """Junk that was between the brokers keeps arriving after the first removal."""
        while True:
            await asyncio.sleep(0.5)
            await self._remove_junk(delete=True)

    async def _audit(self):
        """Deletes the junk, and waits until every confirmed message has been received."""
        self.topology.peer.freeze(False)
        await self._remove_junk(delete=True)
        checked, missing = self._checked, self.ledger.missing
        consumers = [checked.receive(path, fork(self._rng)) for path in checked.paths]
        consumers.append(checked.reject(fork(self._rng)))
        # The bystanders go on sending, so only the messages that are missing now are awaited.
        awaited, deadline = set(missing), time.monotonic() + PATIENCE_SECONDS
        async with background(self._keep_removing_junk(), *consumers):
            while awaited or DISK_FULL in self._health.text:
                assert time.monotonic() < deadline, (
                    f"lost: confirmed messages never arrived: {self.ledger.missing_by_queue()}"
                    if awaited
                    else "disk: it is still full, although the junk is gone"
                )
                await asyncio.sleep(0.05)
                if awaited - missing:
                    awaited, deadline = awaited & missing, time.monotonic() + PATIENCE_SECONDS

    def _failure(self, faults: list[BaseException]) -> str:
        lines = [str(fault) or repr(fault) for fault in faults]
        lines += [f"seed {self._seed}; the last rounds were:", *self._rounds[-2:], self.summary()]
        for broker in self.topology.brokers:
            log = [line for line in broker.log.splitlines() if RESET not in line]
            lines += [f"the log of {broker.name}, without resets, ends with:", *log[-LOG_LINES:]]
        return "\n".join(map(str, lines))


def overload(directory: Path, seed: int, seconds: float):
    """Runs the rounds that the seed gives, and raises an `AssertionError` at the first fault."""
    with Topology(directory, seed) as topology:
        topology.launch()
        test = Overload(topology, seed)
        test.run(lambda: test.play(plan(seed, seconds)))
