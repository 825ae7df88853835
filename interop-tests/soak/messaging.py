"""Soak scenarios for the messaging features. Each one cleans up what it creates."""

import json
import time
from collections import defaultdict

from harness.client import TIMEOUT_SECONDS, now_ms, sleep_until, wait_until
from harness.secured import ferrymq

from .topology import APP, MAX_FAILURES
from .worker import CheckedConsumer, Worker

WORK = "/queue/soak.work"
BACKLOG_MESSAGE_SIZE = 2048


def work_queue(worker: Worker):
    """Uses a queue that several workers share on both nodes, so they consume each other's sends."""
    batch = worker.send_some(worker.producer(), WORK)
    dropped_client = worker.connect(worker.node())
    worker.subscribe(dropped_client, WORK, prefetch=2).receive()
    worker.drop(dropped_client)
    consumer = worker.subscribe(worker.connect(worker.node()), WORK, prefetch=3)
    for _ in batch:
        consumer.take()


def topics(worker: Worker):
    name, client = worker.name(), worker.connect()
    everything = worker.subscribe(client, f"/topic/{name}.>")
    europe = worker.subscribe(client, f"/topic/{name}.*.eu")
    red = worker.subscribe(worker.connect(), f"/topic/{name}.#", selector="colour = 'red'")
    expected = {consumer: [] for consumer in (everything, europe, red)}
    producer = worker.producer()
    for _ in range(8):
        region, colour = worker.rng.choice(["eu", "us"]), worker.rng.choice(["red", "blue"])
        consumers = [everything] + [europe] * (region == "eu") + [red] * (colour == "red")
        to = f"/topic/{name}.fx.{region}"
        destinations = [consumer.destination for consumer in consumers]
        tracked = worker.send(producer, to, destinations, properties={"colour": colour})
        for consumer in consumers:
            expected[consumer].append(tracked)
    for consumer, batch in expected.items():
        consumer.expect_only(batch)


def durable(worker: Worker):
    name = worker.name()
    topic, first = f"/topic/{name}", worker.connect(client_id=name)
    worker.subscribe(first, topic, durable=name).subscription.close()
    worker.disconnect(first)
    batch = worker.send_some(worker.producer(), topic)
    again = worker.connect(client_id=name)
    consumer = worker.subscribe(again, topic, durable=name)
    consumer.expect_only(batch)
    consumer.subscription.close()
    again.delete_subscription(name, topic)


def shared(worker: Worker):
    name = worker.name()
    address, clients = f"{name}::audit", [worker.connect(), worker.connect()]
    consumers = [worker.subscribe(client, address, prefetch=2) for client in clients]
    receive_across(consumers, len(worker.send_some(worker.producer(), f"/topic/{name}", [address])))
    for client in clients:
        worker.disconnect(client)
    [subscription] = worker.local_node.items(f"topics/{name}/subscriptions")
    worker.local_node.request("DELETE", f"/api/subscriptions/{subscription['id']}")


def transactions(worker: Worker):
    source, target = f"/queue/{worker.name()}", f"/queue/{worker.name()}"
    inputs = worker.send_some(worker.producer(), source)
    client = worker.connect()
    consumer = worker.subscribe(client, source)

    aborted = client.begin()
    worker.send_some(client, target, [], transaction=aborted)
    aborted.abort()
    dropped_client = worker.connect()
    size = worker.rng.choice([None, worker.topology.memory // 8])
    worker.send(dropped_client, target, [], size, transaction=dropped_client.begin())
    worker.drop(dropped_client)

    committed = client.begin()
    outputs = worker.send_some(client, target, transaction=committed)
    for tracked in inputs:
        consumer.receive().ack(committed)
        worker.tracker.settle(source, tracked)
    committed.commit()
    assert worker.local_node.depth(source.removeprefix("/queue/")) == 0
    worker.subscribe(worker.connect(), target).expect_only(outputs)


def long_lived_connections(worker: Worker):
    """Opens and closes subscriptions and transactions on the long-lived connections."""
    for client in worker.long_lived_clients:
        for kind in "queue", "topic":
            consumer = worker.subscribe(
                client, f"/{kind}/{worker.name()}", selector="letter LIKE 'n%'"
            )
            transaction = client.begin()
            batch = worker.send_some(client, consumer.destination, transaction=transaction)
            transaction.commit()
            consumer.expect(batch)
            consumer.subscription.close()


def groups(worker: Worker):
    queue, producer, sent = f"/queue/{worker.name()}", worker.producer(), defaultdict(list)
    consumers = [worker.subscribe(worker.connect(), queue) for _ in range(2)]
    for group in worker.rng.choices("abc", k=12):
        sent[group].append(worker.send(producer, queue, group=group))
    for share in receive_across(consumers, 12):
        for group in {message.group for message in share}:
            assert [received.tracked for received in share if received.group == group] == sent[
                group
            ]


def priorities(worker: Worker):
    """Checks priority order with a browser, and with a selector for the middle priorities."""
    queue, producer, client = f"/queue/{worker.name()}", worker.producer(), worker.connect()
    sent = [
        (priority, worker.send(producer, queue, priority=priority))
        for priority in worker.rng.choices(range(10), k=10)
    ]
    sent.sort(key=lambda pair: -pair[0])
    for (_, tracked), copy in zip(sent, client.browse(queue), strict=True):
        worker.tracker.expect(tracked, ["browser"])
        worker.tracker.settle("browser", worker.tracker.check("browser", copy))
    selective = worker.subscribe(client, queue, selector="JMSPriority BETWEEN 3 AND 6")
    selective.expect_only([tracked for priority, tracked in sent if 3 <= priority <= 6])
    rest = [tracked for priority, tracked in sent if not 3 <= priority <= 6]
    worker.subscribe(client, queue).expect_only(rest)


def timing(worker: Worker):
    queue, producer = f"/queue/{worker.name()}", worker.producer()
    worker.send_some(producer, queue, [], ttl=100)
    expiry = now_ms() + 100
    lasting = worker.send(producer, queue, ttl=3_600_000)
    due = now_ms() + 300
    delayed = worker.send(producer, queue, delay=300)
    sleep_until(expiry)
    worker.subscribe(worker.connect(), queue).expect([lasting, delayed])
    assert now_ms() >= due, f"{delayed} came early"


def duplicates(worker: Worker):
    """Checks duplicate detection and last-value replacement."""
    name, client = worker.name(), worker.connect()
    queue, subscriber = f"/queue/{name}", worker.subscribe(client, f"/topic/{name}")
    keys = [{"_AMQ_DUPL_ID": f"order-{number}"} for number in range(4)]
    queued = [worker.send(worker.producer(), queue, properties=key) for key in keys]
    published = [
        worker.send(worker.producer(), subscriber.destination, properties=key) for key in keys
    ]
    for key in keys:
        worker.send(
            worker.producer(),
            worker.rng.choice([queue, subscriber.destination]),
            [],
            properties=key,
        )
    for destinations in [], [], [queue]:
        last = worker.send(
            worker.producer(), queue, destinations, properties={"_AMQ_LVQ_NAME": "price"}
        )
    subscriber.expect_only(published)
    worker.subscribe(client, queue).expect_only([*queued, last])


def retries(worker: Worker):
    """Fails a message until it is dead-lettered and replays it, and then rejects another one."""
    name = worker.name()
    queue, dead_letters = f"/queue/{name}", f"/queue/DLQ.{name}"
    consumer = worker.subscribe(worker.connect(), queue)
    tracked = worker.send(worker.producer(), queue)
    for attempt in range(1, MAX_FAILURES + 1):
        message = consumer.receive()
        assert message.delivery_count == attempt
        message.fail()
    worker.tracker.settle(queue, tracked)
    worker.tracker.expect(tracked, [queue])
    wait_until(lambda: worker.local_node.depth(f"DLQ.{name}"), "the dead letter")
    assert (
        worker.local_node.request("POST", f"/api/queues/DLQ.{name}/replay", {"all": True})["done"]
        == 1
    )
    consumer.expect([tracked])

    tracked = worker.send(worker.producer(), queue, [queue, dead_letters])
    consumer.receive().reject()
    worker.tracker.settle(queue, tracked)
    dead = worker.subscribe(worker.connect(worker.node()), dead_letters).take()
    assert dead.annotation("original-destination") == queue


def replies(worker: Worker):
    """Runs request and reply, possibly across nodes and through a long-lived connection."""
    queue, requester = f"/queue/{worker.name()}", worker.connect(worker.node())
    temporary = requester.temporary(worker.rng.choice(["queue", "topic"]))
    responses = CheckedConsumer(worker.tracker, temporary, f"{queue} responses")
    requests = worker.subscribe(worker.connect(), queue)
    for number in map(str, range(3)):
        worker.send(requester, queue, reply_to=temporary.address, correlation_id=number)
        request = requests.take()
        options = {"correlation_id": request.correlation_id}
        worker.send(worker.producer(), request.reply_to, [responses.destination], **options)
        assert responses.take().correlation_id == number


def large(worker: Worker):
    queue = f"/queue/{worker.name()}"
    size = worker.rng.randint(worker.topology.memory // 32, worker.topology.memory // 4)
    tracked = worker.send(worker.producer(), queue, size=size)
    worker.subscribe(worker.connect(worker.node()), queue).expect([tracked])


def backlog(worker: Worker):
    """Builds a backlog larger than the memory budget. `ferrymq perf` checks its messages."""

    def url(broker) -> str:
        scheme = worker.rng.choice(["stomp", "amqp"]) + worker.rng.choice(["", "s", "+ws", "+wss"])
        return f"{scheme}://{APP.user}:{APP.password}@localhost:{broker.port}"

    options = ["--to", f"/queue/{worker.name()}", "--producer-url", url(worker.local_node)]
    options += ["--consumer-url", url(worker.node()), "--tls-ca", worker.topology.authority.path]
    options += ["--persistent"] * (worker.rng.random() < 0.5)
    count = worker.topology.memory * 5 // 4 // BACKLOG_MESSAGE_SIZE
    load = f"--count {count} --backlog {count} --size {BACKLOG_MESSAGE_SIZE} --confirm 100"
    status, printed = ferrymq("perf", *options, *load.split(), "--ack", "batch", "--json")
    assert status == 0, printed
    worker.tracker.count("checked by perf", json.loads(printed)["received"])


def receive_across(consumers: list[CheckedConsumer], count: int) -> list[list]:
    """Consumes `count` messages with competing consumers, and returns what each one received."""
    shares, deadline = [[] for _ in consumers], time.monotonic() + TIMEOUT_SECONDS
    while sum(map(len, shares)) < count:
        assert time.monotonic() < deadline, f"lost: only {shares} of {count} came"
        for share, consumer in zip(shares, consumers, strict=True):
            for message in consumer.receive_available():
                consumer.ack(message)
                share.append(message)
    return shares


SCENARIOS = [
    work_queue,
    work_queue,
    work_queue,
    topics,
    durable,
    shared,
    transactions,
    groups,
    priorities,
    timing,
]
SCENARIOS += [long_lived_connections, duplicates, retries, replies, large, backlog]
