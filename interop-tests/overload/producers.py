"""Producers that misbehave: they flood, fan out, and leave messages or transactions unfinished."""

import asyncio

from .actor import Actor, over
from .client import UNIQUE
from .raw_http import encode_send
from .route import EVERY, HTTP, MESSAGING
from .topology import BRIDGE_ROUTES, DISK_SIZE, KIB, LARGEST, MIB


@over(MESSAGING)
async def flood_small(actor: Actor):
    await actor.flood(actor.queue, actor.small())


@over(EVERY)
async def flood_large(actor: Actor):
    """Sends large messages on many connections at once."""
    message, senders = actor.large(), actor.rng.choice([2, 6, 12])
    actor.quota = max(actor.quota, senders * len(message.body))
    await actor.together(*(actor.flood(actor.queue, message) for _ in range(senders)))


@over(EVERY)
async def fill_disk(actor: Actor):
    """Sends more than the disk can hold, after a pause that lets the other clients begin."""
    await asyncio.sleep(actor.rng.uniform(1, 3))
    actor.quota = 2 * DISK_SIZE
    await actor.flood(actor.queue, actor.message(100 * KIB, MIB, LARGEST))


@over(MESSAGING)
async def flood_delayed(actor: Actor):
    delay = actor.rng.choice([1500, 3_600_000])
    await actor.flood(actor.queue, actor.small(AMQ_SCHEDULED_DELAY=delay))


@over(MESSAGING)
async def flood_duplicate_ids(actor: Actor):
    """Sends unique duplicate ids to several queues, each of which remembers its own."""
    message = actor.small(_AMQ_DUPL_ID=UNIQUE + "d" * actor.rng.choice([0, 200]))
    await actor.together(*(actor.flood(f"{actor.queue}.{n}", message) for n in range(6)))


@over(MESSAGING)
async def flood_last_values(actor: Actor):
    key = UNIQUE + "k" * actor.rng.choice([0, 200])
    await actor.flood(actor.queue, actor.small(_AMQ_LVQ_NAME=key))


@over(MESSAGING)
async def flood_groups(actor: Actor):
    """Sends each message in a new group, to a consumer that all the groups are assigned to."""
    consumer = await actor.connect()
    await consumer.subscribe([actor.queue], prefetch=None)
    message = actor.small(JMSXGroupID=UNIQUE + "g" * actor.rng.choice([0, 200]))
    await actor.together(actor.flood(actor.queue, message), consumer.stream.discard())


@over(MESSAGING)
async def leave_transactions_open(actor: Actor):
    message = actor.rng.choice([actor.small, actor.medium, actor.large])()

    async def transact():
        client = await actor.connect()
        await client.begin()
        await actor.pour(client, actor.queue, message)

    await actor.together(*(transact() for _ in range(actor.rng.choice([1, 4]))))


@over(MESSAGING)
async def flood_bridges(actor: Actor):
    """Floods the outbound bridges, whose messages come back through the inbound ones."""
    message = actor.message(500, 100 * KIB, LARGEST)
    queues = [f"/queue/junk.bridge.out.{route}" for route in BRIDGE_ROUTES]
    await actor.together(*(actor.flood(queue, message) for queue in queues))


@over(MESSAGING)
async def flood_nodes(actor: Actor):
    """Floods the link between the nodes in both directions."""
    message = actor.message(500, 100 * KIB, LARGEST)
    await actor.together(
        actor.flood(f"{actor.queue}@peer", message),
        actor.flood(f"{actor.queue}@main", message, actor.peer),
    )


@over(MESSAGING)
async def fan_out_to_queues(actor: Actor):
    """Sends to a composite destination of many queues."""
    queues = ",".join(f"{actor.queue}.{n}" for n in range(actor.rng.choice([10, 30])))
    await actor.flood(queues, actor.rng.choice([actor.small, actor.medium, actor.large])())


@over(MESSAGING)
async def fan_out_to_subscriptions(actor: Actor):
    """Publishes to many durable subscriptions whose consumer has left."""
    with await actor.connect() as client:
        names = [f"{actor.topic}::{n}" for n in range(actor.rng.choice([10, 50]))]
        await client.subscribe(names, prefetch=1)
    await actor.flood(actor.topic, actor.rng.choice([actor.small, actor.medium, actor.large])())


@over(EVERY)
async def half_send(actor: Actor):
    """Sends part of a large message on each of many connections, and never sends the rest."""
    message = actor.message(LARGEST)

    async def begin_sending(share: float):
        with actor.tolerating_refusals():
            await (await actor.connect()).send_part(actor.queue, message, share)

    shares = [actor.rng.uniform(0.1, 0.99) for _ in range(actor.rng.choice([4, 12]))]
    await actor.together(*map(begin_sending, shares))


@over(HTTP)
async def upload_slowly(actor: Actor):
    """Uploads large messages on many connections, at a rate that takes longer than a round."""
    request = encode_send(actor.queue, actor.message(LARGEST))

    async def upload(piece: int):
        with actor.tolerating_refusals():
            client = await actor.connect()
            for start in range(0, len(request), piece):
                await client.stream.write(request[start : start + piece])
                await asyncio.sleep(0.1)

    await actor.together(*(upload(actor.rng.choice([100, 64 * KIB])) for _ in range(12)))


BEHAVIOURS = [
    flood_small,
    flood_large,
    fill_disk,
    flood_delayed,
    flood_duplicate_ids,
    flood_last_values,
    flood_groups,
    leave_transactions_open,
    flood_bridges,
    flood_nodes,
    fan_out_to_queues,
    fan_out_to_subscriptions,
    half_send,
    upload_slowly,
]
