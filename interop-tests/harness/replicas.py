"""Groups of brokers that replicate each other, each with its own data directory."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from .api import call
from .client import TIMEOUT_SECONDS, wait_until
from .cluster import Node

SECRET = "the secret that the replicas of one group share"
ROLES = ["leader", "follower", "learner"]


def secret_file(path: Path, secret: str = SECRET) -> str:
    """Writes a secret to a file, and returns the flag that names the file."""
    path.write_text(secret)
    path.chmod(0o600)
    return f"--replica-secret-file={path}"


class Replica(Node):
    """A member of a group. Its `address` is the one at which the other replicas reach it."""

    def __init__(self, group: "Group", directory: Path, *arguments, **options):
        super().__init__(directory, *arguments, **options)
        self._group = group
        self.address = f"{self.host}:{self._reserve_port()}"

    def __repr__(self):
        return f"replica {self.address}"

    def start(self, *flags: str):
        super().start(f"--replicas={self._group.addresses}", f"--replica={self.address}", *flags)

    def is_running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def expect_refusal(self, *flags: str) -> str:
        """Starts the replica, which must exit with status 1, and returns what it printed."""
        earlier = len(self.log)
        self.start(*flags)
        assert self.process.wait(TIMEOUT_SECONDS) == 1
        return self.log[earlier:]

    def lose_disk(self):
        self.kill()
        shutil.rmtree(self.data)

    def status(self) -> dict | None:
        """Returns the response of `/api/replicas`, if there is one."""
        status, body = self.get("/api/replicas", timeout=1)
        return json.loads(body) if status == 200 else None

    def metric(self, name: str) -> float | None:
        """Returns the sample `ferrymq_replica_NAME`, where the name includes any labels."""
        for line in self.get("/metrics")[1].splitlines():
            if line.startswith(f"ferrymq_replica_{name} "):
                return float(line.split()[-1])
        return None

    def role(self) -> str | None:
        """Returns the role that the replica itself reports."""
        return next((role for role in ROLES if self.metric(f'role{{role="{role}"}}') == 1), None)


class Group:
    """Replicas that are started with the same `arguments`.

    `hosts` has the `host` and `launcher` of each replica. By default there are three on loopback.
    """

    def __init__(self, directory: Path, *arguments: str, hosts: Sequence[dict] = ({}, {}, {})):
        directory.mkdir()
        self._directory, self._arguments = directory, arguments
        self.replicas, self._created = [], []
        for host in hosts:
            self.create(**host)

    @property
    def addresses(self) -> str:
        return ",".join(replica.address for replica in self.replicas)

    def create(self, **host) -> Replica:
        """Puts a new replica in the list that later starts use. It does not start the replica."""
        directory = self._directory / f"replica-{len(self._created)}"
        replica = Replica(self, directory, *self._arguments, **host)
        self.replicas.append(replica)
        self._created.append(replica)
        return replica

    def start(self, *flags: str) -> "Group":
        """Starts each replica that is not running, and waits until the group is whole."""
        for replica in self.replicas:
            if not replica.is_running():
                replica.start(*flags)
        self.await_whole()
        return self

    def await_leader(self) -> Replica:
        """Waits until all running replicas are ready and name one of themselves as the leader."""

        def agreed_leader():
            running = {
                replica.address: replica for replica in self.replicas if replica.is_running()
            }
            if not all(replica.is_active() for replica in running.values()):
                return None
            named = {(replica.status() or {}).get("leader") for replica in running.values()}
            return running.get(named.pop()) if len(named) == 1 else None

        return wait_until(agreed_leader, "the running replicas to be ready, with one leader")

    def await_whole(self, max_lag: float = 0) -> Replica:
        """Waits until every replica is a voter that has caught up, and returns the leader."""

        def has_caught_up(item: dict) -> bool:
            is_voter = item["role"] == "follower" and item["reachable"]
            return is_voter and item["lag"] is not None and item["lag"] <= max_lag

        def leader_of_whole_group():
            for replica in self.replicas:
                assert replica.is_running(), f"{replica} has exited:\n{replica.log[-2000:]}"
            leader = self.await_leader()
            items = (leader.status() or {}).get("items", [])
            followers = [item for item in items if item["address"] != leader.address]
            expected = [replica.address for replica in self.replicas if replica is not leader]
            is_listed = sorted(item["address"] for item in followers) == sorted(expected)
            return is_listed and all(map(has_caught_up, followers)) and leader

        return wait_until(leader_of_whole_group, "every replica to be a voter that has caught up")

    def by_role(self) -> list[Replica]:
        """Returns the leader, and then the other replicas."""
        leader = self.await_leader()
        return sorted(self.replicas, key=lambda replica: replica is not leader)

    def move_leader(self, target: Replica):
        if self.await_leader() is not target:
            status, problem = call(target, "POST", f"replicas/{target.address}/lead")
            assert status == 202, problem
            wait_until(lambda: self.await_leader() is target, f"{target} to lead")

    def print_logs(self):
        for replica in self._created:
            print(f"== {replica}\n{replica.log[-20_000:]}")

    def close(self):
        for replica in self._created:
            replica.close()
        for replica in self._created:
            assert "panicked" not in replica.log, replica.log[-20_000:]
            assert SECRET not in replica.log
