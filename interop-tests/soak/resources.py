"""Measures the resources of an idle broker, and compares the readings to find leaks."""

import json
import re
from pathlib import Path

from harness.secured import ferrymq

from .topology import SoakBroker

MIB = 1 << 20

# The allocator keeps every page that is still partly in use, and their number varies between runs.
MEMORY_NOISE = 4 * MIB

# An idle log has its active segment, at most one segment that awaits the next checkpoint, and two
# spares. Their total size depends only on where in a segment the load stopped. A segment is sealed
# at 32 MiB, and its last batch may be as large as the memory budget.
FILES_PER_LOG = 4
FILE_SIZE = 48 * MIB
RESERVE_SIZE = 24 * MIB

Reading = dict[str, int]


def broker_counts(broker: SoakBroker) -> Reading:
    """Returns the broker's own counts, which must go back to their values at the cold start."""
    overview = broker.request("GET", "/api/overview")
    names = "connections", "queues", "subscriptions", "consumers", "messages", "memory_used"
    return {name: overview[name] for name in names} | {"records": len(records(broker))}


def records(broker: SoakBroker) -> list[dict]:
    """Returns the live journal records: definitions, duplicate ids and messages.

    A queue is recorded only at its first persistent message, so the definitions of existing queues
    are left out.
    """
    queues = [{"Queue": queue["name"]} for queue in broker.items("queues")]
    status, printed = ferrymq("store", "export", "-", "--data-dir", broker.data)
    assert status == 0, printed
    lines = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    return [line for line in lines[1:-1] if line.get("queue", {}).get("is") not in queues]


def process_resources(broker: SoakBroker) -> Reading:
    """Returns the memory, descriptors and disk space that the operating system reports."""
    process = Path(f"/proc/{broker.pid}")
    targets = [link.resolve() for link in (process / "fd").iterdir()]
    files = [path for path in broker.data.rglob("*") if path.is_file()]
    segments = [path for path in files if path.suffix in (".journal", ".spare")]
    logs = broker.data, broker.data / "scratch"
    return {
        "memory": memory(broker),
        "descriptors": sum(target not in segments for target in targets),
        "disk": sum(map(size, files)),
        "other files": sum(
            size(path) for path in files if path not in segments and path.name != "reserve"
        ),
        "files of a log": max(sum(path.parent == log for path in segments) for log in logs),
        "largest segment": max(map(size, segments)),
        "reserve": sum(size(path) for path in files if path.name == "reserve"),
    }


def memory(broker: SoakBroker) -> int:
    """Returns the process's resident and swapped memory, without the pages of its executable."""
    status = Path(f"/proc/{broker.pid}/status").read_text()
    return 1024 * sum(map(int, re.findall(r"(?:RssAnon|RssShmem|VmSwap):\s*(\d+)", status)))


def size(path: Path) -> int:
    return 512 * path.stat().st_blocks


def leaks(cold: Reading, warm: Reading, now: Reading) -> list[str]:
    """Describes each leak. Memory is compared with the warm reading, the rest with the cold."""
    limits = cold | {
        "memory": warm["memory"] + MEMORY_NOISE,
        "files of a log": FILES_PER_LOG,
        "largest segment": FILE_SIZE,
        "reserve": RESERVE_SIZE,
    }
    del limits["disk"]  # The total is covered by the four other disk readings.
    return [
        f"{name} is {now[name]:,}, over {limits[name]:,}"
        for name in limits
        if now[name] > limits[name]
    ]
