"""Persistent messages across a bridge, beside its source and its target by themselves."""

from itertools import product

from ..brokers import NAMES, Artemis, Broker, Classic, FerryMQ
from ..rows import DURABLE, WINDOW
from .rig import Line, Rig

LOAD = f"{WINDOW} {DURABLE}"
PROTOCOLS = ["amqp", "stomp"]
QUEUE = "persistent"

# The bridge's run has one more busy process on the same cores, so it is allowed a little less.
SHARE = 0.9


def race_bridges(rig: Rig, other: Broker) -> list[Line]:
    """Each bridge has a FerryMQ of its own, so that no two compete for the other's queue."""
    lines = []
    with rig.directory() as home, other.running(home) as instance:
        warm_ups = 0 if isinstance(other, FerryMQ) else 2
        ends = {it: (other.url(it, instance.ports), other.queue(it, QUEUE)) for it in PROTOCOLS}
        theirs = {it: rig.rate(end, end, LOAD, warm_ups) for it, end in ends.items()}
        for protocol, direction in product(PROTOCOLS, ["out", "in"]):
            if (protocol, direction) == ("stomp", "in") and isinstance(other, Artemis | Classic):
                continue  # A bridge refuses this route, which drops structured bodies.
            remote = ends[protocol]
            keys = {"name": "race", "direction": direction, "local": "bridged"}
            keys |= {"url": remote[0], "remote": remote[1]}
            settings = "".join(f"{key} = '{value}'\n" for key, value in keys.items())
            with rig.ferry(f"[[bridge]]\n{settings}") as ferry:
                ferry.await_api("bridges", lambda state: state["items"][0]["connected"])
                local, plain = ((ferry.url(protocol), it) for it in ("bridged", "plain"))
                alone = {"FerryMQ": rig.rate(plain, plain, LOAD), "The other": theirs[protocol]}
                source, target = (local, remote) if direction == "out" else (remote, local)
                way = "To" if direction == "out" else "From"
                title = f"{way} {NAMES[other.name]}, {protocol.upper()}"
                lines.append(Line(title, rig.rate(source, target, LOAD), alone, SHARE))
    return lines
