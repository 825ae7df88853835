"""Stock clients with their default settings, each driven by a small program in `clients/`."""

from dataclasses import dataclass

from ..install import BENCHES, maven_jars
from ..process import Command, SetupError
from .record import Result
from .run import Run

CLIENTS = BENCHES / "clients"
PYTHON = BENCHES.parent / ".venv/bin/python"


@dataclass(frozen=True)
class StockClient:
    program: str
    protocol: str
    persistent: bool = False
    warm_up: float = 0
    """The seconds of warm-up that the client's own runtime needs."""
    options: tuple[str, ...] = ()

    def run(self, run: Run) -> Result:
        warm_up = max(run.warm_up, self.warm_up * run.timing.warm_up)
        address = run.broker.queue(self.protocol, run.queue)
        arguments = [run.url(self.protocol), address, str(warm_up), str(run.timing.seconds)]
        program = CLIENTS / self.program
        return run.measure([*self._launcher(), program, *arguments, *self.options])[0]

    def _launcher(self) -> Command:
        if self.program.endswith(".java"):
            return ["java", "-cp", maven_jars("jms", "2.10.0", CLIENTS) / "*"]
        if not (PYTHON.exists() and (BENCHES.parent / "node_modules").exists()):
            raise SetupError("the stock clients are not installed: run ./test.sh once")
        return ["node" if self.program.endswith(".js") else PYTHON]
