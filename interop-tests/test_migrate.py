"""Tests of `ferrymq migrate` from a real RabbitMQ, Artemis and ActiveMQ Classic.

Other tests share those brokers, so each test moves only the names with its own prefix.
"""

import json
import subprocess
import time
from contextlib import closing

import pytest
from proton import Message, byte, int32, symbol

from harness.amqp_client import VALUE, section, typed
from harness.client import TIMEOUT_SECONDS
from harness.fault_proxy import FaultProxy
from harness.migration import OldBroker
from harness.remote_brokers import on_artemis, on_classic, on_rabbitmq
from harness.secured import SecuredBroker
from harness.stomp_client import StompClient

pytestmark = pytest.mark.timeout(600)  # The first run downloads the brokers.

RABBITMQ = pytest.param("rabbitmq", marks=on_rabbitmq)
ARTEMIS = pytest.param("artemis", marks=on_artemis)
CLASSIC = pytest.param("classic", marks=on_classic)
on_all = pytest.mark.parametrize("old", [RABBITMQ, ARTEMIS, CLASSIC], indirect=True)
on_activemq = pytest.mark.parametrize("old", [ARTEMIS, CLASSIC], indirect=True)


def only_on(product):
    return pytest.mark.parametrize("old", [product], indirect=True)


JMS_TYPE = symbol("x-opt-jms-msg-type")
HOUR = 3_600_000


@pytest.fixture
def old(request, broker, tmp_path):
    return OldBroker(request.getfixturevalue(request.param), broker, tmp_path)


def counts(done, name) -> list[str]:
    """Returns the numbers in the table's row for `name`."""
    [row] = [line.split() for line in done.stdout.splitlines() if line.startswith(f"{name} ")]
    return [cell for cell in row if cell.isdigit()]


def numbered(count, **fields):
    return [Message(str(number), durable=True, **fields) for number in range(count)]


def take(subscription, count):
    messages = [subscription.receive() for _ in range(count)]
    assert subscription.available() == []
    return messages


def api(broker, path):
    return json.loads(broker.get(f"/api/{path}"))


def six_bodies():
    java = "application/x-java-serialized-object"
    bodies = [
        Message(),
        Message(b"\xac\xed\x00\x05t\x00\x02hi", inferred=True, content_type=java),
        Message({"price": 19.5, "count": int32(2)}),
        Message(b"a\0\xff", inferred=True),
        Message(["a", True, int32(7)], inferred=True),
        Message("grüß\0"),
    ]
    for jms_type, message in enumerate(bodies):
        message.annotations, message.durable = {JMS_TYPE: byte(jms_type)}, True
        message.id, message.correlation_id = f"ID:order-{jms_type}", "basket"
        message.subject, message.group_id = "order", "north"
        message.properties = {"count": int32(3), "rush": True}
    return bodies


@on_all
def test_queues_keep_their_order_ids_headers_and_bodies(old, broker, amqp):
    bodies, long, sent = old.queue("bodies"), old.queue("long"), six_bodies()
    with old.amqp() as client:
        for message in sent:
            # RabbitMQ refuses a message without a body section, and proton writes none for a null.
            null = section(VALUE, None) if message.body is None else b""
            client.send_message(old.address(bodies), message.encode() + null)
    old.send(old.address(long), numbered(600))

    plan = old.migrate("--dry-run")
    assert (counts(plan, bodies), counts(plan, long)) == (["6", "0", "0"], ["600", "0", "0"])
    assert api(broker, "queues")["items"] == []

    done = old.migrate()
    assert counts(done, bodies) == ["6", "6", "6", "0"]
    assert counts(done, long) == ["600", "600", "600", "0"]
    assert not (old.directory / "ferrymq-migrate.json").exists()
    assert [one.text for one in take(amqp.subscribe(long), 600)] == [str(n) for n in range(600)]
    for original, moved in zip(sent, take(amqp.subscribe(bodies), 6), strict=True):
        assert typed(moved.body[1]) == typed(original.body)
        assert moved.annotations[JMS_TYPE] == original.annotations[JMS_TYPE]
        for field in ("id", "correlation_id", "subject", "group_id", "durable"):
            assert getattr(moved.amqp, field) == getattr(original, field), field
        assert typed(original.properties).items() <= typed(moved.properties).items()


@on_all
def test_a_killed_run_resumes_without_losing_or_doubling_equal_messages(old, broker, amqp):
    queue = old.queue("resumed")
    # Nothing tells the messages with the same text apart.
    texts = [str(number // 50) * 1000 for number in range(400)]
    old.send(old.address(queue), [Message(text, durable=True) for text in texts])

    def depth():
        return sum(one["messages"] for one in api(broker, "queues")["items"])

    # FerryMQ gets a part of a batch, whose confirmations never all reach the command.
    with closing(FaultProxy(broker.port)) as proxy:
        proxy.cut_after(150_000)
        with subprocess.Popen(old.command(port=proxy.port), cwd=old.directory) as run:
            try:
                deadline = time.monotonic() + 3 * TIMEOUT_SECONDS
                while not (proxy.is_cut and depth() > 8):
                    assert time.monotonic() < deadline
                    assert run.poll() is None
                    time.sleep(0.02)
            finally:
                run.kill()
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while counts(old.migrate("--dry-run"), queue)[-1] != "0":
        assert time.monotonic() < deadline, "the source has not taken its messages back"

    assert "in flight in an earlier run" in old.migrate().stderr
    assert [one.text for one in take(amqp.subscribe(queue), 400)] == texts


@on_all
@pytest.mark.settings('[limits]\nmessage_size = "64 KiB"')
def test_a_refused_message_is_listed_and_stays_at_the_source(old, amqp):
    queue = old.queue("refused")
    texts = {"ID:before": "a", "ID:large": "x" * 80_000, "ID:after": "b"}
    old.send(old.address(queue), [Message(text, id=id, durable=True) for id, text in texts.items()])
    done = old.migrate(status=1)
    assert counts(done, queue) == ["3", "2", "2", "1"]
    assert "ID:large stays at the source: it is larger than" in done.stderr
    assert [one.text for one in take(amqp.subscribe(queue), 2)] == ["a", "b"]
    with old.amqp() as client:
        assert client.subscribe(old.address(queue)).receive().text == texts["ID:large"]


@only_on(RABBITMQ)
def test_rabbitmqs_queues_can_come_from_a_definitions_file(old, amqp):
    dead = old.queue("dead", **{"x-queue-type": "quorum"})
    work = old.queue("work", **{"x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead})
    stream = old.queue("stream", **{"x-queue-type": "stream"})
    # RabbitMQ ignores both properties. FerryMQ must neither drop nor delay the messages for them.
    properties = {"_AMQ_DUPL_ID": "same", "x-delay": HOUR}
    old.send(old.address(work), numbered(2, properties=properties, expiry_time=1))
    with old.amqp() as client:
        for message in take(client.subscribe(old.address(work)), 2):
            message.reject()
    queues = [{"name": name, "vhost": "/"} for name in (dead, work, stream)]
    queues.append({"name": "elsewhere", "vhost": "shop"})
    (old.directory / "rabbit.json").write_text(json.dumps({"queues": queues}))

    done = old.migrate("--definitions", "rabbit.json", status=1)
    assert f"not moved: {stream}: it is a stream" in done.stderr
    assert "the virtual host shop has queues too" in done.stderr
    assert "only the queues in rabbit.json were checked, 3 in this virtual host" in done.stderr
    letters = take(amqp.subscribe(dead), 2)
    assert [letter.annotations["x-first-death-queue"] for letter in letters] == [work, work]
    assert letters[0].properties["ferrymq_original_dupl_id"] == "same"


@only_on(CLASSIC)
def test_classics_dead_letters_say_where_they_came_from(old, amqp):
    queue = old.queue("failing")
    old.send(old.address(queue), [Message("a", id=f"ID:{queue}", durable=True)])
    old.send(old.address(queue), [Message("b", id=queue, durable=True)])
    old.send(old.address(queue), [Message("c", durable=True)])
    with old.amqp() as client:
        for message in take(client.subscribe(old.address(queue)), 3):
            message.reject()
    old.migrate(only="ActiveMQ.DLQ")
    letters = amqp.subscribe("ActiveMQ.DLQ").available()
    origins = [(one.text, one.properties.get("originalDestination")) for one in letters]
    assert origins[-3:] == [(text, f"/queue/{queue}") for text in "abc"]


@only_on(ARTEMIS)
def test_artemiss_dead_letters_say_where_they_came_from(old, amqp):
    old.send(old.address("failing"), numbered(1))
    with old.amqp() as client:
        client.subscribe(old.address("failing")).receive().reject()
    assert old.migrate(only="DLQ.failing").stderr == ""
    [letter] = take(amqp.subscribe("DLQ.failing"), 1)
    assert letter.annotations["x-opt-ORIG-QUEUE"] == "failing"


@only_on(ARTEMIS)
@pytest.mark.settings('[[policy]]\nqueues = "*.full"\nmax_messages = 5')
def test_a_full_queue_leaves_the_rest_at_the_source_in_order(old, amqp):
    queue = old.queue("full")
    old.send(old.address(queue), numbered(300))
    assert counts(old.migrate(status=1), queue) == ["300", "5", "5", "295"]
    assert [one.text for one in take(amqp.subscribe(queue), 5)] == list("01234")
    with old.amqp() as client:
        rest = take(client.subscribe(old.address(queue)), 295)
    assert [one.text for one in rest] == [str(number) for number in range(5, 300)]


def drop_oldest(kind, pattern, limit):
    return f'[[policy]]\n{kind} = "{pattern}"\noverflow = "drop-oldest"\n{limit}\n'


@only_on(ARTEMIS)
@pytest.mark.settings(
    drop_oldest("queues", "*.capped", "max_messages = 5")
    + drop_oldest("queues", "*.sized", 'max_bytes = "1 MiB"')
)
def test_a_backlog_that_a_queue_might_drop_stays_at_the_source(old, amqp):
    capped, sized = old.queue("capped"), old.queue("sized")
    old.send(old.address(capped), numbered(5))
    old.send(old.address(sized), numbered(1))
    done = old.migrate(status=1)
    assert counts(done, capped) == ["5", "5", "5", "0"]
    assert counts(done, sized) == ["1", "0", "0", "1"]
    assert "drops its oldest messages beyond max_bytes" in done.stderr

    old.send(old.address(capped), numbered(1))
    assert "beyond max_messages = 5" in old.migrate("--dry-run", only=capped, status=1).stderr
    assert counts(old.migrate(status=1), capped) == ["1", "0", "0", "1"]
    assert [one.text for one in take(amqp.subscribe(capped), 5)] == list("01234")


@only_on(ARTEMIS)
@pytest.mark.parametrize(
    "place",
    [
        pytest.param(place, marks=pytest.mark.settings(drop_oldest(*rule, "max_messages = 2")))
        for place, rule in (("the staging queue", ("queues", ">")), ("/topic/", ("topics", ">")))
    ],
)
def test_a_backlog_that_a_subscription_might_drop_stays_at_the_source(old, place):
    topic = f"{old.prefix}.prices"
    with old.amqp(old.prefix) as client:
        client.subscribe(old.topic(topic), durable="audit").close()
    old.send(old.topic(topic), numbered(3))
    done = old.migrate(status=1)
    assert counts(done, f"{old.prefix}.audit") == ["3", "0", "0", "3"]
    assert f"it may not fit in {place}" in done.stderr


@only_on(CLASSIC)
@pytest.mark.settings(drop_oldest("queues", "*.capped", "max_messages = 2"))
def test_classics_queues_are_read_although_their_counts_have_drifted(old, amqp):
    queue, capped, empty = old.queue("drifted"), old.queue("capped"), old.queue("empty")
    for name in (queue, capped):
        old.send(old.address(name), numbered(3))
    with old.amqp() as client:
        client.subscribe(old.address(empty)).close()
    with old.drifted_counts():
        done = old.migrate(status=1)
    assert counts(done, queue) == ["0", "3", "3", "0"]
    assert counts(done, empty) == ["0", "0", "0", "0"]
    assert f"stays at the source: it may not fit in /queue/{capped}" in done.stderr
    assert [one.text for one in take(amqp.subscribe(capped), 2)] == ["0", "1"]
    assert counts(old.migrate("--dry-run", status=1), capped) == ["1", "0", "0"]


@only_on(CLASSIC)
def test_classics_subscriptions_with_ambiguous_names_are_listed(old):
    queue, topic = f"{old.prefix}:audit", old.topic(f"{old.prefix}.prices")
    for client_id, name in ((old.prefix, "audit"), (old.prefix, "a:b"), (f"{old.prefix}:a", "b")):
        with old.amqp(client_id) as client:
            client.subscribe(topic, durable=name).close()
    old.send(topic, numbered(2))
    old.send(old.address(queue), numbered(1))
    done = old.migrate(*old.no_local_none, status=1)
    assert counts(done, queue) == ["1", "1", "1", "0"]
    for name in ("audit#1", "a:b#1", "a:b#2"):
        assert counts(done, f"{old.prefix}:{name}") == ["2", "0", "2"]
        assert f"not moved: {old.prefix}:{name}: the subscription" in done.stderr


@only_on(RABBITMQ)
def test_a_consumer_at_rabbitmq_may_hold_messages_that_are_not_counted(old):
    queue = old.queue("held")
    old.send(old.address(queue), numbered(1))
    with old.amqp() as client:
        client.subscribe(old.address(queue)).receive()
        assert (
            f"not moved: {queue}: any messages that its consumers" in old.migrate(status=1).stderr
        )


@only_on(ARTEMIS)
@pytest.mark.settings("", in_memory=True)
def test_a_target_that_stores_nothing_is_refused(old):
    old.send(old.address(old.queue("kept")), numbered(1))
    for flags in ([], ["--dry-run"]):
        assert "--in-memory" in old.migrate(*flags, status=2).stderr


@on_classic
def test_a_user_is_warned_about_schedules_and_unknown_storage(classic, tmp_path, monkeypatch):
    with SecuredBroker(tmp_path) as broker:
        login = broker.add("mover", "--send > --consume > --manage >")
        monkeypatch.setenv("FERRYMQ_PASSWORD", login.password)
        old = OldBroker(classic, broker, tmp_path)
        stomp = StompClient(classic.ports["stomp"])
        stomp.send_frame(f"/queue/{old.queue('cron')}", "a", {"AMQ_SCHEDULED_CRON": "0 0 1 1 *"})
        stomp.drop()
        for flags in (["--dry-run"], []):
            done = old.migrate("--user", "mover", *flags, only="ActiveMQ.Scheduler")
            assert 'jobs become belong to the user "mover"' in done.stderr
            assert "make sure that it does not run with --in-memory" in done.stderr


@on_activemq
def test_durable_subscriptions_keep_their_selectors_and_their_own_backlogs(old, broker, connect):
    topic = f"{old.prefix}.prices"
    selectors = {"all": None, "red": "colour = 'red'", "idle": "colour = 'none'"}
    with old.amqp(old.prefix) as client:
        for name, selector in selectors.items():
            client.subscribe(old.topic(topic), durable=name, selector=selector).close()
    colours = ["red", "blue", "red"]
    old.send(
        old.topic(topic),
        [Message(str(n), durable=True, properties={"colour": c}) for n, c in enumerate(colours)],
    )

    done = old.migrate(*old.no_local_none)
    separator = ":" if old.product == "classic" else "."
    assert counts(done, f"{old.prefix}{separator}red") == ["2", "2", "2", "0"]
    assert api(broker, "queues")["items"] == []
    # The subscriptions still exist at the source, and a second run finds them empty.
    assert counts(old.migrate(*old.no_local_none), f"{old.prefix}{separator}red") == [
        "0",
        "0",
        "0",
        "0",
    ]

    client = connect("amqp", client_id=old.prefix)
    client.send(f"/topic/{topic}", "new", properties={"colour": "none"})
    expected = {"all": ["0", "1", "2", "new"], "red": ["0", "2"], "idle": ["new"]}
    for name, selector in selectors.items():
        resumed = client.subscribe(f"/topic/{topic}", durable=name, selector=selector)
        assert [one.text for one in resumed.available()] == expected[name]


@only_on(CLASSIC)
def test_classics_no_local_wildcard_and_virtual_topic_subscriptions(old, broker, connect):
    others = {"durable": "others", "no_local": True, "selector": "colour IS NULL"}
    virtual = f"VirtualTopic.{old.prefix}"
    with old.amqp(old.prefix) as client:
        client.subscribe(old.topic(f"{old.prefix}.>"), **others).close()
        client.subscribe(old.address(f"Consumer.audit.{virtual}")).destroy()
    for topic in (f"{old.prefix}.a", f"{old.prefix}.b", virtual):
        old.send(old.topic(topic), [Message(topic, durable=True)])
    old.restart()
    assert "--no-local" in old.migrate(status=1).stderr
    assert "no subscription" in old.migrate("--no-local", "misspelt", status=5).stderr
    old.migrate("--no-local", f"{old.prefix}:others", "--only", f"Consumer.audit.{virtual}")
    client = connect("amqp", client_id=old.prefix)
    # FerryMQ would empty the subscription here, if it had been created without no-local.
    resumed = client.subscribe(f"/topic/{old.prefix}.>", **others)
    topics = [f"{old.prefix}.a", f"{old.prefix}.b"]
    assert sorted(one.text for one in take(resumed, 2)) == topics
    [found] = [one for one in api(broker, "subscriptions")["items"] if one["name"] == "others"]
    held = api(broker, f"subscriptions/{found['id']}/messages")["items"]
    assert sorted(one["destination"] for one in held) == [f"/topic/{topic}" for topic in topics]
    assert client.subscribe(f"Consumer.audit.{virtual}").receive().text == virtual


@only_on(ARTEMIS)
def test_artemiss_shared_subscriptions_and_dotted_client_ids(old, connect):
    topic, client_id = f"{old.prefix}.prices", f"{old.prefix}.shop"
    shared = {"durable": f"{old.prefix}|global", "capabilities": ["topic", "shared", "global"]}
    with old.amqp(client_id) as client:
        client.subscribe(old.topic(topic), durable="audit").close()
        client.subscribe(old.topic(topic), **shared).close()
        client.subscribe(f"{topic}::{old.prefix}-named", capabilities=["topic"]).close()
        client.send_message(old.topic(topic), Message("kept", durable=True))
    assert "give --client-id" in old.migrate("--dry-run", status=1).stderr
    done = old.migrate("--client-id", client_id)
    client = connect("amqp", client_id=client_id)
    for resumed in (
        client.subscribe(f"/topic/{topic}", durable="audit"),
        client.subscribe(f"/topic/{topic}", **shared),
        client.subscribe(f"{topic}::{old.prefix}-named"),
    ):
        assert [one.text for one in resumed.available()] == ["kept"], done.stdout


@on_activemq
def test_a_subscription_that_differs_in_ferrymq_is_left_alone(old, broker, connect):
    topic = f"{old.prefix}.prices"
    with old.amqp(old.prefix) as client:
        client.subscribe(old.topic(topic), durable="audit").close()
    old.send(old.topic(topic), numbered(1))
    client = connect("amqp", client_id=old.prefix)
    client.subscribe("/topic/other", durable="audit").close()
    client.send("/topic/other", "kept")
    assert "another topic or selector" in old.migrate(*old.no_local_none, status=1).stderr
    [kept] = api(broker, "subscriptions")["items"]
    assert (kept["topics"], kept["messages"]) == (["other"], 1)


@only_on(ARTEMIS)
def test_artemiss_scheduled_messages_keep_their_times(old, broker, amqp):
    queue, due = old.queue("later"), int(time.time() * 1000) + HOUR
    at = {symbol("x-opt-delivery-time"): due}
    old.send(old.address(queue), [*numbered(3, annotations=at), Message("now", durable=True)])
    # A STOMP message is stored in the Core format, as those of Artemis's own clients are.
    stomp = StompClient(old.remote.ports["stomp"])
    stomp.send_frame(old.address(queue), "core", {"AMQ_SCHEDULED_TIME": due + 5})
    stomp.drop()
    assert counts(old.migrate("--dry-run"), queue) == ["5", "4", "0"]
    assert counts(old.migrate(), queue) == ["5", "5", "5", "0"]
    delayed = api(broker, f"queues/{queue}/messages?state=delayed")["items"]
    assert [one["body"]["content"] for one in delayed] == ["0", "1", "2", "core"]
    assert [one["due"] for one in delayed] == pytest.approx([due, due, due, due + 5], abs=2)
    assert [one.text for one in amqp.subscribe(queue).available()] == ["now"]


@only_on(CLASSIC)
def test_classics_scheduled_jobs_keep_their_times_and_destinations(old, broker):
    queue, topic, sent = old.queue("later"), f"{old.prefix}.news", time.time() * 1000
    stomp = StompClient(old.remote.ports["stomp"])
    later = {"AMQ_SCHEDULED_DELAY": HOUR, "persistent": "true"}
    repeats = {"AMQ_SCHEDULED_PERIOD": 2 * HOUR, "AMQ_SCHEDULED_REPEAT": 3}
    stomp.send_frame(f"/queue/{queue}", "repeated", later | repeats)
    stomp.send_frame(f"/queue/{queue}.cron", "yearly", {"AMQ_SCHEDULED_CRON": "0 0 1 1 *"})
    stomp.send_frame(f"/topic/{topic}", "published", later)
    stomp.drop()
    # Classic's MBean shows only 400 messages at a time.
    delays = [HOUR + 5000 * number for number in range(450)]
    jobs = [Message(str(delay), properties={"AMQ_SCHEDULED_DELAY": delay}) for delay in delays]
    for job in jobs:
        job.creation_time = sent / 1000
    old.send(old.address(queue), jobs)

    done = old.migrate(only="ActiveMQ.Scheduler")
    assert counts(done, "ActiveMQ.Scheduler") == ["453", "453", "0"]
    delayed = api(broker, f"queues/{queue}/messages?state=delayed&limit=1000")["items"]
    assert [one["body"]["content"] for one in delayed] == [str(delay) for delay in delays]
    assert all(one["headers"]["persistent"] for one in delayed)
    assert [one["due"] - sent for one in delayed] == pytest.approx(delays, abs=30_000)
    schedules = {one["destination"]: one for one in api(broker, "schedules")["items"]}
    assert schedules[f"/queue/{queue}.cron"]["cron"] == "0 0 1 1 *"
    for destination, repeat in ((f"/queue/{queue}", 3), (f"/topic/{topic}", 0)):
        assert schedules[destination]["next"] == pytest.approx(sent + HOUR, abs=30_000)
        assert schedules[destination]["repeat"] == repeat


@only_on(RABBITMQ)
def test_each_broker_gets_only_its_own_password(old, monkeypatch):
    old.queue("empty")
    monkeypatch.setenv("FERRYMQ_PASSWORD", "race")
    assert "FERRYMQ_FROM_PASSWORD" in old.migrate("--from-user", "race", status=2).stderr
    monkeypatch.setenv("FERRYMQ_FROM_PASSWORD", "wrong")
    assert "refused the login" in old.migrate("--from-user", "race", status=4).stderr
    monkeypatch.setenv("FERRYMQ_FROM_PASSWORD", "race")
    old.migrate("--from-user", "race")


@only_on(ARTEMIS)
def test_a_wrong_target_or_name_moves_nothing(old):
    queue = old.queue("kept")
    old.send(old.address(queue), numbered(1))
    assert "is not FerryMQ" in old.migrate(port=old.remote.ports["amqp"], status=2).stderr
    assert "nothing named" in old.migrate("--skip", "misspelt", status=5).stderr
    assert "--state" in old.migrate("--state", "missing/state.json", status=1).stderr
    assert "moved 0 messages" in old.migrate("--skip", queue).stdout
    assert counts(old.migrate("--dry-run"), queue) == ["1", "0", "0"]
