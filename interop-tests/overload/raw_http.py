"""A raw client of the HTTP API, on one persistent connection."""

import base64
import json
from urllib.parse import quote, urlencode

from harness.client import Refused

from .client import Delivery, Message, RawClient, copies


def api_path(address: str) -> str:
    """Returns the API's path for an address such as `/queue/a`."""
    _, kind, name = address.split("/")
    return f"/api/{kind}s/{quote(name, safe='')}"


def encode_request(method: str, path: str, body: bytes = b"") -> bytes:
    lines = [f"{method} {path} HTTP/1.1", "Host: localhost", f"Content-Length: {len(body)}"]
    lines += ["Content-Type: application/octet-stream"] * bool(body)
    return "\r\n".join([*lines, "", ""]).encode() + body


def encode_send(address: str, message: Message) -> bytes:
    query = urlencode({"persistent": str(message.persistent).lower(), **message.headers})
    return encode_request("POST", f"{api_path(address)}/messages?{query}", message.body)


class RawHttp(RawClient):
    async def open(self):
        self._unanswered = 0

    async def request(self, method: str, path: str) -> bytes:
        """Returns the response's body. An error status is raised as the condition of `Refused`."""
        await self.stream.write(encode_request(method, path))
        return await self.response()

    async def json(self, method: str, path: str):
        return json.loads(await self.request(method, path))

    async def response(self) -> bytes:
        first, *lines = (await self.stream.read_until(b"\r\n\r\n")).decode().lower().split("\r\n")
        headers = dict(line.split(": ", 1) for line in lines)
        parts = [await self.stream.read_exactly(int(headers.get("content-length", 0)))]
        more = headers.get("transfer-encoding") == "chunked"
        while more:
            more = size = int(await self.stream.read_until(b"\r\n"), 16)
            parts.append((await self.stream.read_exactly(size + 2))[:size])
        if not (status := first.split()[1]).startswith("2"):
            raise Refused(b"".join(parts).decode(), status)
        return b"".join(parts)

    async def send(self, address: str, message: Message, count: int = 1):
        for request in copies(encode_send(address, message), count):
            await self.confirm()
            self._unanswered += 1
            await self.stream.write(request)

    async def send_part(self, address: str, message: Message, share: float):
        request = encode_send(address, message)
        await self.stream.write(request[: int(share * len(request))])

    async def confirm(self):
        while self._unanswered:
            await self.response()
            self._unanswered -= 1

    async def subscribe(self, addresses: list[str], prefetch: int | None):
        [address] = addresses
        self._receive = f"{api_path(address)}/receive?wait=1s&lease=10s&max={min(prefetch, 1000)}"

    async def settle(self, delivery: Delivery, reject: bool = False):
        await self.request("POST", f"/api/receipts/{delivery.tag}/{'reject' if reject else 'ack'}")

    async def _read(self):
        for message in (await self.json("POST", self._receive))["messages"]:
            decode = base64.b64decode if message["body"]["encoding"] == "base64" else str.encode
            self._inbox.append(Delivery(message["receipt"], decode(message["body"]["content"])))
