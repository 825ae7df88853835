"""Selectors and helper functions for the tests of the web console."""

from base64 import b64encode
from urllib.parse import quote

from proton import Condition

from .client import texts

LISTS = ["/", "/queues", "/topics", "/subscriptions", "/dead-letters", "/connections", "/consumers"]
NAMES, PREVIEWS, REASON_BADGES = "td.name > a", "td.preview", "td.why .badge"
FOCUSED = "document.activeElement.innerText"


def queue(name: str) -> str:
    return f"/queue?name={quote(name, safe='')}"


def logged_in(config) -> dict[str, str]:
    """Returns the HTTP headers that log a tab in with a client's name and password."""
    login = b64encode(f"{config.user}:{config.password}".encode()).decode()
    return {"Authorization": f"Basic {login}"}


def queued_texts(stomp, name: str) -> list[str]:
    return texts(stomp.browse(f"/queue/{name}"))


def dead_letter(client, address: str, *bodies: str, reason: str | None = None):
    """Sends these messages and rejects them with an AMQP client, so that they reach the DLQ."""
    subscription = client.subscribe(address)
    client.send_each(address, *bodies)
    for message in subscription.expect_unacked(*bodies):
        message.delivery.local.condition = reason and Condition("test:failed", reason)
        message.reject()
    subscription.close()
