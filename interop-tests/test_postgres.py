"""Tests of the journal in PostgreSQL: durability, space, the store commands, TLS and secrets."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from harness.broker import ROOT, Broker
from harness.client import Refused, wait_until
from harness.cluster import expect_failure, ferrymq, serve
from harness.stomp_client import StompClient
from racing.database.postgres import PASSWORD, USER, Postgres

FORMAT_1 = ROOT / "tests" / "fixtures" / "format-1"
FORMAT_1_EXPORT = FORMAT_1.with_suffix(".jsonl")


def perf(node, *options: str):
    done = ferrymq("perf", f"--url=stomp://127.0.0.1:{node.port}", *options)
    assert done.returncode == 0, done.stdout + done.stderr


def content(export) -> list[dict]:
    """Returns an export's records without the epoch and the checksums, which change per start."""
    return [json.loads(line) | {"crc": None} for line in export.read_text().splitlines()[1:]]


def test_messages_of_any_size_and_subscriptions_survive_a_kill(cluster):
    node = cluster.add().await_active()
    bodies = [b"", b"small", bytes(20_000), os.urandom(9 << 20) + bytes(10_000)]
    with closing(StompClient(node.port, client_id="me")) as client:
        client.subscribe("/topic/t", durable="mine").close()
        for body in bodies:
            client.send_frame("/topic/t", body, {"persistent": True, "content-length": len(body)})
    node.kill()
    node.start()
    with closing(StompClient(node.await_active().port, client_id="me")) as client:
        subscription = client.subscribe("/topic/t", durable="mine")
        assert [subscription.take().body for _ in bodies] == bodies
    assert ferrymq("store", "check", "--store", cluster.url).returncode == 0


def test_a_message_is_neither_confirmed_nor_delivered_before_its_commit(cluster):
    node = cluster.add().await_active()
    with closing(StompClient(node.port)) as producer, closing(StompClient(node.port)) as consumer:
        subscription = consumer.subscribe("/queue/q")
        producer.send("/queue/q", "first", persistent=True)
        subscription.expect("first")
        with ThreadPoolExecutor() as pool, cluster.commits_blocked():
            sent = pool.submit(producer.send, "/queue/q", "second", persistent=True)
            blocked = "SELECT count(*) FROM pg_locks WHERE NOT granted"
            wait_until(lambda: cluster.sql(blocked) == "1", "the write")
            subscription.expect_nothing()
            assert not sent.done()
        sent.result()
        subscription.expect("second")


def test_a_confirmed_message_survives_a_crash_of_a_database_that_does_not_wait_for_commits(cluster):
    cluster.sql(f"ALTER DATABASE {cluster.database} SET synchronous_commit = off")
    node = cluster.add().await_active()
    with closing(StompClient(node.port)) as client:
        client.send("/queue/q", "kept", persistent=True)
    cluster.postgres.stop("immediate")
    wait_until(lambda: node.readiness()[0] == 503, "the broker to notice")
    cluster.postgres.start()
    with closing(StompClient(node.await_active().port)) as client:
        client.subscribe("/queue/q").expect("kept")


def test_the_space_of_consumed_messages_is_used_again(cluster):
    node = cluster.add(url=cluster.url).await_active()
    megabytes = ["--size=1000000", "--persistent", "--confirm=4", "--window=4", "--ack=batch"]
    vacuums = "SELECT vacuum_count FROM pg_stat_user_tables WHERE relname = 'ferrymq_journal'"
    size = "SELECT pg_total_relation_size('ferrymq_journal')"

    def growth():
        """Returns the table's growth from 72 MB of messages (two segments), and awaits a vacuum."""
        before, vacuumed = int(cluster.sql(size)), cluster.sql(vacuums)
        perf(node, "--count=72", *megabytes)
        grown = int(cluster.sql(size)) - before
        wait_until(lambda: cluster.sql(vacuums) != vacuumed, "a vacuum")
        return grown

    # A vacuum cannot free rows that a concurrent transaction can still see, so several may be
    # needed.
    assert any(growth() < 50_000_000 for _ in range(8))
    toast = "SELECT pg_relation_size(reltoastrelid) FROM pg_class WHERE relname = 'ferrymq_journal'"
    assert cluster.sql(toast) == "0"
    stale = "SELECT segment FROM ferrymq_segments EXCEPT SELECT segment FROM ferrymq_journal"
    assert cluster.sql(stale) == ""


def test_each_schema_has_a_journal_and_an_election_of_its_own(cluster):
    cluster.sql(f"CREATE SCHEMA other AUTHORIZATION {USER}")
    one = cluster.add().await_active()
    other = cluster.add(url=f"{cluster.url}?options=-csearch_path%3Dother").await_active()
    with closing(StompClient(one.port)) as here, closing(StompClient(other.port)) as there:
        here.send("/queue/q", "here", persistent=True)
        there.subscribe("/queue/q").expect_nothing()


def test_an_export_moves_from_files_to_the_database_and_back(cluster, tmp_path):
    backlog = ["--seed=1", "--count=300", "--size=3000"]
    with Broker(tmp_path) as broker:
        perf(broker, "--send-only", "--persistent", "--confirm=100", *backlog)
    first, second, data = tmp_path / "first", tmp_path / "second", tmp_path / "back"
    assert ferrymq("store", "export", first, "--data-dir", broker.data).returncode == 0

    assert "holds no journal" in expect_failure("store", "check", "--store", cluster.url)
    cut_short = "".join(first.read_text().splitlines(keepends=True)[:-1])
    assert "cut short" in expect_failure(
        "store", "import", "-", "--store", cluster.url, input=cut_short
    )
    assert "300 messages" in ferrymq("store", "import", first, "--store", cluster.url).stdout
    assert "has a journal already" in expect_failure(
        "store", "import", first, "--store", cluster.url
    )

    node = cluster.add().await_active()
    assert "a broker is active" in expect_failure("store", "import", first, "--store", cluster.url)
    assert ferrymq("store", "export", second, "--store", cluster.url).returncode == 0
    assert content(second) == content(first)
    perf(node, "--receive-only", "--ack=batch", *backlog)

    assert ferrymq("store", "import", second, "--data-dir", data).returncode == 0
    with Broker(tmp_path, data=data) as broker:
        perf(broker, "--receive-only", "--ack=batch", *backlog)


def test_a_damaged_message_is_set_aside_and_the_rest_can_also_be_salvaged(cluster):
    node = cluster.add().await_active()
    with closing(StompClient(node.port)) as client:
        client.send_each("/queue/q", "whole", "spoilt", persistent=True)
    node.kill()
    at = "position('spoilt' IN bytes)"
    cluster.sql(f"UPDATE ferrymq_journal SET bytes = set_byte(bytes, {at}, 1) WHERE {at} > 0")
    assert "would keep 1 message" in expect_failure("store", "check", "--store", cluster.url)
    new = cluster.postgres.url(cluster.postgres.create_database())
    assert ferrymq("store", "repair", "--store", cluster.url, "--into", new).returncode == 0
    with closing(StompClient(cluster.add(url=new).await_active().port)) as client:
        client.subscribe("/queue/q").expect("whole")

    node.start()
    with closing(StompClient(node.await_active().port)) as client:
        client.send("/queue/q", "later", persistent=True)
        client.subscribe("/queue/q").expect("whole", "later")
    assert "set a damaged message aside" in node.log


def test_sends_are_refused_at_the_journal_size_until_consumers_free_it(cluster, tmp_path):
    settings = tmp_path / "limits.toml"
    settings.write_text('[limits]\njournal_size = "48 MiB"\nsend_wait = "300ms"')
    node, body = cluster.add("--config", settings).await_active(), os.urandom(1 << 20)

    def send_until_refused() -> int:
        client = StompClient(node.port)
        for count in range(100):
            try:
                client.send_frame("/queue/q", body, {"content-length": len(body)})
            except Refused as refusal:
                reason = str(refusal)
                assert "its limit of 48.0 MiB (journal_size)" in reason
                return count
        raise AssertionError("twice the journal's size was confirmed")

    count = send_until_refused()
    assert 30 < count < 48
    with closing(StompClient(node.port)) as client:
        subscription = client.subscribe("/queue/q", prefetch=4)
        assert all(subscription.take().body == body for _ in range(count))
    wait_until(send_until_refused, "room in the journal")


NEWEST = "segment = (SELECT max(segment) FROM ferrymq_journal)"
LAST_BATCH = f"{NEWEST} AND start >= (SELECT start FROM ferrymq_journal WHERE bytes LIKE '%last%')"


@pytest.mark.parametrize(
    ("deleted", "cause", "kept"),
    [
        (NEWEST, "the segment is missing", ["old"]),
        (LAST_BATCH, "a confirmed batch is not whole", ["old", "new"]),
    ],
    ids=["segment", "batch"],
)
def test_deleted_newest_rows_stop_the_broker_and_the_rest_can_be_salvaged(
    cluster, tmp_path, deleted, cause, kept
):
    node = cluster.add().await_active()
    with closing(StompClient(node.port)) as client:
        client.send("/queue/q", "old", persistent=True)
    node.stop()
    node.start()
    with closing(StompClient(node.await_active().port)) as client:
        for body in "new", "last":
            client.send("/queue/q", body, persistent=True)
    node.kill()
    cluster.sql(f"DELETE FROM ferrymq_journal WHERE {deleted}")
    assert cause in expect_failure(*serve(cluster.url, tmp_path))
    assert f"would keep {len(kept)} message" in expect_failure(
        "store", "check", "--store", cluster.url
    )
    assert "is damaged" in expect_failure("store", "export", "-", "--store", cluster.url)
    new = cluster.postgres.url(cluster.postgres.create_database())
    assert ferrymq("store", "repair", "--store", cluster.url, "--into", new).returncode == 0
    with closing(StompClient(cluster.add(url=new).await_active().port)) as client:
        client.subscribe("/queue/q").expect(*kept)


def test_a_truncated_journal_is_not_mistaken_for_a_new_one(cluster, tmp_path):
    cluster.add().await_active().stop()
    cluster.sql("TRUNCATE ferrymq_journal")
    assert "the segment is missing" in expect_failure(*serve(cluster.url, tmp_path))
    assert "the segment is missing" in expect_failure("store", "check", "--store", cluster.url)
    assert "has a journal" in expect_failure(
        "store", "import", FORMAT_1_EXPORT, "--store", cluster.url
    )


def create_version_1(cluster):
    """Creates the tables of FerryMQ 0.1.0, and fills them with a journal from that release."""
    statements = f"""
        SET ROLE {USER};
        CREATE TABLE ferrymq_journal (segment bigint, start bigint, size integer NOT NULL,
            bytes bytea NOT NULL, PRIMARY KEY (segment, start));
        ALTER TABLE ferrymq_journal ALTER bytes SET STORAGE PLAIN;
        CREATE TABLE ferrymq_brokers (
            host text, port integer, seen timestamptz NOT NULL, PRIMARY KEY (host, port));
        CREATE TABLE ferrymq_store (
            version integer PRIMARY KEY, epoch bigint NOT NULL, resigned boolean NOT NULL);
        INSERT INTO ferrymq_store VALUES (1, 7, true);"""
    for path in FORMAT_1.glob("*.journal"):
        segment = path.read_bytes()
        for start in range(0, len(segment), 8000):
            row = segment[start : start + 8000]
            stored = row.rstrip(bytes(1)).hex()
            values = f"{int(path.stem)}, {start}, {len(row)}, decode('{stored}', 'hex')"
            statements += f"INSERT INTO ferrymq_journal VALUES ({values});"
    subprocess.run(cluster.postgres.psql(cluster.database), input=statements, text=True, check=True)


def exported_messages(*source) -> list[dict]:
    done = ferrymq("store", "export", "-", *source)
    assert done.returncode == 0, done.stderr
    lines = map(json.loads, done.stdout.splitlines())
    return [line["message"] for line in lines if "message" in line]


def test_tables_of_version_1_are_migrated_whole_and_only_by_a_broker(cluster):
    create_version_1(cluster)
    expected = exported_messages("--data-dir", FORMAT_1)
    assert expected
    assert exported_messages("--store", cluster.url) == expected
    assert "has a journal" in expect_failure(
        "store", "import", FORMAT_1_EXPORT, "--store", cluster.url
    )
    assert cluster.sql("SELECT version FROM ferrymq_store") == "1"

    cluster.add().await_active().stop()
    assert cluster.sql("SELECT version FROM ferrymq_store") == "2"
    assert exported_messages("--store", cluster.url) == expected
    cluster.sql(f"DELETE FROM ferrymq_journal WHERE {NEWEST}")
    assert "the journal is damaged" in expect_failure("store", "check", "--store", cluster.url)


def test_a_migration_that_is_not_permitted_says_so_and_changes_nothing(cluster, tmp_path):
    create_version_1(cluster)
    cluster.sql("REVOKE CREATE ON SCHEMA public FROM PUBLIC, pg_database_owner")
    assert "needs the right to create a table" in expect_failure(*serve(cluster.url, tmp_path))
    assert cluster.sql("SELECT version FROM ferrymq_store") == "1"


def test_tables_of_a_later_release_are_left_alone(cluster, tmp_path):
    cluster.add().await_active().stop()
    cluster.sql("UPDATE ferrymq_store SET version = 3")
    assert "format version 3" in expect_failure(*serve(cluster.url, tmp_path))


def test_a_mistake_in_the_url_ends_the_start_and_names_its_cause(cluster, tmp_path):
    for url, cause in [
        (cluster.url.replace(PASSWORD, f"{PASSWORD}-not"), "password authentication failed"),
        (cluster.url.replace(f":{PASSWORD}", ""), "password missing"),
        (cluster.url.replace(PASSWORD, f"a@{PASSWORD}"), "%40"),
        (f"{cluster.url}-not", "does not exist"),
        (f"{cluster.url}?sslmode=require", "does not support TLS"),
        (cluster.url.replace("postgres", "mysql"), "postgres://"),
    ]:
        assert cause in expect_failure(*serve(url, tmp_path))
    assert "--in-memory" in expect_failure("serve", "--store", cluster.url, "--in-memory")


def test_the_password_can_stay_off_the_command_line_and_is_never_shown(cluster, tmp_path):
    bare = cluster.url.replace(f":{PASSWORD}", "")
    cluster.add("--log=debug", url=bare, environment={"PGPASSWORD": PASSWORD}).await_active()
    for command in "serve", "store":
        assert "FERRYMQ_STORE" in ferrymq(command, "-h", env={"FERRYMQ_STORE": cluster.url}).stdout
    settings = tmp_path / "ferrymq.toml"
    settings.write_text(f'store = "{cluster.url}"')
    assert "no damage" in ferrymq("store", "check", "--config", settings).stdout
    for line in f'stor = "{cluster.url}"', f"store = {cluster.url}", f'store = "{cluster.url}?a=b"':
        settings.write_text(line)
        expect_failure("check", "--config", settings)


def test_a_broker_waits_for_an_unreachable_database_and_tries_each_host(cluster):
    away = cluster.proxies[cluster.add().await_active()]
    cluster.nodes[0].stop()
    away.cut()
    hosts = cluster.url.replace("@", f"@127.0.0.1:{away.port},")
    cluster.postgres.stop("fast")
    node = cluster.add(url=f"{hosts}?connect_timeout=1")
    wait_until(lambda: "refused" in node.readiness()[1], "the reason")
    cluster.postgres.start()
    node.await_active()


@pytest.fixture
def certified(tmp_path):
    """Yields a server that has a certificate for `localhost` and trusts a client certificate."""
    for name, subject in [("server", "localhost"), ("client", "certified")]:
        files = ["-keyout", f"{name}.key", "-out", f"{name}.crt"]
        names = ["-subj", f"/CN={subject}", "-addext", f"subjectAltName=DNS:{subject}"]
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        command = ["openssl", "req", "-x509", *key, *names, *files]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    with Postgres.running() as postgres:
        for name in "server.key", "server.crt", "client.crt":
            postgres.write(name, (tmp_path / name).read_text())
        postgres.write("postgresql.auto.conf", "ssl = on\nssl_ca_file = 'client.crt'\n")
        postgres.sql("CREATE ROLE certified LOGIN")
        postgres.stop("fast")
        postgres.start()
        yield postgres


def test_sslmode_behaves_as_it_does_in_psql(certified, tmp_path):
    by_address = certified.url("postgres")
    by_name = by_address.replace("127.0.0.1", "localhost")
    as_client = by_name.replace(f"{USER}:{PASSWORD}", "certified")
    psql = certified.psql("postgres")[0]
    (tmp_path / "home" / ".postgresql").mkdir(parents=True)
    shutil.copy(tmp_path / "client.crt", tmp_path / "home" / ".postgresql" / "root.crt")
    for url, variables, connects in [
        (f"{by_address}?channel_binding=require", {}, True),
        (f"{by_address}?channel_binding=require&sslmode=disable", {}, False),
        (f"{by_address}?sslmode=require", {}, True),
        (f"{by_address}?sslmode=require&sslrootcert=client.crt", {}, False),
        (f"{by_address}?sslmode=require", {"HOME": tmp_path / "home"}, False),
        (f"{by_address}?sslmode=verify-ca&sslrootcert=server.crt", {}, True),
        (f"{by_address}?sslmode=verify-ca&sslrootcert=client.crt", {}, False),
        (f"{by_address}?sslmode=verify-full&sslrootcert=server.crt", {}, False),
        (f"{by_name}?sslmode=verify-full&sslrootcert=server.crt", {}, True),
        (f"{by_name}?sslmode=verify-full&sslrootcert=system", {}, False),
        (by_address, {"PGSSLMODE": "verify-full", "PGSSLROOTCERT": "server.crt"}, False),
        (f"{as_client}?sslmode=require", {}, False),
        (f"{as_client}?sslcert=client.crt&sslkey=client.key", {}, True),
    ]:
        options = {"cwd": tmp_path, "env": {"HOME": tmp_path, **variables}}
        error = expect_failure("store", "check", "--store", url, **options)
        assert ("holds no journal" in error) == connects, (url, error)
        theirs = subprocess.run([psql, "-Xwc", "", url], capture_output=True, **options)
        assert (theirs.returncode == 0) == connects, (url, theirs.stderr)
