"""A raw STOMP 1.2 client."""

import itertools

from harness.client import Refused
from harness.secured import connect_frame, frame

from .client import Delivery, FrameClient, Message


class RawStomp(FrameClient):
    async def open(self):
        self._ids = itertools.count()
        self._transaction = {}
        # The broker owes the CONNECTED frame.
        self._unanswered = 1
        await self.stream.write(connect_frame())
        await self.confirm()

    async def begin(self):
        """Begins a transaction, to which all later sends belong."""
        self._transaction = {"transaction": next(self._ids)}
        await self.stream.write(frame("BEGIN", self._transaction))

    async def subscribe(self, addresses: list[str], prefetch: int | None):
        mode = {"ack": "client-individual", "prefetch-count": prefetch} if prefetch else {}
        frames = [
            frame("SUBSCRIBE", {"destination": address, "id": next(self._ids), **mode})
            for address in addresses
        ]
        await self._request(*frames)

    async def settle(self, delivery: Delivery, reject: bool = False):
        command, headers = ("NACK", {"requeue": "false"}) if reject else ("ACK", {})
        await self.stream.write(frame(command, {"id": delivery.tag, **headers}))

    def _encode(self, address: str, message: Message) -> bytes:
        headers = {"destination": address, "content-length": len(message.body)}
        headers |= {"persistent": str(message.persistent).lower()}
        return frame("SEND", headers | self._transaction | message.headers, message.body)

    def _ask_for_answer(self, encoded: bytes) -> bytes:
        return encoded.replace(b"\n", b"\nreceipt:%d\n" % next(self._ids), 1)

    async def _read(self):
        command, *lines = (await self.stream.read_until(b"\n\n")).decode().lstrip("\n").split("\n")
        headers = dict(line.split(":", 1) for line in lines)
        body = await self.stream.read_exactly(int(headers.get("content-length", 0)))
        body += await self.stream.read_until(b"\0")
        if command == "ERROR":
            raise Refused(headers["message"].replace("\\c", ":"))
        if command == "MESSAGE":
            self._inbox.append(Delivery(headers.get("ack"), body))
        else:
            self._unanswered -= 1
