"""Tests that no response of a directory can stop the broker or admit a user."""

import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from harness.client import TIMEOUT_SECONDS
from harness.client_config import ClientConfig
from harness.providers import save_users
from harness.secured import log_in

SEQUENCE, SET, INTEGER, STRING, ENUMERATED = 0x30, 0x31, 0x02, 0x04, 0x0A
BIND_RESPONSE, SEARCH_ENTRY, SEARCH_DONE, EXTENDED_RESPONSE = 0x61, 0x64, 0x65, 0x78


def ber(tag: int, *parts: bytes) -> bytes:
    """Encodes a value with a length of four bytes, as Active Directory does."""
    content = b"".join(parts)
    return bytes([tag, 0x84]) + len(content).to_bytes(4) + content


def message(number: int, *parts: bytes) -> bytes:
    return ber(SEQUENCE, ber(INTEGER, bytes([number])), *parts)


def result(tag: int, code: int = 0, diagnostic: bytes = b"") -> bytes:
    return ber(tag, ber(ENUMERATED, bytes([code])), ber(STRING), ber(STRING, diagnostic))


def attribute(name: bytes, value: bytes) -> bytes:
    return ber(SEQUENCE, ber(STRING, name), ber(SET, ber(STRING, value)))


def nested(tag: int, depth: int) -> bytes:
    sizes = range(6 * (depth - 1), -1, -6)
    return b"".join(bytes([tag, 0x84]) + size.to_bytes(4) for size in sizes)


ATTRIBUTES = ber(SEQUENCE, attribute(b"uid", b"ann"), attribute(b"memberOf", b"cn=ops"))
FOUND = message(1, ber(SEARCH_ENTRY, ber(STRING, b"uid=ann"), ATTRIBUTES))
FOUND += message(1, result(SEARCH_DONE))
REFERENCE = message(1, ber(0x73, ber(STRING, b"x" * 100_000)))
NOT_LDAP, TOO_LARGE = "it is not an LDAP response", "larger than 2 MiB"

# The broker searches and then binds. Each case has the responses, and the cause that is logged.
CASES = [
    (b"HTTP/1.1 400 Bad Request\r\n\r\n", "not a sequence with a definite length"),
    (b"\x30\x80\x00\x00", "not a sequence with a definite length"),
    (ber(SEQUENCE), NOT_LDAP),
    (message(1), NOT_LDAP),
    (ber(SEQUENCE, ber(STRING, b"1"), result(SEARCH_DONE)), NOT_LDAP),
    (message(1, ber(SEARCH_DONE)), NOT_LDAP),
    (message(1, ber(SEARCH_ENTRY, ber(INTEGER, b"\1"))), NOT_LDAP),
    (message(1, result(SEARCH_DONE, diagnostic=b"\xff")), NOT_LDAP),
    (message(1, result(SEARCH_DONE), ber(0xA0, ber(INTEGER, b"\1"))), NOT_LDAP),
    (message(1, nested(SEQUENCE, 100_000)), NOT_LDAP),
    (message(1, ber(SEARCH_ENTRY, nested(STRING | 0x20, 100_000))), NOT_LDAP),
    (message(1, result(BIND_RESPONSE)), "not the response to a search"),
    (message(7, result(SEARCH_DONE)), "the message id of another request"),
    (message(0, result(EXTENDED_RESPONSE, 52, b"going\ndown")), "the result is unavailable"),
    (b"\x30\x88" + b"\xff" * 8, TOO_LARGE),
    (REFERENCE * 30, TOO_LARGE),
    (FOUND + message(2, ber(BIND_RESPONSE)), NOT_LDAP),
    (FOUND + message(2, ber(BIND_RESPONSE, ber(ENUMERATED), ber(STRING), ber(STRING))), NOT_LDAP),
    (FOUND + message(2, result(SEARCH_DONE)), "not the response to a bind"),
    (FOUND + message(1, result(BIND_RESPONSE)), "the message id of another request"),
]


@pytest.fixture
def log_in_against(broker, certificate, authority):
    """Logs in while a mock directory sends the given bytes, and returns the broker's answer."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate.path, certificate.key)
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        listener.settimeout(TIMEOUT_SECONDS)
        users = f"""
            roles.operator.admin = true
            [ldap]
            url = 'ldaps://127.0.0.1:{listener.getsockname()[1]}'
            ca = '{authority.path}'
            user_base = 'dc=org'
            timeout = '9s'
            roles.'cn=ops' = ['operator']
        """
        save_users(broker, users)

        def log_in_against(responses: bytes, name: str) -> str:
            answer = pool.submit(log_in, broker.port, ClientConfig(name, "a password"))
            with tls.wrap_socket(listener.accept()[0], server_side=True) as stream:
                # The broker may hang up before it has read everything.
                with suppress(OSError):
                    stream.sendall(responses)
                return answer.result()

        yield log_in_against


def test_a_malformed_response_refuses_one_login_and_the_log_says_why(broker, log_in_against):
    for number, (responses, cause) in enumerate(CASES):
        earlier = len(broker.log)
        # Each login has its own name, so that the delays do not grow.
        answer = log_in_against(responses, f"user-{number}")
        assert "the LDAP directory is unavailable" in answer, number
        broker.await_log(f"(?s)^.{{{earlier}}}.*{cause}")
    assert "\ndown" not in broker.log
    answer = log_in_against(FOUND + message(2, result(BIND_RESPONSE)), "ann")
    assert answer.startswith("CONNECTED")
