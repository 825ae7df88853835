"""Runs the stages of the soak test: a cold reading, a warm-up and the load.

The warm-up and the load are each followed by an idle period and a reading.
"""

import os
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from harness.client import TIMEOUT_SECONDS

from . import faulty_clients, messaging, operations
from .resources import MIB, Reading, broker_counts, leaks, memory, process_resources
from .topology import Topology
from .tracker import DeliveryTracker
from .worker import Worker

SCENARIOS = messaging.SCENARIOS + operations.SCENARIOS + faulty_clients.SCENARIOS

WARM_UP_SHARE = 0.05
REPORT_EVERY = 60

# The allocator is given this long to return free memory before a reading is taken.
QUIET_SECONDS = 15

Readings = dict[str, Reading]


class Soak:
    def __init__(self, topology: Topology, seed: int, cores: float, scenarios=SCENARIOS):
        self._topology, self._cores, self.tracker = topology, cores, DeliveryTracker()
        self.faults: list[str] = []
        self._stopped = threading.Event()
        self.workers = [
            topology.enter_context(
                closing(Worker(topology, self.tracker, scenario, f"{seed} {index}"))
            )
            for index, scenario in enumerate(scenarios)
        ]

    def load(self, seconds: float):
        """Runs all scenarios concurrently, each at least once, until time is up or one fails."""
        self._stopped.clear()
        self._began, self._cpu_before = time.monotonic(), self._cpu_seconds()
        with ThreadPoolExecutor(len(self.workers)) as threads:
            try:
                for worker in self.workers:
                    threads.submit(self._run_worker, worker)
                while (left := self._began + seconds - time.monotonic()) > 0:
                    if self._stopped.wait(min(left, REPORT_EVERY)):
                        break
                    self._report()
            finally:
                self._stopped.set()
        self.faults = self.faults or self.tracker.losses()

    def measure(self) -> Readings:
        return {
            broker.name: process_resources(broker) | broker_counts(broker)
            for broker in self._topology.brokers
        }

    def check_leaks(
        self, cold: Readings, warm: Readings | None, timeout: float = TIMEOUT_SECONDS
    ) -> Readings:
        """Waits until the brokers have released their resources, or records leaks as faults."""
        deadline = time.monotonic() + timeout
        while True:
            now = self.measure()
            found = [
                f"leak in {name}: {leak}"
                for name in now
                for leak in leaks(cold[name], (warm or now)[name], now[name])
            ]
            if not found or time.monotonic() > deadline:
                self.faults += found
                return now
            time.sleep(0.5)

    def idle_cpu(self, seconds: float) -> float:
        """Waits with the brokers idle, and returns the share of a core that the busiest used."""
        before = [broker.cpu_seconds() for broker in self._topology.brokers]
        time.sleep(seconds)
        after = [broker.cpu_seconds() for broker in self._topology.brokers]
        return max(b - a for a, b in zip(before, after, strict=True)) / seconds

    def _run_worker(self, worker: Worker):
        try:
            worker.run()
            while self._await_cpu_budget():
                worker.run()
        except Exception:
            self.faults.append(f"in {worker.scenario.__name__}: {traceback.format_exc()}")
            self._stopped.set()

    def _await_cpu_budget(self) -> bool:
        """Waits while the run is over its CPU budget, and returns whether it should continue."""
        while not self._stopped.is_set():
            spent = self._cpu_seconds() - self._cpu_before
            debt = spent / self._cores - (time.monotonic() - self._began)
            if debt <= 0:
                return True
            self._stopped.wait(debt)
        return False

    def _cpu_seconds(self) -> float:
        return sum(os.times()[:4]) + sum(broker.cpu_seconds() for broker in self._topology.brokers)

    def _report(self):
        elapsed = time.monotonic() - self._began
        cores = (self._cpu_seconds() - self._cpu_before) / elapsed
        sizes = ", ".join(
            f"{broker.name} {memory(broker) / MIB:.0f} MiB" for broker in self._topology.brokers
        )
        checked = self.tracker.counts["checked"] + self.tracker.counts["checked by perf"]
        print(f"{elapsed:5.0f} s: {checked:,} checked, {cores:.2f} cores, {sizes}", flush=True)


def soak(directory: Path, seconds: float, seed: int, cores: float) -> list[str]:
    """Runs the soak test, prints its figures, and returns the faults that it found."""
    with Topology(directory) as topology:
        topology.launch()
        run = Soak(topology, seed, cores)
        readings = {"cold": run.measure()}
        for stage, length in ("warm", seconds * WARM_UP_SHARE), ("end", seconds):
            run.load(length)
            if run.faults:
                break
            run.check_leaks(readings["cold"], None)
            idle = run.idle_cpu(QUIET_SECONDS)
            print(f"at rest, the busiest broker takes {idle:.1%} of a core")
            readings[stage] = run.check_leaks(readings["cold"], readings.get("warm"), timeout=0)
        print_figures(run, readings)
    return run.faults


def print_figures(run: Soak, readings: dict[str, Readings]):
    print(", ".join(f"{count:,} {what}" for what, count in run.tracker.counts.items()))
    print(
        "rounds:",
        ", ".join(f"{worker.scenario.__name__} {worker.rounds}" for worker in run.workers),
    )
    for broker, reading in readings["cold"].items():
        print(f"\n{broker:<16}", *(f"{stage:>12}" for stage in readings))
        for name in reading:
            print(
                f"{name:<16}",
                *(f"{stage_readings[broker][name]:>12,}" for stage_readings in readings.values()),
            )
