"""Real identity providers on loopback: OpenLDAP's slapd, and the OIDC issuer oidc-provider."""

import json
import os
import signal
import socket
import ssl
import subprocess
from base64 import b64encode
from collections.abc import Sequence
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPSConnection
from pathlib import Path
from urllib.parse import urlencode

from .broker import ROOT
from .client import TIMEOUT_SECONDS, wait_until
from .client_config import Certificate, ClientConfig

BASE = "dc=example,dc=org"
PEOPLE, GROUPS = f"ou=people,{BASE}", f"ou=groups,{BASE}"

# With `bind_anon_dn`, a bind with an empty password succeeds, as it does in Active Directory.
SLAPD_SETTINGS = """
include /etc/ldap/schema/core.schema
include /etc/ldap/schema/cosine.schema
include /etc/ldap/schema/inetorgperson.schema
modulepath /usr/lib/ldap
moduleload back_mdb
moduleload memberof
allow bind_anon_dn
TLSCertificateFile {certificate.path}
TLSCertificateKeyFile {certificate.key}
database mdb
suffix "{base}"
directory {directory}
dbnosync
overlay memberof
access to attrs=userPassword by anonymous auth
access to * by dn.exact="cn=broker,{base}" read by anonymous auth
"""


def basic(config: ClientConfig) -> str:
    return "Basic " + b64encode(f"{config.user}:{config.password}".encode()).decode()


def request(broker, authorization: str, path: str, method="GET", source="127.0.0.1"):
    """Makes an HTTP request with this `Authorization`, and returns the status and the body."""
    host = broker.origin.removeprefix("http://")
    with closing(HTTPConnection(host, timeout=TIMEOUT_SECONDS, source_address=(source, 0))) as http:
        http.request(method, path, headers={"Authorization": authorization})
        response = http.getresponse()
        return response.status, response.read().decode()


def save_users(broker, text: str):
    """Replaces the broker's users file in one step, and waits until the broker has read it."""
    reads = broker.log.count("read the users")
    draft = broker.users_file.with_suffix(".draft")
    draft.touch(0o600)
    draft.write_bytes(text.encode())
    draft.replace(broker.users_file)
    wait_until(lambda: broker.log.count("read the users") > reads, "the reload")


class Provider:
    """A server that can be frozen, and stopped and started again on the same port."""

    _process: subprocess.Popen

    def __init__(self):
        # A socket that is bound and does not listen keeps the port while the server is down.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self.port = self._reservation.getsockname()[1]

    @contextmanager
    def frozen(self):
        """Lets the server's connections open, and leaves them unanswered."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def stop(self):
        with self._process:
            self._process.kill()

    def close(self):
        self.stop()
        self._reservation.close()


class Issuer(Provider):
    def __init__(
        self,
        directory: Path,
        certificate: Certificate,
        authority: Certificate,
        redirect_uris: Sequence[str] = (),
    ):
        super().__init__()
        self._environment = os.environ | {"REDIRECT_URIS": " ".join(redirect_uris)}
        self.url = f"https://127.0.0.1:{self.port}"
        self._arguments = [str(self.port), certificate.path, certificate.key, directory]
        self._tls = ssl.create_default_context(cafile=authority.path)
        self.start("first")

    def start(self, *generations: str):
        """Starts the issuer with these generations of keys."""
        command = ["node", ROOT / "interop-tests/js/issuer.js", *self._arguments, *generations]
        self._process = subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, env=self._environment
        )
        assert "ready\n" in self._process.stdout, "the issuer did not start"

    def token(self, alg="RS256", **claims) -> str:
        """Returns an access token of the client `shop`, by default with the role `buyers`."""
        form = {"grant_type": "client_credentials", "alg": alg}
        form["claims"] = json.dumps({"roles": ["buyers"]} | claims)
        headers = {"Authorization": basic(ClientConfig("shop", "secret"))}
        headers["Content-Type"] = "application/x-www-form-urlencoded"
        https = HTTPSConnection("127.0.0.1", self.port, timeout=TIMEOUT_SECONDS, context=self._tls)
        with closing(https):
            https.request("POST", "/token", urlencode(form), headers)
            answer = json.load(https.getresponse())
        assert "access_token" in answer, answer
        return answer["access_token"]


class Directory(Provider):
    """A directory that only `cn=broker` can read. Each password is the name and ` in LDAP`."""

    def __init__(self, directory: Path, certificate: Certificate, people: dict[str, list[str]]):
        """Starts slapd with these people, each of whom has a list of groups."""
        super().__init__()
        self.url = f"ldaps://127.0.0.1:{self.port}"
        self._settings = directory / "slapd.conf"
        self._settings.write_text(
            SLAPD_SETTINGS.format(certificate=certificate, base=BASE, directory=directory)
        )
        load = ["/usr/sbin/slapadd", "-q", "-f", self._settings]
        subprocess.run(load, input=ldif(people), text=True, check=True)
        self.start()

    def start(self):
        command = ["/usr/sbin/slapd", "-d", "0", "-f", self._settings, "-h", self.url]
        self._process = subprocess.Popen(command)
        wait_until(self._is_listening, "slapd")

    def _is_listening(self) -> bool:
        assert self._process.poll() is None, "slapd did not start"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


def ldif(people: dict[str, list[str]]) -> str:
    entries = [
        [f"dn: {BASE}", "objectClass: domain"],
        [f"dn: {PEOPLE}", "objectClass: organizationalUnit"],
        [f"dn: {GROUPS}", "objectClass: organizationalUnit"],
        [f"dn: cn=broker,{BASE}", "objectClass: person", "sn: -", "userPassword: broker in LDAP"],
    ]
    for name, groups in people.items():
        entry = [f"dn: uid={name},{PEOPLE}", "objectClass: inetOrgPerson", "cn: -", "sn: Smith"]
        entry += [f"userPassword: {name} in LDAP", f"mail: {name}@example.org"]
        entries.append(entry + [f"memberOf: cn={group},{GROUPS}" for group in groups])
    for group in {group for groups in people.values() for group in groups}:
        members = [f"member: uid={name},{PEOPLE}" for name in people if group in people[name]]
        entries.append([f"dn: cn={group},{GROUPS}", "objectClass: groupOfNames", *members])
    return "".join("\n".join(entry) + "\n\n" for entry in entries)
