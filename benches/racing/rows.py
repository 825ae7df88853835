"""The load options and the target that several suites share."""

SPEED_UP = 5
"""The default target: FerryMQ's rate as a multiple of the fastest peer's."""

# A timed run must end soon after its producer stops, so the number of messages in flight is
# limited.
WINDOW = "--window 10000"
DURABLE = "--persistent --confirm 1000 --ack batch"
