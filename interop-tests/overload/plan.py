"""Turns a seed into rounds. A longer run begins with the same rounds as a shorter one."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass

from . import consumers, producers
from .actor import Behaviour
from .route import Route

BEHAVIOURS = producers.BEHAVIOURS + consumers.BEHAVIOURS


@dataclass(frozen=True)
class Round:
    number: int
    seconds: float
    # Each misbehaving client, with its route and the seed of its own choices.
    clients: list[tuple[Behaviour, Route, int]]
    # Whether `peer` is frozen from early in the round. It stays frozen if the next round says so.
    freeze: bool
    # The time into the round at which `main` is killed and started again.
    crash_at: float | None
    # What happens to the junk after the round: `keep`, `purge` or `delete`.
    junk: str

    def __str__(self):
        clients = [f"{behaviour.act.__name__} {route}" for behaviour, route, _ in self.clients]
        events = ["freeze peer"] * self.freeze
        events += [f"kill main at {self.crash_at:.1f} s"] if self.crash_at else []
        events += [f"{self.junk} junk"]
        return f"round {self.number}, {self.seconds:.1f} s: " + ", ".join(clients + events)


def deal(rng: random.Random, choices: list) -> Iterator:
    """Yields the choices in one random order after another, so that a short run meets them all."""
    while True:
        yield from rng.sample(choices, len(choices))


def plan(seed: int, seconds: float) -> Iterator[Round]:
    """Yields rounds until their durations add up to `seconds`."""
    rng = random.Random(seed)
    behaviours = deal(rng, BEHAVIOURS)
    freezes = deal(rng, [True, False, False])
    crashes = deal(rng, [True, False, False, False])
    junk = deal(rng, ["keep", "purge", "delete"])
    numbers = itertools.count(1)
    while seconds > 0:
        duration = rng.uniform(4, 8)
        chosen = list(itertools.islice(behaviours, rng.randint(4, 8)))
        clients = [(it, rng.choice(it.routes), rng.getrandbits(64)) for it in chosen]
        crash_at = rng.uniform(0.4, 0.9) * duration if next(crashes) else None
        yield Round(next(numbers), duration, clients, next(freezes), crash_at, next(junk))
        seconds -= duration
