"""Runs the pods of a rendered chart as real brokers, in place of a kubelet and a cluster's DNS.

Each pod has its own network namespace and address, and a read-only root that holds only the system
libraries, the binary and the pod's volumes. Its arguments, environment, mounts and probes come from
the StatefulSet, and the image's environment comes from the Dockerfile.
"""

import itertools
import json
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .broker import BINARY, ROOT
from .client import TIMEOUT_SECONDS, wait_until
from .helm import NAMESPACE, RELEASE, render
from .namespace import namespace
from .network import ip

IMAGE_ENVIRONMENT = dict(re.findall(r"(FERRYMQ_\w+)=([/\d]\S*)", (ROOT / "Dockerfile").read_text()))
SERVICE_HOST = f"{RELEASE}.{NAMESPACE}.svc"

# Prints the status and the body of a page. Without an authority it verifies nothing, as a kubelet.
FETCH = """
import base64, http.client, json, ssl, sys
host, port, path, tls, authority, server_name, login = json.loads(sys.argv[1])
page = http.client.HTTPConnection(host, port, timeout=2)
page.connect()
if tls:
    new_context = ssl.create_default_context if authority else ssl._create_unverified_context
    context = new_context(cadata=authority)
    page.sock = context.wrap_socket(page.sock, server_hostname=server_name)
headers = {"Authorization": "Basic " + base64.b64encode(login.encode()).decode()} if login else {}
page.request("GET", path, headers=headers)
response = page.getresponse()
print(json.dumps([response.status, response.read().decode()]))
"""


def project(directory: Path, files: dict[str, str], mode: int):
    """Writes or updates a ConfigMap's or Secret's volume by swapping a link, as a kubelet does."""
    version = directory / f"..{len(list(directory.iterdir()))}"
    version.mkdir()
    for name, text in files.items():
        (version / name).write_text(text)
        (version / name).chmod(mode)
    (directory / "..new").symlink_to(version.name)
    (directory / "..new").replace(directory / "..data")
    for name in files:
        if not (directory / name).is_symlink():
            (directory / name).symlink_to(f"..data/{name}")


class Pod:
    """One pod of the StatefulSet. It keeps its volume, and gets a new address at each start."""

    def __init__(self, node: "Node", name: str):
        self.name, self.address, self.process = name, None, None
        self._node, self._directory = node, node.directory / name
        self._directory.mkdir()
        self._log = self._directory / "log"
        self._log.touch()

    @property
    def log(self) -> str:
        return self._log.read_text()

    def start(self):
        self._spec = self._node.stateful_set["spec"]["template"]["spec"]
        (self._container,) = self._spec["containers"]
        self.address, network = self._node.create_network()
        self.update_volumes()
        environment = IMAGE_ENVIRONMENT | dict(map(self._variable, self._container["env"]))
        self._environment = ["env", "-i", *map("=".join, environment.items())]
        arguments = [
            re.sub(r"\$\((\w+)\)", lambda name: environment[name[1]], argument)
            for argument in self._container["args"]
        ]
        command = [*self._node.launcher, "nsenter", f"--net={network}", "unshare", "--mount"]
        command += ["sh", "-ec", self._root_script(), "sh", *arguments]
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def _variable(self, variable: dict) -> tuple[str, str]:
        if "value" in variable:
            return variable["name"], variable["value"]
        assert variable["valueFrom"] == {"fieldRef": {"fieldPath": "metadata.name"}}
        return variable["name"], self.name

    def _volume(self, name: str) -> Path:
        (self._directory / name).mkdir(exist_ok=True)
        return self._directory / name

    def update_volumes(self):
        for claim in self._node.stateful_set["spec"]["volumeClaimTemplates"]:
            (self._volume(claim["metadata"]["name"]) / "lost+found").mkdir(exist_ok=True)
        for volume in self._spec["volumes"]:
            if source := volume.get("configMap"):
                files = self._node.objects["ConfigMap", source["name"]]["data"]
            else:
                source = volume["secret"]
                files = self._node.secrets[source["secretName"]]
            if "items" in source:
                files = {item["path"]: files[item["key"]] for item in source["items"]}
            project(self._volume(volume["name"]), files, source.get("defaultMode", 0o644))

    def _root_script(self) -> str:
        """Returns a script that builds the container's root, and runs the broker in it."""
        lines = []

        def run(*words):
            lines.append(shlex.join(map(str, words)))

        root = self._volume("root")
        run("mount", "-t", "tmpfs", "root", root)
        system = [
            path for path in ("/lib", "/lib64", "/proc", "/sys", "/dev") if Path(path).exists()
        ]
        mounts = [(Path(path), path, "--rbind") for path in system]
        mounts += [(BINARY, "/ferrymq", "--bind"), (self._node.hosts, "/etc/hosts", "--bind")]
        mounts += [(Path(path), path, "--rbind") for path in Path("/usr").glob("lib*")]
        for mount in self._container["volumeMounts"]:
            how = "-obind,ro" if mount.get("readOnly") else "--bind"
            mounts.append((self._volume(mount["name"]), mount["mountPath"], how))
        for source, path, how in mounts:
            target = root / Path(path).relative_to("/")
            if source.is_dir():
                run("mkdir", "-p", target)
            else:
                run("install", "-D", "/dev/null", target)
            run("mount", how, source, target)
        lines.append(f"echo 'hosts: files' > {shlex.quote(str(root))}/etc/nsswitch.conf")
        assert self._container["securityContext"]["readOnlyRootFilesystem"]
        run("mount", "-o", "remount,bind,ro", root)
        run("exec", *self._environment, shutil.which("unshare"), f"--root={root}", "/ferrymq")
        return "\n".join(lines) + ' "$@"'

    def execute(self, *arguments: str) -> subprocess.CompletedProcess:
        """Runs a `ferrymq` command in the container, as `kubectl exec` does."""
        enter = [shutil.which("nsenter"), f"--target={self.process.pid}", "--net", "--root", "--wd"]
        return self._node.run(*self._environment, *enter, "/ferrymq", *arguments)

    def port(self, name: str) -> int:
        ports = self._container["ports"]
        return next(port["containerPort"] for port in ports if port["name"] == name)

    def get(self, port: str, path: str, scheme: str, authority=None, server_name=None, login=None):
        """Returns the status and body of a page. The status is 0 if there is no response."""
        assert self.process.poll() is None, f"{self.name} has exited"
        request = [self.address, self.port(port), path, scheme.lower() == "https"]
        request = json.dumps([*request, authority, server_name, login])
        done = self._node.run(sys.executable, "-IS", "-c", FETCH, request)
        return json.loads(done.stdout) if done.returncode == 0 else (0, done.stderr)

    def passes(self, probe: str) -> bool:
        return self.get(**self._container[f"{probe}Probe"]["httpGet"])[0] == 200

    def await_probe(self, probe: str):
        wait_until(lambda: self.passes(probe), f"the {probe} probe of {self.name}")

    def stop(self):
        """Sends SIGTERM, which must end the broker with status 0."""
        self.process.terminate()
        assert self.process.wait(TIMEOUT_SECONDS) == 0

    def lose_volume(self):
        shutil.rmtree(self._volume("data"))


class Node:
    """A network of pods. `secrets` has the keys and values of each Secret, by its name."""

    def __init__(self, directory: Path, launcher: list[str], secrets: dict[str, dict[str, str]]):
        self.directory, self.launcher, self.secrets = directory, launcher, secrets
        self.hosts = directory / "hosts"
        self.pods: list[Pod] = []
        self._numbers = itertools.count(2)

    def install(self, values: dict) -> list[Pod]:
        """Renders the chart, stops the surplus pods, and creates the missing ones unstarted."""
        self.objects = render(values)
        self.stateful_set = self.objects["StatefulSet", RELEASE]
        replicas = self.stateful_set["spec"]["replicas"]
        while len(self.pods) > replicas:
            self.pods.pop().stop()
        for number in range(len(self.pods), replicas):
            self.pods.append(Pod(self, f"{RELEASE}-{number}"))
        return self.pods

    def run(self, *command: str | Path) -> subprocess.CompletedProcess:
        options = {"capture_output": True, "text": True, "stdin": subprocess.DEVNULL}
        return subprocess.run([*self.launcher, *command], timeout=2 * TIMEOUT_SECONDS, **options)

    def create_network(self) -> tuple[str, str]:
        """Returns the address and the path of a new network namespace on the node's bridge."""
        number = next(self._numbers)
        name, address = f"pod{number}", f"10.0.0.{number}"
        ip(
            f"netns add {name}",
            f"link add name {name} type veth peer name eth0 netns {name}",
            f"link set dev {name} master pods up",
            launcher=self.launcher,
        )
        network = f"/run/netns/{name}"
        ip(
            "link set dev lo up",
            f"address add {address}/24 dev eth0",
            "link set dev eth0 up",
            launcher=[*self.launcher, "nsenter", f"--net={network}"],
        )
        return address, network

    def publish_names(self, service_target: Pod | None = None):
        """Gives each pod its name under the headless Service, and points the Service at a pod."""
        service = self.objects["Service", self.stateful_set["spec"]["serviceName"]]
        domain = f"{service['metadata']['name']}.{NAMESPACE}.svc.cluster.local"
        pods = [pod for pod in self.pods if pod.process and pod.process.poll() is None]
        if not service["spec"].get("publishNotReadyAddresses"):
            pods = [pod for pod in pods if pod.passes("readiness")]
        lines = [f"{pod.address} {pod.name}.{domain}\n" for pod in pods]
        lines += [f"{service_target.address} {SERVICE_HOST}\n"] if service_target else []
        self.hosts.write_text("".join(lines))

    def start(self, *pods: Pod):
        """Starts the pods, and waits until they are ready."""
        for pod in pods:
            pod.start()
        self.publish_names()
        for pod in pods:
            pod.await_probe("readiness")

    def ferrymq(self, pod: Pod, *arguments: str | Path) -> subprocess.CompletedProcess:
        """Runs a client command while the name of the Service leads to `pod`."""
        self.publish_names(pod)
        return self.run(BINARY, *arguments)


@contextmanager
def running_node(directory: Path, secrets: dict[str, dict[str, str]]) -> Iterator[Node]:
    (directory / "hosts").touch()
    set_up = 'mount --bind "$0" /etc/hosts && mount -t tmpfs run /run'
    with namespace(set_up, directory / "hosts", network=True) as inside:
        bridge = "link add name pods type bridge", "address add 10.0.0.1/24 dev pods"
        ip(*bridge, "link set dev pods up", launcher=inside.launcher)
        node = Node(directory, inside.launcher, secrets)
        try:
            yield node
        finally:
            for pod in node.pods:
                if pod.process:
                    pod.process.kill()
                    pod.process.wait()
                print(f"== {pod.name}\n{pod.log}")  # pytest shows this only for a failed test.
    assert not [pod.name for pod in node.pods if "panicked" in pod.log]
