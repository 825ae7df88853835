"""Runs a real Prometheus that scrapes brokers on loopback."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode

from .client import TIMEOUT_SECONDS, wait_until
from .cluster import reserve_port
from .helm import CHART, conda_program

ALERTS = CHART / "monitoring" / "alerts.yaml"
DASHBOARD = CHART / "monitoring" / "dashboard.json"


class Prometheus:
    def __init__(self, port: int):
        self._port = port

    def _get(self, path: str) -> tuple[int, bytes]:
        with closing(HTTPConnection("127.0.0.1", self._port, timeout=TIMEOUT_SECONDS)) as page:
            page.request("GET", path)
            response = page.getresponse()
            return response.status, response.read()

    def is_ready(self) -> bool:
        try:
            return self._get("/-/ready")[0] == 200
        except ConnectionError:
            return False

    def api(self, path: str, **parameters):
        status, body = self._get(f"/api/v1/{path}?{urlencode(parameters)}")
        assert status == 200, (parameters, body)
        return json.loads(body)["data"]

    def query(self, expression: str) -> list[tuple[dict, float]]:
        """Returns the labels and the present value of each series."""
        series = self.api("query", query=expression)["result"]
        return [(one["metric"], float(one["value"][1])) for one in series]

    def values(self, expression: str) -> list[float]:
        return [value for _, value in self.query(expression)]


@contextmanager
def running_prometheus(directory: Path, jobs: dict[str, list]) -> Iterator[Prometheus]:
    """Scrapes the brokers of each job every second, and evaluates the alert rules."""

    def job(name: str, brokers: list) -> dict:
        targets = [broker.origin.removeprefix("http://") for broker in brokers]
        return {"job_name": name, "static_configs": [{"targets": targets}]}

    settings = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "250ms"},
        "rule_files": [str(ALERTS)],
        "scrape_configs": [job(*entry) for entry in jobs.items()],
    }
    (directory / "prometheus.yaml").write_text(json.dumps(settings))
    with reserve_port() as reserved:
        port = reserved.getsockname()[1]
        command = [conda_program("prometheus", "prometheus", "2.34.0"), "--log.level=warn"]
        command += ["--config.file=prometheus.yaml", f"--web.listen-address=127.0.0.1:{port}"]
        with subprocess.Popen(command, cwd=directory, stdin=subprocess.DEVNULL) as process:
            try:
                prometheus = Prometheus(port)
                wait_until(prometheus.is_ready, "Prometheus to start")
                yield prometheus
            finally:
                process.kill()
