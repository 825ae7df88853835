"""Runs the rows on one broker, reusing one warmed-up process where the rows allow it."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from ..brokers import Broker, Certificate, FerryMQ, Instance
from ..install import Programs
from ..process import SetupError
from .loads import Load, Replay
from .record import Result
from .row import Row
from .rows import WARM_UPS
from .run import Run, Timing, UnsupportedError

FULL = Timing(seconds=1.5, warm_up=1, grace=6, divisor=1)
QUICK = Timing(seconds=0.3, warm_up=0.1, grace=15, divisor=10)


@dataclass(frozen=True)
class Runner:
    """Runs rows with the settings that are the same for every broker."""

    programs: Programs
    certificate: Certificate | None
    """Without a certificate, the brokers open no TLS ports."""
    timing: Timing
    data: Path
    protocol: str | None
    """The protocol for rows that do not name one. `None` selects each broker's faster protocol."""

    def race(self, plain: Broker, rows: Sequence[Row]) -> Iterator[tuple[Row, Result]]:
        with_transports = plain.with_transports(self.certificate) if self.certificate else plain
        with ExitStack() as process:
            instance, warm = None, False
            for row in rows:
                broker = plain if row.plain_ports else with_transports
                if row.ferrymq_only and not isinstance(broker, FerryMQ):
                    continue
                if broker.is_reference and row.reference != broker.name:
                    continue
                if row.needs and row.needs not in broker.features:
                    yield row, Result(lacks=f"no {row.needs.value}")
                    continue
                has_policy = False
                if row.policy and isinstance(broker, FerryMQ):
                    broker, has_policy = broker.with_policy(row.policy), True
                if instance is None or row.new_process or has_policy:
                    process.close()
                    try:
                        instance, warm = process.enter_context(self._started(broker)), False
                    except SetupError as error:
                        # The remaining rows are skipped for this broker only.
                        yield row, Result(error=f"{' '.join(str(error).split())[:300]}")
                        print(f"race: {error}", file=sys.stderr)
                        return
                if not (warm or row.new_process):
                    self._warm(broker, instance)
                    warm = True
                result = self._run(broker, instance, row)
                _log(broker, row, result)
                yield row, result
                if (
                    row.plain_ports
                    or row.restart_after
                    or has_policy
                    or (result.error and not self._is_responsive(broker, instance))
                ):
                    instance = None

    @contextmanager
    def _started(self, broker: Broker) -> Iterator[Instance]:
        self.data.mkdir(parents=True, exist_ok=True)
        with (
            TemporaryDirectory(prefix=f"{broker.name}-", dir=self.data) as directory,
            broker.running(Path(directory)) as instance,
        ):
            yield instance

    def _new_run(self, broker: Broker, instance: Instance, queue: str, warm_ups: float = 1) -> Run:
        protocol = self.protocol or broker.faster_protocol
        warm_up = broker.warm_up_seconds * warm_ups * self.timing.warm_up
        limit = warm_up + self.timing.seconds + self.timing.grace
        return Run(self.programs, broker, instance, self.timing, queue, protocol, warm_up, limit)

    def _warm(self, broker: Broker, instance: Instance) -> None:
        for _ in range(round(broker.warm_up_rounds * self.timing.warm_up)):
            for load in WARM_UPS:
                run = self._new_run(
                    broker, instance, "persistent" if load.persistent else "transient"
                )
                result = load.run(replace(run, timing=replace(self.timing, seconds=0.5)))
                print(f"{broker.label:17}{'warming up':30}{_summary(result)}", file=sys.stderr)

    def _is_responsive(self, broker: Broker, instance: Instance) -> bool:
        probe = Load("", count=self.timing.divisor)
        return probe.run(self._new_run(broker, instance, "probe")).error is None

    def _run(self, broker: Broker, instance: Instance, row: Row) -> Result:
        run = self._new_run(broker, instance, row.name, row.warm_ups)
        protocol = "stomp" if row.needs in broker.stomp_only else run.protocol
        run = replace(run, protocol=protocol, time_limit=run.time_limit + row.extra_seconds)
        start = time.monotonic()
        try:
            result = row.workload.run(run)
        except UnsupportedError as unsupported:
            result = Result(lacks=str(unsupported))
        except (SetupError, OSError) as error:
            result = Result(error=str(error))
        return replace(result, took=time.monotonic() - start)


def queues(rows: Sequence[Row]) -> dict[str, bool]:
    """Returns the queues that the rows use, and whether each must sync to disk."""
    return {"neighbour": False, "probe": False} | {r.name: r.workload.persistent for r in rows}


def streams(rows: Sequence[Row]) -> list[str]:
    """Returns the destinations that the rows replay."""
    replays = (row.name for row in rows if isinstance(row.workload, Replay))
    return [stream for name in replays for stream in Replay.streams(name)]


def _summary(result: Result) -> str:
    shown = (
        f"{name} {value:,.0f}" if value >= 100 else f"{name} {value:.3g}"
        for name, value in result.figures.items()
        if name not in ("p999", "max")
    )
    return ", ".join([*shown, *filter(None, [result.error, result.lacks])])


def _log(broker: Broker, row: Row, result: Result) -> None:
    line = f"{broker.label:17}{row.name:30}{_summary(result)} ({result.took:.1f} s)"
    print(line, file=sys.stderr)
