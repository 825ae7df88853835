"""Clients that keep working through a failover, and a monitor that detects a split brain."""

import itertools
import logging
import os
import re
import socket
import subprocess
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import stomp

from .client import wait_until
from .drivers import JAVA

Endpoint = tuple[str, int]

BROKER_TIMEOUT_SECONDS = 4
"""How long a client waits for a silent broker before it tries another."""

# stomp.py logs a warning for every host that refuses a connection.
logging.getLogger("stomp.py").setLevel(logging.ERROR)


def fault_count(default: int) -> int:
    """Returns how many faults a fault test injects."""
    return int(os.environ.get("FERRYMQ_FAULTS", default))


class Load:
    """Records the texts of the messages that were confirmed and of those that were received.

    `unmarked_repeats` has those that were received again without being marked as redelivered.
    """

    def __init__(self, source: str):
        self.source = source
        self.confirmed = []
        self.received = set()
        self.unmarked_repeats = []

    def _record_delivery(self, text: str, is_marked: bool):
        if text in self.received and not is_marked:
            self.unmarked_repeats.append(text)
        self.received.add(text)


def await_progress(loads: list[Load]):
    """Waits until each client has had new sends confirmed and has received another message."""
    marks = [(load, len(load.confirmed) + 20, len(load.received)) for load in loads]
    for load, sent, got in marks:
        wait_until(
            lambda load=load, sent=sent, got=got: (
                len(load.confirmed) > sent and len(load.received) > got
            ),
            f"the client of {load.source} to carry on",
        )


def await_confirmed_messages(loads: list[Load], timeout: float) -> int:
    """Stops the senders, waits until every confirmed message is received, and counts them."""
    for load in loads:
        load.stop_sending()
    missing = {text for load in loads for text in list(load.confirmed)}
    count, deadline = len(missing), time.monotonic() + timeout
    while missing := missing.difference(*(load.received for load in loads)):
        assert time.monotonic() < deadline, f"{len(missing)} lost: {sorted(missing)[:20]}"
        time.sleep(0.1)
    return count


def qpid_url(endpoints: list[Endpoint]) -> str:
    brokers = ",".join(f"amqp://{host}:{port}" for host, port in endpoints)
    timeout = BROKER_TIMEOUT_SECONDS * 1000
    return (
        f"failover:({brokers})?failover.maxReconnectDelay=200"
        f"&failover.nested.amqp.idleTimeout={timeout}&jms.connectTimeout={timeout}"
    )


def activemq_url(endpoints: list[Endpoint]) -> str:
    brokers = ",".join(f"tcp://{host}:{port}" for host, port in endpoints)
    return f"failover:({brokers})?maxReconnectDelay=200"


class JmsLoad(Load):
    """A JMS client that fails over by itself."""

    def __init__(self, url: str, source: str, *targets: str):
        super().__init__(source)
        self._process = subprocess.Popen(
            [*JAVA, "ferrymq.interop.Load", url, source, *targets],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        threading.Thread(target=self._listen, daemon=True).start()

    def stop_sending(self):
        print(file=self._process.stdin, flush=True)

    def close(self):
        self._process.kill()
        self._process.wait()

    def _listen(self):
        for line in self._process.stdout:
            what, text = line.split()
            if what == "confirmed":
                self.confirmed.append(text)
            else:
                self._record_delivery(text, is_marked=what == "redelivered")


class StompLoad(Load, stomp.ConnectionListener):
    """A stomp.py client with a host list, and the reconnect loop that a program must supply."""

    def __init__(self, endpoints: list[Endpoint], source: str, *targets: str):
        super().__init__(source)
        self._hosts, self._targets = endpoints, itertools.cycle(targets)
        self._texts = (f"stomp-{number}" for number in itertools.count())
        self._is_sending, self._is_open = bool(targets), True
        self._responded = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def stop_sending(self):
        self._is_sending = False

    def close(self):
        self._is_open = False

    def on_connected(self, frame):
        self._responded.set()

    def on_receipt(self, frame):
        self.confirmed.append(frame.headers["receipt-id"])
        self._responded.set()

    def on_message(self, frame):
        self._record_delivery(frame.body, frame.headers.get("redelivered") == "true")
        with suppress(stomp.exception.StompException, OSError):
            self._connection.ack(frame.headers["ack"])

    def _run(self):
        while self._is_open:
            hosts = self._hosts
            self._connection = stomp.Connection12(
                hosts, reconnect_attempts_max=len(hosts), auto_content_length=False
            )
            self._connection.set_listener("load", self)
            with suppress(stomp.exception.StompException, OSError):
                self._use(self._connection)
            self._connection.remove_listener("load")
            # The kernel still accepts connections for a frozen broker, so the host that failed is
            # tried last.
            failed = self._connection.transport.current_host_and_port
            self._hosts = sorted(hosts, key=lambda host: host == failed)
            self._connection.transport.disconnect_socket()

    def _use(self, connection):
        self._request(connection.connect)
        connection.subscribe(self.source, "load", ack="client-individual")
        while self._is_open and connection.is_connected():
            if self._is_sending:
                text = next(self._texts)
                self._request(
                    connection.send, next(self._targets), text, persistent="true", receipt=text
                )
            time.sleep(0.002)

    def _request(self, request, *arguments, **headers):
        self._responded.clear()
        request(*arguments, **headers)
        deadline = time.monotonic() + BROKER_TIMEOUT_SECONDS
        while not self._responded.wait(0.05):
            if time.monotonic() > deadline or not self._connection.transport.running:
                raise TimeoutError


class Probe(ABC):
    """Pipelines a STOMP send to each endpoint every 20 ms, and reconnects without a back-off.

    It also consumes what it sends. A send's receipt id and its header `asked` are its time.
    """

    def __init__(self, endpoints: list[Endpoint], destination: str, persistent: bool):
        self._subscribe = f"SUBSCRIBE\nid:1\ndestination:{destination}\n\n\0"
        self._send = f"SEND\ndestination:{destination}\npersistent:{str(persistent).lower()}\n"
        self._is_open = True
        for endpoint in endpoints:
            threading.Thread(target=self._probe, args=[endpoint], daemon=True).start()

    def close(self):
        self._is_open = False

    @abstractmethod
    def _read(self, lines: Iterable[bytes]):
        """Records the responses on one connection."""

    def _probe(self, endpoint: Endpoint):
        while self._is_open:
            with suppress(OSError), socket.create_connection(endpoint) as stream:
                stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                listener = threading.Thread(target=self._listen, args=[stream], daemon=True)
                listener.start()
                stream.sendall(f"CONNECT\naccept-version:1.2\n\n\0{self._subscribe}".encode())
                while self._is_open and listener.is_alive():
                    now = time.monotonic()
                    stream.sendall(f"{self._send}asked:{now}\nreceipt:{now}\n\n\0".encode())
                    listener.join(0.02)
            time.sleep(0.02)

    def _listen(self, stream: socket.socket):
        with suppress(OSError), stream.makefile("rb") as lines:
            self._read(lines)


@dataclass
class ActivePeriod:
    """A period in which a broker is known to have been active.

    It runs from the broker's first delivery on a connection to the sending of the last message that
    it confirmed or delivered there. The epoch in its message ids identifies the broker, because a
    replica's port may be served by another replica.
    """

    epoch: int
    start: float
    end: float


class ActivityMonitor(Probe):
    """Records when each broker is active, with messages that need no write to the store."""

    def __init__(self, endpoints: list[Endpoint]):
        self.active_periods = []
        super().__init__(endpoints, "/topic/watch", persistent=False)

    def epochs(self) -> set[int]:
        return {period.epoch for period in self.active_periods}

    def overlaps(self) -> list[tuple[ActivePeriod, ActivePeriod]]:
        pairs = itertools.combinations(self.active_periods, 2)
        return [
            (a, b) for a, b in pairs if a.epoch != b.epoch and a.start < b.end and b.start < a.end
        ]

    def _read(self, lines):
        period = None
        for line in lines:
            if message := re.fullmatch(rb"message-id:ID\\cferrymq-(\d+)-\d+\n", line):
                if period is None or period.epoch != int(message[1]):
                    period = ActivePeriod(int(message[1]), time.monotonic(), 0)
                    self.active_periods.append(period)
            elif period and (asked := re.fullmatch(rb"(?:receipt-id|asked):(.*)\n", line)):
                period.end = max(period.end, float(asked[1]))


class OutageMonitor(Probe):
    """Records when persistent sends are confirmed through any of the endpoints."""

    def __init__(self, endpoints: list[Endpoint]):
        self._confirmations = []
        self._last_confirmed_send = 0.0
        super().__init__(endpoints, "/queue/watch", persistent=True)

    def await_confirmation(self):
        """Waits until a message that is sent from now on is confirmed."""
        now = time.monotonic()
        wait_until(lambda: self._last_confirmed_send > now, "a persistent send to be confirmed")

    def longest_outage(self, since: float) -> float:
        """Returns the longest time in seconds that ended with a confirmation and had no other."""
        times = sorted(moment for moment in self._confirmations if moment > since)
        return max(later - earlier for earlier, later in itertools.pairwise([since, *times]))

    def _read(self, lines):
        for line in lines:
            if asked := re.fullmatch(rb"receipt-id:(.*)\n", line):
                self._confirmations.append(time.monotonic())
                self._last_confirmed_send = max(self._last_confirmed_send, float(asked[1]))
