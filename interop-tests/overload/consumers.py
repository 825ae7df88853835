"""Consumers that misbehave: they stall, shut windows, never acknowledge, reject or vanish."""

import asyncio
import itertools

from .actor import Actor, over
from .raw_http import api_path, encode_request
from .route import AMQP, EVERY, HTTP, MESSAGING
from .topology import KIB, LARGEST


@over(MESSAGING)
async def stall_on_queue(actor: Actor):
    """Subscribes to a queue on several connections, and reads from none of them."""
    for _ in range(actor.rng.choice([1, 8])):
        await (await actor.connect()).subscribe([actor.queue], actor.rng.choice([None, 1, 1000]))
    await actor.flood(actor.queue, actor.rng.choice([actor.medium, actor.large])())


@over(MESSAGING)
async def stall_on_topic(actor: Actor):
    """Subscribes to a topic on many connections, and reads from none of them."""
    for _ in range(actor.rng.choice([20, 60])):
        await (await actor.connect()).subscribe([actor.topic], actor.rng.choice([None, 10]))
    await actor.flood(actor.topic, actor.rng.choice([actor.medium, actor.large])())


@over(MESSAGING)
async def stall_many_subscriptions(actor: Actor):
    """Subscribes to one topic many times on one connection, and stops reading."""
    await (await actor.connect()).subscribe([actor.topic] * actor.rng.choice([50, 200]), None)
    await actor.flood(actor.topic, actor.small())


@over(MESSAGING)
async def stall_on_many_topics(actor: Actor):
    """Subscribes to thousands of topics on one connection, and stops reading."""
    topics = [f"{actor.topic}.{n}" for n in range(actor.rng.choice([1000, 4000]))]
    await (await actor.connect()).subscribe(topics, None)
    await actor.flood(",".join(actor.rng.sample(topics, 20)), actor.message(200, 16 * KIB))


@over(MESSAGING)
async def stall_on_other_node(actor: Actor):
    """Subscribes to a topic and a queue on the other node, and stops reading."""
    await (await actor.connect(actor.peer)).subscribe([actor.topic, actor.queue], None)
    await asyncio.sleep(0.2)  # A subscription reaches the other nodes after it is confirmed.
    await actor.flood(f"{actor.topic},{actor.queue}", actor.medium())


@over(AMQP)
async def shut_windows(actor: Actor):
    """Reads all input, but lets each session window close in the middle of a large message."""
    consumers = []
    for _ in range(actor.rng.choice([4, 8])):
        consumers.append(consumer := await actor.connect(window=actor.rng.choice([0, 1, 10])))
        await consumer.subscribe([actor.queue], prefetch=1)

    async def read(consumer):
        with actor.tolerating_refusals():
            await consumer.stream.discard()

    actor.quota = len(consumers) * LARGEST
    await actor.together(actor.flood(actor.queue, actor.message(LARGEST)), *map(read, consumers))


@over(EVERY)
async def never_acknowledge(actor: Actor):
    consumer, is_http = await actor.connect(), actor.route in HTTP
    await consumer.subscribe([actor.queue], prefetch=1_000_000)

    async def lease():
        while True:
            await consumer.receive()

    message = actor.medium() if is_http or actor.rng.random() < 0.5 else actor.small()
    read = lease if is_http else consumer.stream.discard
    await actor.together(actor.flood(actor.queue, message), read())


@over(EVERY)
async def reject(actor: Actor):
    """Builds a backlog, and rejects it late in the round, when the disk may be full."""
    await actor.flood(actor.queue, actor.rng.choice([actor.medium, actor.large])())
    await asyncio.sleep(actor.rng.uniform(0, 2))
    consumer = await actor.connect()
    await consumer.subscribe([actor.queue], prefetch=10)
    while True:
        await consumer.settle(await consumer.receive(), reject=True)


@over(EVERY)
async def vanish(actor: Actor):
    """Again and again resets connections that hold a delivery or half of a send."""
    message = actor.message(100 * KIB, 600 * KIB, LARGEST // 4)

    async def come_and_go():
        while True:
            with await actor.route.connect(actor.main) as consumer:
                await consumer.subscribe([actor.queue], prefetch=3)
                await consumer.receive()
            with await actor.route.connect(actor.main) as producer:
                await producer.send_part(actor.queue, message, 0.5)
            await asyncio.sleep(0.1)

    await actor.together(actor.flood(actor.queue, message), come_and_go(), come_and_go())


@over(HTTP)
async def download_slowly(actor: Actor):
    """Downloads and receives large messages on many connections, a few bytes at a time."""
    client, path = await actor.connect(), api_path(actor.queue)
    await client.send(actor.queue, actor.message(LARGEST), 4)
    await client.confirm()
    page = await client.json("GET", f"{path}/messages?limit=1")
    body = encode_request("GET", f"{path}/messages/{page['items'][0]['id']}/body")
    requests = itertools.cycle([body] * 3 + [encode_request("POST", f"{path}/receive?lease=10s")])

    async def download(request: bytes):
        with actor.tolerating_refusals():
            stream = (await actor.connect()).stream
            await stream.write(request)
            while True:
                await stream.read_exactly(4 * KIB)
                await asyncio.sleep(0.2)

    await actor.together(*map(download, itertools.islice(requests, actor.rng.choice([4, 12]))))


BEHAVIOURS = [
    stall_on_queue,
    stall_on_topic,
    stall_many_subscriptions,
    stall_on_many_topics,
    stall_on_other_node,
    shut_windows,
    never_acknowledge,
    reject,
    vanish,
    download_slowly,
]
