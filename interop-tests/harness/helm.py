"""Runs Helm on the chart in `packaging/helm`."""

import fcntl
import json
import subprocess
from pathlib import Path

import yaml

from racing.install import CACHE, conda_package

from .broker import ROOT

CHART = ROOT / "packaging" / "helm"
RELEASE, NAMESPACE = "ferrymq", "messaging"

SINGLE = {
    "image": {"repository": "registry.example/ferrymq"},
    "users": {"secret": "ferrymq-users"},
    "tls": {"secret": "ferrymq-tls"},
}
GROUP = SINGLE | {"replicas": 3, "replication": {"secret": "ferrymq-replication"}}
MONITORED = {
    "monitoring": {
        "podMonitor": {
            "enabled": True,
            "loginSecret": "ferrymq-prometheus",
            "caSecret": "ferrymq-tls",
        },
        "alerts": {"enabled": True},
        "dashboard": {"enabled": True},
    }
}


def conda_program(name: str, package: str, version: str) -> Path:
    """Returns the path of a program. A lock keeps two test workers from installing it at once."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{package}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return conda_package(package, version) / "bin" / name


def helm(*arguments: str | Path, values: dict, launcher=()) -> subprocess.CompletedProcess:
    command = [*launcher, conda_program("helm", "kubernetes-helm", "4.2.0"), *arguments]
    command += [f"--namespace={NAMESPACE}", "--values=-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def render(values: dict, release: str = RELEASE) -> dict[tuple[str, str], dict]:
    """Returns the objects that the chart renders, by kind and name."""
    done = helm("template", release, CHART, values=values)
    assert done.returncode == 0, done.stderr
    objects = filter(None, yaml.safe_load_all(done.stdout))
    return {(found["kind"], found["metadata"]["name"]): found for found in objects}
