"""The interface through which the harness starts and addresses a broker."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from copy import copy
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from string import Template
from typing import Self

from ..install import PEERS
from ..process import LOOPBACK, Server
from .certificate import Certificate

Ports = Mapping[str, int]
"""The port of each protocol, by its URL scheme."""


@dataclass(frozen=True)
class Instance:
    """A broker that is running."""

    ports: Ports
    server: Server
    data: Path
    """The broker's data directory, which holds no logs or settings."""
    other_replicas: Sequence[Server] = ()
    """The servers of a replicated broker, apart from the one that clients connect to."""
    replication_problem: Callable[[], str | None] | None = None
    """Asks a replicated broker whether a replica is missing or has changed its role."""


class Feature(Enum):
    """A capability that a row needs and that a broker may lack."""

    SELECTORS = "selectors"
    DELAY = "delivery delay"
    GROUPS = "message groups"
    TRANSACTIONS = "transactions"
    TOPICS = "topics"
    NEW_QUEUES = "queues made on first use"
    QUEUE_WILDCARDS = "consumers of queue wildcards"
    DROP_OLDEST = "drop-oldest on queues"
    QUEUE_ARGUMENTS = "queue arguments"
    REPEATS = "repeating schedules"
    ACK_TIMEOUT = "acknowledgement time-out"
    OPENWIRE = "OpenWire"


class Broker(ABC):
    """A broker that speaks STOMP and AMQP on loopback."""

    name: str
    version: str
    features = frozenset(Feature)
    stomp_only: frozenset[Feature] = frozenset()
    """The features that the broker offers over STOMP but not over AMQP."""
    faster_protocol = "amqp"
    """The protocol to use on rows that do not name one."""
    login = ""
    is_reference = False
    """Whether the broker runs only the rows that name it, and does not count as a peer."""
    generator_options: tuple[str, ...] = ()
    """The extra `ferrymq perf` options that this broker always needs."""
    websocket_options: tuple[str, ...] = ()
    """The extra `ferrymq perf` options that this broker needs over WebSocket."""
    new_queue_options: tuple[str, ...] = ()
    """The extra `ferrymq perf` options that this broker needs for a `new_queue` address."""
    warm_up_seconds = 0.5
    """How long a row's load runs before it is measured."""
    warm_up_rounds = 0
    """How many times a new process runs the warm-up loads before its first row."""

    certificate: Certificate | None = None
    """If this is set, the broker also opens the TLS, WebSocket and HTTP ports that it supports."""

    @property
    def label(self) -> str:
        """The key of this broker's results, which tells apart two set-ups of the same broker."""
        return self.name

    def with_transports(self, certificate: Certificate) -> Self:
        configured = copy(self)
        configured.certificate = certificate
        return configured

    def before_crash(self, instance: Instance) -> None:  # noqa: B027
        """Waits until the broker would be able to recover from a `kill -9`."""

    @abstractmethod
    def running(self, directory: Path) -> AbstractContextManager[Instance]:
        """Installs the broker if necessary, and runs it in a directory that may hold old data."""

    def url(self, protocol: str, ports: Ports) -> str:
        path = "/ws" if protocol.endswith("+ws") else ""
        return f"{protocol}://{self.login}{LOOPBACK}:{ports[protocol]}{path}"

    def queue(self, protocol: str, name: str) -> str:
        return name if protocol == "openwire" else f"/queue/{name}"

    def new_queue(self, protocol: str, name: str) -> str:
        """Returns the address of a queue that the broker creates on first use."""
        return self.queue(protocol, name)

    def topic(self, protocol: str, name: str) -> str:
        return f"/topic/{name}"

    def stream(self, protocol: str, name: str) -> str:
        """Returns the address of a destination whose retained messages can be replayed."""
        return self.topic(protocol, name)


def scheme(protocol: str, transport: str) -> str:
    return protocol + {"tcp": "", "tls": "s", "ws": "+ws"}[transport]


def write_settings(template: str, directory: Path, **values: object) -> Path:
    """Fills in a template from `peers/`, and returns the path of the result."""
    source = PEERS / template
    filled = directory / source.name
    filled.write_text(Template(source.read_text()).substitute(values))
    return filled
