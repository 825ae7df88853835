"""Installs the Helm chart into a real Kubernetes API server, which has no nodes to run its pods."""

import json
import secrets
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest

from harness.client import wait_until
from harness.client_config import Certificate
from harness.helm import CHART, GROUP, NAMESPACE, SINGLE, conda_program, helm
from harness.namespace import namespace

KUBERNETES = "kubernetes-server", "1.34.3"
SERVER = "https://127.0.0.1:6443"

# Prints the response to one request.
REQUEST = """
import ssl, sys, urllib.request as web
method, url, token, authority, body = sys.argv[1:]
headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
tls = web.HTTPSHandler(context=ssl.create_default_context(cafile=authority))
opener = web.build_opener(web.ProxyHandler({}), tls)
request = web.Request(url, body.encode() or None, headers, method=method)
print(opener.open(request, timeout=10).read().decode())
"""


class ControlPlane:
    """etcd, the API server and the controller of StatefulSets, in a network namespace."""

    def __init__(self, directory, stack: ExitStack):
        self._directory, self._stack, self._token = directory, stack, secrets.token_hex(16)
        self._launcher = stack.enter_context(namespace("ip link set lo up", network=True)).launcher
        authority = Certificate(directory, "authority", is_ca=True)
        certificate = authority.issue("server")
        self._authority, self._config = authority.path, directory / "kubeconfig"
        (directory / "tokens").write_text(f"{self._token},test,test,system:masters\n")
        cluster = {"server": SERVER, "certificate-authority": str(self._authority)}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self._config.write_text(json.dumps(config))
        self._start(conda_program("etcd", "etcd", "3.4.16"))
        self._start(
            conda_program("kube-apiserver", *KUBERNETES),
            "--etcd-servers=http://127.0.0.1:2379",
            f"--tls-cert-file={certificate.path}",
            f"--tls-private-key-file={certificate.key}",
            "--advertise-address=10.0.0.1",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--token-auth-file=tokens",
            "--service-account-issuer=test",
            f"--service-account-key-file={certificate.path}",
            f"--service-account-signing-key-file={certificate.key}",
        )
        wait_until(lambda: self._request("GET", "/readyz").returncode == 0, "the API server", 60)
        self._start(
            conda_program("kube-controller-manager", *KUBERNETES),
            f"--kubeconfig={self._config}",
            "--controllers=statefulset,serviceaccount",
            "--leader-elect=false",
            "--secure-port=0",
        )

    def _start(self, *command):
        # nsenter changes to the root directory when it enters a mount namespace.
        launcher = [*self._launcher, f"--wd={self._directory}"]
        process = subprocess.Popen([*launcher, *command], stdin=subprocess.DEVNULL)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)

    def _request(self, method: str, path: str, body: str = "") -> subprocess.CompletedProcess:
        command = [*self._launcher, sys.executable, "-IS", "-c", REQUEST, method, SERVER + path]
        command += [self._token, self._authority, body]
        return subprocess.run(command, capture_output=True, text=True)

    def call(self, method: str, path: str, body: dict | None = None) -> dict:
        done = self._request(method, path, json.dumps(body) if body else "")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def objects(self, resource: str) -> dict[str, dict]:
        items = self.call("GET", f"/api/v1/namespaces/{NAMESPACE}/{resource}")["items"]
        return {item["metadata"]["name"]: item for item in items}

    def install(self, release: str, values: dict):
        command = "upgrade", "--install", release, CHART, f"--kubeconfig={self._config}"
        done = helm(*command, values=values, launcher=self._launcher)
        assert done.returncode == 0, done.stderr
        assert "Warning" not in done.stderr


@pytest.fixture
def kubernetes(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECACHEDIR", str(tmp_path / "cache"))
    monkeypatch.setenv("ETCD_UNSUPPORTED_ARCH", "arm64")
    with ExitStack() as stack:
        yield ControlPlane(tmp_path, stack)
    shutil.rmtree(tmp_path)


def test_kubernetes_accepts_the_chart_and_creates_all_pods_at_once(kubernetes):
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    kubernetes.call(
        "POST", "/api/v1/namespaces", {"metadata": {"name": NAMESPACE, "labels": labels}}
    )
    options = {
        "image": SINGLE["image"] | {"pullSecrets": ["registry"]},
        "tls": {"secret": "tls", "clientCaSecret": "clients"},
        "service": {"type": "LoadBalancer", "annotations": {"example.com/internal": "true"}},
        "persistence": {"storageClass": "fast"},
        "tolerations": [{"key": "brokers", "operator": "Exists"}],
        "extraEnv": [{"name": "FERRYMQ_LIMITS_MEMORY", "value": "128 MiB"}],
        "extraVolumes": [{"name": "bridge", "secret": {"secretName": "bridge"}}],
        "extraVolumeMounts": [{"name": "bridge", "mountPath": "/etc/ferrymq/bridge"}],
        "monitoring": {"dashboard": {"enabled": True}},
    }
    kubernetes.install("group", GROUP | options)
    kubernetes.install("single", SINGLE)

    # No pod ever becomes ready here, so a controller that waited for one would stop at the first.
    pods = {"single-ferrymq-0", *(f"group-ferrymq-{number}" for number in range(3))}
    wait_until(lambda: kubernetes.objects("pods").keys() == pods, "the pods to be created")
    assert kubernetes.objects("persistentvolumeclaims").keys() == {f"data-{pod}" for pod in pods}

    # The server refuses an upgrade that changes an immutable field.
    kubernetes.install("single", GROUP | {"settings": 'topics = ["prices"]'})
    wait_until(lambda: "single-ferrymq-2" in kubernetes.objects("pods"), "the group to grow")

    # As the manual says, the single broker becomes a replica only when its pod is deleted.
    def is_replica() -> bool:
        pod = kubernetes.objects("pods").get("single-ferrymq-0")
        return bool(pod) and "--replicas=" in " ".join(pod["spec"]["containers"][0]["args"])

    assert not is_replica()
    kubernetes.call("DELETE", f"/api/v1/namespaces/{NAMESPACE}/pods/single-ferrymq-0")
    wait_until(is_replica, "the pod to return as a replica")
