"""The command line of the soak test."""

import argparse
import logging
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def build() -> Path:
    subprocess.run(["cargo", "build", "--release"], cwd=ROOT, check=True)
    return ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release" / "ferrymq"


def main() -> int:
    parser = argparse.ArgumentParser("soak", description="Soaks FerryMQ, and checks for leaks.")
    parser.add_argument("--minutes", type=float, default=20, help="of load, after the warm-up")
    parser.add_argument("--binary", type=Path, help="the broker, instead of a new release build")
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
    parser.add_argument("--cores", type=float, default=1 / 3, help="for clients and brokers in all")
    options = parser.parse_args()

    # stomp.py logs a warning when a socket is dropped during a read, which is frequent here.
    logging.getLogger("stomp.py").setLevel(logging.ERROR)
    # The harness reads this variable when it is imported.
    os.environ["FERRYMQ_BIN"] = str((options.binary or build()).resolve())
    from .runner import soak

    directory = Path(tempfile.mkdtemp(prefix="ferrymq-soak-"))
    print(f"seed {options.seed}; after a failure, the logs and data stay in {directory}")
    faults = soak(directory, 60 * options.minutes, options.seed, options.cores)
    print(*faults or ["passed"], sep="\n")
    if not faults:
        shutil.rmtree(directory)
    return int(bool(faults))


sys.exit(main())
