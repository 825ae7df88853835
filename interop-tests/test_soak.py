"""Runs one round of the soak test to keep it working, and proves that its checks can fail."""

import pytest

from harness.amqp_client import AmqpClient
from soak.resources import MEMORY_NOISE, leaks
from soak.runner import Soak
from soak.topology import Topology
from soak.worker import Worker

pytestmark = pytest.mark.xdist_group("soak")


@pytest.fixture(scope="module")
def topology(tmp_path_factory):
    with Topology(tmp_path_factory.mktemp("soak"), memory=2 << 20) as topology:
        topology.launch()
        yield topology


def test_one_round_of_every_scenario_leaks_nothing(topology):
    soak = Soak(topology, seed=1, cores=1)
    cold = soak.measure()
    soak.load(seconds=0)
    soak.check_leaks(cold, warm=None)
    assert soak.faults == []
    assert soak.tracker.counts["checked"] > 100


def consumed_unchecked(worker: Worker):
    worker.send(worker.producer(), queue := worker.name())
    worker.connect().subscribe(queue).take()


def altered(worker: Worker):
    tracked = worker.new_message([queue := worker.name()])
    worker.producer().send(queue, '"something else"', properties=tracked.properties)
    worker.subscribe(worker.connect(), queue).take()


def misrouted(worker: Worker):
    worker.send(worker.producer(), queue := worker.name(), ["elsewhere"])
    worker.subscribe(worker.connect(), queue).take()


def released(worker: Worker):
    worker.send(worker.producer(), queue := worker.name())
    consumer = worker.subscribe(worker.connect(kind=AmqpClient), queue)
    consumer.receive().release()
    consumer.take()


@pytest.mark.parametrize(
    ("scenario", "fault"),
    [
        (consumed_unchecked, "lost: letter n0"),
        (altered, "altered: the body of letter n0"),
        (misrouted, "AssertionError: misrouted"),
        (released, "repeated unmarked: letter n0"),
    ],
)
def test_a_wrong_delivery_is_a_fault(topology, scenario, fault):
    soak = Soak(topology, seed=1, cores=1, scenarios=[scenario])
    soak.load(seconds=0)
    assert fault in soak.faults[0]


def test_a_leak_is_a_fault(topology):
    soak = Soak(topology, seed=1, cores=1, scenarios=[consumed_unchecked])
    [worker], cold = soak.workers, soak.measure()
    worker.connect(topology.oslo, client_id="a").subscribe("/topic/soak.left", durable="left")
    (topology.oslo.data / "litter").write_text("litter")
    now = soak.check_leaks(cold, warm=None, timeout=0)["oslo"]
    found = {fault.split(" is ")[0] for fault in soak.faults}
    left = "descriptors", "connections", "subscriptions", "records", "other files"
    assert found >= {f"leak in oslo: {name}" for name in left}

    [leak] = leaks(now, now, now | {"memory": now["memory"] + MEMORY_NOISE + 1})
    assert leak.startswith("memory is")
