"""The results file, from which the tables and the chart can be regenerated."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any

BASELINES_KEY = "yardsticks"
"""The key under which a results file stores the baselines."""

Figures = dict[str, float]
"""Measurements by name.

`rate` is in messages a second. `p50`, `p99` and `p999` are in microseconds. The broker's `cpu` and
the `generator_cpu` are in microseconds per message. Resident `memory` is in bytes. Some rows add
other names.
"""


@dataclass(frozen=True)
class Result:
    """One broker's result on one row. A run that timed out has both figures and an error."""

    figures: Figures = field(default_factory=dict)
    error: str | None = None
    command: str = ""
    lacks: str | None = None
    """The feature that the broker lacks, if it cannot run the row."""
    took: float = 0
    """The wall-clock seconds that the row took."""


def median_figures(runs: Sequence[Figures]) -> Figures:
    """Returns the median of each figure, with the slowest and the fastest rate."""
    medians = {name: median(run[name] for run in runs if name in run) for name in runs[0]}
    rates = [run["rate"] for run in runs if "rate" in run]
    return medians | ({"slowest": min(rates), "fastest": max(rates)} if len(rates) > 1 else {})


def median_result(runs: Sequence[Result]) -> Result:
    """Returns the first run that failed, or else the medians of all runs."""
    failed = next((run for run in runs if run.error), None)
    return failed or replace(runs[0], figures=median_figures([run.figures for run in runs]))


@dataclass
class Record:
    about: dict[str, Any] = field(default_factory=dict)
    """The machine, the broker versions and the timing."""
    baselines: dict[str, Figures] = field(default_factory=dict)
    results: dict[str, dict[str, Result]] = field(default_factory=dict)
    """The results by row name and then by broker name."""

    @classmethod
    def load(cls, path: Path) -> "Record":
        saved = json.loads(path.read_text())
        results = {
            row: {broker: Result(**result) for broker, result in by_broker.items()}
            for row, by_broker in saved["results"].items()
        }
        return cls(saved["about"], saved[BASELINES_KEY], results)

    def save(self, path: Path) -> None:
        """Replaces the file atomically, so that an interruption leaves the previous results."""
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        saved = asdict(self)
        saved[BASELINES_KEY] = saved.pop("baselines")
        partial.write_text(json.dumps(saved, indent=1) + "\n")
        partial.replace(path)
