"""Runs the overload test briefly, and proves that each of its checks can fail.

The environment variables `OVERLOAD_SEED` and `OVERLOAD_SECONDS` choose another run. The `overload`
package describes the test, and gives the command for a long run.
"""

import asyncio
import os
import signal

import pytest

from overload import bystander, resources, runner
from overload.client import Message
from overload.plan import BEHAVIOURS, plan
from overload.route import API, EVERY
from overload.runner import Overload, overload
from overload.topology import DISK_FREE, MIB, Topology

pytestmark = pytest.mark.xdist_group("overload")

BRIEF_SEED, BRIEF_SECONDS = 8, 24
SEED = int(os.environ.get("OVERLOAD_SEED", BRIEF_SEED))
SECONDS = float(os.environ.get("OVERLOAD_SECONDS", BRIEF_SECONDS))
KEPT = "/queue/checked.kept"


@pytest.mark.timeout(240 + 3 * SECONDS)
def test_misbehaving_clients_break_no_promise(tmp_path):
    overload(tmp_path, SEED, SECONDS)


def test_the_brief_run_has_every_behaviour_route_and_event():
    rounds = list(plan(BRIEF_SEED, BRIEF_SECONDS))
    clients = [client for round_ in rounds for client in round_.clients]
    assert {behaviour.act for behaviour, _, _ in clients} == {it.act for it in BEHAVIOURS}
    assert {route for _, route, _ in clients} == set(EVERY)
    assert {round_.junk for round_ in rounds} == {"keep", "purge", "delete"}
    assert any(round_.freeze for round_ in rounds)
    assert any(round_.crash_at for round_ in rounds)


async def lower_the_memory_bound(test: Overload, monkeypatch):
    monkeypatch.setattr(resources, "MEMORY_BOUND", 0)


async def take_disk_space(test: Overload, _):
    main = test.topology.main
    with (main.disk / "filler").open("wb") as filler:
        os.posix_fallocate(filler.fileno(), 0, main.free_bytes() - DISK_FREE + 8 * MIB)


async def end_the_broker(test: Overload, _):
    os.kill(test.topology.main.pid, signal.SIGKILL)
    await asyncio.Event().wait()


async def freeze_the_broker(test: Overload, monkeypatch):
    monkeypatch.setattr(bystander, "CONFIRM_SECONDS", 0.2)
    test.topology.main.freeze(True)
    await asyncio.Event().wait()


async def confirm_an_unsent_message(test: Overload, monkeypatch):
    monkeypatch.setattr(runner, "PATIENCE_SECONDS", 0.5)
    test.ledger.confirmed(test.ledger.new_body(KEPT, 10))


async def alter_a_message(test: Overload, _):
    body = test.ledger.new_body(KEPT, 10)
    test.ledger.confirmed(body)
    with await API.connect(test.topology.main) as client:
        await client.send(KEPT, Message(body + b"!"))
        await client.confirm()


@pytest.mark.parametrize(
    ("sabotage", "fault"),
    [
        (lower_the_memory_bound, "memory: (main|peer) took"),
        (take_disk_space, "disk: main left"),
        (end_the_broker, "main exited with status -9"),
        (freeze_the_broker, "isolation: the .* sender"),
        (confirm_an_unsent_message, f"lost: .*{KEPT}"),
        (alter_a_message, "altered or misrouted"),
    ],
)
def test_a_broken_promise_fails_the_run(tmp_path, monkeypatch, sabotage, fault):
    with Topology(tmp_path, seed=1) as topology:
        topology.launch()
        test = Overload(topology, seed=1)
        with pytest.raises(AssertionError, match=f"(?s){fault}.*seed 1;.*the log of main"):
            test.run(lambda: sabotage(test, monkeypatch))
