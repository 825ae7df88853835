"""Purges or deletes what the misbehaving clients left, through the HTTP API."""

import asyncio

from harness.client import Refused

from .client import INTERRUPTIONS
from .raw_http import RawHttp, api_path
from .route import API
from .topology import SmallBroker

REQUEST_SECONDS = 60


async def remove_junk(broker: SmallBroker, delete: bool):
    """Empties every junk queue and durable subscription. This must work on a full disk too."""
    try:
        with await API.connect(broker) as client:
            queues = await _list(client, "queues")
            subscriptions = await _list(client, "subscriptions")
            paths = [api_path(f"/queue/{queue['name']}") for queue in queues]
            paths += [f"/api/subscriptions/{it['id']}" for it in subscriptions if it["durable"]]
            for path in paths:
                # Deleting a bridge's queue would leave the bridge in its back-off for a round.
                await _remove(client, path, delete and "junk.bridge." not in path)
    except INTERRUPTIONS as error:
        raise AssertionError(f"the junk on {broker.name} was not removed: {error!r}") from error


async def _list(client: RawHttp, kind: str) -> list[dict]:
    items, offset = [], 0
    while offset is not None:
        async with asyncio.timeout(REQUEST_SECONDS):
            page = await client.json("GET", f"/api/{kind}?search=junk&limit=1000&offset={offset}")
        items, offset = items + page["items"], page["next"]
    return items


async def _remove(client: RawHttp, path: str, delete: bool):
    try:
        async with asyncio.timeout(REQUEST_SECONDS):
            await client.request(*("DELETE", path) if delete else ("POST", f"{path}/purge"))
    except Refused as refusal:
        # An idle queue may have been removed since it was listed.
        if refusal.condition != "404":
            raise
