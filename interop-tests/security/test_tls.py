"""Tests of TLS: certificate formats, renewal, client certificates and plaintext rules."""

import socket
import ssl
import subprocess
import urllib.request
from contextlib import closing, contextmanager, suppress

import pytest
from websocket import create_connection

from harness.broker import Broker
from harness.client import TIMEOUT_SECONDS, Refused, wait_until
from harness.client_config import EC_KEY, Certificate, ClientConfig, openssl
from harness.sasl import AUTH, OK, OUTCOME, Sasl
from harness.secured import (
    SecuredBroker,
    connect_frame,
    dial,
    ferrymq,
    frame,
    log_in,
    read_to_end,
    send_and_read,
    tls_settings,
)

KEYS = {
    "PKCS#8 RSA": "genpkey -algorithm RSA",
    "PKCS#1 RSA": "genrsa -traditional 2048",
    "PKCS#8 EC": EC_KEY,
    "SEC1 EC with parameters": "ecparam -genkey -name secp384r1",
    "Ed25519": "genpkey -algorithm ed25519",
}


@pytest.fixture
def settings(request, certificate, authority):
    """Returns the TLS settings, with the test's `settings` mark added to the `[tls]` table."""
    more = request.node.get_closest_marker("settings", pytest.mark.settings("")).args[0]
    return tls_settings(certificate, more.format(authority=authority.path))


@contextmanager
def secure(port: int, context: ssl.SSLContext):
    with context.wrap_socket(dial(port), server_hostname="localhost") as stream:
        yield stream


def presented_certificate(broker, authority) -> bytes:
    """Connects over TLS, and returns the verified certificate that the broker presented."""
    with secure(broker.port, ClientConfig(authority=authority).tls_context()) as stream:
        assert send_and_read(stream, connect_frame()).startswith("CONNECTED")
        return stream.getpeercert(binary_form=True)


def version_1(certificate: Certificate) -> str:
    """Returns the certificate marked as X.509 version 1.

    Before OpenSSL 3.2, `openssl x509 -req` generates that version unless it is given an extension.
    """
    return ssl.DER_cert_to_PEM_cert(certificate.der().replace(b"\xa0\3\2\1\2", b"\xa0\3\2\1\0", 1))


def log_in_securely(broker, config: ClientConfig) -> str:
    with secure(broker.port, config.tls_context()) as stream:
        return send_and_read(stream, connect_frame(config))


@pytest.mark.parametrize("form", KEYS)
def test_each_form_of_key_works(tmp_path, authority, form):
    certificate = Certificate(tmp_path, "broker", authority, key=KEYS[form])
    with SecuredBroker(tmp_path, tls_settings(certificate)) as broker:
        assert presented_certificate(broker, authority) == certificate.der()


def test_one_file_may_hold_the_key_and_a_chain_as_windows_saves_them(tmp_path, authority):
    intermediate = Certificate(tmp_path, "intermediate", authority, is_ca=True)
    leaf = intermediate.issue("broker")
    parts = [leaf.key.read_bytes(), openssl("x509 -text -in", leaf.path)]
    parts += [intermediate.path.read_bytes()]
    joined = b"".join(b"\xef\xbb\xbf" + part.replace(b"\n", b"\r\n") for part in parts)
    (tmp_path / "all.pem").write_bytes(joined)
    with SecuredBroker(tmp_path, "tls.certificate = 'all.pem'") as broker:
        assert presented_certificate(broker, authority) == leaf.der()


def test_a_file_that_cannot_be_used_is_named_with_the_cause(tmp_path, authority, certificate):
    cert, key = certificate.path, certificate.key
    for wrong, content, cause in [
        ("key", openssl("pkey -aes256 -passout pass:abcd -in", key), "passphrase"),
        ("key", openssl("ec -aes256 -passout pass:abcd -in", key), "passphrase"),
        ("key", authority.key.read_bytes(), "not the key of the first certificate"),
        ("key", key.read_bytes()[:-40], "BEGIN PRIVATE KEY"),
        ("key", cert.read_bytes(), "BEGIN PRIVATE KEY"),
        ("cert", key.read_bytes(), "BEGIN CERTIFICATE"),
        ("cert", certificate.der(), "not PEM"),
        ("cert", version_1(certificate).encode(), "make it a version 3 certificate"),
        ("client-ca", b"", "BEGIN CERTIFICATE"),
    ]:
        (tmp_path / "wrong").write_bytes(content)
        files = {"cert": cert, "key": key, wrong: tmp_path / "wrong"}
        status, printed = ferrymq(
            "check", *(f"--tls-{option}={path}" for option, path in files.items())
        )
        assert (status, "wrong" in printed, cause in printed) == (1, True, True), printed
        assert key.read_text().splitlines()[1] not in printed


def test_renewing_a_certificate_through_symlinks_drops_no_connection(tmp_path, authority):
    old, new = (Certificate(tmp_path, name, authority) for name in ("old", "new"))

    def link(name, target):
        (tmp_path / "link").symlink_to(target)
        (tmp_path / "link").replace(tmp_path / name)

    link("fullchain.pem", old.path)
    link("privkey.pem", old.key)
    with (
        SecuredBroker(tmp_path, "[tls]\ncertificate='fullchain.pem'\nkey='privkey.pem'") as broker,
        secure(broker.port, ClientConfig(authority=authority).tls_context()) as early,
    ):
        send_and_read(early, connect_frame())
        link("fullchain.pem", new.path)
        assert presented_certificate(broker, authority) == old.der()
        broker.await_log("keeping the previous certificate")
        link("privkey.pem", new.key)
        assert presented_certificate(broker, authority) == new.der()
        assert send_and_read(early, b"SEND\ndestination:a\nreceipt:1\n\n\0").startswith("RECEIPT")


def test_the_metrics_say_when_the_certificate_expires(tmp_path, authority):
    own = Certificate(tmp_path, "own", authority)
    printed = subprocess.check_output(["openssl", "x509", "-noout", "-enddate", "-in", own.path])
    expiry = ssl.cert_time_to_seconds(printed.decode().strip().removeprefix("notAfter="))
    with Broker(tmp_path, f"[tls]\ncertificate='{own.path}'\nkey='{own.key}'") as broker:
        assert f"\nferrymq_certificate_expiry_time_seconds {expiry}\n" in broker.get("/metrics")


@pytest.mark.parametrize("close_notify", [False, True], ids=["cut off", "close_notify"])
def test_a_client_may_send_and_close_without_reading(
    broker, connect, authority, root, close_notify
):
    context, bodies = (
        ClientConfig(authority=authority).tls_context(),
        [str(number) for number in range(20)],
    )
    for body in bodies:
        with secure(broker.port, context) as stream:
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            stream.sendall(connect_frame(root) + frame("SEND", {"destination": "a"}, body.encode()))
            if close_notify:
                stream.setblocking(False)
                with suppress(OSError):
                    stream.unwrap()
    subscription = connect("stomp", config=root).subscribe("a")
    assert sorted(subscription.take().text for _ in bodies) == sorted(bodies)


def test_a_subscriber_that_stalls_loses_nothing(broker, stomp, authority):
    url = ClientConfig(authority=authority).websocket_url(broker.port)
    options = {"sslopt": {"ca_certs": authority.path}, "http_no_proxy": ["*"]}
    with closing(
        create_connection(url, TIMEOUT_SECONDS, skip_utf8_validation=True, **options)
    ) as client:
        client.send(
            connect_frame() + frame("SUBSCRIBE", {"destination": "a", "id": 0, "receipt": 0})
        )
        assert [client.recv()[:7] for _ in range(2)] == ["CONNECT", "RECEIPT"]
        # These bodies are larger than the socket buffers.
        bodies = [f"{number:<100000}" for number in range(120)]
        stomp.send_each("a", *bodies, persistent=False)
        client.ping()
        assert all(f"\n\n{body}\0".encode() in client.recv_data()[1] for body in bodies)


def test_tls_1_2_is_accepted(broker, authority):
    context = ClientConfig(authority=authority).tls_context()
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    with secure(broker.port, context) as stream:
        assert send_and_read(stream, connect_frame()).startswith("CONNECTED")


def test_the_http_port_takes_tls(broker, authority):
    handler = urllib.request.HTTPSHandler(context=ClientConfig(authority=authority).tls_context())
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), handler)
    with opener.open(
        f"https://127.0.0.1:{broker.http_port}/healthz", timeout=TIMEOUT_SECONDS
    ) as page:
        assert page.status == 200


def test_loopback_clients_may_connect_without_tls(broker):
    assert log_in(broker.port).startswith("CONNECTED")


@pytest.mark.settings("plaintext = 'never'")
def test_where_tls_is_needed_each_protocol_says_so(broker, connect, kind, authority, root):
    with pytest.raises(Refused, match="TLS is needed"):
        connect(kind, config=root)
    with dial(broker.http_port) as stream:
        stream.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert read_to_end(stream).endswith(b"TLS is needed\n")
    connect(kind, config=ClientConfig(root.user, root.password, authority)).send("a", "text")


@pytest.mark.settings("plaintext = 'never'")
def test_no_password_is_asked_for_in_the_clear_and_the_log_says_why(broker, root):
    with Sasl(broker.port) as sasl:
        assert sasl.offer == ["ANONYMOUS"]
    broker.await_log("TLS is needed")


def test_tls_to_a_broker_without_a_certificate_is_explained_in_the_log(tmp_path, authority):
    with SecuredBroker(tmp_path) as broker:
        with pytest.raises((ssl.SSLError, ConnectionError)):
            presented_certificate(broker, authority)
        broker.await_log("the broker has no certificate")


@pytest.mark.settings("client_ca = '{authority}'")
def test_a_client_certificate_is_a_login(broker, connect, kind, authority, root):
    broker.user("add", "ann", "--no-password", "--send", "a")
    config = ClientConfig(authority=authority, certificate=authority.issue("ann"))
    client = connect(kind, config=config)
    client.send("a", "text")
    with pytest.raises(Refused, match='"ann" has no send permission'):
        client.send("b", "no")
    assert (
        log_in_securely(broker, ClientConfig(root.user, root.password, authority))[:9]
        == "CONNECTED"
    )
    for act_as, code in (b"", OK), (b"ann", OK), (b"root", AUTH):
        with Sasl(broker.port, config) as sasl:
            assert sasl.offer[0] == "EXTERNAL"
            assert sasl.begin("EXTERNAL", act_as) == (OUTCOME, [code])
    assert "is wrong" in log_in_securely(
        broker, ClientConfig("root", "", authority, config.certificate)
    )
    broker.user("remove", "ann")
    assert '"ann" is no user' in log_in_securely(broker, config)


@pytest.mark.settings("client_ca = '{authority}'")
def test_a_certificate_from_another_authority_is_refused(broker, tmp_path, authority, root):
    impostor = Certificate(tmp_path, "authority", is_ca=True).issue("root")
    with pytest.raises((ssl.SSLError, ConnectionError)):
        log_in_securely(broker, ClientConfig(authority=authority, certificate=impostor))
    broker.await_log("TLS failed")


@pytest.mark.settings("client_ca = '{authority}'")
def test_the_log_says_what_is_wrong_with_an_old_client_certificate(broker, tmp_path, authority):
    old = Certificate(tmp_path, "ann", authority)
    old.path.write_text(version_1(old))
    with pytest.raises((ssl.SSLError, ConnectionError)):
        log_in_securely(broker, ClientConfig(authority=authority, certificate=old))
    broker.await_log("make it a version 3 certificate")


@pytest.mark.settings("client_ca = '{authority}'\nrequire_client_certificate = true")
def test_a_required_client_certificate_cannot_be_bypassed(broker, authority, root):
    with pytest.raises((ssl.SSLError, ConnectionError)):
        log_in_securely(broker, ClientConfig(root.user, root.password, authority))
    assert "TLS is needed" in log_in(broker.port, root)
    both = ClientConfig(root.user, root.password, authority, authority.issue("laptop"))
    assert log_in_securely(broker, both).startswith("CONNECTED")


@pytest.mark.settings("[limits]\nmemory = '41 MiB'")
def test_a_stalled_websocket_gets_whole_messages_back_from_disk(broker, authority):
    texts = ["first", "é" * (8 << 20), "last"]
    with secure(broker.port, ClientConfig(authority=authority).tls_context()) as stream:
        client = create_connection(f"ws://localhost:{broker.port}", socket=stream)
        client.send(connect_frame())
        assert client.recv().startswith("CONNECTED")
        for text in texts:
            client.send(frame("SEND", {"destination": "a", "receipt": "r"}, text.encode()))
            assert client.recv().startswith("RECEIPT")
        client.send(frame("SUBSCRIBE", {"destination": "a", "id": "0"}))
        wait_until(lambda: broker.count("delivered") >= 2, "the large delivery")
        wait_until(
            lambda: broker.count("memory-used") < 1 << 20, "the large delivery to leave memory"
        )
        client.ping("still there")
        bodies = [client.recv().partition("\n\n")[2].rstrip("\0\n") for _ in texts]
    assert bodies == texts
