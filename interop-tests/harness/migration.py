"""Prepares a real broker for `ferrymq migrate`, and runs that command."""

import base64
import json
import re
import subprocess
import threading
import urllib.request
import uuid
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

from .amqp_client import AmqpClient
from .broker import BINARY
from .client_config import ANONYMOUS, ClientConfig


class OldBroker:
    """The broker that a test migrates from, and the command that does so."""

    def __init__(self, remote, broker, directory):
        self.remote, self.product = remote, remote.kind.name
        self._broker, self.directory = broker, directory
        self._proxied_api = None
        self.prefix = f"m{uuid.uuid4().hex[:8]}"
        self.no_local_none = ["--no-local", "none"] if self.product == "classic" else []

    def amqp(self, client_id=None):
        login = ClientConfig(user="race", password="race")
        config = login if self.product == "rabbitmq" else ANONYMOUS
        return closing(AmqpClient(self.remote.ports["amqp"], client_id, config))

    def restart(self):
        """Restarts the broker, which then knows its subscriptions only from its store."""
        self.remote.kill()
        self.remote.start()
        with self.amqp():
            pass  # Classic opens its ports before it has started.

    def queue(self, name, **arguments) -> str:
        """Returns the name of a new queue, which only RabbitMQ needs to be told of."""
        name = f"{self.prefix}.{name}"
        if self.product == "rabbitmq":
            login = "Basic " + base64.b64encode(b"race:race").decode()
            request = urllib.request.Request(
                f"{self.remote.api}/api/queues/%2F/{name}",
                json.dumps({"durable": True, "arguments": arguments}).encode(),
                {"Authorization": login, "Content-Type": "application/json"},
                method="PUT",
            )
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()
        return name

    def address(self, queue):
        return self.remote.kind.queue("amqp", queue)

    def topic(self, name):
        return self.remote.kind.topic("amqp", name)

    def send(self, address, messages):
        """Sends all the messages before it waits for their confirmations."""
        with self.amqp() as client:
            link, sent = client.sender(address), []
            for message in messages:
                client.wait(lambda: link.credit, "credit")
                sent.append(link.send(message))
            client.wait(lambda: all(one.remote_state == one.ACCEPTED for one in sent), "outcomes")

    @contextmanager
    def drifted_counts(self):
        """Puts a proxy before Classic's Jolokia that makes every `QueueSize` negative."""
        jolokia = f"{self.remote.api}/"

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                request = urllib.request.Request(
                    jolokia, body, {"Content-Type": "application/json"}
                )
                direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                with direct.open(request) as response:
                    answer = re.sub(rb'"QueueSize":\s*\d+', b'"QueueSize":-2', response.read())
                self.send_response(200)
                self.send_header("Content-Length", str(len(answer)))
                self.end_headers()
                self.wfile.write(answer)

        with HTTPServer(("127.0.0.1", 0), Handler) as proxy:
            threading.Thread(target=proxy.serve_forever, daemon=True).start()
            self._proxied_api = f"http://127.0.0.1:{proxy.server_port}"
            try:
                yield
            finally:
                self._proxied_api = None
                proxy.shutdown()

    def command(self, *flags, port=None, only=None):
        command = [BINARY, "migrate", "--from", self.remote.kind.url("amqp", self.remote.ports)]
        command += ["--url", f"amqp://127.0.0.1:{port or self._broker.port}"]
        command += ["--api", self._broker.origin, "--only", only or f"{self.prefix}*", *flags]
        if self.product != "artemis" and "--definitions" not in flags:
            command += ["--from-api", self._proxied_api or self.remote.api]
        return command

    def migrate(self, *flags, status=0, **options):
        done = subprocess.run(
            self.command(*flags, **options),
            cwd=self.directory,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=90,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done
