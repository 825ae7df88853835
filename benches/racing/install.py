"""Builds FerryMQ's programs, and installs other brokers into the user's cache on first use."""

import json
import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from zlib import crc32

from .process import run

BENCHES = Path(__file__).resolve().parent.parent
PEERS = BENCHES / "peers"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ferrymq-race"


@dataclass(frozen=True)
class Programs:
    """The `ferrymq` binary and the example programs that were built with it."""

    binary: Path
    given: bool
    """Whether the user named the binary. If so, examples beside it are used without a rebuild."""

    def beside(self, name: str) -> Path:
        """Returns the path at which Cargo puts an example that it builds with the binary."""
        return self.binary.parent / "examples" / name

    def example(self, name: str) -> Path:
        beside = self.beside(name)
        return beside if self.given and beside.exists() else cargo_build("example", name)


@cache
def cargo_build(kind: str, name: str) -> Path:
    """Builds a `bin` or an `example` in release mode, and returns its path."""
    command = ["cargo", "build", "--release", f"--{kind}", name]
    output = run(
        [*command, "--message-format=json-render-diagnostics"], BENCHES.parent, capture=True
    )
    built = (json.loads(line).get("executable") for line in output.splitlines())
    return Path(next(path for path in built if path))


def maven_jars(peer: str, version: str, among: Path = PEERS) -> Path:
    """Returns a directory with the jars that `<among>/<peer>/pom.xml` depends on."""
    pom = among / peer / "pom.xml"

    def fetch(directory: Path) -> None:
        maven = ["mvn", "--batch-mode", "--quiet", f"--file={pom}"]
        settings = [f"-Dpeer.version={version}", f"-DoutputDirectory={directory}"]
        run([*maven, "dependency:copy-dependencies", "-DincludeScope=runtime", *settings])

    return _cached(f"{peer}-{version}-{crc32(pom.read_bytes()):08x}", fetch)


def conda_package(name: str, version: str) -> Path:
    """Returns a conda prefix in which one package from conda-forge is installed."""

    def fetch(directory: Path) -> None:
        channel = ["--override-channels", "--channel", "conda-forge"]
        run(["micromamba", "create", "-yq", "-p", directory, *channel, f"{name}={version}"])

    return _cached(f"{name}-{version}", fetch)


def go_program(name: str, module: str, version: str) -> Path:
    """Returns the program that a Go module builds."""

    def fetch(directory: Path) -> None:
        run(["env", f"GOBIN={directory}", "go", "install", f"{module}@v{version}"])

    return _cached(f"{name}-{version}", fetch) / name


def python_package(name: str, version: str) -> Path:
    """Returns a directory from which one package and its dependencies can be imported."""

    def fetch(directory: Path) -> None:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        run([*pip, f"--target={directory}", f"{name}=={version}"])

    return _cached(f"{name}-{version}-{sys.implementation.cache_tag}", fetch)


def _cached(name: str, fetch: Callable[[Path], None]) -> Path:
    directory = CACHE / name
    complete = directory / ".complete"
    if not complete.exists():
        print(f"installing {name} into {CACHE}", file=sys.stderr)
        shutil.rmtree(directory, ignore_errors=True)
        CACHE.mkdir(parents=True, exist_ok=True)
        fetch(directory)
        complete.touch()
    return directory
