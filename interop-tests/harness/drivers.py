"""Ten stock clients behind one interface: send one message, or receive and acknowledge one.

A client in another language runs as a long-lived process that reads one request per line and
responds with one line, both JSON:

    {"op": "send", "port": 5672, "address": "a", "message": {...}}  ->  {}
    {"op": "receive", "port": 5672, "address": "a"}                 ->  {"message": {...}}
    anything that fails                                             ->  {"error": "..."}

A request also has the fields of `ClientConfig.for_driver`, and for Java a `uri`. ActiveMQ's
client also takes the requests "prepare" and "commit", which `Branches.java` describes.

A STOMP message is `headers` and a hexadecimal `body`. An AMQP message is `section` ("value", "data"
or "sequence"), `body`, `properties`, and the fields in `AMQP_FIELDS`. A JMS message has `kind`
in place of `section`. Bodies and properties are pairs of an AMQP type's name and a value, such as
`["long", 3]`, `["binary", "00ff"]` or `["list", [["int", 1]]]`.
"""

import asyncio
import json
import subprocess
from contextlib import closing

import proton
import stompman

from .amqp_client import DATA, SEQUENCE, VALUE, AmqpClient
from .broker import ROOT, TARGET
from .client import TIMEOUT_SECONDS
from .client_config import ANONYMOUS, ClientConfig
from .stomp_client import StompClient

HERE = ROOT / "interop-tests"
JAVA_BUILD = HERE / "java" / "target"
JAVA = ["java", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
JAVA += ["-cp", f"{JAVA_BUILD}/classes:{JAVA_BUILD}/dependency/*"]
AMQP_FIELDS = [
    "durable",
    "priority",
    "subject",
    "correlation_id",
    "reply_to",
    "group_id",
    "content_type",
]


class ProcessDriver:
    def __init__(self, *command):
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8"
        )

    def send(self, port, address, message, config=ANONYMOUS):
        self.call(
            op="send", address=address, message=message, **self._connection_fields(port, config)
        )

    def receive(self, port, address, config=ANONYMOUS):
        return self.call(op="receive", address=address, **self._connection_fields(port, config))[
            "message"
        ]

    def close(self):
        try:
            # A driver exits when its standard input closes.
            self._process.communicate(timeout=TIMEOUT_SECONDS)
        finally:
            self._process.kill()

    def _connection_fields(self, port, config):
        return config.for_driver(port)

    def call(self, **request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        assert line, f"{self._process.args} ended with status {self._process.wait()}"
        response = json.loads(line)
        assert "error" not in response, response["error"]
        return response


class JavaDriver(ProcessDriver):
    def __init__(self, uri_of, launcher=()):
        super().__init__(*launcher, *JAVA, "ferrymq.interop.Driver")
        self._uri_of = uri_of

    def _connection_fields(self, port, config):
        return config.for_driver(port) | {"uri": self._uri_of(config, port)}


class StompPyDriver:
    """Drives stomp.py with its default protocol version, 1.1."""

    def send(self, port, address, message, config=ANONYMOUS):
        with closing(StompClient(port, version="1.1", config=config)) as client:
            client.connection.auto_content_length = True  # This is stomp.py's default.
            client.send_frame(address, bytes.fromhex(message["body"]), message["headers"])

    def receive(self, port, address, config=ANONYMOUS):
        with closing(StompClient(port, version="1.1", config=config)) as client:
            message = client.subscribe(address).take()
        return {"headers": message.headers, "body": message.body.hex()}


class StompmanDriver:
    def send(self, port, address, message, config=ANONYMOUS):
        async def send():
            async with self._client(port, config) as client:
                body, headers = bytes.fromhex(message["body"]), message["headers"]
                await client.send(body, address, headers=headers, receipt_timeout=TIMEOUT_SECONDS)

        asyncio.run(send())

    def receive(self, port, address, config=ANONYMOUS):
        async def receive():
            frames = asyncio.Queue()
            async with self._client(port, config) as client:
                subscription = await client.subscribe_with_manual_ack(address, frames.put)
                frame = await asyncio.wait_for(frames.get(), TIMEOUT_SECONDS)
                await frame.ack()
                await subscription.unsubscribe()
            return {"headers": frame.headers, "body": frame.body.hex()}

        return asyncio.run(receive())

    def _client(self, port, config):
        login = config.user or "guest", config.password or "guest"
        server = stompman.ConnectionParameters("127.0.0.1", port, *login)
        timeout = {
            "connect_timeout": TIMEOUT_SECONDS,
            "connection_confirmation_timeout": TIMEOUT_SECONDS,
        }
        return stompman.Client([server], ssl=config.tls_context(), **timeout)


PROTON_TYPES = {
    "null": type(None),
    "boolean": bool,
    "byte": proton.byte,
    "short": proton.short,
    "int": proton.int32,
    "long": int,
    "float": proton.float32,
    "double": float,
    "string": str,
}


def to_proton(pair):
    match pair:
        case ["null", _]:
            return None
        case ["binary", digits]:
            return bytes.fromhex(digits)
        case ["list", items]:
            return [to_proton(item) for item in items]
        case ["map", entries]:
            return {key: to_proton(item) for key, item in entries.items()}
        case [name, value]:
            return PROTON_TYPES[name](value)


def from_proton(value):
    match value:
        case bytes():
            return ["binary", value.hex()]
        case list():
            return ["list", [from_proton(item) for item in value]]
        case dict():
            return ["map", {key: from_proton(item) for key, item in value.items()}]
    [name] = (name for name, kind in PROTON_TYPES.items() if type(value) is kind)
    return [name, value]


class ProtonDriver:
    def send(self, port, address, message, config=ANONYMOUS):
        amqp = proton.Message(
            to_proton(message["body"]),
            inferred=message["section"] != "value",
            properties=to_proton(message["properties"]),
            annotations=to_proton(message["annotations"]),
            **{field: message[field] for field in AMQP_FIELDS if message[field] is not None},
        )
        with closing(AmqpClient(port, config=config)) as client:
            client.send_message(address, amqp)

    def receive(self, port, address, config=ANONYMOUS):
        with closing(AmqpClient(port, config=config)) as client:
            message = client.subscribe(address).take()
        code, body = message.body
        return {
            "section": {DATA: "data", SEQUENCE: "sequence", VALUE: "value"}[code],
            "body": from_proton(body),
            "properties": from_proton(message.properties),
            **{field: getattr(message.amqp, field) for field in AMQP_FIELDS},
            "content_type": message.content_type,
        }


def node_driver(client: str, *page_host: str) -> ProcessDriver:
    """Starts a JavaScript client. With a host, it runs in Chromium on a page from that host."""
    return ProcessDriver("node", HERE / "js" / "driver.js", client, *page_host)


def activemq_driver(launcher=()) -> ProcessDriver:
    return JavaDriver(ClientConfig.activemq_uri, launcher)


STOMP_DRIVERS = {
    "stomp.py": StompPyDriver,
    "stompman": StompmanDriver,
    "stompjs": lambda: node_driver("stompjs"),
    "stompit": lambda: node_driver("stompit"),
}
DRIVERS = {
    **STOMP_DRIVERS,
    "proton": ProtonDriver,
    "rhea": lambda: node_driver("rhea"),
    "qpid-jms": lambda: JavaDriver(ClientConfig.jms_uri),
    "activemq": activemq_driver,
    "fe2o3-amqp": lambda: ProcessDriver(TARGET / "debug" / "fe2o3-driver"),
    "go-amqp": lambda: ProcessDriver(HERE / "go" / "target" / "driver"),
}
JMS_DRIVERS = ["qpid-jms", "activemq"]


class Drivers(dict):
    """The drivers by client name. Each is started on first use."""

    def __missing__(self, name):
        self[name] = DRIVERS[name]()
        return self[name]

    def close(self):
        for driver in self.values():
            if isinstance(driver, ProcessDriver):
                driver.close()
