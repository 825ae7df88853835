"""Compares the rate from one network node to another with the rate on a single broker."""

from itertools import product

from ..rows import DURABLE, WINDOW
from .runner import Line, Runner

LOADS = {"non-persistent": WINDOW, "persistent": f"{WINDOW} {DURABLE}"}
QUEUE = "/queue/hop"


def race_hop(runner: Runner) -> list[Line]:
    with (
        runner.node() as single,
        runner.node("network.node = 'a'") as first,
        runner.node(f"[network]\nnode = 'b'\npeers = ['{first.url('amqp')}']") as second,
    ):
        first.await_api("network", lambda state: any(node["linked"] for node in state["nodes"]))
        lines = []
        for protocol, (name, load) in product(["amqp", "stomp"], LOADS.items()):
            standalone, near, far = (
                (node.url(protocol), QUEUE) for node in (single, first, second)
            )
            rates = {"One broker": runner.rate(standalone, standalone, load)}
            title = f"{protocol.upper()}, {name}"
            lines.append(Line(title, runner.rate(near, far, load), rates, share=0.5))
        return lines
