"""A blocking wrapper of python-qpid-proton that requests JMS features as Qpid JMS does."""

import itertools

import proton
from proton import Array, Data, Delivery, Described, Endpoint, Message, Terminus, symbol, ulong
from proton.handlers import TransactionHandler
from proton.reactor import LinkOption
from proton.utils import BlockingConnection, ConnectionClosed

from .client import TIMEOUT_SECONDS, Client, Disconnected, Refused, Subscription
from .client_config import ANONYMOUS, ClientConfig

HEADER, DELIVERY_ANNOTATIONS, ANNOTATIONS, PROPERTIES, APPLICATION_PROPERTIES = range(0x70, 0x75)
DATA, SEQUENCE, VALUE, FOOTER = range(0x75, 0x79)

SELECTOR = symbol("apache.org:selector-filter:string")
NO_LOCAL = symbol("apache.org:no-local-filter:list")


def section(code: int, value) -> bytes:
    """Encodes one section of an AMQP message."""
    data = Data()
    data.put_object(Described(ulong(code), value))
    return bytes(data.encode())


def copy_binaries(value):
    """Returns a copy in which proton's binary values, which borrow its memory, are `bytes`."""
    match value:
        case memoryview():
            return bytes(value)
        case dict():
            return {copy_binaries(key): copy_binaries(item) for key, item in value.items()}
        case list():
            return [copy_binaries(item) for item in value]
    return value


def typed(value):
    """Tags each value with its AMQP type, because in Python `int32(1) == 1 == True`."""
    match value:
        case dict():
            return {key: typed(item) for key, item in value.items()}
        case list() | tuple():
            return [typed(item) for item in value]
        case Array():
            return "array", value.type, typed(value.elements)
        case Described():
            return "described", typed(value.descriptor), typed(value.value)
    return type(value).__name__, value


def refused_error(condition) -> Refused:
    return Refused(condition.description, str(condition.name))


def security_options(config: ClientConfig) -> dict:
    """Returns proton's connection options for the given credentials and TLS settings."""
    options = {"allowed_mechs": config.mechanism} if config.mechanism else {}
    if config.user:
        options |= {"user": config.user, "password": config.password}
    if config.authority:
        domain = proton.SSLDomain(proton.SSLDomain.MODE_CLIENT)
        domain.set_trusted_ca_db(str(config.authority.path))
        domain.set_peer_authentication(proton.SSLDomain.VERIFY_PEER_NAME)
        if certificate := config.certificate:
            domain.set_credentials(str(certificate.path), str(certificate.key), None)
        options |= {"ssl_domain": domain, "sni": "localhost"}
    return options


class Configure(LinkOption):
    """Runs a function on a link before it is attached."""

    def __init__(self, function):
        self.apply = function


def set_capabilities(terminus: Terminus, names):
    if names:
        terminus.capabilities.put_object(
            Array(proton.UNDESCRIBED, Data.SYMBOL, *map(symbol, names))
        )


class AmqpMessage:
    """A received message. `amqp` is proton's decoding, and `encoded` is the bytes on the wire."""

    def __init__(self, subscription, delivery: Delivery, encoded: bytes):
        self._subscription = subscription
        self.delivery = delivery
        self.encoded = encoded
        self.amqp = amqp = Message()
        amqp.decode(encoded)
        self.text = amqp.body
        self.properties = copy_binaries(amqp.properties or {})
        self.annotations = copy_binaries(amqp.annotations or {})
        self.priority = amqp.priority
        self.redelivered = amqp.delivery_count > 0
        self.delivery_count = amqp.delivery_count + 1
        self.expires = round(amqp.expiry_time * 1000)
        self.reply_to = amqp.reply_to
        self.correlation_id = copy_binaries(amqp.correlation_id)
        self.group = amqp.group_id

    def __repr__(self):
        return repr(self.amqp)[:400]

    def sections(self, *codes: int) -> list[tuple[int, object]]:
        found, rest = [], self.encoded
        while rest:
            data = Data()
            rest = rest[data.decode(rest) :]
            data.rewind()
            data.next()
            described = data.get_object()
            found.append((described.descriptor, copy_binaries(described.value)))
        return [(code, value) for code, value in found if code in codes]

    @property
    def body(self) -> tuple[int, object]:
        """Returns the body's section code and content. A missing body reads as a null value."""
        [body] = self.sections(DATA, SEQUENCE, VALUE) or [(VALUE, None)]
        return body

    @property
    def content_type(self) -> str | None:
        """Reads the content type from the wire, because proton reports a missing one as "None"."""
        fields = dict(self.sections(PROPERTIES)).get(PROPERTIES, [])
        return fields[6] if len(fields) > 6 else None

    def annotation(self, name: str):
        """Returns an annotation that the broker added, such as `dead-letter-reason`."""
        return self.annotations[f"x-opt-{name}"]

    def ack(self, transaction=None):
        if transaction:
            transaction.proton.accept(self.delivery)
            self._subscription.settled()
        else:
            self.settle(Delivery.ACCEPTED)

    def fail(self):
        self.settle(Delivery.MODIFIED, failed=True)

    def reject(self):
        self.settle(Delivery.REJECTED)

    def release(self):
        self.settle(Delivery.RELEASED)

    def settle(self, outcome, failed=False, undeliverable=False):
        self.delivery.local.failed = failed
        self.delivery.local.undeliverable = undeliverable
        self.delivery.update(outcome)
        self.delivery.settle()
        self._subscription.settled()


class AmqpSubscription(Subscription, proton.Handler):
    """A receiving link that holds at most `prefetch` unsettled messages."""

    def __init__(self, client, prefetch: int, configure, **link):
        super().__init__(client)
        self._available_credit = prefetch
        self._partial = bytearray()
        self.link = client.container.create_receiver(
            client.connection.conn, handler=self, options=Configure(configure), **link
        )
        client.await_attach(self.link, self.link.remote_source)
        self.address = self.link.remote_source.address
        self._grant_credit()

    def on_delivery(self, event):
        delivery = event.delivery
        if not delivery.readable:
            return
        self._partial += self.link.recv(delivery.pending) or b""
        if not delivery.partial:
            self.link.advance()
            self._available_credit -= 1
            self.inbox.append(AmqpMessage(self, delivery, bytes(self._partial)))
            self._partial.clear()

    def catch_up(self):
        self.link.drain(0)
        self.client.wait(lambda: not self.link.draining(), "the end of a drain")
        self._grant_credit()

    def settled(self):
        # Proton would send the credit before the outcome, so the round trip flushes the outcome
        # first.
        self.client.round_trip()
        self._available_credit += 1
        self._grant_credit()

    def close(self):
        """Detaches the link without closing it, so that a durable subscription is kept."""
        self.link.detach()
        self.client.round_trip()

    def destroy(self):
        """Closes the link, which also deletes a durable subscription or a temporary node."""
        self.client.close_link(self.link)

    def _grant_credit(self):
        self.link.flow(self._available_credit - self.link.credit)
        self.client.round_trip()


class AmqpTransaction(TransactionHandler):
    def __init__(self, client, settles: bool):
        self._client = client
        self._responses = []
        self.proton = client.container.declare_transaction(client.connection.conn, self, settles)
        self._await_response()

    def commit(self):
        self.proton.commit()
        self._await_response()

    def abort(self):
        self.proton.abort()
        self._await_response()
        self._client.round_trip()  # Proton now releases its unsettled deliveries.

    def _await_response(self):
        self._client.wait(lambda: self._responses, "the coordinator's response")
        if condition := self._responses.pop():
            raise refused_error(condition)

    def _record_response(self, event):
        self._responses.append(event.delivery.remote.condition)

    on_transaction_declared = on_transaction_declare_failed = _record_response
    on_transaction_committed = on_transaction_commit_failed = _record_response
    on_transaction_aborted = _record_response


class AmqpClient(Client):
    """An AMQP connection. It does I/O only while one of its methods is running."""

    def __init__(self, port: int, client_id=None, config=ANONYMOUS, **options):
        if client_id:
            options["container_id"] = client_id
            options["desired_capabilities"] = ["sole-connection-for-container"]
        self._names = (f"link-{number}" for number in itertools.count())
        self._senders = {}
        url = f"{'amqps' if config.authority else 'amqp'}://127.0.0.1:{port}"
        try:
            self.connection = BlockingConnection(
                url, TIMEOUT_SECONDS, **options, **security_options(config)
            )
        except ConnectionClosed as closed:
            raise Refused(str(closed), closed.condition) from None
        except proton.ConnectionException as failure:
            raise Refused(str(failure)) from None
        self.container = self.connection.container
        self.round_trip()

    def send(
        self,
        address,
        text,
        *,
        persistent=True,
        ttl=None,
        delay=None,
        group=None,
        transaction=None,
        **fields,
    ):
        message = Message(text, durable=persistent, group_id=group, **fields)
        if ttl:
            message.ttl = ttl / 1000
        if delay:
            message.annotations = {symbol("x-opt-delivery-delay"): delay}
        self.send_message(address, message, transaction=transaction)

    def send_message(self, address, message: Message | bytes, capabilities=(), transaction=None):
        """Sends a message or its encoded sections. With no address, uses the anonymous relay."""
        link = self.sender(address, *capabilities)
        self.wait(lambda: link.credit, "credit")
        if transaction:
            delivery = transaction.proton.send(link, message)
        elif isinstance(message, Message):
            delivery = link.send(message)
        else:
            delivery = link.delivery(link.delivery_tag())
            link.stream(message)
            link.advance()
        self.wait(lambda: delivery.remote_state or link.remote_condition, "an outcome")
        if condition := delivery.remote.condition or link.remote_condition:
            raise refused_error(condition)
        assert transaction or delivery.remote_state == Delivery.ACCEPTED
        delivery.settle()

    def sender(self, address, *capabilities):
        key = address, capabilities
        if key not in self._senders:
            link = self.container.create_sender(
                self.connection.conn,
                address,
                name=next(self._names),
                handler=proton.Handler(),
                options=Configure(lambda link: set_capabilities(link.target, capabilities)),
            )
            self.await_attach(link, link.remote_target)
            self._senders[key] = link
        return self._senders[key]

    def subscribe(
        self,
        address,
        *,
        selector=None,
        prefetch=1000,
        durable=None,
        no_local=False,
        name=None,
        capabilities=(),
        browse=False,
        dynamic=False,
    ) -> AmqpSubscription:
        filters = {}
        if selector:
            filters[symbol("selector")] = Described(SELECTOR, selector)
        if no_local:
            filters[symbol("no-local")] = Described(NO_LOCAL, [])

        def configure(link):
            set_capabilities(link.source, capabilities)
            if filters:
                link.source.filter.put_dict(filters)
            if durable:
                link.source.durability = Terminus.DELIVERIES
                link.source.expiry_policy = Terminus.EXPIRE_NEVER
            if browse:
                link.source.distribution_mode = Terminus.DIST_MODE_COPY

        name = name or durable or next(self._names)
        return AmqpSubscription(
            self, prefetch, configure, source=address, name=name, dynamic=dynamic
        )

    def temporary(self, kind="queue") -> AmqpSubscription:
        """Consumes from a new temporary destination, whose `address` serves as a `reply-to`."""
        return self.subscribe(None, dynamic=True, capabilities=[f"temporary-{kind}"])

    def browse(self, address, selector=None) -> list[AmqpMessage]:
        browser = self.subscribe(address, selector=selector, browse=True)
        messages = browser.available()
        browser.destroy()
        return messages

    def recover_subscription(self, name: str, prefetch=1000) -> AmqpSubscription:
        """Attaches to an existing durable subscription by name, with a null source."""

        def no_source(link):
            link.source.type = Terminus.UNSPECIFIED

        return AmqpSubscription(self, prefetch, no_source, name=name)

    def delete_subscription(self, name: str, _topic: str):
        self.recover_subscription(name, prefetch=0).destroy()

    def begin(self, settles=True) -> AmqpTransaction:
        """Declares a transaction.

        With `settles`, deliveries are settled when they are acknowledged in it, as Qpid JMS does
        and proton by default does not.
        """
        return AmqpTransaction(self, settles)

    def await_attach(self, link, terminus: Terminus):
        self.wait(lambda: not link.state & Endpoint.REMOTE_UNINIT, "an attach")
        if terminus.type == Terminus.UNSPECIFIED:
            self.close_link(link)
            raise AssertionError("the broker refused a link and gave no reason")

    def close_link(self, link):
        link.close()
        self.wait(lambda: link.state & Endpoint.REMOTE_CLOSED, "a detach")
        if link.remote_condition:
            raise refused_error(link.remote_condition)

    def round_trip(self):
        """Waits until the broker has processed every earlier frame.

        Proton writes a session's `end` after all other pending frames, so the reply to it covers
        them.
        """
        session = self.connection.conn.session()
        session.open()
        self.wait(lambda: session.state & Endpoint.REMOTE_ACTIVE, "a session")
        session.close()
        self.wait(lambda: session.state & Endpoint.REMOTE_CLOSED, "a session's end")

    def close(self):
        self.connection.close()

    def drop(self):
        """Closes the socket without an AMQP `close` frame."""
        if self.connection.conn and (transport := self.connection.conn.transport):
            self.connection.closing = True
            transport.close_head()
            transport.close_tail()
            self.connection.run()

    def wait(self, condition, what: str):
        try:
            self.connection.wait(condition, msg=f"timed out waiting for {what}")
        except ConnectionClosed as closed:
            raise refused_error(closed.connection.remote_condition) from None
        except proton.ConnectionException as lost:
            raise Disconnected(str(lost)) from None
