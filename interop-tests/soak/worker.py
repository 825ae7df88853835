"""The worker that runs a scenario, with its connections and its checked consumers."""

import itertools
import random
from contextlib import suppress
from dataclasses import replace

from harness.amqp_client import AmqpClient
from harness.client import Client, Subscription
from harness.stomp_client import StompClient

from .topology import APP, SoakBroker, Topology
from .tracker import DeliveryTracker, TrackedMessage, make_body


class AnonymousRelayClient(AmqpClient):
    """An AMQP client that sends through the anonymous relay, so it keeps no destination in use."""

    def send_message(self, address, message, capabilities=(), transaction=None):
        message.address = address
        super().send_message(None, message, capabilities, transaction)


class CheckedConsumer:
    """A consumer whose deliveries are all checked by the delivery tracker."""

    def __init__(self, tracker: DeliveryTracker, subscription: Subscription, destination: str):
        self._tracker, self.subscription, self.destination = tracker, subscription, destination

    def receive(self):
        """Receives a message without acknowledging it. Its `tracked` attribute is what was sent."""
        return self._checked(self.subscription.receive())

    def receive_available(self) -> list:
        return [self._checked(message) for message in self.subscription.available()]

    def ack(self, message):
        self._tracker.settle(self.destination, message.tracked)
        message.ack()

    def take(self):
        self.ack(message := self.receive())
        return message

    def expect(self, batch: list[TrackedMessage]):
        """Asserts that these messages arrive next, in this order, and acknowledges them."""
        taken = [self.take().tracked for _ in batch]
        assert taken == batch, f"out of order in {self.destination}: {taken}, not {batch}"

    def expect_only(self, batch: list[TrackedMessage]):
        self.expect(batch)
        assert self.receive_available() == []

    def _checked(self, message):
        message.tracked = self._tracker.check(self.destination, message)
        return message


class Worker:
    """Runs one scenario repeatedly on one thread."""

    def __init__(self, topology: Topology, tracker: DeliveryTracker, scenario, seed: str):
        self.topology, self.tracker, self.scenario = topology, tracker, scenario
        self.rng = random.Random(seed)
        self.rounds = 0
        self._numbers = itertools.count()
        self._round_clients: list[Client] = []
        # The long-lived clients stay connected for the whole run, so that a leak within a
        # connection is measured too.
        self.local_node = self.node()
        self.long_lived_clients = [
            self._dial(kind, self.local_node) for kind in (StompClient, AnonymousRelayClient)
        ]

    def run(self):
        self.scenario(self)
        while self._round_clients:
            client = self._round_clients[-1]
            self.rng.choice([self.disconnect, self.drop])(client)
        self.rounds += 1

    def close(self):
        for client in self._round_clients + self.long_lived_clients:
            with suppress(Exception):
                client.drop()

    def name(self) -> str:
        """Returns a destination name that has not been used before."""
        return f"soak.{self.scenario.__name__}.{next(self._numbers)}x"

    def node(self) -> SoakBroker:
        return self.rng.choice(self.topology.nodes)

    def remote_node(self) -> SoakBroker:
        [other] = (node for node in self.topology.nodes if node is not self.local_node)
        return other

    def producer(self) -> Client:
        """Returns a connection to the local node, which is usually a long-lived one."""
        return (
            self.rng.choice(self.long_lived_clients) if self.rng.random() < 0.8 else self.connect()
        )

    def connect(self, broker: SoakBroker | None = None, kind=None, **options) -> Client:
        """Opens a connection for this round, by default with a random protocol and transport."""
        kind = kind or self.rng.choice([StompClient, AmqpClient])
        self._round_clients.append(self._dial(kind, broker or self.local_node, **options))
        return self._round_clients[-1]

    def disconnect(self, client: Client):
        self._round_clients.remove(client)
        client.close()
        client.drop()

    def drop(self, client: Client):
        self._round_clients.remove(client)
        self.tracker.count("dropped connections")
        client.drop()

    def new_message(
        self, destinations: list[str], size: int | None = None, **properties: str
    ) -> TrackedMessage:
        return self.tracker.new_message(make_body(self.rng, size), destinations, properties)

    def send(
        self, client: Client, to: str, destinations=None, size=None, properties=None, **options
    ):
        """Sends a new tracked message, which is expected at `destinations`, or else at `to`."""
        tracked = self.new_message(
            [to] if destinations is None else destinations, size, **properties or {}
        )
        options.setdefault("persistent", self.rng.random() < 0.7)
        if isinstance(client, AmqpClient):
            client.send(to, tracked.body, properties=tracked.properties, **options)
        else:
            body, headers = tracked.encoded()
            headers |= {"content-length": len(body), **tracked.properties}
            client.send(to, body, properties=headers, **options)
        return tracked

    def send_some(
        self, client: Client, to: str, destinations=None, **options
    ) -> list[TrackedMessage]:
        return [
            self.send(client, to, destinations, **options) for _ in range(self.rng.randint(3, 8))
        ]

    def subscribe(
        self, client: Client, address: str, destination: str | None = None, **options
    ) -> CheckedConsumer:
        return CheckedConsumer(
            self.tracker, client.subscribe(address, **options), destination or address
        )

    def _dial(self, kind, broker: SoakBroker, port=None, config=None, **options) -> Client:
        if not port and not config:
            port, config = self.rng.choice(
                [
                    *[(broker.port, APP)] * 3,
                    (broker.tunnel.port, APP),
                    (broker.port, replace(APP, authority=self.topology.authority)),
                    (broker.port, self.topology.by_certificate),
                ]
            )
        self.tracker.count("connections")
        return kind(port or broker.port, config=config or APP, **options)
