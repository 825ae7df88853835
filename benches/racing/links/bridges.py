"""Compares the persistent rate across a bridge with the rates of its two brokers alone."""

from itertools import product

from ..brokers import NAMES, Artemis, Broker, Classic, FerryMQ
from ..rows import DURABLE, WINDOW
from .runner import Line, Runner

LOAD = f"{WINDOW} {DURABLE}"
PROTOCOLS = ["amqp", "stomp"]
QUEUE = "persistent"

# The target is below 100% because a bridged run has one more busy process on the same cores.
SHARE = 0.9


def race_bridges(runner: Runner, other: Broker) -> list[Line]:
    """Measures each bridge on a new FerryMQ, so that no two compete for the remote queue."""
    lines = []
    with runner.directory() as directory, other.running(directory) as instance:
        warm_ups = 0 if isinstance(other, FerryMQ) else 2
        endpoints = {
            protocol: (other.url(protocol, instance.ports), other.queue(protocol, QUEUE))
            for protocol in PROTOCOLS
        }
        theirs = {
            protocol: runner.rate(endpoint, endpoint, LOAD, warm_ups)
            for protocol, endpoint in endpoints.items()
        }
        for protocol, direction in product(PROTOCOLS, ["out", "in"]):
            if (protocol, direction) == ("stomp", "in") and isinstance(other, Artemis | Classic):
                continue  # A bridge refuses this route, which drops structured bodies.
            remote = endpoints[protocol]
            keys = {"name": "race", "direction": direction, "local": "bridged"}
            keys |= {"url": remote[0], "remote": remote[1]}
            settings = "".join(f"{key} = '{value}'\n" for key, value in keys.items())
            with runner.node(f"[[bridge]]\n{settings}") as node:
                node.await_api("bridges", lambda state: state["items"][0]["connected"])
                local, plain = ((node.url(protocol), queue) for queue in ("bridged", "plain"))
                standalone = {
                    "FerryMQ": runner.rate(plain, plain, LOAD),
                    "The other": theirs[protocol],
                }
                source, target = (local, remote) if direction == "out" else (remote, local)
                way = "To" if direction == "out" else "From"
                title = f"{way} {NAMES[other.name]}, {protocol.upper()}"
                lines.append(Line(title, runner.rate(source, target, LOAD), standalone, SHARE))
    return lines
