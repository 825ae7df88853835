"""Tests of how the console displays messages, names and long lists."""

import json
import socket
from urllib.parse import quote

import pytest
from proton import Message, int32, timestamp

from harness.client import TIMEOUT_SECONDS
from harness.console import LISTS, NAMES, PREVIEWS, dead_letter, queue

pytestmark = pytest.mark.xdist_group("console")

MARKUP = "</title></pre>\"'<img src=x onerror=alert(1)><script>alert(2)</script>&amp;"


def test_a_message_is_shown_as_each_consumer_gets_it(page, amqp, stomp):
    properties = {"count": int32(3), "rush": True, "at": timestamp(86_400_000)}
    amqp.send_message(
        "q", Message({"z": 2**62 + 1, "a": [1.5]}, properties=properties, subject="s")
    )
    page.go(queue("q"))
    page.click("td.preview a")
    assert page.text("#body pre") == json.dumps({"z": 2**62 + 1, "a": [1.5]}, indent=2)
    assert page.texts("#body .fields div") == [
        "count 3 int",
        "rush true boolean",
        "at 1970-01-02 00:00:00.000 UTC timestamp",
    ]
    assert page.texts(".rendering .tag") == ["MESSAGE", "amqp-value", "MapMessage"]
    assert "subject s string" in page.texts("[aria-label=AMQP] .fields div")
    assert "JMSType s string" in page.texts("[aria-label=JMS] .fields div")

    shown = dict(field.split(" ", 1) for field in page.texts("[aria-label=STOMP] .fields div"))
    received = stomp.subscribe("/queue/q").receive()
    own = {"subscription", "ack"}
    assert {k: v for k, v in shown.items() if k not in own} == {
        k: v for k, v in received.headers.items() if k not in own
    }
    assert page.text("[aria-label=STOMP] pre") == received.text


def test_huge_and_binary_bodies_make_small_pages(page, amqp):
    binary = bytes(range(256)) * 8192
    amqp.send_message("q", Message(binary, inferred=True))
    amqp.send("q", "é" * 3_000_000, properties={"wide": "x" * 200_000})
    amqp.send("q", "[" * 30_000 + "]" * 30_000)
    page.go(queue("q"))
    assert page.texts(PREVIEWS)[0] == "2.0 MiB of binary"
    links = page.run("[...document.querySelectorAll('td.preview a')].map((link) => link.href)")
    for link in reversed(links):
        page.go(link)
        assert page.run("document.documentElement.outerHTML.length") < 100_000
        assert page.run("document.documentElement.scrollWidth <= innerWidth")
    assert page.text("#body pre").startswith("0000  00 01 02 03")
    download = page.run("document.querySelector('[download]').href")
    assert page.call("request", ("get", download), ("body",), "length") == len(binary)


def test_markup_is_escaped_on_every_page_and_fits_a_phone_screen(page, broker, connect):
    name = MARKUP.replace("/", "")
    client = connect("amqp", client_id=MARKUP, properties={"product": MARKUP})
    dead_letter(client, name, MARKUP, reason=MARKUP)
    client.subscribe(f"/topic/{name}", durable=MARKUP)
    client.subscribe(name, selector="a = '{}'".format(MARKUP.replace("'", "''")))
    fields = {"subject": MARKUP, "correlation_id": MARKUP, "properties": {MARKUP: MARKUP}}
    client.send(name, json.dumps({MARKUP: MARKUP}), group=MARKUP, **fields)
    client.send("..", "dots")

    page.new_tab(broker.origin, viewport={"width": 375, "height": 700})
    links = "[...document.querySelectorAll('main :is(td, h2) a[href]')].map((link) => link.href)"
    waiting_paths = [broker.origin + path for path in [*LISTS, "/attention"]]
    waiting_paths += [
        f"{broker.origin}/{path}={quote(MARKUP)}" for path in ("send?to", "queues?search")
    ]
    seen = set()
    while waiting_paths:
        if (path := waiting_paths.pop()) not in seen:
            seen.add(path)
            assert page.go(path) == 200, path
            assert page.texts("main img, main script") == [], path
            assert page.run("document.documentElement.scrollWidth <= innerWidth"), path
            waiting_paths += page.run(links)
    for kind in "topic?", "connection?", "queue?subscription", "queue?name=..", "message?name=DLQ":
        assert any(kind in path for path in seen), kind

    page.go(queue(name))
    page.click("td.preview a")
    assert json.loads(page.text("#body pre")) == {MARKUP: MARKUP}
    assert page.text("#body .fields dt") == page.text("#body .fields .value") == MARKUP
    page.go(queue(f"DLQ.{name}"))
    assert page.text(".cause").endswith(MARKUP)
    page.press("Purge")
    assert page.text("dialog h1") == f"Purge DLQ.{name}?"
    page.press("Purge", "dialog")
    page.wait_for("#toast", "Deleted 1 message")


@pytest.mark.settings("", in_memory=True)
def test_ten_thousand_queues_are_searched_sorted_and_paged_by_keyboard(page, broker):
    with socket.create_connection(("127.0.0.1", broker.port), TIMEOUT_SECONDS) as stream:
        names = [*range(10_000), 7777, 7777, 42]
        frames = "".join(f"SEND\ndestination:/queue/q{n:04}\n\n\0" for n in names)
        stream.sendall(f"CONNECT\n\n\0{frames}DISCONNECT\nreceipt:all\n\n\0".encode())
        assert b"receipt-id:all" in stream.makefile("rb").read()
    page.go("/queues")
    page.expect("#pager span", "1\N{EN DASH}50 of 10,000")
    page.call(("locator", "#pager a:text-is('Next')"), ("press", "Enter"))
    page.expect(f"{NAMES} >> nth=0", "q0050")
    page.call(("locator", "th a:text-is('Messages')"), ("press", "Enter"))
    page.wait_for("[aria-sort=descending]")
    assert page.texts(NAMES)[:3] == ["q7777", "q0042", "q0000"]

    page.call(("waitForLoadState",))
    page.keys("/", "Q", "7", "7", "7")
    page.expect(NAMES, "q7777", *(f"q777{n}" for n in range(10) if n != 7))
    assert page.run("[document.activeElement.value, location.search]") == [
        "Q777",
        "?sort=depth&search=Q777",
    ]


def test_the_theme_follows_the_system_until_it_is_switched(page, broker):
    def is_dark() -> bool:
        colour = page.run("getComputedStyle(document.body).backgroundColor")
        return int(colour.removeprefix("rgb(").partition(",")[0]) < 128

    page.go("/")
    assert not is_dark()
    page.call(("emulateMedia", {"colorScheme": "dark"}))
    assert is_dark()
    page.call(("locator", "#theme"), ("press", "Space"))
    page.go("/queues")
    assert not is_dark()
