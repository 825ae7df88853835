"""Samples the CPU time and resident memory of processes during a run."""

import os
import time
from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Event, Thread

INTERVAL = 0.025
PAGE = os.sysconf("SC_PAGE_SIZE")


@dataclass(frozen=True)
class Sample:
    at: float
    """The time of the sample, in seconds since 1970."""
    cpu: float
    memory: int


def sample(pids: Sequence[int]) -> Sample:
    # This is the clock id that clock_getcpuclockid returns on Linux. The times in /proc have a
    # resolution of only 10 ms.
    cpu = sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)
    pages = sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in pids)
    return Sample(time.time(), cpu, pages * PAGE)


def group_pids(group: int) -> list[int]:
    """Returns the ids of the processes in a process group."""
    found = []
    for pid in (int(entry.name) for entry in Path("/proc").glob("[0-9]*")):
        with suppress(ProcessLookupError):
            if os.getpgid(pid) == group:
                found.append(pid)
    return found


@dataclass(frozen=True)
class Trace:
    samples: list[Sample]

    def cpu(self, start: float, end: float) -> float:
        return self._cpu_at(end) - self._cpu_at(start)

    def memory(self, start: float, end: float) -> int:
        """Returns the peak resident memory between two times."""
        return max(
            taken.memory for taken in self.samples[self._after(start) - 1 : self._after(end) + 1]
        )

    def _after(self, moment: float) -> int:
        index = bisect(self.samples, moment, key=lambda taken: taken.at)
        return max(1, min(index, len(self.samples) - 1))

    def _cpu_at(self, moment: float) -> float:
        if moment >= self.samples[-1].at or len(self.samples) < 2:
            return self.samples[-1].cpu
        before, after = self.samples[self._after(moment) - 1], self.samples[self._after(moment)]
        share = max(0, moment - before.at) / (after.at - before.at)
        return before.cpu + (after.cpu - before.cpu) * share


@contextmanager
def traced(*groups: Sequence[int]) -> Iterator[list[Trace]]:
    """Samples each set of processes until the block ends or one process of the set exits."""
    traces = [Trace([]) for _ in groups]

    def take() -> None:
        for trace, pids in zip(traces, groups, strict=True):
            with suppress(OSError):
                trace.samples.append(sample(pids))

    take()
    with repeated(take, after=INTERVAL, every=INTERVAL):
        yield traces
    take()


@contextmanager
def repeated(act: Callable[[], None], *, after: float, every: float) -> Iterator[None]:
    """Calls `act` periodically on a separate thread until the block ends."""
    done = Event()

    def repeat() -> None:
        pause = after
        while not done.wait(pause):
            act()
            pause = every

    thread = Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
