"""Hosts in network namespaces of their own, whose packets to each other can be dropped."""

import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from .namespace import namespace


def ip(*commands: str, launcher=()):
    script = "\n".join(commands)
    subprocess.run([*launcher, "ip", "-batch", "-"], input=script, text=True, check=True)


@contextmanager
def routed_hosts(count: int) -> Iterator[list[dict]]:
    """Creates hosts that reach each other through this process's network namespace.

    Returns the `host` address and the `launcher` of each. The process must run in a new network
    namespace, because it becomes the router.
    """
    routes = subprocess.run(["ip", "route"], capture_output=True, check=True).stdout
    assert not routes, "this process must run in a new network namespace"
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    with ExitStack() as namespaces:
        hosts = []
        for number in range(1, count + 1):
            inside = namespaces.enter_context(namespace("ip link set lo up", network=True))
            link, router, host = f"host{number}", f"10.0.{number}.1", f"10.0.{number}.2"
            ip(
                f"link add name {link} type veth peer name eth0 netns {inside.pid}",
                f"address add {router}/24 dev {link}",
                f"link set dev {link} up",
            )
            ip(
                f"address add {host}/24 dev eth0",
                "link set dev eth0 up",
                f"route add default via {router}",
                launcher=inside.launcher,
            )
            hosts.append({"host": host, "launcher": inside.launcher})
        yield hosts


@contextmanager
def packets_dropped(paths: list[tuple[str, str]]) -> Iterator[None]:
    """Silently drops the packets from the first to the second host of each pair."""
    rules = [f"from {source} to {destination} blackhole" for source, destination in paths]
    ip(*(f"rule add {rule}" for rule in rules))
    try:
        yield
    finally:
        ip(*(f"rule delete {rule}" for rule in rules))
