"""A TCP proxy on loopback that simulates a network partition."""

import socket
import threading
from contextlib import suppress


class FaultProxy:
    """Forwards TCP connections to a target port.

    While a direction is cut, nothing is forwarded in it, not even a close. After `restore`, the
    data that was held back is forwarded.
    """

    def __init__(self, target: int):
        self._target = target
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._requests_open, self._responses_open = threading.Event(), threading.Event()
        self._bytes_until_cut = None
        self.restore()
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def is_cut(self) -> bool:
        return not self._requests_open.is_set()

    def cut(self):
        self._requests_open.clear()
        self._responses_open.clear()

    def cut_responses(self):
        self._responses_open.clear()

    def cut_after(self, size: int):
        """Cuts both directions after about `size` more bytes have reached the target."""
        self._bytes_until_cut = size

    def restore(self):
        self._bytes_until_cut = None
        self._requests_open.set()
        self._responses_open.set()

    def close(self):
        self.restore()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _dial(self):
        return socket.create_connection(("127.0.0.1", self._target))

    def _serve(self, client: socket.socket):
        with client, suppress(OSError), self._dial() as upstream:
            responses = threading.Thread(
                target=self._forward, args=[upstream, client, self._responses_open], daemon=True
            )
            responses.start()
            self._forward(client, upstream, self._requests_open)
            responses.join()

    def _forward(self, source: socket.socket, sink: socket.socket, is_open: threading.Event):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                if (
                    is_open is self._requests_open
                    and (remaining := self._bytes_until_cut) is not None
                ):
                    self._bytes_until_cut = remaining - len(data)
                    if remaining < 0:
                        self.cut()
                is_open.wait()
                sink.sendall(data)
        is_open.wait()
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
