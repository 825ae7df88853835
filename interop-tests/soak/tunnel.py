"""A proxy that connects a TCP-only client to the broker over WebSocket."""

from websocket import ABNF, WebSocketConnectionClosedException, create_connection

from harness.client_config import ANONYMOUS
from harness.fault_proxy import FaultProxy
from harness.secured import dial


class Tunnel(FaultProxy):
    def _dial(self):
        return WebSocketStream(self._target)


class WebSocketStream:
    """Adapts a WebSocket to the socket methods that `FaultProxy` uses."""

    def __init__(self, port: int):
        socket = dial(port)
        socket.settimeout(None)
        # websocket-client validates UTF-8 byte by byte in Python, which takes seconds for a large
        # message.
        options = {"socket": socket, "suppress_origin": True, "skip_utf8_validation": True}
        self._web = create_connection(ANONYMOUS.websocket_url(port), **options)
        self.setsockopt, self.shutdown, self._close = (
            socket.setsockopt,
            socket.shutdown,
            socket.close,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._close()

    def recv(self, _size: int) -> bytes:
        try:
            opcode, data = self._web.recv_data()
        except WebSocketConnectionClosedException:
            return b""
        return b"" if opcode == ABNF.OPCODE_CLOSE else data

    def sendall(self, data: bytes):
        try:
            self._web.send_binary(data)
        except WebSocketConnectionClosedException as closed:
            raise BrokenPipeError from closed
