"""The PostgreSQL suite: persistent rows, with each broker's journal in the same server."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from .. import speed
from ..rows import SPEED_UP
from ..speed.targets import times_peer
from .brokers import ArtemisOnJdbc, FerryMQOnPostgres
from .postgres import Postgres

__all__ = ["ROWS", "ArtemisOnJdbc", "FerryMQOnPostgres", "server"]

NAMES = ["persistent-stomp-stomp", "persistent-amqp-amqp", "persistent-single", "transactions"]
ROWS = [
    replace(row, target=times_peer(SPEED_UP), baseline=None)
    for row in speed.ROWS
    if row.name in NAMES
]

SETTINGS = "shared_buffers = 1GB\nmin_wal_size = 2GB\nmax_wal_size = 4GB\n"
"""The server's settings. It syncs every commit, as it does by default."""

FILL_LOG = "SELECT pg_create_restore_point('race'), pg_switch_wal() FROM generate_series(1, 128)"
"""Creates WAL files in advance, so that the server reuses them as a long-running one would."""


@contextmanager
def server(data: Path) -> Iterator[Postgres]:
    """Runs the PostgreSQL server that the brokers store their journals in."""
    data.mkdir(parents=True, exist_ok=True)
    if os.geteuid() == 0 and not all(
        directory.stat().st_mode & 0o001 for directory in (data, *data.parents)
    ):
        print(f"PostgreSQL cannot run as root or reach {data}, so uses /var/tmp", file=sys.stderr)
        data = Path("/var/tmp")
    with Postgres.running(data, SETTINGS) as postgres:
        postgres.sql(FILL_LOG)
        postgres.sql("CHECKPOINT")
        yield postgres
