"""A client for AMQP's SASL layer on a raw socket, with SCRAM as RFC 5802 defines it."""

import hashlib
import hmac
import struct
from base64 import b64decode, b64encode

from proton import Data, symbol

from .amqp_client import copy_binaries, section
from .client_config import ANONYMOUS
from .secured import dial

HEADER = b"AMQP\3\1\0\0"
INIT, CHALLENGE, RESPONSE, OUTCOME = range(0x41, 0x45)
OK, AUTH = 0, 1


def sign(key: bytes, text: bytes) -> bytes:
    return hmac.digest(key, text, "sha256")


def scram_keys(password: str, salt: bytes, iterations: int) -> tuple[bytes, bytes, bytes]:
    """Derives SCRAM's ClientKey, StoredKey and ServerKey from a password."""
    salted = hashlib.pbkdf2_hmac("sha256", password.encode(), salt, iterations)
    client_key = sign(salted, b"Client Key")
    return client_key, hashlib.sha256(client_key).digest(), sign(salted, b"Server Key")


class Sasl:
    """One SASL exchange on a new connection."""

    def __init__(self, port: int, config=ANONYMOUS):
        self.socket = dial(port)
        if context := config.tls_context():
            self.socket = context.wrap_socket(self.socket, server_hostname="localhost")
        self._input = self.socket.makefile("rb")
        self.socket.sendall(HEADER)
        assert self._input.read(8) == HEADER
        [offer] = self._read()[1]
        self.offer = list(getattr(offer, "elements", [offer]))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._input.close()
        self.socket.close()

    def begin(self, mechanism: str, response: bytes | None) -> tuple[int, list]:
        return self._request(INIT, [symbol(mechanism), response])

    def respond(self, response: bytes) -> tuple[int, list]:
        return self._request(RESPONSE, [response])

    def scram(self, user: str, password: str) -> tuple[dict, int]:
        """Runs SCRAM, and returns the challenge and the outcome code.

        If the login succeeds, the server's signature must be valid.
        """
        first = f"n={user},r=our-nonce".encode()
        kind, [challenge] = self.begin("SCRAM-SHA-256", b"n,," + first)
        assert kind == CHALLENGE
        given = dict(part.split("=", 1) for part in challenge.decode().split(","))
        client_key, stored, server = scram_keys(password, b64decode(given["s"]), int(given["i"]))
        last = f"c=biws,r={given['r']}".encode()
        transcript = b",".join([first, challenge, last])
        proof = bytes(a ^ b for a, b in zip(client_key, sign(stored, transcript), strict=True))
        kind, [code, *more] = self.respond(last + b",p=" + b64encode(proof))
        assert kind == OUTCOME
        assert more == ([b"v=" + b64encode(sign(server, transcript))] if code == OK else [])
        return given, code

    def _request(self, kind: int, fields: list) -> tuple[int, list]:
        body = section(kind, fields)
        self.socket.sendall(struct.pack(">IBBH", 8 + len(body), 2, 1, 0) + body)
        return self._read()

    def _read(self) -> tuple[int, list]:
        [size] = struct.unpack(">I4x", self._input.read(8))
        data = Data()
        data.decode(self._input.read(size - 8))
        data.rewind()
        data.next()
        described = data.get_object()
        return described.descriptor, copy_binaries(described.value)
