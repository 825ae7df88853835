"""A raw OpenWire client, for version 12 in the loose encoding."""

import io
import itertools
import struct
import uuid

from harness.client import Refused

from .client import Delivery, FrameClient, Message

CONNECTION_INFO, CONSUMER_INFO, TRANSACTION_INFO, CONNECTION_ERROR = 3, 5, 7, 16
DISPATCH, ACK, BYTES_MESSAGE, RESPONSE, EXCEPTION_RESPONSE = 21, 22, 24, 30, 31
POISON, INDIVIDUAL = 1, 4
NULL = b"\0"
# The offset of the flag with which a frame asks for a response.
RESPONSE_REQUIRED = 9
# The fields of a message after its properties, when none is set.
MESSAGE_END = bytes(37)
# The fields of the objects that a dispatch has, as `read` takes them.
OBJECTS = {100: "s", 101: "s", 110: "soqq", 122: "sqq", 123: "sqq"}


def string(text: str) -> bytes:
    return b"\1" + name(text)


def name(text: str) -> bytes:
    return struct.pack(">H", len(text.encode())) + text.encode()


def octets(content: bytes) -> bytes:
    return struct.pack(">BI", 1, len(content)) + content


def frame(code: int, *fields: bytes) -> bytes:
    content = b"".join(fields)
    return struct.pack(">IBi?", len(content) + 6, code, 0, False) + content


def destination(address: str) -> bytes:
    """Returns a queue whose name is the address. A prefix in the name overrides that type."""
    return b"\1\x64" + string(address)


def read(source: io.BytesIO, fields: str):
    """Reads a string for each `s`, an object for each `o`, and otherwise a `struct` format."""
    value = None
    for field in fields:
        if field not in "so":
            [value] = struct.unpack(">" + field, source.read(struct.calcsize(field)))
        elif source.read(1) != NULL:
            is_string = field == "s"
            value = source.read(read(source, "H")) if is_string else None
            if not is_string:
                read(source, OBJECTS[read(source, "B")])
    return value


def raw_object(source: io.BytesIO) -> bytes:
    start = source.tell()
    read(source, "o")
    return source.getvalue()[start : source.tell()]


class RawOpenWire(FrameClient):
    async def open(self):
        self._id, self._numbers = string(f"ID:{uuid.uuid4()}"), itertools.count(1)
        self._transaction = NULL
        offer = b"\1ActiveMQ" + struct.pack(">i", 12) + NULL
        await self.stream.write(struct.pack(">I", len(offer)) + offer)
        await self._request(frame(CONNECTION_INFO, b"\1\x78", self._id, bytes(10)))

    async def begin(self):
        """Begins a transaction, to which all later sends belong."""
        self._transaction = struct.pack(">BBq", 1, 111, next(self._numbers)) + b"\1\x78" + self._id
        await self.stream.write(frame(TRANSACTION_INFO, NULL, self._transaction, b"\0"))

    async def subscribe(self, addresses: list[str], prefetch: int | None):
        """OpenWire settles nothing on delivery, so no `prefetch` means the largest one."""
        size = struct.pack(">i", prefetch or (1 << 31) - 1)
        await self._request(
            *(
                frame(CONSUMER_INFO, self._new_id(122), b"\0", destination(one), size, bytes(18))
                for one in addresses
            )
        )

    async def settle(self, delivery: Delivery, reject: bool = False):
        consumer, message_id = delivery.tag
        kind, count = bytes([POISON if reject else INDIVIDUAL]), struct.pack(">i", 1)
        await self.stream.write(frame(ACK, NULL * 2, consumer, kind, NULL, message_id, count, NULL))

    def _new_id(self, code: int) -> bytes:
        return bytes([1, code]) + self._id + struct.pack(">qq", 1, next(self._numbers))

    def _encode(self, address: str, message: Message) -> bytes:
        message_id = b"\1\x6e" + NULL + self._new_id(123) + bytes(16)
        start = NULL + destination(address) + self._transaction + NULL + message_id
        headers = bytes(7) + struct.pack(">?qB", message.persistent, 0, 4) + bytes(10)
        entries = [name(key) + b"\x09" + name(str(it)) for key, it in message.headers.items()]
        properties = octets(struct.pack(">i", len(entries)) + b"".join(entries))
        return frame(BYTES_MESSAGE, start, headers, octets(message.body), properties, MESSAGE_END)

    def _ask_for_answer(self, encoded: bytes) -> bytes:
        return encoded[:RESPONSE_REQUIRED] + b"\1" + encoded[RESPONSE_REQUIRED + 1 :]

    async def _read(self):
        [size] = struct.unpack(">I", await self.stream.read_exactly(4))
        source = io.BytesIO(await self.stream.read_exactly(size))
        code = read(source, "B")
        read(source, "i?")
        if code in (CONNECTION_ERROR, EXCEPTION_RESPONSE):
            raise Refused(read(source, "i?ss" if code == EXCEPTION_RESPONSE else "?ss").decode())
        if code == RESPONSE:
            self._unanswered -= 1
        elif code == DISPATCH:
            consumer = raw_object(source)
            read(source, "o?Bi?oooo")
            message_id = raw_object(source)
            body = source.read(read(source, "osis?qBoqs?I"))
            self._inbox.append(Delivery((consumer, message_id), body))
