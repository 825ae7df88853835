"""The brokers in the race: how each is installed, started and addressed."""

from .activemq import Artemis, Classic
from .base import Broker, Feature, Instance, Ports, scheme
from .certificate import Certificate
from .ferrymq import FerryMQ
from .rabbitmq import RabbitMQ

NAMES = {
    FerryMQ.name: "FerryMQ",
    Artemis.name: "Artemis",
    Classic.name: "Classic",
    RabbitMQ.name: "RabbitMQ",
}
"""Maps each broker's name in options and results files to its name in tables."""

__all__ = [
    "NAMES",
    "Artemis",
    "Broker",
    "Certificate",
    "Classic",
    "Feature",
    "FerryMQ",
    "Instance",
    "Ports",
    "RabbitMQ",
    "scheme",
]
