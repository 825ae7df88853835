"""Collects the measurements of two builds, and writes their ratios as Markdown."""

from dataclasses import dataclass, field
from statistics import geometric_mean, median
from typing import NamedTuple

from ..table import markdown_table

OLD, NEW = "old", "new"


class Metric(NamedTuple):
    """One quantity that a row measures."""

    title: str
    higher_is_better: bool


Values = dict[Metric, float]
"""The measurements of one run."""


@dataclass
class Report:
    pairs: dict[tuple[str, Metric], list[tuple[float, float]]] = field(default_factory=dict)
    """The old and the new build's value in each round, by row name and metric."""
    failures: list[str] = field(default_factory=list)
    """The reason why each failed row could not be compared."""

    def add_round(self, row: str, old: Values, new: Values) -> None:
        for metric, value in old.items():
            self.pairs.setdefault((row, metric), []).append((value, new[metric]))

    def markdown(self) -> str:
        heading = ["Row", "Metric", "Old", "New", "Ratio", "Ratio in each round"]
        lines, all_ratios = [], []
        for (row, metric), pairs in self.pairs.items():
            ratios = [new / old if metric.higher_is_better else old / new for old, new in pairs]
            all_ratios.append(median(ratios))
            medians = [number(median(values)) for values in zip(*pairs, strict=True)]
            rounds = ", ".join(f"{ratio:.2f}" for ratio in ratios)
            lines.append([row, metric.title, *medians, f"{median(ratios):.2f}", rounds])
        parts = [markdown_table(heading, lines)]
        if all_ratios:
            parts.append(
                "A ratio above 1 means that the new build is better. "
                f"The geometric mean of the ratios is {geometric_mean(all_ratios):.3f}."
            )
        parts.append("\n".join(f"- **Not compared:** {failure}" for failure in self.failures))
        return "\n\n".join(filter(None, parts))


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
