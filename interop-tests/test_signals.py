"""Tests SIGHUP on brokers that share a database. `tests/cli/starting.rs` has the other cases."""

import signal

from harness.client import wait_until


def test_sighup_ends_neither_the_active_broker_nor_a_standby(cluster):
    active = cluster.add().await_active()
    standby = cluster.add().await_standby()
    for node in active, standby:
        node.process.send_signal(signal.SIGHUP)
        wait_until(lambda node=node: "ignoring SIGHUP" in node.log, "the signal to be logged")
    active.await_active().stop()
    standby.await_active().stop()
