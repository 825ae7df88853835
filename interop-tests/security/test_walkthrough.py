"""Runs the set-up steps of docs/security.md on loopback."""

import os
import re
import subprocess
import textwrap

from harness.broker import BINARY, ROOT
from harness.client import TIMEOUT_SECONDS
from harness.client_config import Certificate


def test_the_documented_steps_produce_a_secured_broker(tmp_path):
    steps = (ROOT / "docs" / "security.md").read_text().split("\n## ")[1]
    steps = re.sub(r"0\.0\.0\.0:\d+", "127.0.0.1:0", steps).replace("mq.example", "localhost")
    blocks = re.findall(r"```\w+\n(.*?) *```", steps, re.DOTALL)
    users, certificate, settings, serve, trial = map(textwrap.dedent, blocks)
    path = f"{BINARY.parent}{os.pathsep}{os.environ['PATH']}"
    process_options = {
        "cwd": tmp_path,
        "env": {"PATH": path, "FERRYMQ_PASSWORD": "secret"},
        "text": True,
    }

    def run(script: str):
        options = {"input": "secret\n", "capture_output": True, "timeout": TIMEOUT_SECONDS}
        return subprocess.run(["bash", "-ec", script], check=False, **process_options, **options)

    for command in *users.splitlines(), certificate:
        assert (done := run(command)).returncode == 0, done.stderr
    (tmp_path / "ferrymq.toml").write_text(settings)
    with subprocess.Popen(serve.split(), stdout=subprocess.PIPE, **process_options) as broker:
        try:
            port = broker.stdout.readline().rpartition(":")[2].strip()
            trial = trial.replace(":5671", f":{port}")
            assert (done := run(trial)).stdout.endswith("hello\n"), done.stderr

            Certificate(tmp_path, "localhost", is_ca=True)
            for right, wrong, cause in [
                ("orders.new", "payments", "no send permission"),
                ("--user shop", "--user nobody", "login"),
                ("cert.pem", "localhost.pem", "certificate"),
                ("localhost", "127.0.0.1", "certificate"),
            ]:
                done = run(trial.replace(right, wrong))
                assert (done.returncode != 0, cause in done.stderr) == (True, True), done.stderr
        finally:
            broker.terminate()
