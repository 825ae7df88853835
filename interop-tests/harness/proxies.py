"""Runs the real PgBouncer and HAProxy on loopback, in front of a test's servers."""

import os
import re
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from racing.database.postgres import PASSWORD, USER, Postgres

from .client import wait_until
from .client_config import Certificate
from .cluster import reserve_port


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def _running(command: list[str], files: dict[str, str]) -> Iterator[int]:
    """Runs a server with these configuration files, and yields the port that replaces `PORT`."""
    with TemporaryDirectory() as directory, reserve_port() as reserved:
        port = reserved.getsockname()[1]
        Path(directory).chmod(0o755)
        for name, text in files.items():
            Path(directory, name).write_text(re.sub(r"(?<=[: ])PORT\b", str(port), text))
        # PgBouncer refuses to run as root.
        user = "nobody" if os.geteuid() == 0 else None
        with subprocess.Popen(command, cwd=directory, user=user) as server:
            try:
                wait_until(lambda: _is_listening(port), f"{command[0]} to listen")
                yield port
            finally:
                server.kill()


def pgbouncer(postgres: Postgres, pool_mode: str):
    settings = [
        "[databases]",
        f"* = host=127.0.0.1 port={postgres.port} application_name=ferrymq",
        "[pgbouncer]",
        "listen_addr = 127.0.0.1",
        "listen_port = PORT",
        "unix_socket_dir =",
        "auth_type = scram-sha-256",
        "auth_file = users.txt",
        f"pool_mode = {pool_mode}",
    ]
    files = {"pgbouncer.ini": "\n".join(settings), "users.txt": f'"{USER}" "{PASSWORD}"\n'}
    return _running(["pgbouncer", "pgbouncer.ini"], files)


def haproxy(postgres: Postgres, idle_seconds: int):
    settings = f"""
        global
            maxconn 100
        listen postgres
            mode tcp
            bind 127.0.0.1:PORT
            timeout connect 10s
            timeout client {idle_seconds}s
            timeout server {idle_seconds}s
            server only 127.0.0.1:{postgres.port}\n"""
    return _running(["haproxy", "-db", "-f", "haproxy.cfg"], {"haproxy.cfg": settings})


def path_proxy(certificate: Certificate, **origins: str):
    """Runs HAProxy, which ends TLS and serves each HTTP origin under the path of its keyword."""
    settings = """
        global
            maxconn 100
        defaults
            mode http
            timeout connect 10s
            timeout client 30s
            timeout server 30s
        frontend all
            bind 127.0.0.1:PORT ssl crt server.pem
            use_backend %[path,field(2,/)]\n"""
    for prefix, origin in origins.items():
        settings += f"""
        backend {prefix}
            http-request replace-path /{prefix}(.*) \\1
            server only {origin.removeprefix("http://")}\n"""
    pem = certificate.path.read_text() + certificate.key.read_text()
    files = {"haproxy.cfg": settings, "server.pem": pem}
    return _running(["haproxy", "-db", "-f", "haproxy.cfg"], files)
