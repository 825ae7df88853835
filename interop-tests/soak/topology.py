"""Three brokers: the nodes `berlin` and `paris`, and `oslo`, to which Berlin has bridges."""

import base64
import http.client
import json
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.parse import urlencode

from harness.client import TIMEOUT_SECONDS, wait_until
from harness.client_config import Certificate, ClientConfig
from harness.secured import SecuredBroker, ferrymq, tls_settings

from .tunnel import Tunnel

MAX_FAILURES = 3

APP, ROOT, LINK = (ClientConfig(name, f"{name}-secret") for name in ("app", "root", "link"))
RIGHTS = {
    APP: "--send soak.> --consume soak.> --consume DLQ.soak.>",
    ROOT: "--admin",
    LINK: "--admin --trusted",
}

# Each route has an outbound and an inbound bridge, with these URL schemes. A message sent to
# `soak.out.ROUTE` on Berlin returns through Oslo to `soak.in.ROUTE`.
BRIDGES = {"a": ("amqps", "stomp+wss"), "b": ("stomp", "amqp+wss")}

# The idle and duplicate timeouts are short, so that a run can see unused state being removed.
SETTINGS = f"""
[[policy]]
queues = ">"
topics = ">"
idle_timeout = "1s"
duplicate_timeout = "500ms"
max_failures = 1000

[[policy]]
queues = "soak.retries.>"
max_failures = {MAX_FAILURES}
"""


class SoakBroker(SecuredBroker):
    """One broker of the soak test, with a WebSocket tunnel and a client for its HTTP API."""

    LOG = "info"

    def __init__(self, directory: Path, settings: str, authority: Certificate):
        directory.mkdir()
        super().__init__(directory, settings)
        self.name = directory.name
        self.tunnel = Tunnel(self.port)
        self._tls = ClientConfig(authority=authority).tls_context()

    def close(self):
        self.tunnel.close()
        self.stop()
        assert "panicked" not in self.log

    def request(self, method, path, body=None, headers=None, user=ROOT, tls=False, **query):
        """Makes an HTTP request that must succeed, and returns its parsed JSON or its bytes."""
        kind, options = http.client.HTTPConnection, {"timeout": TIMEOUT_SECONDS}
        if tls:
            kind, options = http.client.HTTPSConnection, options | {"context": self._tls}
        headers = {"Authorization": basic(user), **(headers or {})}
        body = json.dumps(body) if isinstance(body, dict) else body
        with closing(kind("127.0.0.1", self.http_port, **options)) as connection:
            connection.request(method, path + "?" * bool(query) + urlencode(query), body, headers)
            response = connection.getresponse()
            content = response.read()
        assert response.status < 300, f"{method} {path}: {response.status} {content[:300]}"
        is_json = response.getheader("Content-Type") == "application/json"
        return json.loads(content) if is_json else content

    def items(self, path: str, **query) -> list[dict]:
        return self.request("GET", f"/api/{path}", **query)["items"]

    def depth(self, queue: str) -> int:
        queues = self.items("queues", search=queue)
        return sum(entry["messages"] for entry in queues if entry["name"] == queue)


def basic(user: ClientConfig) -> str:
    return "Basic " + base64.b64encode(f"{user.user}:{user.password}".encode()).decode()


class Topology(ExitStack):
    """The three brokers, with the users and certificates that they share."""

    def __init__(self, directory: Path, memory: int = 16 << 20):
        """`memory` is each broker's budget, and sets the size of backlogs and large messages."""
        super().__init__()
        self.memory = memory
        self._directory = directory
        self._users = directory / "users.toml"
        self.authority = Certificate(directory, "authority", is_ca=True)
        self._certificate = self.authority.issue("broker")
        self.by_certificate = ClientConfig(
            authority=self.authority, certificate=self.authority.issue("app"), mechanism="EXTERNAL"
        )
        for user, rights in RIGHTS.items():
            self.user("add", user, rights)
        self.brokers: list[SoakBroker] = []

    def launch(self):
        self.oslo = self._start("oslo")
        self.paris = self._start("paris", "[network]\nnode = 'paris'")
        peers = f"peers = ['amqps://localhost:{self.paris.port}']"
        settings = ["[network]", "node = 'berlin'", peers, self._credentials()]
        for route, (out, back) in BRIDGES.items():
            settings += [self._bridge(route, "out", out), self._bridge(route, "in", back)]
        self.berlin = self._start("berlin", "\n".join(settings))
        self.nodes = [self.berlin, self.paris]
        wait_until(self.is_linked, "the bridges and the nodes to link")

    def is_linked(self) -> bool:
        metrics = self.berlin.request("GET", "/metrics").decode().splitlines()
        gauges = "ferrymq_bridge_connected{", "ferrymq_node_linked{"
        states = [line.split()[-1] for line in metrics if line.startswith(gauges)]
        return states == ["1"] * (2 * len(BRIDGES) + 1)

    def user(self, verb: str, user: ClientConfig, rights: str = ""):
        arguments = "user", verb, user.user, *rights.split(), "--users", self._users
        status, printed = ferrymq(*arguments, stdin=f"{user.password}\n".encode())
        assert status == 0, printed

    def _start(self, name: str, links: str = "") -> SoakBroker:
        tls = tls_settings(self._certificate, f"client_ca = '{self.authority.path}'")
        limits = f"[limits]\nmemory = {self.memory}"
        settings = "\n".join([f"users = '{self._users}'", tls, limits, SETTINGS, links])
        broker = SoakBroker(self._directory / name, settings, self.authority)
        self.brokers.append(self.enter_context(closing(broker)))
        return broker

    def _credentials(self, tls: bool = True) -> str:
        login = f"login = {{ user = '{LINK.user}', password = '{LINK.password}' }}"
        return login + f"\ntls = {{ ca = '{self.authority.path}' }}" * tls

    def _bridge(self, route: str, direction: str, scheme: str) -> str:
        return f"""
            [[bridge]]
            name = "{direction}-{route}"
            direction = "{direction}"
            local = "/queue/soak.{direction}.{route}"
            remote = "/queue/soak.far.{route}"
            url = "{scheme}://localhost:{self.oslo.port}"
            {self._credentials(tls=scheme.endswith("s"))}
        """
