"""Two brokers on small disks: `main`, and `peer`, which is its other node and its bridges' end."""

import asyncio
import os
import random
import signal
from contextlib import ExitStack
from pathlib import Path

from harness.client_config import Certificate, ClientConfig
from harness.namespace import namespace
from harness.secured import SecuredBroker, tls_settings

KIB, MIB = 1 << 10, 1 << 20
MEMORY = METADATA = DISK_FREE = 32 * MIB
DISK_SIZE = 300 * MIB
MESSAGE_SIZE = 8 * MIB
# The largest body that the clients send, which leaves room for headers.
LARGEST = MESSAGE_SIZE - 64 * KIB
START_SECONDS = 60

SETTINGS = f"""
[limits]
memory = {MEMORY}
metadata = {METADATA}
message_size = {MESSAGE_SIZE}
disk_free = {DISK_FREE}
send_wait = "3s"

# Lost connections count as failures, and must not dead-letter a checked message.
[[policy]]
queues = "checked.>"
topics = "checked.>"
max_failures = 1000
"""

# Each route has an outbound and an inbound bridge, with these protocols. A message sent to
# `KIND.bridge.out.ROUTE` on `main` returns through `peer` to `KIND.bridge.in.ROUTE`, where the
# kind is `checked` or `junk`.
BRIDGE_ROUTES = {"a": ("amqp", "stomp"), "b": ("stomp", "amqp")}
SCHEME_SUFFIXES = ["", "s", "+ws", "+wss"]


class SmallBroker(SecuredBroker):
    """A broker on a tmpfs of its own, which can be frozen, and restarted while clients run."""

    LOG = "info"

    def __init__(self, directory: Path, settings: str, authority: Certificate, cleanup: ExitStack):
        self.name = directory.name
        self.tls = ClientConfig(authority=authority).tls_context()
        self.frozen = self.restarting = False
        self.kills = self.connections = self.most_connections = 0
        # The ports change at a restart, so a client holds this lock while it connects.
        self.ports_lock = asyncio.Lock()
        (disk := directory / "disk").mkdir(parents=True)
        mount = f'mount -t tmpfs -o size={DISK_SIZE} small "$0"'
        inside = cleanup.enter_context(namespace(mount, disk))
        self.disk = inside.root / disk.relative_to("/")
        super().__init__(directory, settings, data=disk / "data", launcher=inside.launcher)
        cleanup.callback(self._end, signal.SIGKILL)

    def free_bytes(self) -> int:
        space = os.statvfs(self.disk)
        return space.f_bavail * space.f_frsize

    def assert_running(self):
        status = None if self.restarting else self._process.poll()
        assert status is None, f"{self.name} exited with status {status}"

    def freeze(self, frozen: bool):
        self.frozen = frozen
        self._process.send_signal(signal.SIGSTOP if frozen else signal.SIGCONT)

    async def crash_and_start(self):
        """Kills the broker with SIGKILL, and starts it again without blocking the event loop."""
        async with self.ports_lock:
            self.assert_running()
            self.restarting = True
            self.kills += 1
            self.kill()
            try:
                await asyncio.wait_for(asyncio.to_thread(self.start), START_SECONDS)
                self.restarting = False
            except TimeoutError:
                raise AssertionError(f"{self.name} did not start in {START_SECONDS} s") from None
            finally:
                if self.restarting:
                    self._process.kill()  # This ends the thread that waits for it to be ready.


class Topology(ExitStack):
    """The two brokers. Only `main` is ever restarted, and only `peer` is ever frozen."""

    def __init__(self, directory: Path, seed: int):
        super().__init__()
        self._directory = directory
        self._rng = random.Random(f"{seed} topology")
        self._authority = Certificate(directory, "authority", is_ca=True)
        self._certificate = self._authority.issue("broker")

    def launch(self):
        self.peer = self._start("peer", "[network]\nnode = 'peer'\nnodes = ['main']")
        url, tls = self._link("amqp")
        links = [f"[network]\nnode = 'main'\nnodes = ['peer']\npeers = ['{url}']\n{tls}"]
        for kind in "checked", "junk":
            for route, (out, back) in BRIDGE_ROUTES.items():
                links.append(self._bridge(kind, route, "out", out))
                links.append(self._bridge(kind, route, "in", back))
        self.main = self._start("main", "\n".join(links))
        self.brokers = [self.main, self.peer]
        for broker in self.brokers:
            broker.connections = broker.most_connections = len(links)

    def _start(self, name: str, links: str) -> SmallBroker:
        settings = "\n".join([tls_settings(self._certificate), SETTINGS, links])
        return SmallBroker(self._directory / name, settings, self._authority, self)

    def _link(self, protocol: str) -> tuple[str, str]:
        """Picks a transport to `peer`, and returns its URL and the TLS setting that it needs."""
        suffix = self._rng.choice(SCHEME_SUFFIXES)
        tls = f"tls = {{ ca = '{self._authority.path}' }}" * (suffix in ("s", "+wss"))
        return f"{protocol}{suffix}://127.0.0.1:{self.peer.port}", tls

    def _bridge(self, kind: str, route: str, direction: str, protocol: str) -> str:
        url, tls = self._link(protocol)
        return f"""
            [[bridge]]
            name = "{kind}-{direction}-{route}"
            direction = "{direction}"
            local = "/queue/{kind}.bridge.{direction}.{route}"
            remote = "/queue/{kind}.bridge.far.{route}"
            url = "{url}"
            {tls}
        """
