import json
import os
import queue
import sys

import stomp

port = int(os.environ.get("FERRYMQ_PORT", "61613"))
order = {"item": "ferry ticket", "count": 2, "return": True}

replies: queue.Queue[stomp.utils.Frame] = queue.Queue()
listener = stomp.ConnectionListener()
listener.on_receipt = listener.on_error = replies.put

broker = stomp.Connection([("localhost", port)])
broker.set_listener("replies", listener)
broker.connect(wait=True)
broker.send("/queue/orders", json.dumps(order), headers={"body-type": "map", "receipt": "1"})

reply = replies.get(timeout=60)
if reply.cmd == "ERROR":
    sys.exit(reply.headers["message"])
broker.disconnect()
