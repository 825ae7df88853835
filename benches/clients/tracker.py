"""The code that the Python client programs share: their arguments and their message checks.

Each program in this directory takes the arguments URL ADDRESS WARM_UP SECONDS. It sends numbered
texts of 1 KiB on one connection and receives them on another. It then prints a report in the format
of `ferrymq perf --json`.
"""

import json
import math
import sys
import time
from urllib.parse import urlsplit

WINDOW = 1000
"""Sending pauses while this many messages have been sent and not yet received."""
SIZE = 1024


class Tracker:
    def __init__(self) -> None:
        _, url, self.address, self._warm_up, self._seconds = sys.argv
        self.url = urlsplit(url)
        self.started = self.ends = math.inf
        self.sent = self.received = self.measured = 0
        self.error: str | None = None

    def may_send(self) -> bool:
        """Returns whether another message may be sent now. The first call starts the clock."""
        if self.ends == math.inf:
            self.started = time.time() + float(self._warm_up)
            self.ends = self.started + float(self._seconds)
        return self.sent - self.received < WINDOW and time.time() < self.ends

    def next_body(self) -> str:
        self.sent += 1
        return str(self.sent).rjust(SIZE)

    def record_received(self, body: object) -> None:
        self.received += 1
        if body != str(self.received).rjust(SIZE):
            self.error = f"message {self.received} was lost, reordered or altered"
        self.measured += time.time() >= self.started

    def is_done(self) -> bool:
        return bool(self.error) or (time.time() >= self.ends and self.received == self.sent)

    def report(self) -> None:
        seconds = time.time() - self.started
        figures = {"rate": self.measured / seconds, "started": self.started, "seconds": seconds}
        print(json.dumps({**figures, "error": self.error}))
