"""Remembers the checked messages, to find any that is lost, altered or misrouted."""

import hashlib
import random
from collections import Counter


class Ledger:
    def __init__(self):
        # The queue on which each message must arrive, and the digest of its body.
        self._sent: dict[bytes, tuple[str, bytes]] = {}
        self._received: set[bytes] = set()
        self.missing: set[bytes] = set()
        self.confirmed_count = self.confirmed_bytes = 0

    def new_body(self, queue: str, size: int) -> bytes:
        """Returns a unique body that must arrive on the queue once it is confirmed."""
        key = b"%d" % len(self._sent)
        body = key + b"\xff" + random.Random(key).randbytes(size)
        self._sent[key] = queue, hashlib.sha256(body).digest()
        return body

    def confirmed(self, body: bytes):
        self.confirmed_count += 1
        self.confirmed_bytes += len(body)
        if (key := key_of(body)) not in self._received:
            self.missing.add(key)

    def received(self, queue: str, body: bytes):
        """Records a delivery. A crash or a bridge may repeat one, so a duplicate is no fault."""
        key = key_of(body)
        assert self._sent.get(key) == (queue, hashlib.sha256(body).digest()), (
            f"altered or misrouted: {len(body)} bytes on {queue} that begin with {body[:20]!r}"
        )
        self._received.add(key)
        self.missing.discard(key)

    def missing_by_queue(self) -> dict[str, int]:
        return dict(Counter(self._sent[key][0] for key in self.missing))


def key_of(body: bytes) -> bytes:
    return body[:20].partition(b"\xff")[0]
