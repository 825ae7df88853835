"""Tests of what the Send form reports, and of reading all of a large message."""

import pytest

from harness.api import call
from harness.backlog import depths
from harness.console import queue

pytestmark = pytest.mark.xdist_group("console")

ALERT = "form [role=alert]"


def test_the_send_form_says_when_no_consumer_will_get_the_message(page, broker, stomp):
    page.go("/send?kind=topic&to=prices")
    page.press("Send")
    page.wait_for(ALERT, "the topic has no subscription that takes it, so it was dropped")
    stomp.subscribe("/topic/prices", selector="colour = 'red'")
    page.fill("[name=headers]", "colour: red")
    page.press("Send")
    page.wait_for("#toast", "to /topic/prices.")
    assert page.texts(ALERT) == []
    page.fill("[name=headers]", "colour: blue")
    page.press("Send")
    page.wait_for(ALERT, "no subscription that takes it")
    assert page.text("#toast") == ""

    page.go("/send?to=orders")
    page.fill("[name=headers]", "_AMQ_DUPL_ID: 17")
    page.press("Send")
    page.wait_for("#toast", "Sent")
    page.press("Send")
    page.wait_for(ALERT, "repeats the duplicate id")
    assert depths(broker) == {"orders": 1}

    page.fill("[name=headers]", "")
    page.fill("[name=delay]", "2h")
    page.fill("[name=lifetime]", "1h")
    page.press("Send")
    page.wait_for(ALERT, "it expires before it is due")


@pytest.mark.settings("[limits]\nmessage_size = '2 MiB'")
def test_the_send_form_takes_any_body_within_the_message_size(page, broker):
    def send(repeats: int):
        # Assigning the value is much faster than typing it, as long as the field is not laid out.
        field = "document.querySelector('[name=body]')"
        page.run(f"{field}.hidden = true, {field}.value = '{{é}}\\n'.repeat({repeats}), 0")
        page.press("Send")

    page.go("/send?to=q")
    send(300_000)
    page.wait_for("#toast", "Sent")
    send(2_000_000)
    page.wait_for(ALERT, "The message is larger than limits.message_size, 2097152 bytes.")
    (message,) = call(broker, "GET", "queues/q/messages?body=2000000")[1]["items"]
    assert message["body"]["content"] == "{é}\n" * 300_000


def test_a_long_value_can_be_read_whole_and_a_download_is_named_after_its_message(page, amqp):
    long = "x" * 5000 + "end"
    amqp.send("shop/orders", "a", properties={"trace": long}, correlation_id=long)
    page.go(queue("shop/orders"))
    page.click("td.preview a")
    page.expect(":is(#body, #headers) .show-all", *["Show all 5,003 characters"] * 2)
    page.click("#body .show-all")
    page.expect("#body .value", long)
    assert long in page.text("#headers")

    link = page.run("document.querySelector('[download]').href")
    name = f"shop_orders-{page.text('h1').removeprefix('ID:')}.txt"
    headers = page.call("request", ("get", link), ("headers",))
    assert headers["content-disposition"] == f'attachment; filename="{name}"'
