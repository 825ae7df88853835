"""Protocol pairs, which run a test with a producer and a consumer on different protocols."""

import pytest

from .amqp_client import AmqpClient
from .stomp_client import ArtemisClient, RabbitClient, StompClient

CLIENTS = {
    "amqp": AmqpClient,
    "stomp": StompClient,
    "artemis": ArtemisClient,
    "rabbitmq": RabbitClient,
}


def both_directions(*dialects: str) -> list[str]:
    return [pair for dialect in dialects for pair in (f"{dialect}-to-amqp", f"amqp-to-{dialect}")]


# This mark runs a test in every STOMP dialect, instead of only in ActiveMQ Classic's.
each_dialect = pytest.mark.parametrize(
    "pair", both_directions("stomp", "artemis", "rabbitmq"), indirect=True
)


class ProtocolPair:
    """Opens producer and consumer connections for a pair such as `stomp-to-amqp`."""

    def __init__(self, name: str, connect):
        self._connect = connect
        self.producer_kind, self.consumer_kind = name.split("-to-")

    def producer(self, **options):
        return self._connect(self.producer_kind, **options)

    def consumer(self, **options):
        return self._connect(self.consumer_kind, **options)
