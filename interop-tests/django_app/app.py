"""A Django program that publishes two jobs with django-stomp, and fails the second one.

It prints the body of each job that it consumes, and then that of the dead letter.
Usage: app.py PORT PUBLISH_TO CONSUME_FROM
"""

import json
import queue
import sys

import django
from django.conf import settings

port, publish_to, consume_from = sys.argv[1:]
settings.configure(STOMP_SERVER_HOST="127.0.0.1", STOMP_SERVER_PORT=port)
django.setup()

# django-stomp reads the settings when it is imported.
from django_stomp import builder, execution, helpers  # noqa: E402

bodies = queue.Queue()


def work(payload):
    (payload.nack if payload.body["fails"] else payload.ack)()
    bodies.put(payload.body)


def read_dead_letter(payload):
    payload.ack()
    bodies.put(payload.body)


def print_bodies(count: int):
    for _ in range(count):
        print(json.dumps(bodies.get(timeout=20)))


worker = execution.start_processing(
    consume_from, "__main__.work", is_testing=True, return_listener=True
)
with builder.build_publisher("app").auto_open_close_connection() as publisher:
    publisher.send({"fails": False}, publish_to, attempt=1)
    with publisher.do_inside_transaction():
        publisher.send({"fails": True}, publish_to)
print_bodies(2)

dead_letters = builder.build_listener(
    helpers.create_dlq_destination_from_another_destination(consume_from)
)
dead_letters.start(read_dead_letter, wait_forever=False)
print_bodies(1)
worker.close()
dead_letters.close()
