"""A broker with users or TLS, and raw socket helpers for the security tests."""

import os
import socket
import subprocess
from pathlib import Path

from .broker import BINARY, Broker
from .client import TIMEOUT_SECONDS
from .client_config import Certificate, ClientConfig


def ferrymq(*arguments: str | Path, stdin: bytes = b"") -> tuple[int, str]:
    """Runs a `ferrymq` command, and returns its exit status and all of its output."""
    done = subprocess.run(
        [BINARY, *arguments], input=stdin, capture_output=True, timeout=TIMEOUT_SECONDS, check=False
    )
    return done.returncode, (done.stdout + done.stderr).decode()


def tls_settings(certificate: Certificate, *more: str) -> str:
    return "\n".join(
        ["[tls]", f"certificate = '{certificate.path}'", f"key = '{certificate.key}'", *more]
    )


class SecuredBroker(Broker):
    """A broker whose users can change while it runs. On exit, its log must hold no password."""

    def __init__(self, directory: Path, *arguments, **options):
        self._passwords = []
        super().__init__(directory, *arguments, **options)

    def __exit__(self, *exception):
        super().__exit__(*exception)
        assert [password for password in self._passwords if password in self.log] == []

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def http_port(self) -> int:
        return int(self._http.rpartition(":")[2])

    @property
    def users_file(self) -> Path:
        return self.data / "users.toml"

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def user(self, *arguments: str, password: str = "") -> str:
        """Runs `ferrymq user`, which must succeed."""
        self._passwords += [password] if password else []
        data_dir = "--data-dir", self.data
        status, printed = ferrymq("user", *arguments, *data_dir, stdin=f"{password}\n".encode())
        assert status == 0, printed
        return printed

    def add(self, name: str, rights: str = "", password: str | None = None) -> ClientConfig:
        password = password or f"{name}'s secret"
        self.user("add", name, *rights.split(), password=password)
        return ClientConfig(name, password)


def frame(command: str, headers: dict | None = None, body: bytes = b"") -> bytes:
    """Encodes a STOMP frame without escaping its headers."""
    lines = [command, *(f"{name}:{value}" for name, value in (headers or {}).items())]
    return "\n".join(lines).encode() + b"\n\n" + body + b"\0"


def connect_frame(config: ClientConfig | None = None, **headers: str) -> bytes:
    login = {"login": config.user, "passcode": config.password} if config and config.user else {}
    return frame("CONNECT", {"accept-version": "1.2", **login, **headers})


def dial(port: int, source: str = "127.0.0.1") -> socket.socket:
    """Opens a TCP connection. The broker treats each loopback `source` as a separate host."""
    return socket.create_connection(("127.0.0.1", port), TIMEOUT_SECONDS, (source, 0))


def read_frame(stream: socket.socket) -> str:
    """Reads the next STOMP frame, whose body must contain no NUL."""
    text = b""
    while (byte := stream.recv(1)) not in (b"\0", b""):
        text += byte
    return text.decode().lstrip("\n")


def send_and_read(stream: socket.socket, request: bytes) -> str:
    stream.sendall(request)
    return read_frame(stream)


def log_in(port: int, config: ClientConfig | None = None, source: str = "127.0.0.1") -> str:
    """Sends a STOMP CONNECT on a new connection, and returns the broker's response."""
    with dial(port, source) as stream:
        return send_and_read(stream, connect_frame(config))


def read_to_end(stream: socket.socket) -> bytes:
    return b"".join(iter(lambda: stream.recv(65536), b""))
