"""Starts real brokers from what the Helm chart renders."""

import json
import secrets
import shutil

import pytest

from harness.client import wait_until
from harness.client_config import EC_KEY, Certificate, openssl
from harness.helm import GROUP, MONITORED, RELEASE, SINGLE
from harness.pods import SERVICE_HOST, running_node
from harness.secured import ferrymq

PASSWORD = "a long password"
ONE_MESSAGE = '[[policy]]\nqueues = "small"\nmax_messages = 1\n'


@pytest.fixture
def authority(tmp_path):
    return Certificate(tmp_path, "authority", is_ca=True)


def tls_secret(authority: Certificate) -> dict:
    """Returns the keys that cert-manager would write for the name of the Service."""
    key = authority.path.with_name("service.key")
    key.write_bytes(openssl(EC_KEY))
    request = f"req -x509 -new -days 2 -subj /CN=service -addext subjectAltName=DNS:{SERVICE_HOST}"
    request += " -addext basicConstraints=critical,CA:FALSE"
    chain = openssl(request, "-key", key, "-CA", authority.path, "-CAkey", authority.key).decode()
    return {"tls.crt": chain, "tls.key": key.read_text(), "ca.crt": authority.path.read_text()}


def add_user(directory, name: str, *permissions: str) -> dict:
    """Adds a user as the manual does, and returns the keys of the users' Secret."""
    file = directory / "users.toml"
    command = "user", "add", name, *permissions, "--users", file
    status, printed = ferrymq(*command, stdin=f"{PASSWORD}\n".encode())
    assert status == 0, printed
    return {"users.toml": file.read_text()}


@pytest.fixture
def node(tmp_path, authority, monkeypatch):
    monkeypatch.setenv("FERRYMQ_PASSWORD", PASSWORD)
    add_user(tmp_path, "root", "--admin")
    known = {
        "ferrymq-users": add_user(tmp_path, "prometheus", "--monitor"),
        "ferrymq-tls": tls_secret(authority),
        "ferrymq-replication": {"replica.secret": secrets.token_hex(32) + "\n"},
        "ferrymq-prometheus": {"username": "prometheus", "password": PASSWORD},
    }
    with running_node(tmp_path, known) as node:
        yield node
    shutil.rmtree(tmp_path)


@pytest.fixture
def client(node, authority):
    """Runs a command that connects to a pod over TLS, under the name of the Service."""

    def client(pod, command, *arguments, user="root", authority=authority):
        is_amqp = command in ("send", "receive")
        url = f"--url=amqps://{SERVICE_HOST}" if is_amqp else f"--api=https://{SERVICE_HOST}:8161"
        login = [f"--user={user}"] if user else []
        return node.ferrymq(pod, command, *arguments, url, f"--ca={authority.path}", *login)

    return client


def output(done) -> str:
    assert done.returncode == 0, done.stderr
    return done.stdout


def scrape(node, pod) -> str:
    """Fetches a pod's metrics as the PodMonitor tells Prometheus to."""

    def value(reference: dict) -> str:
        return node.secrets[reference["name"]][reference["key"]]

    (endpoint,) = node.objects["PodMonitor", RELEASE]["spec"]["podMetricsEndpoints"]
    login = ":".join(value(endpoint["basicAuth"][part]) for part in ("username", "password"))
    tls = value(endpoint["tlsConfig"]["ca"]["secret"]), endpoint["tlsConfig"]["serverName"]
    status, page = pod.get(endpoint["port"], endpoint["path"], endpoint["scheme"], *tls, login)
    assert status == 200, page
    return page


def test_a_single_broker_needs_tls_and_a_login_and_keeps_its_messages(node, client):
    (pod,) = node.install(SINGLE | MONITORED | {"settings": ONE_MESSAGE})
    node.start(pod)
    assert pod.passes("startup")
    assert pod.passes("liveness")

    output(client(pod, "send", "small", "kept"))
    assert "full" in client(pod, "send", "small", "too many").stderr
    assert client(pod, "send", "orders", "anonymous", user=None).returncode != 0
    plain = node.ferrymq(pod, "send", f"--url=amqp://{SERVICE_HOST}", "--user=root", "orders", "x")
    assert "TLS" in plain.stderr
    assert 'ferrymq_queue_messages{queue="small"} 1\n' in scrape(node, pod)
    assert '"small"' in output(pod.execute("store", "export", "-"))

    pod.stop()
    node.start(pod)
    assert output(client(pod, "receive", "small")) == "kept\n"


def test_new_users_and_a_new_certificate_need_no_restart(node, client, tmp_path):
    (pod,) = node.install(SINGLE)
    node.start(pod)
    renewed = Certificate(tmp_path, "renewed", is_ca=True)
    node.secrets["ferrymq-tls"] = tls_secret(renewed)
    node.secrets["ferrymq-users"] = add_user(tmp_path, "shop", "--send", "orders")
    pod.update_volumes()
    wait_until(
        lambda: client(pod, "send", "orders", "x", user="shop", authority=renewed).returncode == 0,
        "the new user to log in under the new certificate",
    )


def test_an_administrator_needs_no_users_file_and_stays_when_one_is_added(node, client):
    node.secrets["ferrymq-admin"] = {"password": PASSWORD}
    (pod,) = node.install(SINGLE | {"users": {"adminSecret": "ferrymq-admin"}})
    node.start(pod)
    output(client(pod, "send", "orders", "kept", user="admin"))
    assert client(pod, "send", "orders", "refused").returncode != 0

    pod.stop()
    node.install(SINGLE | {"users": SINGLE["users"] | {"adminSecret": "ferrymq-admin"}})
    node.start(pod)
    output(client(pod, "queues", user="admin"))
    assert output(client(pod, "receive", "orders")) == "kept\n"


def test_a_client_certificate_is_a_login(node, client, authority):
    (pod,) = node.install(SINGLE | {"tls": SINGLE["tls"] | {"clientCaSecret": "ferrymq-tls"}})
    node.start(pod)
    root = authority.issue("root")
    output(client(pod, "send", f"--cert={root.path}", f"--key={root.key}", "a", "x", user=None))


def test_settings_can_be_added_and_removed_without_a_restart(node, client):
    def is_accepted() -> bool:
        return client(pod, "send", "small", "x").returncode == 0

    (pod,) = node.install(SINGLE)
    node.start(pod)
    node.install(SINGLE | {"settings": ONE_MESSAGE})
    pod.update_volumes()
    wait_until(lambda: not is_accepted(), "the policy to apply")
    node.install(SINGLE)
    pod.update_volumes()
    wait_until(is_accepted, "the policy to be lifted")


def test_plain_text_works_once_it_is_allowed(node):
    (pod,) = node.install(SINGLE | {"tls": {"allowPlaintext": True}})
    node.start(pod)
    for port in node.objects["Service", RELEASE]["spec"]["ports"][:-1]:
        url = f"--url=amqp://{SERVICE_HOST}:{pod.port(port['targetPort'])}"
        output(node.ferrymq(pod, "send", url, "--user=root", "orders", port["name"]))


def test_a_group_forms_and_survives_an_upgrade_and_a_lost_volume(node, client):
    pods = node.install(GROUP | MONITORED)
    # The first pods start before any name resolves, and must wait without failing.
    for pod in pods[:2]:
        pod.start()
    for pod in pods[:2]:
        pod.await_probe("startup")
        assert pod.passes("liveness")
        assert not pod.passes("readiness")
    node.start(pods[2])
    for pod in pods:
        pod.await_probe("readiness")
    assert sum('ferrymq_replica_role{role="leader"} 1' in scrape(node, pod) for pod in pods) == 1

    # An upgrade replaces each pod in turn, and each comes back at another address.
    for pod in reversed(pods):
        output(client(pod, "send", "orders", pod.name))
        pod.stop()
        node.start(pod)

    pods[1].stop()
    pods[1].lose_volume()
    node.start(pods[1])
    pods[0].stop()
    received = output(client(pods[1], "receive", "orders", "--count=3"))
    assert received.split() == [pod.name for pod in reversed(pods)]

    # The last pod leaves the Service, but is not restarted.
    pods[2].stop()
    wait_until(lambda: not pods[1].passes("readiness"), "a minority to stop being ready")
    assert pods[1].passes("liveness")


def test_a_single_broker_grows_to_five_replicas_and_shrinks_to_three(node, client):
    def address(pod) -> str:
        return f"{pod.name}.ferrymq-pods.messaging.svc.cluster.local:7000"

    (first,) = node.install(SINGLE)
    node.start(first)
    output(client(first, "send", "orders", "kept"))

    pods = node.install(GROUP)
    for pod in pods[1:]:
        pod.start()
    first.stop()
    node.start(first)
    for pod in pods:
        pod.await_probe("readiness")

    for pod in node.install(GROUP | {"replicas": 5})[3:]:
        pod.start()
        pod.await_probe("startup")
        output(client(first, "replicas", "add", address(pod)))
        pod.await_probe("readiness")

    def roles() -> list[str]:
        replicas = json.loads(output(client(pods[4], "replicas", "--json")))["items"]
        return sorted(replica["role"] for replica in replicas)

    wait_until(lambda: roles() == [*4 * ["follower"], "leader"], "five replicas with a vote")
    for pod in (pods[4], pods[3]):
        output(client(first, "replicas", "remove", address(pod)))
    node.install(GROUP)[2].stop()
    assert output(client(pods[1], "receive", "orders")) == "kept\n"
