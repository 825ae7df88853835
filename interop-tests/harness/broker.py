"""Runs the real `ferrymq` binary on a free loopback port, with its own data directory."""

import json
import os
import re
import signal
import subprocess
import time
import urllib.request
from collections.abc import Sequence
from pathlib import Path

from .client import TIMEOUT_SECONDS

ROOT = Path(__file__).resolve().parents[2]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
BINARY = Path(os.environ.get("FERRYMQ_BIN", TARGET / "debug" / "ferrymq"))


class Broker:
    """A broker that can be stopped, killed and started again on the same data."""

    LOG = "debug"

    def __init__(
        self,
        directory: Path,
        settings: str = "",
        in_memory: bool = False,
        data: Path | None = None,
        launcher: Sequence[str | Path] = (),
    ):
        """Starts the broker. A `launcher` is a command prefix that must `exec` the broker."""
        self.data = data or directory / "data"
        self._log = directory / "broker.log"
        self._command = [*launcher, BINARY, "serve", "--log", self.LOG, "--http", "127.0.0.1:0"]
        self._command += ["--in-memory"] if in_memory else ["--data-dir", self.data]
        if "[[listener]]" not in settings:
            self._command += ["--listen", "127.0.0.1:0"]
        if settings:
            (directory / "ferrymq.toml").write_text(settings)
            self._command += ["--config", directory / "ferrymq.toml"]
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            self.stop()
        finally:
            print(self.log)  # pytest shows this output only for a failed test.
        assert "panicked" not in self.log

    @property
    def log(self) -> str:
        return self._log.read_text()

    @property
    def port(self) -> int:
        """Returns the port of the first listener, which changes at every start."""
        return self.ports[0]

    @property
    def origin(self) -> str:
        """Returns the base URL of the HTTP port."""
        return f"http://{self._http}"

    def await_log(self, pattern: str):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not re.search(pattern, self.log):
            assert time.monotonic() < deadline, f"the log has no match for {pattern!r}"
            time.sleep(0.02)

    def count(self, name: str) -> int:
        """Returns the named counter from `/api/overview`."""
        overview = json.loads(self.get("/api/overview"))
        return (overview | overview["counts"])[name.replace("-", "_")]

    def get(self, path: str) -> str:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(self.origin + path, timeout=TIMEOUT_SECONDS) as page:
            return page.read().decode()

    def start(self, *flags: str):
        """Starts the broker and waits until it is ready. The `flags` apply to this run only."""
        with self._log.open("a") as log:
            self._process = subprocess.Popen(
                [*self._command, *flags], stdout=subprocess.PIPE, stderr=log, text=True
            )
        self.ports = []
        for line in self._process.stdout:
            if line.startswith("listening on "):
                self.ports.append(int(line.rpartition(":")[2]))
            elif line.startswith("http on "):
                self._http = line.split()[2]
            elif line.startswith("ready"):
                return
        raise AssertionError(f"the broker ended with status {self._process.wait()}:\n{self.log}")

    def stop(self):
        """Sends SIGTERM, which must end the broker with status 0."""
        assert self._end(signal.SIGTERM) == 0

    def kill(self):
        assert self._end(signal.SIGKILL) == -signal.SIGKILL

    def restart(self):
        self.stop()
        self.start()

    def start_on_same_http_port(self):
        """Starts the broker where a page from before its end finds it. Later starts do so too."""
        self._command[self._command.index("--http") + 1] = self._http
        self.start()

    def crash(self):
        """Kills the broker with SIGKILL, and starts it again on the same data."""
        self.kill()
        self.start()

    def _end(self, how: signal.Signals) -> int:
        self._process.send_signal(how)
        try:
            return self._process.wait(timeout=30)
        finally:
            self._process.kill()
            self._process.stdout.close()
