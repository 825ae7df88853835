"""Runs the baselines and every broker in turn for several rounds, and keeps the medians."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ..brokers import Broker
from .baselines import BaselineRunner
from .record import Figures, Record, Result, median_figures, median_result
from .row import Row
from .runner import Runner


def race(
    record: Record,
    rows: Sequence[Row],
    brokers: Sequence[Broker],
    runners: tuple[Runner, BaselineRunner | None],
    rounds: int,
) -> Iterator[Record]:
    """Updates `record` after each measurement, and yields it so that it can be saved.

    A round measures everything once, so a drift in the machine's speed affects all brokers alike.
    """
    runner, baseline_runner = runners
    baselines: dict[str, list[Figures]] = defaultdict(list)
    results: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for _ in range(rounds):
        for name in dict.fromkeys(row.baseline.name for row in rows if row.baseline):
            if baseline_runner:
                baselines[name].append(baseline_runner.measure(name))
                record.baselines[name] = median_figures(baselines[name])
                yield record
        for broker in brokers:
            for row, result in runner.race(broker, rows):
                runs = results[row.name, broker.label]
                runs.append(result)
                record.results.setdefault(row.name, {})[broker.label] = median_result(runs)
                yield record
