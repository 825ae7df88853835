"""Encodes and decodes the AMQP 1.0 frames and messages that the raw client needs."""

import struct

import proton
from proton import Data, Described, ulong

from harness.amqp_client import APPLICATION_PROPERTIES, DATA, HEADER, copy_binaries, section

from .client import Message

PROTOCOL_HEADER = b"AMQP\0\1\0\0"
OPEN, BEGIN, ATTACH, FLOW, TRANSFER, DISPOSITION, DETACH, END, CLOSE = range(0x10, 0x19)
ACCEPTED, REJECTED, SOURCE, TARGET = 0x24, 0x25, 0x28, 0x29
COORDINATOR, DECLARE, DECLARED, TRANSACTIONAL_STATE = 0x30, 0x31, 0x33, 0x34
NULL = b"\x40"

# A frame header, and a transfer's list up to its `more` field, with fixed-width numbers.
_TRANSFER = struct.Struct(">I4s4sBBBIBI2sI2sB")


def described(code: int, *fields) -> Described:
    return Described(ulong(code), list(fields))


def frame(code: int, *fields) -> bytes:
    body = section(code, list(fields))
    return struct.pack(">IBBH", 8 + len(body), 2, 0, 0) + body


def transfer(handle: int, delivery_id: int, payload: bytes, more: bool, state: bytes) -> bytes:
    """Encodes an unsettled transfer without proton, which would be too slow for a flood."""
    tail = NULL + state
    head = _TRANSFER.pack(
        *(_TRANSFER.size + len(tail) + len(payload), b"\2\0\0\0"),
        *(b"\x00\x53\x14\xc0", 20 + len(tail), 8),  # The descriptor, list size and field count.
        *(0x70, handle, 0x70, delivery_id),
        *(b"\xa0\x04", delivery_id),  # The delivery tag.
        *(b"\x43\x42", 0x41 if more else 0x42),  # The message format, `settled` and `more`.
    )
    return head + tail + payload


def decode(body: bytes) -> tuple[int, list, bytes]:
    """Returns a frame's performative code, its fields padded with nulls, and its payload."""
    data = Data()
    used = data.decode(body)
    data.rewind()
    data.next()
    code, fields = _plain(data.get_object())
    return code, fields + [None] * 14, body[used:]


def _plain(value):
    """Copies a value out of proton's memory, with each described value as a (code, value) pair."""
    if isinstance(value, Described):
        return value.descriptor, _plain(value.value)
    return [_plain(item) for item in value] if isinstance(value, list) else copy_binaries(value)


def encode_message(message: Message) -> bytes:
    properties = section(APPLICATION_PROPERTIES, message.headers) if message.headers else b""
    return section(HEADER, [message.persistent]) + properties + section(DATA, message.body)


def decode_body(payload: bytes) -> bytes:
    message = proton.Message()
    message.decode(payload)
    return copy_binaries(message.body)
