"""Markdown tables."""

from collections.abc import Iterable


def format_met(met: bool) -> str:
    return "yes" if met else "**no**"


def markdown_table(heading: list[str], lines: Iterable[list[str]]) -> str:
    body = list(lines)
    rule = ["---", *["---:"] * (len(heading) - 1)]
    return "\n".join(f"| {' | '.join(line)} |" for line in [heading, rule, *body]) if body else ""
