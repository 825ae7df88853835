"""A blocking wrapper of stomp.py, in the dialects of ActiveMQ Classic, Artemis and RabbitMQ."""

import itertools
import threading
import time

import stomp

from .client import TIMEOUT_SECONDS, Client, Disconnected, Refused, Subscription, now_ms
from .client_config import ANONYMOUS

# STOMP cannot ask whether more messages are coming, so the client waits this long after a round
# trip. On a slow machine the wait may miss a bug, but it never fails a correct broker.
QUIET_SECONDS = 0.05

CONNECTIONS = {"1.0": stomp.Connection10, "1.1": stomp.Connection11, "1.2": stomp.Connection12}


def header_texts(headers: dict) -> dict:
    """Returns the headers whose value is not `None`, converted to text."""
    return {
        name: str(value).lower() if isinstance(value, bool) else str(value)
        for name, value in headers.items()
        if value is not None
    }


class StompMessage:
    """A MESSAGE frame."""

    def __init__(self, client, frame):
        self._client = client
        self.headers = self.properties = headers = frame.headers
        self.body = frame.body
        self.text = frame.body.decode(errors="replace")
        self.redelivered = headers.get("redelivered") == "true"
        self.reply_to = headers.get("reply-to")
        self.correlation_id = headers.get("correlation-id")
        self.group = headers.get("JMSXGroupID")

    def __repr__(self):
        return f"MESSAGE {self.headers} {self.body[:80]!r}"

    @property
    def priority(self) -> int:
        return int(self.headers["priority"])

    @property
    def delivery_count(self) -> int:
        return int(self.headers["JMSXDeliveryCount"])

    @property
    def expires(self) -> int:
        return int(self.headers["expires"])

    @property
    def property_types(self) -> dict:
        pairs = self.headers.get("property-types")
        return dict(pair.split("=") for pair in pairs.split(",")) if pairs else {}

    def annotation(self, name: str) -> str:
        """Returns a header that the broker added, such as `dead-letter-reason`."""
        return self.headers[name]

    def ack(self, transaction=None):
        self._settle(self._client.connection.ack, transaction=transaction and transaction.id)

    def fail(self):
        self._settle(self._client.connection.nack)

    def reject(self):
        self._settle(self._client.connection.nack, requeue="false")

    def _settle(self, verb, **options):
        keys = {"1.0": ["message-id"], "1.1": ["message-id", "subscription"], "1.2": ["ack"]}
        names = [self.headers[key] for key in keys[self._client.connection.version]]
        self._client.request(verb, *names, **options)


class StompSubscription(Subscription):
    def __init__(self, client, subscription_id: str):
        super().__init__(client)
        self.id = subscription_id

    def catch_up(self):
        self.client.round_trip()
        time.sleep(QUIET_SECONDS)

    def close(self):
        """Unsubscribes. A durable subscription is kept."""
        self.client.request(self.client.connection.unsubscribe, id=self.id)


class StompTransaction:
    def __init__(self, client, transaction_id: str):
        self._client = client
        self.id = transaction_id

    def commit(self):
        self._client.request(self._client.connection.commit, self.id)

    def abort(self):
        self._client.request(self._client.connection.abort, self.id)


class StompClient(Client, stomp.ConnectionListener):
    """A STOMP connection that uses the destinations and headers of ActiveMQ Classic."""

    GROUP = "JMSXGroupID"
    NO_LOCAL = "activemq.noLocal"
    SUBSCRIPTION_NAME = "activemq.subscriptionName"

    def __init__(self, port: int, client_id=None, version="1.2", config=ANONYMOUS, **options):
        self._changed = threading.Condition()
        self._ids = map(str, itertools.count(1))
        self._receipts = set()
        self._subscriptions = {}
        self._failure = None
        self.connected = None
        self.heartbeats = 0
        self.connection = CONNECTIONS[version](
            [("127.0.0.1", port)], auto_decode=False, auto_content_length=False, **options
        )
        self.connection.set_listener("test", self)
        if config.authority:
            certificate = config.certificate
            files = (
                {"cert_file": certificate.path, "key_file": certificate.key} if certificate else {}
            )
            self.connection.set_ssl([("127.0.0.1", port)], ca_certs=config.authority.path, **files)
        headers = header_texts({"client-id": client_id})
        self.connection.connect(config.user, config.password, headers=headers)
        self.wait(lambda: self.connected, "CONNECTED")

    def send(
        self,
        address,
        text,
        *,
        properties=None,
        persistent=None,
        priority=None,
        ttl=None,
        delay=None,
        group=None,
        reply_to=None,
        correlation_id=None,
        transaction=None,
    ):
        headers = {
            "content-type": "text/plain",
            "persistent": persistent,
            "priority": priority,
            "reply-to": reply_to,
            "correlation-id": correlation_id,
            "transaction": transaction and transaction.id,
            self.GROUP: group,
            **(self._expiry(ttl) if ttl else {}),
            **(self._delay(delay) if delay else {}),
            **(properties or {}),
        }
        destination, hint = self._destination(address, "destination-type")
        self.send_frame(destination, text, headers | hint)

    def send_frame(self, destination: str, body: str | bytes, headers: dict | None = None):
        """Sends exactly these headers, with not even a `content-length` added."""
        self.request(self.connection.send, destination, body, headers=header_texts(headers or {}))

    def relay(self, message: StompMessage, destination: str):
        """Forwards a message with all of its headers, as a simple relay program would."""
        self.send_frame(destination, message.body, message.headers)

    def subscribe(
        self,
        address,
        *,
        selector=None,
        prefetch=None,
        durable=None,
        no_local=None,
        ack="client-individual",
        headers=None,
    ) -> StompSubscription:
        destination, hint = self._destination(address, "subscription-type")
        headers = {
            "selector": selector,
            self.NO_LOCAL: no_local,
            **(self._prefetch(prefetch) if prefetch else {}),
            **(self._durable(durable) if durable else {}),
            **hint,
            **(headers or {}),
        }
        subscription = self.subscription(durable or next(self._ids))
        self.request(
            self.connection.subscribe,
            destination,
            subscription.id,
            ack,
            headers=header_texts(headers),
        )
        return subscription

    def subscription(self, subscription_id: str) -> StompSubscription:
        """Returns the subscription with this id, even if the client never sent a SUBSCRIBE."""
        return self._subscriptions.setdefault(
            subscription_id, StompSubscription(self, subscription_id)
        )

    def temporary(self, kind="queue") -> StompSubscription:
        """Consumes from a new temporary destination, whose `address` serves as a `reply-to`."""
        address = f"/temp-{kind}/{next(self._ids)}"
        subscription = self.subscribe(address)
        subscription.address = address
        return subscription

    def browse(self, address, selector=None) -> list[StompMessage]:
        browser = self.subscribe(address, selector=selector, ack="auto", headers={"browser": True})
        messages = []
        while (message := browser.receive()).headers.get("browser") != "end":
            messages.append(message)
        browser.close()
        return messages

    def delete_subscription(self, name: str, topic: str):
        headers = header_texts({"destination": topic, **self._durable(name)})
        self.request(self.connection.unsubscribe, id=name, headers=headers)

    def begin(self) -> StompTransaction:
        transaction = StompTransaction(self, next(self._ids))
        self.request(self.connection.begin, transaction.id)
        return transaction

    def round_trip(self):
        self.begin().abort()

    def close(self):
        self.request(self.connection.disconnect)

    def drop(self):
        """Closes the socket without a DISCONNECT frame."""
        self.connection.transport.disconnect_socket()

    def request(self, verb, *arguments, **options):
        """Sends a frame and waits for its RECEIPT."""
        receipt = next(self._ids)
        try:
            verb(*arguments, receipt=receipt, **options)
        except (OSError, stomp.exception.NotConnectedException):
            self.wait(lambda: False, "the reason for the closed socket")
        self.wait(lambda: receipt in self._receipts, "a RECEIPT")

    def wait(self, condition, what: str):
        with self._changed:
            if not self._changed.wait_for(lambda: condition() or self._failure, TIMEOUT_SECONDS):
                raise TimeoutError(f"timed out waiting for {what}")
            if not condition():
                raise self._failure

    # Each dialect overrides these methods with its own destinations and headers.

    def _destination(self, address: str, _type_header: str) -> tuple[str, dict]:
        return address, {}

    def _expiry(self, ttl: int) -> dict:
        return {"expires": now_ms() + ttl}

    def _delay(self, delay: int) -> dict:
        return {"AMQ_SCHEDULED_DELAY": delay}

    def _prefetch(self, count: int) -> dict:
        return {"activemq.prefetchSize": count}

    def _durable(self, name: str) -> dict:
        return {self.SUBSCRIPTION_NAME: name}

    # stomp.py calls these listener methods on its receiver thread.

    def on_connected(self, frame):
        with self._changed:
            self.connected = frame.headers
            self._changed.notify_all()

    def on_message(self, frame):
        with self._changed:
            message = StompMessage(self, frame)
            self.subscription(frame.headers["subscription"]).inbox.append(message)
            self._changed.notify_all()

    def on_receipt(self, frame):
        with self._changed:
            self._receipts.add(frame.headers["receipt-id"])
            self._changed.notify_all()

    def on_heartbeat(self):
        with self._changed:
            self.heartbeats += 1
            self._changed.notify_all()

    def on_error(self, frame):
        self._end(Refused(frame.headers["message"]))

    def on_disconnected(self):
        self._end(Disconnected())

    def _end(self, failure: Exception):
        with self._changed:
            self._failure = self._failure or failure
            self._changed.notify_all()


class ArtemisClient(StompClient):
    """A client in the dialect of ActiveMQ Artemis, which uses bare names and a routing type."""

    GROUP = "_AMQ_GROUP_ID"
    NO_LOCAL = "no-local"
    SUBSCRIPTION_NAME = "durable-subscription-name"

    def _destination(self, address, type_header):
        for prefix, routing in ("/queue/", "ANYCAST"), ("/topic/", "MULTICAST"):
            if address.startswith(prefix):
                return address.removeprefix(prefix), {type_header: routing}
        return address, {}

    def _delay(self, delay):
        return {"AMQ_SCHEDULED_TIME": now_ms() + delay}

    def _prefetch(self, count):
        assert count == 1, "Artemis counts bytes, except that 0 means one message"
        return {"consumer-window-size": 0}


class RabbitClient(StompClient):
    """A client in the dialect of RabbitMQ."""

    def _destination(self, address, _type_header):
        for ours, theirs in ("/queue/", "/amq/queue/"), ("/topic/", "/exchange/amq.topic/"):
            if address.startswith(ours):
                return theirs + address.removeprefix(ours), {}
        return address, {}

    def _expiry(self, ttl):
        return {"expiration": ttl}

    def _delay(self, delay):
        return {"x-delay": delay}

    def _prefetch(self, count):
        return {"prefetch-count": count}

    def _durable(self, _name):
        # RabbitMQ names a durable subscription by its `id` header.
        return {"durable": True, "auto-delete": False}
