"""Short STOMP sessions for the tests in which a broker loses or takes over its clients."""

import socket
from contextlib import closing, suppress

from .client import TIMEOUT_SECONDS, texts
from .stomp_client import StompClient


def enqueue(node, queue: str, *bodies: str):
    with closing(StompClient(node.port)) as client:
        client.send_each(queue, *bodies, persistent=True)


def queued_texts(node, queue: str) -> list[str]:
    with closing(StompClient(node.port)) as client:
        return texts(client.browse(queue))


def raw_session(node, frames: bytes = b"") -> socket.socket:
    """Opens a raw STOMP connection, and waits until the broker has processed `frames`."""
    stream = socket.create_connection(("127.0.0.1", node.port), TIMEOUT_SECONDS)
    stream.sendall(b"CONNECT\naccept-version:1.2\n\n\0" + frames)
    stream.sendall(b"SEND\ndestination:/topic/nobody\nreceipt:opened\n\n\0")
    received = b""
    while not (b"receipt-id:opened" in received and received.rstrip(b"\n").endswith(b"\0")):
        received += stream.recv(1 << 16)
    return stream


def read_until_closed(stream: socket.socket) -> bytes:
    received = b""
    with stream, suppress(ConnectionResetError):
        while more := stream.recv(1 << 16):
            received += more
    return received


def send(queue: str, body: bytes, persistent: str = "true") -> bytes:
    head = f"SEND\ndestination:{queue}\npersistent:{persistent}\nreceipt:sent\n\n"
    return head.encode() + body + b"\0"
