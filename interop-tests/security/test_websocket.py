"""Tests of both protocols over WebSocket, and of the origins that may connect."""

import random
import struct
from contextlib import closing

import proton
import pytest
from websocket import ABNF, WebSocketBadStatusException, create_connection

from harness.client import TIMEOUT_SECONDS
from harness.client_config import ANONYMOUS
from harness.secured import connect_frame, dial, ferrymq, frame, read_to_end

TEXT, BINARY, CONTINUATION = ABNF.OPCODE_TEXT, ABNF.OPCODE_BINARY, ABNF.OPCODE_CONT
PING, PONG, CLOSE = ABNF.OPCODE_PING, ABNF.OPCODE_PONG, ABNF.OPCODE_CLOSE
SUBSCRIBE = frame("SUBSCRIBE", {"destination": "a", "id": "0"})


@pytest.fixture
def websocket(broker):
    """Opens a WebSocket, with no `Origin` unless one is given."""
    sockets = []

    def websocket(path="/ws", origin=None, **options):
        url = ANONYMOUS.websocket_url(broker.port, path)
        options |= {"origin": origin, "suppress_origin": origin is None}
        sockets.append(create_connection(url, TIMEOUT_SECONDS, socket=dial(broker.port), **options))
        return sockets[-1]

    yield websocket
    for socket in sockets:
        socket.shutdown()


@pytest.fixture
def client(websocket):
    """Returns a WebSocket that has completed a STOMP CONNECT."""
    client = websocket()
    client.send(connect_frame())
    assert client.recv().startswith("CONNECTED\n")
    return client


def send(body: bytes, **headers) -> bytes:
    return frame("SEND", {"destination": "a", "content-length": len(body), **headers}, body)


def websocket_frame(opcode: int, payload: bytes, is_last=True) -> bytes:
    return ABNF.create_frame(payload, opcode, int(is_last)).format()


def body_of(message: bytes) -> bytes:
    return message.partition(b"\n\n")[2].rstrip(b"\n").removesuffix(b"\0")


def next_frame(client) -> tuple[int, bytes]:
    received = client.recv_frame()
    return received.opcode, received.data


@pytest.mark.parametrize(
    ("path", "offered", "chosen"),
    [
        ("/", ["v10.stomp", "v11.stomp", "v12.stomp"], "v12.stomp"),
        ("/ws", ["v11.stomp", "mqtt"], "v11.stomp"),
        ("/any/path?and=query", ["v10.stomp"], "v10.stomp"),
        ("/stomp", None, None),
        ("/stomp/websocket", None, None),
        ("/info", None, None),
        ("/", ["binary", "AMQPWSB10", "amqp"], "amqp"),
        ("/", ["AMQPWSB10"], "AMQPWSB10"),
    ],
)
def test_any_path_gets_the_best_subprotocol(websocket, path, offered, chosen):
    client = websocket(path, subprotocols=offered)
    assert client.getheaders().get("sec-websocket-protocol") == chosen


@pytest.mark.parametrize("seed", range(4))
def test_stomp_frames_may_be_split_packed_and_fragmented(client, seed):
    choose = random.Random(seed)
    bodies = [choose.randbytes(choose.randrange(400)) for _ in range(30)]
    rest, wire, is_open = SUBSCRIBE + b"".join(map(send, bodies)), b"", False
    while rest:
        size = choose.choice([0, 1, 7, 126, 1500])
        part, rest = rest[:size], rest[size:]
        opcode, is_open = CONTINUATION if is_open else BINARY, bool(rest) and choose.random() < 0.5
        wire += websocket_frame(opcode, part, not is_open) + websocket_frame(PONG, b"between")
    for start in range(0, len(wire), 61):
        client.sock.sendall(wire[start : start + 61])
    assert [body_of(client.recv_data()[1]) for _ in bodies] == bodies


@pytest.mark.parametrize("size", [1, 1 << 20])
def test_amqp_frames_may_be_split_or_packed(websocket, stomp, size):
    connection, transport = proton.Connection(), proton.Transport()
    connection.container = "browser"
    transport.bind(connection)
    session = connection.session()
    sender = session.sender("out")
    sender.target.address = "a"
    for endpoint in connection, session, sender:
        endpoint.open()
    body = random.Random(1).randbytes(300)
    delivery = sender.send(proton.Message(body, inferred=True))
    client = websocket(subprotocols=["amqp"])
    while delivery.remote_state != proton.Delivery.ACCEPTED:
        while (pending := min(size, transport.pending())) > 0:
            client.send_binary(bytes(transport.peek(pending)))
            transport.pop(pending)
        opcode, response = client.recv_data()
        assert opcode == BINARY
        transport.push(response)
    assert stomp.subscribe("a").take().body == body


def test_each_frame_is_one_message_and_text_if_it_can_be(client):
    noise = random.Random(1).randbytes(3_000_000)
    bodies = [("å".encode(), TEXT), (b"\xff\0", BINARY), (noise, BINARY), (b"x" * 70_000, TEXT)]
    client.send_binary(b"".join(send(body) for body, _ in bodies) + SUBSCRIBE)
    for body, kind in bodies:
        opcode, message = next_frame(client)
        assert (opcode, body_of(message) == body) == (kind, True)


@pytest.mark.settings("[limits]\nmessage_size = '64 KiB'")
def test_an_oversized_frame_is_refused_before_its_body_arrives(client):
    head = frame("SEND", {"destination": "a", "content-length": 1 << 40})[:-1]
    client.sock.sendall(struct.pack(">BBQ4x", 0x80 | BINARY, 0x80 | 127, 1 << 40) + head)
    assert "65536" in client.recv()
    assert next_frame(client)[0] == CLOSE


@pytest.mark.parametrize("is_logged_in", [False, True])
def test_a_ping_is_answered(websocket, is_logged_in):
    client = websocket()
    if is_logged_in:
        client.send(connect_frame())
        client.recv()
    client.ping("anybody?")
    assert next_frame(client) == (PONG, b"anybody?")


def test_an_answered_ping_is_a_heart_beat(websocket):
    client = websocket()
    client.send(connect_frame(**{"heart-beat": "1000,0"}))
    client.recv()
    for _ in range(2):  # Two pings take longer than the heart-beat timeout.
        assert next_frame(client)[0] == PING
        client.pong()
    client.send(send(b"awake", receipt="1"))
    assert client.recv().startswith("RECEIPT")
    frames = iter(lambda: next_frame(client), None)
    assert b"no heart-beat" in next(payload for opcode, payload in frames if opcode == TEXT)


def test_frames_before_a_websocket_close_are_processed(client, stomp):
    client.sock.sendall(
        websocket_frame(TEXT, send(b"before"))
        + websocket_frame(CLOSE, b"")
        + websocket_frame(TEXT, send(b"no"))
    )
    assert next_frame(client) == (CLOSE, struct.pack(">H", 1000))
    assert read_to_end(client.sock) == b""
    stomp.subscribe("a").expect("before")


@pytest.mark.parametrize(
    ("wire", "cause"),
    [
        (b"\x81\x01x", "masked"),
        (b"\xc1\x80mask", "extension"),
        (b"\x83\x80mask", "opcode"),
        (b"\x09\x80mask", "control frame"),
        (b"\x89\xfe\x01\x00mask", "control frame"),
    ],
)
def test_a_bad_frame_is_a_protocol_error(broker, client, stomp, wire, cause):
    client.sock.sendall(websocket_frame(TEXT, send(b"before")) + wire)
    opcode, payload = next_frame(client)
    assert (opcode, payload[:2]) == (CLOSE, struct.pack(">H", 1002))
    assert cause in payload[2:].decode()
    broker.await_log(cause)
    stomp.subscribe("a").expect("before")


@pytest.mark.parametrize(
    "head",
    [
        "POST / HTTP/1.1\r\nHost: localhost\r\nContent-Type: text/plain",
        "GET / HTTP/1.1\r\nHost: localhost",
        "GET / HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 8",
        "GET / HTTP/1.1\r\nCookie: " + "x" * 17_000,
    ],
    ids=["post", "get", "old version", "long"],
)
def test_a_request_that_is_not_a_websocket_upgrade_is_refused_and_its_body_ignored(
    broker, stomp, head
):
    with dial(broker.port) as stream:
        stream.sendall(f"{head}\r\n\r\n\0".encode() + connect_frame() + send(b"smuggled"))
        assert read_to_end(stream).startswith(b"HTTP/1.1 400 ")
    stomp.subscribe("a").expect_nothing()


def admits(websocket, origin: str, **options) -> bool:
    try:
        with closing(websocket(origin=origin, **options)):
            return True
    except WebSocketBadStatusException as refusal:
        if refusal.status_code != 403:
            raise
        return False


@pytest.mark.settings(
    "allowed_origins = ['https://App.example/', 'https://b.example:443', 'https://färja.example',"
    " 'capacitor://app']"
)
def test_a_page_must_be_from_loopback_or_a_listed_origin(websocket):
    allowed = ["http://localhost:3000", "https://127.0.0.1", "http://[::1]:80", "capacitor://app"]
    allowed += ["https://app.example", "https://b.example", "https://xn--frja-loa.example"]
    foreign = ["http://app.example", "https://app.example:8443", "https://app.example.evil"]
    foreign += ["http://localhost.evil", "http://127.0.0.1.evil", "null", "file://", "localhost"]
    assert [origin for origin in allowed + foreign if admits(websocket, origin)] == allowed


@pytest.mark.parametrize(
    "line",
    [
        "allowed_origins = ['*']",
        "allowed_origins = ['https://*.example']",
        "allowed_origins = ['app.example']",
        "allowed_origins = ['app.example:3000']",
        "allowed_origins = ['https://app.example/shop']",
        "allowed_hosts = ['mq.example:8161']",
        "allowed_hosts = ['*']",
    ],
)
def test_an_entry_that_could_never_match_is_refused(tmp_path, line):
    (tmp_path / "settings").write_text(line)
    status, printed = ferrymq("check", "--config", tmp_path / "settings")
    assert (status, "or wildcard" in printed) == (1, True), printed


def test_an_origin_that_matches_the_host_header_is_accepted_only_with_users(broker, websocket):
    host = f"mq.example:{broker.port}"
    console = f"http://mq.example:{broker.http_port}"
    pages = [f"http://{host}", console, "http://mq.example:1", console.replace("mq", "other")]
    assert [page for page in pages if admits(websocket, page, host=host)] == []
    broker.add("ann")
    assert [page for page in pages if admits(websocket, page, host=host)] == pages[:2]


@pytest.mark.settings("allowed_hosts = ['mq.example']")
def test_without_users_the_brokers_own_origin_needs_an_allowed_host(broker, websocket):
    assert admits(websocket, "http://mq.example:5672", host="MQ.example:5672")
    assert admits(websocket, "http://mq.example", host="mq.example:80")
    for other_page in ["http://evil.example:5672", "http://mq.example:3000", "http://mq.example"]:
        assert not admits(websocket, other_page, host="mq.example:5672")
    assert not admits(websocket, "http://rebound.example:5672", host="rebound.example:5672")
    broker.await_log("needs its host name in allowed_hosts")
