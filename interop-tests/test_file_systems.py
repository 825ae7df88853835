"""Tests of the data directory with the locking rules of NFS and the sector sizes of XFS."""

import fcntl
import os
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from harness.broker import ROOT, Broker
from harness.cluster import expect_failure, ferrymq
from harness.stomp_client import StompClient

EXPORT = ROOT / "tests" / "fixtures" / "format-1.jsonl"


def serve(data: Path) -> list:
    return ["serve", "--listen=127.0.0.1:0", "--http=127.0.0.1:0", "--data-dir", data]


def open_flags(path: Path) -> list[int]:
    """Returns the flags of each descriptor that this test's child processes have for a file."""
    flags = []
    for child in Path(f"/proc/self/task/{os.getpid()}/children").read_text().split():
        for descriptor in Path(f"/proc/{child}/fd").iterdir():
            if descriptor.resolve() == path.resolve():
                fields = Path(f"/proc/{child}/fdinfo/{descriptor.name}").read_text().split()
                flags.append(int(fields[fields.index("flags:") + 1], 8))
    return flags


def test_a_lock_on_the_lock_file_alone_keeps_brokers_and_tools_out(tmp_path):
    """On NFS, that lock is the only sign of a broker that runs on another machine."""
    data = tmp_path / "data"
    data.mkdir()
    source = EXPORT.with_suffix("")
    with (data / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for arguments in [
            serve(data),
            ["store", "import", EXPORT, "--data-dir", data],
            ["store", "repair", "--data-dir", source, "--into", data],
        ]:
            assert "another broker is using" in expect_failure(*arguments)
        assert list(data.iterdir()) == [data / "lock"]
    assert ferrymq("store", "import", EXPORT, "--data-dir", data).returncode == 0


def test_a_broker_locks_a_file_that_is_open_for_writing_and_the_directory_too(tmp_path):
    with Broker(tmp_path) as broker:
        path = broker.data / "lock"
        broker.crash()
        assert [flags & os.O_ACCMODE for flags in open_flags(path)] == [os.O_WRONLY]
        with path.open("w") as lock, pytest.raises(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        path.unlink()
        assert "another broker is using" in expect_failure(*serve(broker.data))


@pytest.fixture
def xfs(tmp_path, sector_size):
    """Yields the mount point of a new XFS file system on a loop device with this sector size."""
    if os.geteuid() != 0 or not Path("/dev/loop-control").exists():
        pytest.skip("mounting XFS needs root and loop devices")
    image, mount_point = tmp_path / "image", tmp_path / "disk"
    mount_point.mkdir()
    image.touch()
    os.truncate(image, 1 << 30)
    with ExitStack() as undo:
        undo.callback(image.unlink)
        attach = ["losetup", "--find", "--show", f"--sector-size={sector_size}", image]
        attached = subprocess.run(attach, capture_output=True, text=True)
        if attached.returncode != 0:
            pytest.skip(f"no loop device with {sector_size}-byte sectors: {attached.stderr}")
        device = attached.stdout.strip()
        undo.callback(subprocess.check_call, ["losetup", "--detach", device])
        size = f"size={sector_size}"
        subprocess.check_call(["mkfs.xfs", "-q", "-b", size, "-s", size, device])
        subprocess.check_call(["mount", device, mount_point])
        undo.callback(subprocess.check_call, ["umount", "--lazy", mount_point])
        yield mount_point


@pytest.mark.parametrize(("sector_size", "is_direct"), [(4096, True), (8192, False)])
def test_the_journal_works_on_xfs_with_direct_io_where_its_blocks_allow(tmp_path, xfs, is_direct):
    data = xfs / "data"
    assert ferrymq("store", "import", EXPORT, "--data-dir", data).returncode == 0
    bodies = [os.urandom(size) for size in (1, 5000, 9000, 700_000, 1)]
    with Broker(tmp_path, data=data) as broker:
        [flags] = open_flags(max(data.glob("*.journal")))
        assert bool(flags & os.O_DIRECT) == is_direct
        with closing(StompClient(broker.port)) as client:
            for body in bodies:
                headers = {"persistent": True, "content-length": len(body)}
                client.send_frame("/queue/on-xfs", body, headers)
        broker.crash()
        with closing(StompClient(broker.port)) as client:
            subscription = client.subscribe("/queue/on-xfs")
            assert [subscription.take().body for _ in bodies] == bodies
    assert ferrymq("store", "check", "--data-dir", data).returncode == 0
