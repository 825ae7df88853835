"""The overload test: clients misbehave in seeded combinations on a broker with small limits.

A run checks that memory stays within its bound, that the disk keeps `disk_free`, that well-behaved
clients are still served, and that no confirmed message is lost. `test_overload.py` runs it
briefly. This command, in the repository's root, runs it for 20 minutes:

    PYTHONPATH=interop-tests .venv/bin/python -m overload --binary target/release/ferrymq

`--seconds` sets another duration, and `--seed` repeats the rounds of an earlier run. A seed fixes
what the clients and the operator do, but not how their actions interleave.
"""
