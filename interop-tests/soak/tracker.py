"""Tracks where each sent message is expected, and checks every delivery against that."""

import base64
import itertools
import json
import random
import threading
from collections import Counter
from dataclasses import dataclass

from harness.amqp_client import AmqpMessage, copy_binaries

Body = str | bytes | dict


@dataclass(frozen=True, eq=False)
class TrackedMessage:
    """A message as it was sent. Its `letter` property is a unique id, which faults quote."""

    body: Body
    properties: dict[str, str]

    @property
    def name(self) -> str:
        return self.properties["letter"]

    def __repr__(self):
        return f"letter {self.name}"

    def encoded(self) -> tuple[bytes, dict[str, str]]:
        """Returns the body for STOMP or HTTP, and the headers that declare its type."""
        match self.body:
            case str():
                return self.body.encode(), {"content-type": "text/plain"}
            case bytes():
                return self.body, {"content-type": "application/octet-stream"}
        headers = {"content-type": "application/json", "body-type": "map"}
        return json.dumps(self.body).encode(), headers

    def is_body_of(self, message) -> bool:
        if isinstance(message, AmqpMessage):
            return copy_binaries(message.text) == self.body
        if isinstance(self.body, dict):
            return json.loads(message.body) == self.body
        return message.body == self.encoded()[0]


def make_body(rng: random.Random, size: int | None) -> Body:
    size = size or int(rng.lognormvariate(5.5, 1.5)) % 50_000 + 1
    noise = rng.randbytes(size)
    text = base64.b64encode(noise[: size * 3 // 4]).decode() + "\nfærge ⛴"
    # Only small bodies may be maps, because a large map costs the clients far more CPU than the
    # broker.
    fields = [{"text": text, "size": size, "even": size % 2 == 0}] if size < 100_000 else []
    return rng.choice([noise, text, *fields])


class DeliveryTracker:
    """Checks that each message is consumed once from each queue or subscription it is sent to."""

    def __init__(self):
        self.counts = Counter()
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._expected: dict[tuple[str, str], TrackedMessage] = {}
        self._seen: set[tuple[str, str]] = set()

    def new_message(
        self, body: Body, destinations: list[str], properties: dict[str, str]
    ) -> TrackedMessage:
        """Creates a tracked message. If it has no destinations, it must never be delivered."""
        with self._lock:
            tracked = TrackedMessage(body, {"letter": f"n{next(self._numbers)}", **properties})
            self.counts["written"] += 1
        self.expect(tracked, destinations)
        return tracked

    def expect(self, tracked: TrackedMessage, destinations: list[str]):
        with self._lock:
            self._expected |= {(destination, tracked.name): tracked for destination in destinations}

    def check(self, destination: str, message) -> TrackedMessage:
        """Asserts that a delivery is expected, intact and, if repeated, marked as redelivered."""
        key = destination, message.properties.get("letter")
        with self._lock:
            tracked, is_repeat = self._expected.get(key), key in self._seen
            assert tracked, (
                f"misrouted, or repeated after it was taken: {message!r} in {destination}"
            )
            self._seen.add(key)
            self.counts.update(checked=1, redelivered=is_repeat)
        assert message.redelivered or not is_repeat, (
            f"repeated unmarked: {tracked} in {destination}"
        )
        properties = {name: message.properties.get(name) for name in tracked.properties}
        assert properties == tracked.properties, (
            f"altered: {tracked} in {destination} has {properties}"
        )
        assert tracked.is_body_of(message), f"altered: the body of {tracked} in {destination}"
        return tracked

    def settle(self, destination: str, tracked: TrackedMessage):
        """Records that the message has left the destination and must not arrive there again."""
        with self._lock:
            del self._expected[destination, tracked.name]
            self._seen.discard((destination, tracked.name))

    def count(self, what: str, count: int = 1):
        with self._lock:
            self.counts[what] += count

    def losses(self) -> list[str]:
        return [
            f"lost: {tracked} in {destination}"
            for (destination, _), tracked in self._expected.items()
        ]
