"""Fills queues with many messages or dead letters at once."""

import socket
from collections.abc import Iterable
from urllib.parse import quote

from .api import call
from .client import TIMEOUT_SECONDS

# With `fill_slow`, this selector takes minutes to search a queue. It matches the first 3 messages.
SLOW_SELECTOR = " OR ".join(["pad IS NULL", *["pad LIKE '%a_a_a_a_b%'"] * 100])


def fill(broker, address: str, bodies: Iterable[str], headers: str = ""):
    """Sends a non-persistent message for each body, with its position in the property `n`."""
    frames = "".join(
        f"SEND\ndestination:{address}\npersistent:false\nn:{n}\n{headers}\n{body}\0"
        for n, body in enumerate(bodies)
    )
    with socket.create_connection(("127.0.0.1", broker.port), TIMEOUT_SECONDS) as stream:
        stream.sendall(f"CONNECT\n\n\0{frames}DISCONNECT\nreceipt:all\n\n\0".encode())
        assert b"receipt-id:all" in stream.makefile("rb").read()


def fill_slow(broker):
    fill(broker, "/queue/q", ["first"] * 3)
    fill(broker, "/queue/q", ["other"] * 20_000, f"pad:{'a' * 500}\n")


def reject(broker, queue: str, reasons: list[str]):
    """Dead-letters one message from `queue` for each reason, in order. Its body is the reason."""
    fill(broker, f"/queue/{queue}", reasons)
    remaining = len(reasons)
    while remaining:
        _, received = call(broker, "POST", f"queues/{queue}/receive?max=1000&wait=10s&lease=5m")
        for message in received["messages"]:
            reason = quote(message["body"]["content"])
            path = f"receipts/{message['receipt']}/reject?reason={reason}"
            assert call(broker, "POST", path)[0] == 204
            remaining -= 1


def depths(broker) -> dict[str, int]:
    return {item["name"]: item["messages"] for item in call(broker, "GET", "queues")[1]["items"]}
