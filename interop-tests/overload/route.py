"""A protocol with a transport, and the connections that are made with them."""

import random
from dataclasses import dataclass

from .client import RawClient
from .raw_amqp import RawAmqp
from .raw_http import RawHttp
from .raw_openwire import RawOpenWire
from .raw_stomp import RawStomp
from .stream import TRANSPORTS, dial
from .topology import SmallBroker

CLIENTS = {"stomp": RawStomp, "amqp": RawAmqp, "openwire": RawOpenWire, "http": RawHttp}


@dataclass(frozen=True)
class Route:
    protocol: str
    transport: str

    def __str__(self):
        return f"{self.protocol}/{self.transport}"

    async def connect(self, broker: SmallBroker, **options) -> RawClient:
        client = CLIENTS[self.protocol](await dial(broker, self.transport, self.protocol == "http"))
        try:
            await client.open(**options)
        except BaseException:
            client.stream.reset()
            raise
        return client


STOMP = [Route("stomp", transport) for transport in TRANSPORTS]
AMQP = [Route("amqp", transport) for transport in TRANSPORTS]
HTTP = [Route("http", "tcp"), Route("http", "tls")]
OPENWIRE = [Route("openwire", "tcp"), Route("openwire", "tls")]
MESSAGING = STOMP + AMQP + OPENWIRE
EVERY = MESSAGING + HTTP
API = HTTP[0]


def fork(rng: random.Random) -> random.Random:
    """Derives a generator for a task, so that the task's timing cannot change others' choices."""
    return random.Random(rng.getrandbits(64))
