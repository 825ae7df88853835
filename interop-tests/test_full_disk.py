"""Tests of the broker on a full file system, which is a small tmpfs in a mount namespace."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness.api import call
from harness.broker import Broker
from harness.client import TIMEOUT_SECONDS, Refused
from harness.namespace import Namespace, namespace
from harness.secured import connect_frame, dial, frame, send_and_read

REASON = "disk has less than 8.0 MiB free"
PADDING = "." * 50_000


def settings(send_wait: str):
    limits = f'[limits]\nmemory = "2 MiB"\ndisk_free = "8 MiB"\nsend_wait = "{send_wait}"'
    return pytest.mark.settings(limits)


class Disk:
    def __init__(self, inside: Namespace, mount_point: Path):
        self.mount_point, self.launcher = mount_point, inside.launcher
        self._filler = inside.root / mount_point.relative_to("/") / "filler"

    def fill(self):
        """Writes a filler file until the file system has no space left."""
        with self._filler.open("ab", buffering=0) as filler, pytest.raises(OSError, match="space"):
            filler.writelines(itertools.repeat(bytes(1 << 16), 1024))

    def free(self):
        self._filler.unlink()


@pytest.fixture
def disk(tmp_path):
    mount_point = tmp_path / "disk"
    mount_point.mkdir()
    with namespace('mount -t tmpfs -o size=40m small "$0"', mount_point) as inside:
        yield Disk(inside, mount_point)


@pytest.fixture
def broker(request, tmp_path, disk):
    [toml] = request.node.get_closest_marker("settings").args
    with Broker(tmp_path, toml, data=disk.mount_point / "data", launcher=disk.launcher) as broker:
        yield broker


def text(number: int) -> str:
    return f"{number}{PADDING}"


def send_many(client, queue: str, count: int, persistent=True):
    for number in range(count):
        client.send(queue, text(number), persistent=persistent)


def send_until_refused(client, queue: str, persistent=True) -> int:
    """Sends until the broker refuses for lack of disk space, and returns the confirmed count."""
    for number in range(2000):
        try:
            client.send(queue, text(number), persistent=persistent)
        except Refused as refusal:
            reason = str(refusal)
            assert REASON in reason
            return number
    raise AssertionError("twice the disk's size was confirmed")


def drain(client, queue: str, count: int):
    subscription = client.subscribe(queue, prefetch=10)
    subscription.expect(*map(text, range(count)))
    subscription.close()


def await_health(broker, expected: str):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while expected not in (health := broker.get("/healthz")):
        assert time.monotonic() < deadline, f"the health check still says {health!r}"
        time.sleep(0.02)


def assert_sending_resumes(broker, connect):
    await_health(broker, "ok\n")
    for protocol in "stomp", "amqp":
        client = connect(protocol)
        send_many(client, "/queue/again", 20)
        drain(client, "/queue/again", 20)


@settings(send_wait="200ms")
@pytest.mark.parametrize("persistent", [True, False])
def test_a_backlog_that_fills_the_disk_is_refused_until_it_drains(
    broker, connect, pair, persistent
):
    count = send_until_refused(pair.producer(), "/queue/a", persistent)
    assert count > 200
    assert REASON in broker.log
    assert REASON in broker.get("/healthz")
    drain(pair.consumer(), "/queue/a", count)
    assert_sending_resumes(broker, connect)


@settings(send_wait="30s")
def test_a_producer_waits_for_the_disk_and_resumes_unaided(broker, stomp, amqp):
    with ThreadPoolExecutor() as pool:
        sending = pool.submit(send_many, stomp, "/queue/a", 1000)
        broker.await_log(f"producers are waiting: .*{REASON}")
        assert not sending.done()
        drain(amqp, "/queue/a", 1000)
        sending.result()


@settings(send_wait="200ms")
def test_consumers_drain_while_another_file_takes_every_byte(broker, disk, connect, stomp, amqp):
    send_many(stomp, "/queue/kept", 80)
    small = [str(number) for number in range(1500)]
    stomp.send_each("/queue/small", *small)
    send_many(stomp, "/queue/paged", 80, persistent=False)
    disk.fill()
    await_health(broker, REASON)
    for protocol in "stomp", "amqp":
        assert send_until_refused(connect(protocol), "/queue/refused") == 0
    # Written one at a time, these acknowledgements need more space than the broker's disk reserve.
    subscription = stomp.subscribe("/queue/small", prefetch=1)
    for expected in small:
        assert subscription.take().text == expected
        disk.fill()
    drain(stomp, "/queue/kept", 80)
    drain(amqp, "/queue/paged", 80)
    disk.free()
    assert_sending_resumes(broker, connect)


@settings(send_wait="200ms")
def test_rejected_messages_wait_on_a_full_disk_and_none_is_lost(broker, disk, connect, stomp):
    texts = [f"{number:1000}" for number in range(3000)]
    stomp.send_each("/queue/a", *texts, persistent=True)
    disk.fill()
    await_health(broker, REASON)
    subscription = stomp.subscribe("/queue/a", prefetch=100)
    for _ in texts:
        subscription.receive().reject()
    broker.restart()
    disk.free()
    client = connect("stomp")
    subscription = client.subscribe("/queue/a", prefetch=100)
    while messages := subscription.available():
        for message in messages:
            message.reject()
    client.subscribe("/queue/DLQ.a", prefetch=100).expect(*texts)


@settings(send_wait="200ms")
def test_queues_are_purged_and_deleted_on_a_disk_with_no_free_byte(broker, disk, connect, stomp):
    for queue in "purged", "deleted":
        send_many(stomp, f"/queue/{queue}", 150)
    broker.kill()
    disk.fill()
    broker.start()
    assert call(broker, "POST", "queues/purged/purge")[0] == 200
    assert call(broker, "DELETE", "queues/deleted")[0] == 204
    assert_sending_resumes(broker, connect)
    broker.crash()
    assert broker.count("messages") == 0


@settings(send_wait="200ms")
@pytest.mark.parametrize("how", ["kill", "stop"])
def test_the_broker_starts_on_a_full_disk(broker, disk, connect, stomp, how):
    send_many(stomp, "/queue/a", 150)
    for _ in range(2):
        getattr(broker, how)()
        disk.fill()
        broker.start()
    assert send_until_refused(connect("amqp"), "/queue/refused") == 0
    drain(connect("stomp"), "/queue/a", 150)
    disk.free()
    assert_sending_resumes(broker, connect)


def test_a_large_send_is_refused_if_its_file_cannot_be_written_to_the_end(tmp_path):
    send = frame("SEND", {"destination": "a", "receipt": "1"}, b"x" * (30 << 20))
    small_files = ["env", "--ignore-signal=XFSZ", "prlimit", f"--fsize={20 << 20}"]
    with (
        Broker(tmp_path, '[limits]\nmemory = "80 MiB"', launcher=small_files) as broker,
        dial(broker.port) as stream,
    ):
        send_and_read(stream, connect_frame())
        assert "cannot keep a large message" in send_and_read(stream, send)
