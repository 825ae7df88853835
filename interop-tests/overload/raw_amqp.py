"""A raw AMQP 1.0 client with one session, which obeys the broker's credit and session window."""

import itertools
import uuid
from dataclasses import dataclass

from proton import ubyte, uint

from harness.amqp_client import VALUE, section
from harness.client import Refused

from . import amqp_frames as amqp
from .amqp_frames import described, frame
from .client import Delivery, Message, RawClient, copies
from .topology import KIB

FRAME_SIZE = 64 * KIB
MAX_PAYLOAD = FRAME_SIZE - KIB
UNLIMITED = 1 << 30
ATTACH_BATCH = 100


@dataclass
class Link:
    handle: int
    delivery_count: int = 0
    credit: int = 0
    attached: bool = False


class RawAmqp(RawClient):
    async def open(self, window: int = UNLIMITED):
        """Opens a session that accepts `window` transfer frames in all, and never any more."""
        self._window, self._remote_window = window, 0
        self._next_incoming = None
        self._next_outgoing = self._next_delivery = self._unconfirmed = 0
        self._links: list[Link] = []
        self._by_remote_handle: dict[int, Link] = {}
        self._senders: dict[str, Link] = {}
        self._state, self._parts = amqp.NULL, []
        await self.stream.write(
            amqp.PROTOCOL_HEADER
            + frame(amqp.OPEN, str(uuid.uuid4()), None, uint(FRAME_SIZE))
            + frame(amqp.BEGIN, None, uint(0), uint(window), uint(UNLIMITED))
        )
        assert await self.stream.read_exactly(8) == amqp.PROTOCOL_HEADER
        while self._next_incoming is None:
            await self._read()

    async def begin(self):
        """Declares a transaction, to which all later sends belong."""
        link, attach = self._attach(False, described(amqp.SOURCE), described(amqp.COORDINATOR))
        await self.stream.write(attach)
        await self._transfer(link, [section(VALUE, described(amqp.DECLARE, None))])
        await self.confirm()

    async def send(self, address: str, message: Message, count: int = 1):
        payloads = copies(amqp.encode_message(message), count)
        await self._transfer(await self._sender(address), payloads)

    async def send_part(self, address: str, message: Message, share: float):
        payload = amqp.encode_message(message)
        part = payload[: int(share * len(payload))]
        await self._transfer(await self._sender(address), [part], unfinished=True)

    async def confirm(self):
        while self._unconfirmed:
            await self._read()

    async def subscribe(self, addresses: list[str], prefetch: int | None):
        remaining, links = iter(addresses), []
        while batch := list(itertools.islice(remaining, ATTACH_BATCH)):
            sources = [described(amqp.SOURCE, address) for address in batch]
            new = [self._attach(True, it, described(amqp.TARGET), not prefetch) for it in sources]
            await self.stream.write(b"".join(attach for _, attach in new))
            links += [link for link, _ in new]
            while not all(link.attached for link, _ in new):
                await self._read()
        await self.stream.write(b"".join(self._grant(it, prefetch or UNLIMITED) for it in links))

    async def settle(self, delivery: Delivery, reject: bool = False):
        link, delivery_id = delivery.tag
        outcome = described(amqp.REJECTED if reject else amqp.ACCEPTED)
        disposition = frame(amqp.DISPOSITION, True, uint(delivery_id), None, True, outcome)
        await self.stream.write(disposition + self._grant(link, 1))

    def _attach(self, receiver: bool, source, target, settled=False) -> tuple[Link, bytes]:
        self._links.append(link := Link(len(self._links)))
        fields = [str(link.handle), uint(link.handle), receiver, ubyte(settled), ubyte(0)]
        return link, frame(amqp.ATTACH, *fields, source, target, None, False, uint(0))

    def _grant(self, link: Link, credit: int) -> bytes:
        link.credit += credit
        session = self._next_incoming, self._window, self._next_outgoing, UNLIMITED
        fields = *session, link.handle, link.delivery_count, link.credit
        return frame(amqp.FLOW, *map(uint, fields))

    async def _sender(self, address: str) -> Link:
        if address not in self._senders:
            target = described(amqp.TARGET, address)
            self._senders[address], attach = self._attach(False, described(amqp.SOURCE), target)
            await self.stream.write(attach)
        return self._senders[address]

    async def _transfer(self, link: Link, payloads: list[bytes], unfinished: bool = False):
        frames = []
        for payload in payloads:
            for start in range(0, len(payload), MAX_PAYLOAD):
                while self._remote_window <= 0 or (start == 0 and link.credit <= 0):
                    await self.stream.write(b"".join(frames))
                    frames.clear()
                    await self._read()
                if start == 0:
                    link.credit -= 1
                    link.delivery_count += 1
                    self._unconfirmed += 1
                end = start + MAX_PAYLOAD
                more, part = unfinished or end < len(payload), payload[start:end]
                frames.append(
                    amqp.transfer(link.handle, self._next_delivery, part, more, self._state)
                )
                self._remote_window -= 1
                self._next_outgoing += 1
            self._next_delivery += 1
        await self.stream.write(b"".join(frames))

    async def _read(self):
        header = await self.stream.read_exactly(8)
        body = await self.stream.read_exactly(int.from_bytes(header[:4]) - 8)
        if not body:
            return
        code, fields, payload = amqp.decode(body)
        match code:
            case amqp.BEGIN:
                self._next_incoming, self._remote_window = fields[1:3]
            case amqp.ATTACH:
                link = self._by_remote_handle[fields[1]] = self._links[int(fields[0])]
                link.attached = True
                if not fields[2]:
                    link.delivery_count = fields[9]
            case amqp.FLOW:
                self._remote_window = (fields[0] or 0) + fields[1] - self._next_outgoing
                if link := self._by_remote_handle.get(fields[4]):
                    link.credit = (fields[5] or 0) + fields[6] - link.delivery_count
            case amqp.TRANSFER:
                self._on_transfer(fields, payload)
            case amqp.DISPOSITION:
                self._on_outcome(*fields[4])
                self._unconfirmed -= (fields[2] or fields[1]) - fields[1] + 1
            case amqp.DETACH:
                raise refusal(fields[2])
            case amqp.END | amqp.CLOSE:
                raise refusal(fields[0])

    def _on_transfer(self, fields: list, payload: bytes):
        self._next_incoming += 1
        self._window -= 1
        link = self._by_remote_handle[fields[0]]
        if not self._parts:
            self._incoming_id = fields[1]
            link.delivery_count += 1
            link.credit -= 1
        self._parts.append(payload)
        if not fields[5]:
            body = amqp.decode_body(b"".join(self._parts))
            self._inbox.append(Delivery((link, self._incoming_id), body))
            self._parts.clear()

    def _on_outcome(self, code: int, fields: list):
        if code == amqp.TRANSACTIONAL_STATE:
            self._on_outcome(*fields[1])
        elif code == amqp.DECLARED:
            self._state = section(amqp.TRANSACTIONAL_STATE, [fields[0]])
        elif code != amqp.ACCEPTED:
            raise refusal(fields[0] if code == amqp.REJECTED else None)


def refusal(error: tuple | None) -> Refused:
    if not error:
        return Refused("the broker gave no reason")
    _, (condition, description, *_) = error
    return Refused(description, str(condition))
