"""A minimal STOMP subscriber, which reads from its socket only on request."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

from .report import MIB
from .runner import STALL_SECONDS, RunError


@contextmanager
def subscribed(url: str, destination: str) -> Iterator[socket.socket]:
    """Yields a connection whose subscription the broker has confirmed."""
    broker = urlsplit(url)
    login = f"login:{broker.username}\npasscode:{broker.password}\n" if broker.username else ""
    with socket.create_connection((broker.hostname, broker.port or 0), STALL_SECONDS) as connection:
        connection.sendall(f"CONNECT\naccept-version:1.2\nhost:/\n{login}\n\0".encode())
        expect(connection, "CONNECTED")
        connection.sendall(f"SUBSCRIBE\nid:0\ndestination:{destination}\nreceipt:0\n\n\0".encode())
        expect(connection, "RECEIPT")
        yield connection


def expect(connection: socket.socket, command: str, count: int = 1) -> None:
    """Reads until the start of `count` frames with this command has been seen."""
    mark, tail = f"{command}\n".encode(), b""
    while count > 0:
        received = connection.recv(MIB)
        if not received:
            raise RunError(f"a subscriber was disconnected, {count:,} {command} frames short")
        text = tail + received
        count -= text.count(mark)
        tail = text[1 - len(mark) :]
