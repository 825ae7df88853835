"""Soak scenarios with clients that stall or drop their connections."""

import socket
import struct
import time
from contextlib import closing

from harness.client_config import ClientConfig
from harness.fault_proxy import FaultProxy
from harness.secured import connect_frame, dial, frame, log_in, send_and_read

from .topology import APP, basic
from .worker import Worker


def reset(stream: socket.socket):
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    stream.close()


def logged_in(worker: Worker) -> socket.socket:
    stream = dial(worker.local_node.port)
    assert send_and_read(stream, connect_frame(APP)).startswith("CONNECTED")
    return stream


def unread_socket(worker: Worker):
    """Subscribes to a queue and a topic, lets the socket fill without reading, and resets it."""
    name, stream, producer = worker.name(), logged_in(worker), worker.producer()
    queue, subscriber = f"/queue/{name}", worker.subscribe(worker.connect(), f"/topic/{name}")
    for to in queue, subscriber.destination:
        headers = {"destination": to, "id": to, "ack": "client", "receipt": "r"}
        assert send_and_read(stream, frame("SUBSCRIBE", headers)).startswith("RECEIPT")
    both = f"{queue},{subscriber.destination}"
    batch = [
        worker.send(producer, both, both.split(","), worker.topology.memory // 64)
        for _ in range(12)
    ]
    subscriber.expect_only(batch)
    time.sleep(worker.rng.random())
    reset(stream)
    worker.tracker.count("dropped connections")
    consumer = worker.subscribe(worker.connect(), queue)
    for _ in batch:
        consumer.take()


def partitioned_consumer(worker: Worker):
    """Partitions a consumer from the broker, and then either resumes or drops its connection."""
    queue = f"/queue/{worker.name()}"
    with closing(FaultProxy(worker.local_node.port)) as proxy:
        client = worker.connect(port=proxy.port)
        consumer = worker.subscribe(client, queue)
        proxy.cut()
        batch = worker.send_some(worker.producer(), queue)
        time.sleep(worker.rng.random())
        proxy.restore()
        if worker.rng.random() < 0.5:
            consumer.receive()
            worker.drop(client)
            consumer = worker.subscribe(client := worker.connect(), queue)
        for _ in batch:
            consumer.take()
        worker.disconnect(client)


def truncated_requests(worker: Worker):
    """Drops connections in the middle of a frame, a handshake or an HTTP request."""
    name, size = worker.name(), worker.topology.memory // 8
    send = frame("SEND", {"destination": f"/queue/{name}", "content-length": size}, bytes(size))
    login = f"Host: localhost\r\nAuthorization: {basic(APP)}\r\n"
    post = f"POST /api/queues/{name}/%s HTTP/1.1\r\n{login}Content-Length: %d\r\n\r\n"
    beginnings = [
        (logged_in(worker), send[: worker.rng.randrange(size)]),
        (dial(worker.local_node.port), b""),
        (dial(worker.local_node.port), connect_frame(APP)[:20]),
        (dial(worker.local_node.port), b"AMQP\x03\x01\x00\x00"),
        (dial(worker.local_node.port), b"\x16\x03\x01\x02\x00\x01"),
        (dial(worker.local_node.port), b"GET /ws HTTP/1.1\r\nUpgrade: websocket\r\n"),
        (
            dial(worker.local_node.http_port),
            (post % ("messages", size)).encode() + bytes(size // 2),
        ),
        (dial(worker.local_node.http_port), (post % ("receive?wait=5m", 0)).encode()),
    ]
    for stream, beginning in beginnings:
        stream.sendall(beginning)
    # Each failed login uses a new address, because the broker throttles repeated failures.
    source = f"127.1.{worker.rounds // 250 % 250}.{worker.rounds % 250 + 1}"
    assert log_in(worker.local_node.port, ClientConfig("stranger", "guess"), source).startswith(
        "ERROR"
    )
    for stream, _ in beginnings:
        worker.rng.choice([reset, socket.socket.close])(stream)
    worker.tracker.count("dropped connections", len(beginnings))
    assert worker.local_node.depth(name) == 0


SCENARIOS = [unread_socket, partitioned_consumer, truncated_requests]
