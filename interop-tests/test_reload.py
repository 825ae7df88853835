"""Tests reloads on brokers that fail over. `tests/reload/` has those on a single broker."""

from contextlib import closing

from harness.api import call
from harness.client import wait_until
from harness.replicas import Group
from harness.sessions import enqueue, queued_texts

CAPPED = """
[[queue]]
name = "idle"

[[policy]]
queues = "orders"
max_messages = 2
overflow = "drop-oldest"
"""


def reload_state(node) -> dict:
    return call(node, "GET", "reload")[1]


def assert_capped(node):
    enqueue(node, "orders", "1", "2", "3")
    assert queued_texts(node, "orders") == ["2", "3"]
    assert call(node, "GET", "queues/idle")[1]["declared"]


def test_a_follower_reloads_its_own_file_and_leads_with_it(tmp_path):
    with closing(Group(tmp_path / "group")) as group:
        files = {
            replica: tmp_path / f"{number}.toml" for number, replica in enumerate(group.replicas)
        }
        for replica, file in files.items():
            file.write_text("# No settings yet.")
            replica.start(f"--config={file}")
        group.await_whole()
        leader, follower, _ = group.by_role()

        files[follower].write_text(CAPPED)
        status, state = call(follower, "POST", "reload")
        assert (status, state["file"]) == (200, str(files[follower]))
        assert reload_state(leader)["reloads"] == 0
        assert call(leader, "GET", "queues/idle")[0] == 404

        group.move_leader(follower)
        assert_capped(leader)


def test_reloaded_settings_hold_when_a_standby_takes_over(cluster, tmp_path):
    file = tmp_path / "ferrymq.toml"
    file.write_text("# No settings yet.")
    active = cluster.add(f"--config={file}").await_active()
    standby = cluster.add(f"--config={file}").await_standby()

    file.write_text(CAPPED)
    for node in active, standby:
        wait_until(lambda node=node: reload_state(node)["reloads"] == 1, "the file to be reloaded")
    assert_capped(active)

    # The standby takes over with the last good settings, and does not read this file for that.
    file.write_text("nonsense")
    wait_until(lambda: reload_state(standby)["error"], "the file to be refused")
    active.stop()
    assert_capped(standby.await_active())
