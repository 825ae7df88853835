"""Starts linked brokers, and measures the rate between any two endpoints."""

import json
import shlex
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ..process import LOOPBACK, Command, SetupError, free_ports, server
from ..speed.run import finish, started
from ..table import format_met, markdown_table

TIMEOUT_SECONDS = 60

Endpoint = tuple[str, str]
"""A broker's URL and an address on that broker."""


@dataclass(frozen=True)
class Line:
    """One line of the table: a rate across a link, and the rates that it is compared with."""

    title: str
    rate: float | None
    standalone: dict[str, float | None]
    """The rate of each broker without the link. All rates are in messages a second."""
    share: float
    """The target, as a fraction of the slowest standalone rate."""


@dataclass(frozen=True)
class Node:
    """A running FerryMQ process."""

    port: int
    http: int

    def url(self, protocol: str) -> str:
        return f"{protocol}://{LOOPBACK}:{self.port}"

    def await_api(self, path: str, condition: Callable[[Any], object]) -> None:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while True:
            with direct.open(f"http://{LOOPBACK}:{self.http}/api/{path}") as page:
                state = json.load(page)
            if condition(state):
                return
            if time.monotonic() > deadline:
                raise SetupError(f"a link did not come up: {state}")
            time.sleep(0.05)


@dataclass(frozen=True)
class Runner:
    binary: Path
    """The binary that the FerryMQ nodes run."""
    generator: Path
    """The binary that runs `ferrymq perf`."""
    data: Path
    seconds: float
    """The length of one run."""

    @contextmanager
    def directory(self) -> Iterator[Path]:
        self.data.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix="links-", dir=self.data) as directory:
            yield Path(directory)

    @contextmanager
    def node(self, settings: str = "") -> Iterator[Node]:
        port, http = free_ports(2)
        with self.directory() as directory:
            (directory / "settings.toml").write_text(settings)
            command: Command = [
                *(self.binary, "serve", "--config", directory / "settings.toml"),
                *("--listen", f"{LOOPBACK}:{port}", "--http", f"{LOOPBACK}:{http}"),
            ]
            with server(command, directory / "log", [port, http]):
                yield Node(port, http)

    def rate(
        self, source: Endpoint, target: Endpoint, load: str, warm_ups: int = 0
    ) -> float | None:
        """Returns the rate from `source` to `target`, or `None` if the run failed."""
        command: Command = [
            *(self.generator, "perf", "--json", f"--duration={self.seconds}"),
            *shlex.split(load),
            *(f"--producer-url={source[0]}", f"--to={source[1]}"),
            *(f"--consumer-url={target[0]}", f"--from={target[1]}"),
        ]
        for _ in range(warm_ups + 1):
            with started(command) as process:
                report = finish(process, TIMEOUT_SECONDS)
            if report["error"]:
                print(f"{source[1]} to {target[1]}: {report['error']}", file=sys.stderr)
                return None
        return float(report["rate"])


def markdown(heading: str, lines: Sequence[Line]) -> str:
    def cells(line: Line) -> list[str]:
        rates = [*line.standalone.values(), line.rate]
        shown = [line.title, *("failed" if rate is None else f"{rate:,.0f}" for rate in rates)]
        if line.rate is None or None in rates:
            return [*shown, "", "not judged"]
        share = line.rate / min(filter(None, line.standalone.values()))
        return [*shown, f"{share:.0%}", format_met(share >= line.share)]

    if not lines:
        return ""
    share = ["Share of the slowest", f"At least {lines[0].share:.0%}"]
    return markdown_table([heading, *lines[0].standalone, "Across", *share], map(cells, lines))
