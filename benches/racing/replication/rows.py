"""The rows of the replication suite, which repeat the speed suite's persistent loads."""

from dataclasses import dataclass, replace

from .. import speed
from ..brokers import Artemis, RabbitMQ
from ..rows import DURABLE, WINDOW
from ..speed import targets
from ..speed.loads import Load
from ..speed.record import Result
from ..speed.run import Run, Workload


@dataclass(frozen=True)
class WithReplicaCheck:
    """Runs a load, and then checks the replicas.

    A broker that has lost a replica keeps serving, and faster, so such a run must not count.
    """

    load: Workload
    persistent = True

    def run(self, run: Run) -> Result:
        result, check = self.load.run(run), run.instance.replication_problem
        if check and (problem := check()):
            error = "; ".join(filter(None, [result.error, f"after a run, {problem}"]))
            return replace(result, figures={}, error=error)
        return result


def _row(name: str, title: str, load: Workload) -> speed.Row:
    # Artemis's two JVMs share the cores, so they take longer than one to compile a row's code.
    return speed.Row(name, title, WithReplicaCheck(load), targets.NONE, baseline=None, warm_ups=3)


_SPEED_LOADS = {row.name: row.workload for row in speed.ROWS}

ROWS = [
    _row("pipelined", "1,000 in flight", Load(f"{DURABLE} {WINDOW}")),
    _row("single", "one producer that waits", _SPEED_LOADS["persistent-single"]),
    _row("many-waiting", "32 producers that each wait", _SPEED_LOADS["persistent-many-waiting"]),
]

TARGETS = {
    "pipelined": {RabbitMQ.name: 5, Artemis.name: 3},
    "single": {RabbitMQ.name: 2, Artemis.name: 2},
    "many-waiting": {RabbitMQ.name: 2, Artemis.name: 2},
}
"""The rate that FerryMQ's leader must reach on each row, as a multiple of each peer's."""
