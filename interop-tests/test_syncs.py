"""Checks the order of the broker's system calls, because `kill -9` cannot show a missing sync."""

import re
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness.broker import Broker
from harness.client import TIMEOUT_SECONDS

WRITES = "write", "pwrite64", "writev", "pwritev", "sendto", "sendmsg"
SYNCS = "fsync", "fdatasync"
# strace delays each sync, so a confirmation that does not wait for the sync appears before it.
STRACE = ["strace", "--daemonize", "--follow-forks", "--seccomp-bpf", "--decode-fds=path", "-s4096"]
STRACE += [f"--trace={','.join(WRITES + SYNCS)},/^(rename|mkdir)"]
STRACE += [f"--inject={','.join(SYNCS)}:delay_enter=30ms"]


@dataclass
class Call:
    """A system call, with the lines of the trace on which it began and ended."""

    name: str
    arguments: str
    began: int
    ended: int

    @property
    def file(self) -> str:
        return re.match(r"\d+<(.*?)>", self.arguments)[1]

    @property
    def paths(self) -> list[str]:
        return re.findall(r'"(.*?)"', self.arguments)


@pytest.fixture
def broker(tmp_path):
    launcher = [*STRACE, "--output", tmp_path / "trace"]
    with Broker(tmp_path, data=tmp_path / "new" / "data", launcher=launcher) as broker:
        yield broker


def trace(broker, directory: Path) -> list[Call]:
    """Stops the broker, and returns its calls."""
    broker.stop()
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while True:
        text = (directory / "trace").read_text()
        if re.search(rf"^{text.split()[0]} +\+\+\+ exited", text, re.MULTILINE):
            break
        assert time.monotonic() < deadline, "strace never finished"
        time.sleep(0.02)
    calls, last_of_thread = [], {}
    for number, line in enumerate(text.splitlines()):
        if call := re.match(r"(\d+) +(\w+)\((.*)", line):
            calls.append(Call(call[2], call[3], number, number))
            last_of_thread[call[1]] = calls[-1]
        elif resumed := re.match(r"(\d+) +<\.\.\. ", line):
            last_of_thread[resumed[1]].ended = number
    return calls


def writes(calls: list[Call], kind_of_file: str) -> list[Call]:
    return [call for call in calls if call.name in WRITES and re.search(kind_of_file, call.file)]


def is_synced(calls: list[Call], file: str | Path, after: Call, before: Call) -> bool:
    syncs = (call for call in calls if call.name in SYNCS and call.file == str(file))
    return any(after.ended < sync.began and sync.ended < before.began for sync in syncs)


def send(client):
    client.send("/queue/a", "precious")


def commit(client):
    transaction = client.begin()
    client.send("/queue/a", "precious", transaction=transaction)
    transaction.commit()


@pytest.mark.parametrize("protocol", ["stomp", "amqp"])
@pytest.mark.parametrize("store", [send, commit])
def test_a_message_is_synced_before_it_is_confirmed(broker, connect, tmp_path, protocol, store):
    client = connect(protocol)
    store(client)
    client.drop()
    calls = trace(broker, tmp_path)
    [write] = [call for call in writes(calls, r"\.journal$") if "precious" in call.arguments]
    # The pattern matches a STOMP RECEIPT or the descriptor of an AMQP disposition.
    responses = [
        call for call in writes(calls, "^socket") if re.search(r"RECEIPT|S\\0?25", call.arguments)
    ]
    assert is_synced(calls, write.file, after=write, before=responses[-1])


def test_an_acknowledgement_is_synced_before_its_receipt(broker, stomp, tmp_path):
    send(stomp)
    stomp.subscribe("/queue/a").take()
    calls = trace(broker, tmp_path)
    *_, receipt = (call for call in writes(calls, "^socket") if "RECEIPT" in call.arguments)
    [delivery] = (call for call in writes(calls, "^socket") if "precious" in call.arguments)
    write = next(call for call in writes(calls, r"\.journal$") if call.began > delivery.began)
    assert is_synced(calls, write.file, after=write, before=receipt)


def test_new_directories_and_segments_are_synced_before_they_are_used(broker, stomp, tmp_path):
    for _ in range(5):
        stomp.send_frame("/queue/a", "." * (8 << 20), {"content-length": 8 << 20})
    send(stomp)
    calls = trace(broker, tmp_path)
    appends = writes(calls, r"\.journal$")

    made = {Path(call.paths[0]): call for call in calls if call.name.startswith("mkdir")}
    for directory in broker.data, broker.data.parent:
        assert is_synced(calls, directory.parent, after=made[directory], before=appends[0])

    renames = [call for call in calls if call.name.startswith("rename")]
    renames = [call for call in renames if re.search(r"data/\d+\.journal$", call.paths[1])]
    assert len(renames) == 2
    for rename in renames:
        draft, segment = rename.paths
        *_, last_write = writes(calls, re.escape(draft))
        assert is_synced(calls, draft, after=last_write, before=rename)
        first_append = next(call for call in appends if call.file == segment)
        assert is_synced(calls, broker.data, after=rename, before=first_append)
