"""A byte stream to a broker over TCP, TLS or WebSocket, which reads only when it is asked to."""

import asyncio
import socket
import struct
from contextlib import suppress

from .topology import KIB, SmallBroker

TRANSPORTS = ["tcp", "tls", "ws", "wss"]
# Large writes are split into pieces of this size, so that other clients run between them.
PIECE = 256 * KIB

BINARY, CLOSE, PING, PONG = 2, 8, 9, 10
UPGRADE = (
    b"GET /ws HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)


class Stream:
    """A TCP or TLS connection."""

    def __init__(self, broker: SmallBroker, reader, writer):
        self._broker, self._reader, self._writer = broker, reader, writer
        self._buffer = bytearray()
        self._is_open = True
        broker.connections += 1
        broker.most_connections = max(broker.most_connections, broker.connections)

    async def start(self, tls: bool):
        if tls:
            await self._writer.start_tls(self._broker.tls, server_hostname="localhost")

    def reset(self):
        """Ends the connection with a TCP reset."""
        if self._is_open:
            self._is_open = False
            self._broker.connections -= 1
            if not self._writer.is_closing() and (raw := self._writer.get_extra_info("socket")):
                with suppress(OSError):
                    raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                self._writer.transport.abort()

    async def write(self, data: bytes):
        for start in range(0, len(data), PIECE):
            if self._writer.is_closing():
                raise ConnectionResetError("the broker closed the connection")
            self._writer.write(self._wrap(data[start : start + PIECE]))
            await self._writer.drain()
            await asyncio.sleep(0)

    async def read_exactly(self, size: int) -> bytes:
        while len(self._buffer) < size:
            self._buffer += await self._read()
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data

    async def read_until(self, separator: bytes) -> bytes:
        """Reads up to and including the separator, and returns the bytes before it."""
        while (index := self._buffer.find(separator)) < 0:
            self._buffer += await self._read()
        return (await self.read_exactly(index + len(separator)))[:index]

    async def discard(self):
        """Reads and drops all input without decoding it, until the connection ends."""
        while True:
            await Stream._read(self)

    def _wrap(self, data: bytes) -> bytes:
        return data

    async def _read(self) -> bytes:
        if data := await self._reader.read(PIECE):
            return data
        raise EOFError("the broker closed the connection")


class WebSocket(Stream):
    """A WebSocket connection, as RFC 6455 defines it."""

    async def start(self, tls: bool):
        await super().start(tls)
        self._writer.write(UPGRADE)
        response = await self._reader.readuntil(b"\r\n\r\n")
        if not response.startswith(b"HTTP/1.1 101"):
            raise ConnectionRefusedError(response.decode())

    def _wrap(self, data: bytes, opcode: int = BINARY) -> bytes:
        if len(data) < 126:
            size = struct.pack(">B", 0x80 | len(data))
        elif len(data) < 1 << 16:
            size = struct.pack(">BH", 0x80 | 126, len(data))
        else:
            size = struct.pack(">BQ", 0x80 | 127, len(data))
        # A masking key of zero leaves the payload as it is, which saves processor time.
        return bytes([0x80 | opcode]) + size + bytes(4) + data

    async def _read(self) -> bytes:
        first, size = await self._reader.readexactly(2)
        if size >= 126:
            size = int.from_bytes(await self._reader.readexactly(2 if size == 126 else 8))
        opcode, payload = first & 15, await self._reader.readexactly(size)
        if opcode == CLOSE:
            raise EOFError("the broker closed the WebSocket")
        if opcode == PING:
            self._writer.write(self._wrap(payload, PONG))
        return payload if opcode < CLOSE else b""


async def dial(broker: SmallBroker, transport: str, http: bool) -> Stream:
    """Connects to a broker's listener or HTTP port, and waits first if the broker is restarting."""
    async with broker.ports_lock:
        broker.assert_running()
        port = broker.http_port if http else broker.port
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
    stream = (WebSocket if transport in ("ws", "wss") else Stream)(broker, reader, writer)
    try:
        await stream.start(tls=transport in ("tls", "wss"))
    except BaseException:
        stream.reset()
        raise
    return stream
