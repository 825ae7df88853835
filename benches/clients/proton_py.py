"""A load from Qpid Proton with its default settings. tracker.py describes the arguments."""

from typing import Any

from proton import Message
from proton.handlers import MessagingHandler
from proton.reactor import Container
from tracker import Tracker

tracker = Tracker()


class Handler(MessagingHandler):
    def on_start(self, event: Any) -> None:
        consumer = event.container.connect(tracker.url.geturl())
        # ActiveMQ Classic allows a container only one connection.
        event.container.container_id += "-producer"
        producer = event.container.connect(tracker.url.geturl())
        event.container.create_receiver(consumer, tracker.address)
        self.sender = event.container.create_sender(producer, tracker.address)

    def on_sendable(self, event: Any) -> None:
        while self.sender.credit and tracker.may_send():
            self.sender.send(Message(body=tracker.next_body()))
        if tracker.is_done():
            event.container.stop()

    def on_message(self, event: Any) -> None:
        tracker.record_received(event.message.body)
        self.on_sendable(event)


Container(Handler()).run()
tracker.report()
