"""A seeded run of faults against three replicas, under load from stock clients.

Each replica has its own network namespace. This program runs in a fourth, where it routes between
them and runs the clients, so the clients still reach a replica that is cut off from the others.
`test_replication_faults.py` starts it with a directory, a seed and the number of faults.
"""

import itertools
import math
import random
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from .client import TIMEOUT_SECONDS, wait_until
from .failover_load import (
    ActivityMonitor,
    JmsLoad,
    OutageMonitor,
    StompLoad,
    activemq_url,
    await_confirmed_messages,
    await_progress,
    qpid_url,
)
from .network import packets_dropped, routed_hosts
from .replicas import Group, Replica, secret_file

MAX_OUTAGE_SECONDS = 10
"""The outage that fails the run. It is far above the targets, because the machine may be busy."""

MAX_FAULT_SECONDS = 2.5
"""A fault lasts until service has resumed, and for a random, mostly short time up to this."""

OBSERVATION_SECONDS = 0.2
"""How long a fault lasts after service has resumed, so that a second active broker is seen."""


@contextmanager
def kill(_group: Group, victim: Replica):
    victim.kill()
    yield
    victim.start()


@contextmanager
def stop(_group: Group, victim: Replica):
    victim.stop()
    yield
    victim.start()


@contextmanager
def lose_disk(_group: Group, victim: Replica):
    victim.lose_disk()
    yield
    victim.start()


@contextmanager
def freeze(_group: Group, victim: Replica):
    victim.freeze()
    yield
    victim.thaw()


def outgoing(group: Group, victim: Replica) -> list[tuple[str, str]]:
    return [(victim.host, other.host) for other in group.replicas if other is not victim]


def incoming(group: Group, victim: Replica) -> list[tuple[str, str]]:
    return [(other, own) for own, other in outgoing(group, victim)]


def partition(*directions):
    return lambda group, victim: packets_dropped(
        [path for direction in directions for path in direction(group, victim)]
    )


@contextmanager
def move_leader(group: Group, leader: Replica):
    group.move_leader(group.replicas[group.replicas.index(leader) - 1])
    yield


@dataclass(frozen=True)
class Fault:
    """A kind of fault, and how soon service should resume when it strikes the leader."""

    name: str
    inject: Callable[[Group, Replica], AbstractContextManager]
    target_seconds: float
    strikes_followers: bool = True


FAULTS = [
    Fault("kill -9", kill, 1.5),
    Fault("lost disk", lose_disk, 1.5),
    Fault("clean stop", stop, 0.3),
    Fault("move", move_leader, 0.3, strikes_followers=False),
    Fault("freeze", freeze, 3),
    Fault("partition", partition(outgoing, incoming), 3),
    Fault("outgoing packets lost", partition(outgoing), 3),
    Fault("incoming packets lost", partition(incoming), 3),
]


@dataclass(frozen=True)
class Step:
    """One fault. Its `victim` is 0 for the leader, and 1 or 2 for a follower."""

    fault: Fault
    victim: int
    seconds: float

    @property
    def role(self) -> str:
        return "follower" if self.victim else "leader"


def plan(seed: int) -> Iterator[Step]:
    """Yields rounds that have each kind of fault once. About two in three strike the leader."""
    chance = random.Random(seed)
    while True:
        for fault in chance.sample(FAULTS, len(FAULTS)):
            victim = chance.choice([0, 0, 0, 0, 1, 2]) if fault.strikes_followers else 0
            yield Step(fault, victim, MAX_FAULT_SECONDS * chance.random() ** 2)


class Run:
    """The clients and monitors of one run, and the outages that they have measured."""

    def __init__(self, group: Group, clients: ExitStack):
        self._group, self._clients = group, clients
        self._endpoints = endpoints = [replica.endpoint for replica in group.replicas]
        self._activity = self._open(ActivityMonitor(endpoints))
        self._service = self._open(OutageMonitor(endpoints))
        self._outages = defaultdict(list)
        self._needless_elections = []

        # Each client starts at a different replica. Nothing consumes the backlog until the end.
        first, second, third = (endpoints[start:] + endpoints[:start] for start in range(3))
        # ActiveMQ's client would otherwise hide a repeat from the program.
        activemq = f"{activemq_url(third)}&randomize=false&jms.checkForDuplicates=false"
        self._loads = [
            self._open(StompLoad(first, "to-stomp", "to-amqp", "to-openwire", "backlog")),
            self._open(JmsLoad(qpid_url(second), "to-amqp", "to-openwire", "to-stomp", "backlog")),
            self._open(JmsLoad(activemq, "to-openwire", "to-stomp", "to-amqp", "backlog")),
        ]
        await_progress(self._loads)

    def _open(self, client):
        return self._clients.enter_context(closing(client))

    def inject(self, step: Step):
        """Injects a fault into a whole group, ends it, and waits until the group is whole again."""
        victim = self._group.by_role()[step.victim]
        name = f"{step.fault.name}, {step.role}"
        print(f"{time.strftime('%T', time.gmtime())} {name} ({victim}): ", end="", flush=True)
        epochs, began = self._activity.epochs(), time.monotonic()
        with step.fault.inject(self._group, victim):
            if step.role == "leader":
                wait_until(lambda: self._activity.epochs() > epochs, "a new leader to deliver")
            self._service.await_confirmation()
            time.sleep(max(OBSERVATION_SECONDS, began + step.seconds - time.monotonic()))
        # Under load the lag is seldom zero, so only `/readyz` says that a replica has caught up.
        self._group.await_whole(max_lag=math.inf)
        await_progress(self._loads)
        self._service.await_confirmation()

        outage = self._service.longest_outage(since=began)
        self._outages[step.fault, step.role].append(outage)
        new_leaders = len(self._activity.epochs() - epochs)
        if new_leaders > (step.role == "leader"):
            self._needless_elections.append(name)
        whole = time.monotonic() - began
        print(f"outage {outage:.2f} s, new leaders {new_leaders}, whole after {whole:.2f} s")
        self._check_deliveries()

    def finish(self, timeout: float):
        self._report()
        self._loads.append(self._open(StompLoad(self._endpoints, "backlog")))
        confirmed = await_confirmed_messages(self._loads, timeout)
        self._check_deliveries()
        print(f"{confirmed} confirmed, and all received")
        longest = max(itertools.chain(*self._outages.values()))
        assert longest < MAX_OUTAGE_SECONDS, f"an outage lasted {longest:.2f} s"
        needless = self._needless_elections
        assert not needless, f"a healthy leader was replaced after: {needless}"

    def _check_deliveries(self):
        overlaps = self._activity.overlaps()
        assert not overlaps, f"two brokers were active: {overlaps}"
        for load in self._loads:
            repeats = load.unmarked_repeats
            assert not repeats, f"unmarked repeats in {load.source}: {repeats[:20]}"

    def _report(self):
        print(f"\n{'Outage in seconds':32} count  median  longest  target")
        for role, fault in itertools.product(["leader", "follower"], FAULTS):
            if outages := self._outages.get((fault, role)):
                target = fault.target_seconds if role == "leader" else "-"
                print(
                    f"{f'{fault.name}, {role}':32} {len(outages):5} "
                    f"{statistics.median(outages):7.2f} {max(outages):8.2f} {target:>7}"
                )


def main(directory: Path, seed: int, count: int):
    print(f"seed {seed}, {count} faults")
    with routed_hosts(3) as hosts:
        flags = [secret_file(directory / "secret"), "--allow-anonymous"]
        flags += [f"--allowed-hosts={host['host']}" for host in hosts]
        group = Group(directory / "group", *flags, hosts=hosts)
        with closing(group), ExitStack() as clients:
            run = Run(group.start(), clients)
            for step in itertools.islice(plan(seed), count):
                run.inject(step)
            run.finish(TIMEOUT_SECONDS + count)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
