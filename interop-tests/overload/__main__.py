"""The command line of the overload test."""

import argparse
import os
import random
import shutil
import signal
import sys
import tempfile
from pathlib import Path


def main() -> int:
    parser = argparse.ArgumentParser("overload", description="Overloads FerryMQ, and checks it.")
    parser.add_argument("--binary", type=Path, required=True, help="the broker to test")
    parser.add_argument("--seconds", type=float, default=20 * 60, help="of load, in all rounds")
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
    options = parser.parse_args()

    # SIGTERM must unwind the stack as Ctrl-C does, or a frozen broker would be left behind.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.stdout.reconfigure(line_buffering=True)
    # The harness reads this variable when it is imported.
    os.environ["FERRYMQ_BIN"] = str(options.binary.resolve())
    from .runner import overload

    directory = Path(tempfile.mkdtemp(prefix="ferrymq-overload-"))
    print(f"seed {options.seed}; after a failure, the logs stay in {directory}")
    overload(directory, options.seed, options.seconds)
    shutil.rmtree(directory)
    print("passed")
    return 0


sys.exit(main())
