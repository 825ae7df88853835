"""Clients that keep working through a failover, and a monitor that detects a split brain."""

import itertools
import logging
import re
import socket
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

import stomp

from .drivers import JAVA

BROKER_TIMEOUT_SECONDS = 4
"""How long a client waits for a silent broker before it tries another."""

# stomp.py logs a warning for every host that refuses a connection.
logging.getLogger("stomp.py").setLevel(logging.ERROR)


class Load:
    """Records the texts of the messages that were confirmed and of those that were received."""

    def __init__(self):
        self.confirmed = []
        self.received = []


def qpid_url(port: int) -> str:
    """Returns a URL with one broker, from which Qpid JMS must discover the others."""
    timeout = BROKER_TIMEOUT_SECONDS * 1000
    return (
        f"failover:(amqp://127.0.0.1:{port})?failover.maxReconnectDelay=200"
        f"&failover.nested.amqp.idleTimeout={timeout}&jms.connectTimeout={timeout}"
    )


def activemq_url(ports: list[int]) -> str:
    brokers = ",".join(f"tcp://127.0.0.1:{port}" for port in ports)
    return f"failover:({brokers})?maxReconnectDelay=200"


class JmsLoad(Load):
    """A JMS client that fails over by itself."""

    def __init__(self, url: str, source: str, *targets: str):
        super().__init__()
        self.unmarked = []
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
            getattr(self, what).append(text)


class StompLoad(Load, stomp.ConnectionListener):
    """A stomp.py client with a host list, and the reconnect loop that a program must supply."""

    def __init__(self, ports: list[int], source: str, *targets: str):
        super().__init__()
        self._hosts = [("127.0.0.1", port) for port in ports]
        self._source, self._targets = source, itertools.cycle(targets)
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
        self.received.append(frame.body)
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
        connection.subscribe(self._source, "load", ack="client-individual")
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


@dataclass
class ActivePeriod:
    """A period in which a broker is known to have been active.

    It runs from the broker's first receipt on a connection to the sending of the last request that
    it confirmed there.
    """

    port: int
    start: float
    end: float


class ActivityMonitor:
    """Records when each broker is active, by pipelining sends that need no database write."""

    def __init__(self, ports: list[int]):
        self.active_periods = []
        self._is_open = True
        for port in ports:
            threading.Thread(target=self._probe, args=[port], daemon=True).start()

    def overlaps(self) -> list[tuple[ActivePeriod, ActivePeriod]]:
        pairs = itertools.combinations(self.active_periods, 2)
        return [
            (a, b) for a, b in pairs if a.port != b.port and a.start < b.end and b.start < a.end
        ]

    def close(self):
        self._is_open = False

    def _probe(self, port: int):
        while self._is_open:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as stream:
                threading.Thread(target=self._listen, args=[stream, port], daemon=True).start()
                stream.sendall(b"CONNECT\naccept-version:1.2\n\n\0")
                while self._is_open:
                    send = "SEND\ndestination:/topic/watch\npersistent:false\n"
                    stream.sendall(f"{send}receipt:{time.monotonic()}\n\n\0".encode())
                    time.sleep(0.02)
            time.sleep(0.02)

    def _listen(self, stream: socket.socket, port: int):
        period = None
        with suppress(OSError), stream.makefile("rb") as responses:
            for response in responses:
                if asked := re.fullmatch(rb"receipt-id:(.*)\n", response):
                    if period is None:
                        self.active_periods.append(
                            period := ActivePeriod(port, time.monotonic(), 0)
                        )
                    period.end = float(asked[1])
