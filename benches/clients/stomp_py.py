"""A load from stomp.py with its default settings. tracker.py describes the arguments."""

import time
from typing import Any

import stomp
from tracker import Tracker

tracker = Tracker()


class Listener(stomp.ConnectionListener):  # type: ignore[misc]
    def on_message(self, frame: Any) -> None:
        tracker.record_received(frame.body)

    def on_error(self, frame: Any) -> None:
        tracker.error = str(frame.headers.get("message"))


def connect() -> Any:
    connection = stomp.Connection([(tracker.url.hostname, tracker.url.port)])
    connection.set_listener("tracker", Listener())
    connection.connect(tracker.url.username, tracker.url.password, wait=True)
    return connection


consumer, producer = connect(), connect()
consumer.subscribe(tracker.address, id="0")
while not tracker.is_done():
    if tracker.may_send():
        producer.send(tracker.address, tracker.next_body())
    else:
        time.sleep(0.001)
tracker.report()
producer.disconnect()
consumer.disconnect()
