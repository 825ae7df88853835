"""Tests of the HTTP API during a failover between brokers that share a database."""

from concurrent.futures import ThreadPoolExecutor

from harness.api import call
from harness.client import wait_until


def test_a_fenced_broker_fails_its_requests_and_the_new_leader_has_its_queues(cluster):
    old = cluster.add().await_active()
    new = cluster.add().await_standby()
    status, problem = call(new, "GET", "queues")
    assert (status, "standing by" in problem["error"]) == (503, True)

    assert call(old, "POST", "queues/q/messages", "leased")[0] == 201
    receipt = call(old, "POST", "queues/q/receive?lease=1h")[1]["receipt"]
    assert call(old, "POST", "queues/q/pause")[0] == 204
    with ThreadPoolExecutor() as pool:
        poll = pool.submit(call, old, "POST", "queues/q/receive?wait=5m")
        wait_until(lambda: call(old, "GET", "queues/q")[1]["consumers"] == 2, "the receive to wait")
        old.freeze()
        cluster.break_lock()
        new.await_active()
        old.thaw()
        assert poll.result()[0] == 503

    assert call(old, "POST", f"receipts/{receipt}/ack")[0] == 503
    assert call(new, "POST", f"receipts/{receipt}/ack")[0] == 410
    queue = call(new, "GET", "queues/q")[1]
    assert (queue["ready"], queue["paused"]) == (1, True)
