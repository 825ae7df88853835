"""The interface that the STOMP and AMQP clients share, so that one test covers both.

Every call blocks until the broker has responded, so the steps of a test happen in the order in
which they are written.
"""

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable

# How long to wait for something that must happen. Only a failing test waits this long.
TIMEOUT_SECONDS = 20


def wait_until(condition: Callable, what: str, timeout: float = 2 * TIMEOUT_SECONDS):
    """Waits for a condition, and returns its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return value


class Refused(Exception):
    """The broker refused a request with a STOMP ERROR, or an AMQP rejection, detach or close."""

    def __init__(self, reason: str, condition: str | None = None):
        super().__init__(reason)
        self.condition = condition


class Disconnected(Exception):
    """The connection ended without an error from the broker."""


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def sleep_until(epoch_ms: int):
    """Sleeps until a wall-clock time, for tests of time-based behaviour such as expiry."""
    time.sleep(max(0, epoch_ms - now_ms() + 1) / 1000)


class Client(ABC):
    """One connection to the broker."""

    @abstractmethod
    def send(self, address: str, text: str, **options):
        """Sends a text message and waits for its confirmation."""

    def send_each(self, address: str, *texts: str, **options):
        for text in texts:
            self.send(address, text, **options)


class Subscription(ABC):
    """One consumer. Its messages stay unacknowledged until the test acknowledges them."""

    def __init__(self, client: Client):
        self.client = client
        self.inbox = deque()

    @abstractmethod
    def catch_up(self):
        """Waits for the messages that the broker can deliver now to reach the inbox."""

    def receive(self):
        self.client.wait(lambda: self.inbox, "a message")
        return self.inbox.popleft()

    def take(self):
        """Receives and acknowledges one message."""
        message = self.receive()
        message.ack()
        return message

    def expect_unacked(self, *texts: str) -> list:
        """Asserts that these messages arrive next, and leaves them unacknowledged."""
        messages = [self.receive() for _ in texts]
        assert [message.text for message in messages] == list(texts)
        return messages

    def expect(self, *texts: str) -> list:
        """Asserts that exactly these messages arrive, and acknowledges them."""
        messages = []
        for text in texts:
            messages.append(self.take())
            assert messages[-1].text == text
        self.expect_nothing()
        return messages

    def expect_nothing(self):
        assert [message.text for message in self.available()] == []

    def available(self) -> list:
        """Returns every message that the broker can deliver now, without acknowledging it."""
        self.catch_up()
        return [self.inbox.popleft() for _ in range(len(self.inbox))]


def receive_across(subscriptions: list[Subscription], count: int) -> list[list]:
    """Waits until competing consumers hold `count` messages, and returns what each one got."""
    shares = [[] for _ in subscriptions]
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while sum(map(len, shares)) < count:
        assert time.monotonic() < deadline, f"only {shares} of {count} messages came"
        for share, subscription in zip(shares, subscriptions, strict=True):
            share += subscription.available()
    return shares


def texts(messages: list) -> list[str]:
    return [message.text for message in messages]
