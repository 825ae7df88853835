"""Draws the rates as one chart, with a line for each row and a mark for each broker."""

import sys
from pathlib import Path

from ..brokers import NAMES
from ..install import python_package
from .report import Report
from .row import Kind

# Each broker's colour, marker and marker size. The colours stay distinct under common kinds of
# colour blindness.
MARKS = {
    "ferrymq": ("#0072b2", "o", 60),
    "artemis": ("#d55e00", "s", 22),
    "classic": ("#009e73", "^", 26),
    "rabbitmq": ("#cc79a7", "D", 18),
}


def draw(report: Report, path: Path) -> None:
    sys.path.insert(0, str(python_package("matplotlib", "3.11.2")))
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    rows = [row for row in report.rows if row.kind is Kind.RATE]
    figure = Figure(figsize=(10, 1.2 + 0.22 * len(rows)), layout="constrained")
    axes = figure.subplots()

    def mark(rates: list[float | None], label: str, colour: str, shape: str, size: int) -> None:
        points = [(rate, line) for line, rate in enumerate(rates) if rate]
        if points:
            axes.scatter(*zip(*points, strict=True), size, colour, marker=shape, label=label)

    for broker in report.brokers:
        rates = [report.figures(row.name, broker).get("rate") for row in rows]
        mark(rates, NAMES[broker], *MARKS[broker])

    axes.set(xscale="log", xlabel="Messages a second (logarithmic)", ylim=(len(rows) - 0.4, -0.6))
    axes.set_yticks(range(len(rows)), [row.title for row in rows], fontsize=9)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.tick_params(axis="x", top=True, labeltop=True)
    axes.grid(color="#e4e4e4")
    axes.set_axisbelow(True)
    figure.legend(loc="outside upper right", ncols=len(MARKS), frameon=False)
    # These settings keep text as SVG text, and make the file the same for the same results.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "race"}):
        figure.savefig(path, metadata={"Date": None})
