"""Runs `harness/replica_faults.py`, which injects faults into three replicas under load.

`FERRYMQ_FAULTS` sets the number of faults, and `FERRYMQ_SEED` their order, victims and lengths.
With `-n0 -s`, pytest shows how long service took to resume after each.
"""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import closing, suppress

import pytest

from harness.broker import Broker
from harness.client import wait_until
from harness.failover_load import (
    ActivityMonitor,
    JmsLoad,
    StompLoad,
    activemq_url,
    await_confirmed_messages,
    fault_count,
)
from harness.namespace import namespace
from harness.sessions import enqueue

FAULTS = fault_count(default=8)
SEED = os.environ.get("FERRYMQ_SEED", "6")


@pytest.mark.timeout(120 + 15 * FAULTS)
def test_no_fault_of_a_replica_loses_a_message_or_makes_two_brokers_deliver(tmp_path, pytestconfig):
    search_path = os.pathsep.join(map(str, pytestconfig.getini("pythonpath")))
    environment = os.environ | {"PYTHONPATH": search_path}
    command = [sys.executable, "-u", "-m", "harness.replica_faults", tmp_path, SEED, str(FAULTS)]
    with (
        namespace("ip link set lo up", network=True) as router,
        subprocess.Popen([*router.launcher, *command], env=environment, process_group=0) as run,
    ):
        try:
            assert run.wait() == 0, f"the replicas' logs and data are in {tmp_path}"
        finally:
            # After a time-out, this also ends the run's replicas and clients.
            with suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)
    shutil.rmtree(tmp_path)


def test_the_monitor_detects_two_brokers_that_deliver_at_once(broker, tmp_path):
    (tmp_path / "second").mkdir()
    with Broker(tmp_path / "second") as second:
        endpoints = [("127.0.0.1", port) for port in (broker.port, second.port)]
        with closing(ActivityMonitor(endpoints)) as monitor:
            wait_until(monitor.overlaps, "an overlap")


@pytest.mark.parametrize(
    "client",
    [StompLoad, lambda endpoints, *queues: JmsLoad(activemq_url(endpoints), *queues)],
    ids=["stomp", "jms"],
)
def test_a_load_detects_an_unmarked_repeat_and_a_lost_message(broker, client):
    enqueue(broker, "in", "twice", "twice")
    with closing(client([("127.0.0.1", broker.port)], "in", "unread")) as load:
        wait_until(lambda: load.unmarked_repeats == ["twice"] and load.confirmed, "the repeat")
        with pytest.raises(AssertionError, match="lost"):
            await_confirmed_messages([load], timeout=0)
