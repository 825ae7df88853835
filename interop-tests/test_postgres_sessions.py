"""Tests of the broker's PostgreSQL sessions with configuration reloads, poolers and proxies."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from harness.broker import BINARY
from harness.client import wait_until
from harness.cluster import Cluster, expect_failure, ferrymq, serve
from harness.proxies import haproxy, pgbouncer
from harness.stomp_client import StompClient
from racing.database.postgres import USER, Postgres

IDLE_SECONDS = 4


@pytest.fixture(scope="module")
def reloadable():
    """Yields a separate server for this module, because its tests change the configuration."""
    with Postgres.running(settings="wal_writer_delay = 10s\n") as postgres:
        yield postgres


@pytest.fixture
def own_cluster(reloadable, tmp_path):
    with closing(Cluster(reloadable, tmp_path)) as cluster:
        yield cluster
    for name in "synchronous_commit", "search_path", "fsync":
        reloadable.sql(f"ALTER SYSTEM RESET {name}")
    reload(reloadable, "synchronous_commit", "on")


def reload(postgres: Postgres, name: str, value: str):
    postgres.sql(f"ALTER SYSTEM SET {name} = {value}")
    postgres.sql("SELECT pg_reload_conf()")
    wait_until(lambda: postgres.sql(f"SHOW {name}") == value, "the reload")


def test_confirmed_messages_survive_a_crash_after_a_reload_turns_synchronous_commit_off(
    own_cluster,
):
    node, postgres = own_cluster.add().await_active(), own_cluster.postgres
    reload(postgres, "synchronous_commit", "off")
    bodies = [f"message {number}" for number in range(20)]
    with closing(StompClient(node.port)) as client:
        for body in bodies:
            client.send("/queue/q", body, persistent=True)
    node.kill()
    postgres.stop("immediate")
    postgres.start()
    node.start()
    with closing(StompClient(node.await_active().port)) as client:
        client.subscribe("/queue/q").expect(*bodies)


@pytest.mark.parametrize(
    ("at_start", "used_after_reload"),
    [
        ("remote_apply", {"on": "remote_apply", "off": "remote_apply"}),
        ("off", {"local": "on", "remote_write": "on", "remote_apply": "remote_apply"}),
        ("local", {"off": "local", "on": "on"}),
    ],
)
def test_a_reload_can_strengthen_commits_but_not_weaken_them(
    own_cluster, at_start, used_after_reload
):
    reload(own_cluster.postgres, "synchronous_commit", at_start)
    node = own_cluster.add().await_active()
    # A deferred trigger runs as part of the commit, and so sees the value that the commit uses.
    own_cluster.sql(f"""
        SET ROLE {USER};
        CREATE TABLE levels (id serial, level text);
        CREATE FUNCTION record_level() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO levels (level) VALUES (current_setting('synchronous_commit'));
            RETURN NULL;
        END $$;
        CREATE CONSTRAINT TRIGGER record_level AFTER INSERT ON ferrymq_journal
            INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION record_level()""")
    with closing(StompClient(node.port)) as client:
        for configured, used in used_after_reload.items():
            reload(own_cluster.postgres, "synchronous_commit", configured)
            client.send("/queue/q", "body", persistent=True)
            assert own_cluster.sql("SELECT level FROM levels ORDER BY id DESC LIMIT 1") == used


def test_a_reload_does_not_change_the_schema_and_one_that_turns_fsync_off_is_logged(own_cluster):
    node = own_cluster.add().await_active()
    with closing(StompClient(node.port)) as client:
        reload(own_cluster.postgres, "search_path", "elsewhere")
        client.send("/queue/q", "body", persistent=True)
        assert "fsync off" not in node.log
        reload(own_cluster.postgres, "fsync", "off")
        wait_until(lambda: "fsync off" in node.log, "the warning")


@pytest.mark.parametrize("pool_mode", ["session", "transaction", "statement"])
def test_a_pooler_is_refused_before_anything_is_changed(cluster, tmp_path, pool_mode):
    with pgbouncer(cluster.postgres, pool_mode) as port:
        url = cluster.postgres.url(cluster.database, port)
        for arguments in [
            serve(url, tmp_path),
            serve(f"{url}?options=-csearch_path%3Dpublic", tmp_path),
            ["store", "check", "--store", url],
        ]:
            assert "connection pooler" in expect_failure(*arguments)
        show = [cluster.postgres.psql(cluster.database)[0], "-XAtc", "SHOW enable_seqscan", url]
        assert subprocess.check_output(show, text=True) == "on\n"
    assert cluster.sql("SELECT to_regclass('ferrymq_store')") == ""


def test_sessions_have_the_configured_application_name(cluster):
    cluster.add(url=f"{cluster.url}?application_name=orders").await_active()
    names = f"""SELECT application_name FROM pg_stat_activity
        WHERE usename = '{USER}' AND datname = current_database()"""
    assert cluster.sql(names).split() == ["orders"] * 4


def test_idle_and_waiting_sessions_outlast_the_idle_time_out_of_a_proxy(cluster):
    sessions = f"""SELECT pid FROM pg_stat_activity
        WHERE usename = '{USER}' AND datname = current_database() ORDER BY pid"""
    with haproxy(cluster.postgres, IDLE_SECONDS) as port:
        url = cluster.postgres.url(cluster.database, port)
        node = cluster.add(url=url).await_active()
        before = cluster.sql(sessions)
        with closing(StompClient(node.port)) as client:
            # These messages fill the export's output pipe, so that it blocks with its session idle.
            for _ in range(3):
                client.send("/queue/large", "x" * 500_000, persistent=True)
            command = [BINARY, "store", "export", "-", "--store", url]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as export:
                assert export.stdout.read(1)
                time.sleep(IDLE_SECONDS + 2)
                export.stdout.read()
            assert export.returncode == 0

            with ThreadPoolExecutor() as pool, cluster.commits_blocked():
                sent = pool.submit(client.send, "/queue/q", "slow", persistent=True)
                time.sleep(IDLE_SECONDS + 2)
            sent.result()
            client.subscribe("/queue/q").expect("slow")
        assert cluster.sql(sessions) == before
        assert ferrymq("store", "check", "--store", url).returncode == 0
