"""Linux namespaces that give a test its own mounts and, optionally, its own network."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class Namespace:
    def __init__(self, shell: subprocess.Popen, kinds: list[str]):
        self.pid = shell.pid
        self.root = Path(f"/proc/{shell.pid}/root")
        self.launcher = ["nsenter", f"--target={shell.pid}", "--user", *kinds]
        self.launcher += ["--preserve-credentials"]


@contextmanager
def namespace(set_up: str, *arguments: str | Path, network: bool = False) -> Iterator[Namespace]:
    """Creates the namespaces and runs the shell command `set_up` in them.

    They last as long as that shell, which exits when its standard input closes.
    """
    kinds = ["--mount", "--net"] if network else ["--mount"]
    script = f"{set_up} && echo ready && exec cat"
    command = ["unshare", "--map-root-user", *kinds, "sh", "-c", script, *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, **pipes) as shell:
        response = shell.stdout.readline()
        assert response == "ready\n", f"cannot set up a namespace: {response}"
        yield Namespace(shell, kinds)
