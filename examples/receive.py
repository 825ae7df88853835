import json
import os
import signal

import stomp

port = int(os.environ.get("FERRYMQ_PORT", "61613"))
broker = stomp.Connection12([("localhost", port)])


class Printer(stomp.ConnectionListener):  # type: ignore[misc]
    def on_message(self, frame: stomp.utils.Frame) -> None:
        print(json.loads(frame.body), flush=True)
        broker.ack(frame.headers["ack"])


broker.set_listener("printer", Printer())
broker.connect(wait=True)
broker.subscribe("/queue/orders", id="1", ack="client-individual")
signal.pause()
