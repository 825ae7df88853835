"""The interface that the raw STOMP, AMQP, OpenWire and HTTP clients share.

The clients write frames themselves, because a stock client cannot be made to misbehave, and takes
more processor time for a message than the broker does. None of them reads in the background, so a
client stalls simply by not being used.
"""

import itertools
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass, field

from harness.client import Refused

from .stream import Stream

# The ways in which a broker can refuse a client or end its connection.
INTERRUPTIONS = (Refused, OSError, EOFError)

# In a header's value, this text is replaced with a different number in each copy of a message.
UNIQUE = "#" * 16
_numbers = itertools.count()


@dataclass(frozen=True)
class Message:
    body: bytes
    persistent: bool = True
    headers: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Delivery:
    """A received message. The `tag` is whatever its protocol needs to settle it."""

    tag: object
    body: bytes


def copies(encoded: bytes, count: int) -> list[bytes]:
    """Repeats an encoded message, with a new number in place of `UNIQUE` in each copy."""
    before, found, after = encoded.partition(UNIQUE.encode())
    if not found:
        return [encoded] * count
    return [b"%b%016x%b" % (before, next(_numbers), after) for _ in range(count)]


class RawClient(ABC):
    """One connection, which is reset at the end of a `with` block."""

    def __init__(self, stream: Stream):
        self.stream = stream
        self._inbox: deque[Delivery] = deque()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stream.reset()

    @abstractmethod
    async def open(self):
        """Performs the protocol's handshake."""

    @abstractmethod
    async def send(self, address: str, message: Message, count: int = 1):
        """Writes `count` copies of a message, and does not wait for their confirmation."""

    @abstractmethod
    async def send_part(self, address: str, message: Message, share: float):
        """Writes only the given share of a message. The connection cannot send afterwards."""

    @abstractmethod
    async def confirm(self):
        """Waits until the broker has confirmed every send, or raises `Refused`."""

    @abstractmethod
    async def subscribe(self, addresses: list[str], prefetch: int | None):
        """Subscribes to each address. With no `prefetch`, messages are settled on delivery."""

    @abstractmethod
    async def settle(self, delivery: Delivery, reject: bool = False):
        """Acknowledges a message, or rejects it into its dead-letter queue."""

    @abstractmethod
    async def _read(self):
        """Reads and handles the broker's next frame or response."""

    async def receive(self) -> Delivery:
        while not self._inbox:
            await self._read()
        return self._inbox.popleft()


class FrameClient(RawClient):
    """A client whose protocol has one frame for a message, and answers only the frames that ask."""

    _unanswered = 0
    """The number of answers that the broker still owes."""

    @abstractmethod
    def _encode(self, address: str, message: Message) -> bytes:
        """Returns the frame that sends a message."""

    @abstractmethod
    def _ask_for_answer(self, encoded: bytes) -> bytes:
        """Returns the frame with a request for an answer."""

    async def send(self, address: str, message: Message, count: int = 1):
        await self._write_batch(*copies(self._encode(address, message), count))

    async def send_part(self, address: str, message: Message, share: float):
        encoded = self._encode(address, message)
        await self.stream.write(encoded[: int(share * len(encoded))])

    async def confirm(self):
        while self._unanswered:
            await self._read()

    async def _write_batch(self, *frames: bytes):
        """Writes frames, of which the last asks for an answer."""
        self._unanswered += 1
        await self.stream.write(b"".join([*frames[:-1], self._ask_for_answer(frames[-1])]))

    async def _request(self, *frames: bytes):
        await self._write_batch(*frames)
        await self.confirm()
