"""The brokers in the race: how each is installed, started and addressed."""

from .activemq import Artemis, Classic
from .base import Broker, Feature, Instance, Ports, scheme
from .certificate import Certificate
from .ferrymq import FerryMQ
from .rabbitmq import RabbitMQ
from .references import Floor, Nats

NAMES = {
    FerryMQ.name: "FerryMQ",
    Artemis.name: "Artemis",
    Classic.name: "Classic",
    RabbitMQ.name: "RabbitMQ",
}
"""Maps each broker's name in options and results files to its name in tables."""

REFERENCES = {Floor.name: "Floor", Nats.name: "NATS"}
"""The same for the servers that are not peers."""

__all__ = [
    "NAMES",
    "REFERENCES",
    "Artemis",
    "Broker",
    "Certificate",
    "Classic",
    "Feature",
    "FerryMQ",
    "Floor",
    "Instance",
    "Nats",
    "Ports",
    "RabbitMQ",
    "scheme",
]
