"""Starts each broker with its replicas, and checks that they replicate."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from .. import speed
from ..brokers import Artemis, Broker, FerryMQ, Instance, RabbitMQ
from ..brokers.activemq import ARTEMIS_TCP, acceptor
from ..brokers.base import write_settings
from ..process import LOOPBACK, Command, await_ports, await_ready, free_ports, run
from ..web import HttpClient

REPLICAS = 3
LEADER, FOLLOWER = f"{FerryMQ.name}-leader", f"{FerryMQ.name}-follower"


def brokers(binary: Path, rows: Sequence[speed.Row]) -> list[Broker]:
    return [
        FerryMQGroup(binary, on_leader=True),
        FerryMQGroup(binary, on_leader=False),
        FerryMQ(binary),
        RabbitMQCluster(speed.queues(rows)),
        ArtemisPair(),
    ]


class FerryMQGroup(FerryMQ):
    def __init__(self, binary: Path, *, on_leader: bool) -> None:
        """`on_leader` selects whether clients connect to the leader or to a follower."""
        super().__init__(binary)
        self.on_leader = on_leader

    @property
    def label(self) -> str:
        return LEADER if self.on_leader else FOLLOWER

    @contextmanager
    def running(self, directory: Path) -> Iterator[Instance]:
        addresses = [f"{LOOPBACK}:{port}" for port in free_ports(REPLICAS)]
        with ExitStack() as stack:
            replicas = {}
            for number, address in enumerate(addresses):
                options = "--replicas", ",".join(addresses), "--replica", address
                spawned = self._spawned(_subdirectory(directory, f"replica-{number}"), *options)
                replicas[address] = stack.enter_context(spawned)
            members = [*replicas.values()]
            await_ready([member.server for member in members], partial(self._problem, members))
            formed = self._status(members[0])
            leader = replicas[formed["leader"]]
            follower = next(member for member in members if member is not leader)
            problem = partial(self._problem, members, formed["term"])
            yield _group(leader if self.on_leader else follower, members, problem)

    def _problem(self, members: Sequence[Instance], term: int | None = None) -> str | None:
        """With `term`, an election is a problem too, because it may have moved the leader."""
        try:
            for member in members:
                _get(member.ports["http"], "/readyz")
            status = self._status(members[0])
        except OSError as error:
            return f"a replica is not ready: {error}"
        leader = status["leader"]
        followers = [
            item
            for item in status["items"]
            if item["address"] != leader and item["reachable"] and item["role"] != "learner"
        ]
        if leader is None or len(followers) != REPLICAS - 1:
            return f"the group is incomplete: {status}"
        if term not in (None, status["term"]):
            return f"an election has changed the term from {term} to {status['term']}"
        return None

    def _status(self, member: Instance) -> Any:
        return json.loads(_get(member.ports["http"], "/api/replicas"))


class RabbitMQCluster(RabbitMQ):
    """Three nodes. Clients connect to the one that leads every quorum queue."""

    @contextmanager
    def running(self, directory: Path) -> Iterator[Instance]:
        names = [f"race{number}@localhost" for number in range(REPLICAS)]
        with ExitStack() as stack:
            erlang = stack.enter_context(self._port_mapper(directory))
            nodes, discovery = [], "cluster_formation.peer_discovery_backend = classic_config\n"
            for number, name in enumerate(names):
                # Each node joins those that started before it. The last one declares the queues,
                # so they get a member on every node, and their leader on that one.
                discovery += f"cluster_formation.classic_config.nodes.{number} = {name}\n"
                own = _subdirectory(directory, f"node-{number}")
                node = self._node(own, name, erlang, discovery, declares_queues=name == names[-1])
                nodes.append(stack.enter_context(node))
            problem = partial(self._problem, names[-1], erlang)
            await_ready([node.server for node in nodes], problem)
            yield _group(nodes[-1], nodes, problem)

    def _problem(self, leader: str, erlang: Mapping[str, str]) -> str | None:
        command: Command = [
            *(self._prefix / "lib/rabbitmq/sbin/rabbitmqctl", "--node", leader, "--timeout", "30"),
            *("list_queues", "name", "leader", "online", "--formatter", "json"),
        ]
        # rabbitmqctl is an Erlang node too, and would otherwise listen on every interface.
        interface = f"-kernel inet_dist_use_interface {{{LOOPBACK.replace('.', ',')}}}"
        listed = run(command, capture=True, environment={**erlang, "ERL_FLAGS": interface})
        queues = {queue["name"]: queue for queue in json.loads(listed)}
        for name in (name for name, is_quorum in self.queues.items() if is_quorum):
            queue = queues.get(name, {})
            if queue.get("leader") != leader or len(queue["online"]) != REPLICAS:
                return f"queue {name} needs {REPLICAS} members online, led by {leader}: {queue}"
        return None


class ArtemisPair(Artemis):
    """A primary and its backup. The backup acknowledges a record without syncing it."""

    @contextmanager
    def running(self, directory: Path) -> Iterator[Instance]:
        primary_core, backup_core, primary_status, backup_status = free_ports(4)
        with (
            self._member(
                directory, "primary", primary_core, backup_core, primary_status
            ) as primary,
            self._member(directory, "backup", backup_core, primary_core, backup_status) as backup,
        ):
            problem = partial(self._problem, [primary_status, backup_status])
            await_ready([backup.server, primary.server], problem)
            yield _group(primary, [primary, backup], problem)

    @contextmanager
    def _member(
        self, directory: Path, role: str, own: int, other: int, status: int
    ) -> Iterator[Instance]:
        """Takes the replication ports of this broker and the other, and this one's status port."""
        directory = _subdirectory(directory, role)
        replication = write_settings(
            "artemis/replication.xml", directory, role=role, own=own, other=other, tcp=ARTEMIS_TCP
        )
        with self._spawned(
            directory,
            f"-Drace.statusPort={status}",
            more_acceptors=acceptor("core", own),
            more_settings=replication.read_text(),
        ) as member:
            await_ports(member.server, [status])
            yield member

    def _problem(self, status_ports: Sequence[int]) -> str | None:
        try:
            for port in status_ports:
                _get(port, "/synchronized")
        except OSError as error:
            return f"the backup is not synchronised: {error}"
        return None


def _group(
    serving: Instance, members: Sequence[Instance], problem: Callable[[], str | None]
) -> Instance:
    """Returns the instance of a whole group, whose clients connect to `serving`."""
    others = [member.server for member in members if member is not serving]
    return replace(serving, other_replicas=others, replication_problem=problem)


def _subdirectory(parent: Path, name: str) -> Path:
    directory = parent / name
    directory.mkdir(exist_ok=True)
    return directory


def _get(port: int, path: str) -> bytes:
    with HttpClient(f"http://{LOOPBACK}:{port}") as client:
        return client.get(path)
