"""Workloads that use HTTP or the embedded client."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from statistics import median

from ..web import HttpClient
from .loads import Load
from .record import Result
from .run import Run
from .sampling import repeated

MONITORED_PAGES = ["/metrics", "/", "/queue?name={queue}&seen=1"]
"""The last two are the requests of a console tab on the overview and on the busy queue's page."""


@dataclass(frozen=True)
class Http:
    """Sends and receives over HTTP, with the program in `drivers/http.rs`."""

    persistent = False

    def run(self, run: Run) -> Result:
        program = run.programs.example("http_load")
        timing = [str(run.warm_up), str(run.timing.seconds)]
        return run.measure([program, run.broker.name, run.url("http"), run.queue, *timing])[0]


@dataclass(frozen=True)
class InProcess:
    """Sends and receives through an embedded broker, with `drivers/in_process.rs`."""

    persistent = False

    def run(self, run: Run) -> Result:
        timing = [str(run.warm_up), str(run.timing.seconds)]
        return run.measure([run.programs.example("in_process"), *timing], embedded=True)[0]


@dataclass(frozen=True)
class Monitored:
    """Runs a load alternately with and without a client that polls the console and metrics.

    The noise between runs is larger than the cost of polling, so the medians are compared.
    """

    load: Load
    turns: int = 5
    persistent = False

    def run(self, run: Run) -> Result:
        run = replace(
            run,
            warm_up=run.warm_up / 5,
            timing=replace(run.timing, seconds=min(1, run.timing.seconds)),
        )
        unwatched, watched = [], []
        for _ in range(self.turns):
            unwatched.append(self.load.run(run))
            with _monitoring(run) as errors:
                watched.append(self.load.run(run))
            for error in filter(None, [unwatched[-1].error, watched[-1].error, *errors]):
                return Result(error=error)
        result = sorted(watched, key=lambda result: result.figures["rate"])[self.turns // 2]
        result.figures["unwatched"] = median(result.figures["rate"] for result in unwatched)
        return result


@contextmanager
def _monitoring(run: Run) -> Iterator[list[str]]:
    errors: list[str] = []

    def read() -> None:
        try:
            for page in MONITORED_PAGES:
                client.get(page.format(queue=run.queue))
        except OSError as error:
            errors.append(f"for the operator, {error}")

    with (
        HttpClient(run.url("http")) as client,
        repeated(read, after=run.timing.seconds / 2, every=1),
    ):
        yield errors
