"""Tests that a users file or a certificate whose read hangs does not stall the broker."""

import os
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

from harness.client import TIMEOUT_SECONDS
from harness.client_config import Certificate, ClientConfig
from harness.secured import (
    SecuredBroker,
    connect_frame,
    dial,
    frame,
    log_in,
    read_to_end,
    send_and_read,
    tls_settings,
)

HUNG = "the files do not answer"
SEND = frame("SEND", {"destination": "a", "persistent": "true", "receipt": "1"})


@contextmanager
def hanging(path: Path):
    """Replaces the file with a FIFO. On exit, the file is back and the pending read completes."""
    contents, spare = path.read_bytes(), path.with_name("spare")
    os.mkfifo(spare, 0o600)
    with spare.open("r+b", buffering=0) as fifo:
        spare.replace(path)
        yield
        spare.write_bytes(contents)
        spare.replace(path)
        fifo.write(contents)


def pending_reads(broker, path: Path) -> int:
    count = 0
    for descriptor in Path(f"/proc/{broker.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            count += descriptor.readlink() == path.resolve()
    return count


def http(broker):
    return closing(HTTPConnection("127.0.0.1", broker.http_port, timeout=TIMEOUT_SECONDS))


def status(connection: HTTPConnection, config: ClientConfig) -> int:
    login = b64encode(f"{config.user}:{config.password}".encode()).decode()
    connection.request("GET", "/api/queues", headers={"Authorization": f"Basic {login}"})
    response = connection.getresponse()
    response.read()
    return response.status


def test_sends_and_logins_are_answered_while_the_users_file_hangs(broker, root):
    ann = broker.add("ann", "--send a")
    with dial(broker.port) as early, http(broker) as api, ThreadPoolExecutor(20) as pool:
        assert send_and_read(early, connect_frame(ann)).startswith("CONNECTED")
        with hanging(broker.users_file):
            logins = [pool.submit(log_in, broker.port, ann) for _ in range(40)]
            assert send_and_read(early, SEND).startswith("RECEIPT")
            assert all(login.result().startswith("CONNECTED") for login in logins)
            broker.await_log(HUNG)
            assert send_and_read(early, SEND).startswith("RECEIPT")
            assert status(api, root) == 200
            assert "is wrong" in log_in(broker.port, ClientConfig("ann", "mistyped"))
            assert "a login is needed" in log_in(broker.port)
            assert pending_reads(broker, broker.users_file) == 1
        broker.await_log("the files answer again")
        assert log_in(broker.port, broker.add("bob")).startswith("CONNECTED")
        broker.user("remove", "ann")
        assert b"was removed" in read_to_end(early)


def test_handshakes_succeed_while_the_certificate_hangs(tmp_path, authority):
    certificate = Certificate(tmp_path, "hanging", authority)
    context = ClientConfig(authority=authority).tls_context()
    with SecuredBroker(tmp_path, tls_settings(certificate)) as broker, hanging(certificate.path):
        for _ in range(5):
            with context.wrap_socket(dial(broker.port), server_hostname="localhost") as stream:
                assert send_and_read(stream, connect_frame()).startswith("CONNECTED")
                assert send_and_read(stream, SEND).startswith("RECEIPT")
        broker.await_log(HUNG)
        assert pending_reads(broker, certificate.path) == 1


def test_the_broker_stops_while_the_users_file_hangs(broker, root):
    assert log_in(broker.port, root).startswith("CONNECTED")
    with hanging(broker.users_file):
        broker.await_log(HUNG)
        broker.stop()
    broker.start()
    assert log_in(broker.port, root).startswith("CONNECTED")


def test_a_change_applies_to_the_next_request_on_an_open_http_connection(broker, root):
    with http(broker) as api:
        assert status(api, root) == 200
        ann = broker.add("ann")
        assert status(api, ann) == 200
        with_ann = broker.users_file.read_text()
        broker.user("remove", "ann")
        assert status(api, ann) == 401
        assert status(api, root) == 200
        spare = broker.users_file.with_name("spare")
        spare.write_text(with_ann)
        spare.replace(broker.users_file)
        assert status(api, ann) == 200
