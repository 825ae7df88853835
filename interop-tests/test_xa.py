"""Tests of XA with a real transaction manager, and of what an operator can do with a branch."""

import subprocess
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from harness.api import call
from harness.broker import Broker
from harness.cluster import ferrymq
from harness.drivers import JAVA, activemq_driver
from harness.sessions import enqueue, queued_texts

XID = "1:696e:01"  # The driver names a branch after its queue, which is "in".
XA_HEURRB = 6

pytestmark = pytest.mark.xdist_group("xa")


@pytest.fixture(scope="module")
def java():
    with closing(activemq_driver()) as driver:
        yield driver


def url(broker) -> str:
    return f"tcp://127.0.0.1:{broker.port}"


def prepare(java, broker):
    enqueue(broker, "/queue/in", "order")
    java.call(op="prepare", uri=url(broker), address="in")


def commit_all(java, broker) -> list[int]:
    return java.call(op="commit", uri=url(broker))["codes"]


def queued(broker, *queues: str) -> list[list[str]]:
    return [queued_texts(broker, f"/queue/{queue}") for queue in queues]


def test_narayana_recovers_after_the_broker_is_killed_before_the_commit(broker, postgres, tmp_path):
    database = postgres.create_database()
    postgres.sql("CREATE TABLE orders (text text); GRANT ALL ON orders TO PUBLIC", database)
    login = urlsplit(postgres.url(database))
    jdbc = f"jdbc:postgresql://{login.hostname}:{login.port}/{database}"
    jdbc += f"?user={login.username}&password={login.password}"
    enqueue(broker, "/queue/in", "order")
    command = [*JAVA, "ferrymq.interop.TwoPhase", url(broker), jdbc]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as program:
        try:
            assert program.stdout.readline() == "prepared\n"
            assert postgres.sql("SELECT count(*) FROM pg_prepared_xacts") == "1"
            broker.crash()
            assert broker.count("in_doubt") == 1
            assert queued(broker, "in", "out") == [[], []]
            assert program.communicate(url(broker) + "\n", timeout=40)[0] == "done\n"
        finally:
            program.kill()
    assert broker.count("in_doubt") == 0
    assert queued(broker, "in", "out") == [[], ["order"]]
    assert postgres.sql("SELECT text FROM orders", database) == "order"


def test_a_prepared_branch_survives_a_takeover(java, cluster):
    first = cluster.add().await_active()
    second = cluster.add().await_standby()
    prepare(java, first)
    first.kill()
    second.await_active()
    assert queued(second, "in", "in.out") == [[], []]
    assert commit_all(java, second) == [0]
    assert queued(second, "in", "in.out") == [[], ["order"]]


def test_a_branch_prepared_through_a_follower_survives_the_leaders_death(java, group):
    leader, first, second = group.by_role()
    prepare(java, first)
    leader.kill()
    group.await_leader()
    assert queued(second, "in", "in.out") == [[], []]
    assert commit_all(java, second) == [0]
    assert queued(first, "in", "in.out") == [[], ["order"]]


def test_a_prepared_branch_survives_an_export_and_import(java, broker, tmp_path):
    prepare(java, broker)
    broker.stop()
    export, copy = tmp_path / "export", tmp_path / "copy"
    ferrymq("store", "export", "--data-dir", broker.data, export, check=True)
    ferrymq("store", "import", "--data-dir", copy / "data", export, check=True)
    broker.start()
    with Broker(copy) as imported:
        assert queued(imported, "in", "in.out") == [[], []]
        assert commit_all(java, imported) == [0]
        imported.crash()
        assert queued(imported, "in", "in.out") == [[], ["order"]]


def test_an_operator_sees_a_branch_and_commits_it(java, broker):
    prepare(java, broker)
    [branch] = call(broker, "GET", "transactions")[1]["items"]
    assert (branch["xid"], branch["sends"], branch["acknowledgements"]) == (XID, 1, 1)
    assert "\nferrymq_xa_in_doubt 1\n" in broker.get("/metrics")
    assert call(broker, "DELETE", f"transactions/{XID}")[0] == 400
    assert call(broker, "POST", f"transactions/{XID}/commit")[0] == 204
    assert queued(broker, "in", "in.out") == [[], ["order"]]
    assert "\nferrymq_xa_in_doubt 0\n" in broker.get("/metrics")
    assert commit_all(java, broker) == [0]
    assert call(broker, "GET", f"transactions/{XID}")[0] == 404
    assert queued(broker, "in.out") == [["order"]]


def test_a_transaction_manager_learns_that_an_operator_decided_otherwise(java, broker):
    prepare(java, broker)
    assert call(broker, "POST", f"transactions/{XID}/rollback")[0] == 204
    broker.crash()
    assert queued(broker, "in", "in.out") == [["order"], []]
    assert call(broker, "GET", f"transactions/{XID}")[1]["heuristic_commit"] is False
    assert commit_all(java, broker) == [XA_HEURRB]
    assert call(broker, "DELETE", f"transactions/{XID}")[0] == 204
    assert commit_all(java, broker) == []
