"""Shared fixtures. Each test gets its own broker, so no state is left from another test."""

import itertools
import shutil
from contextlib import ExitStack, closing

import pytest

pytest.register_assert_rewrite("harness")

from harness.broker import Broker  # noqa: E402
from harness.cluster import Cluster  # noqa: E402
from harness.protocol_pairs import CLIENTS, ProtocolPair, both_directions  # noqa: E402
from harness.remote_brokers import artemis, classic, rabbitmq  # noqa: E402, F401
from harness.replicas import Group  # noqa: E402
from racing.database.postgres import Postgres  # noqa: E402


@pytest.fixture
def broker(request, tmp_path):
    settings = request.node.get_closest_marker("settings", pytest.mark.settings(""))
    with Broker(tmp_path, *settings.args, **settings.kwargs) as broker:
        yield broker
    shutil.rmtree(tmp_path)


@pytest.fixture(scope="session")
def postgres():
    # With this WAL delay, a crash is certain to lose a commit that did not wait for the disk.
    settings = "wal_writer_delay = 10s\nmax_prepared_transactions = 4\n"
    with Postgres.running(settings=settings) as postgres:
        yield postgres


@pytest.fixture
def cluster(postgres, tmp_path):
    with closing(Cluster(postgres, tmp_path)) as cluster:
        yield cluster
    shutil.rmtree(tmp_path)


@pytest.fixture
def new_group(tmp_path):
    """Creates a group of replicas without starting it, and ends its replicas after the test."""
    numbers = itertools.count()
    with ExitStack() as groups:

        def new_group(*arguments, **options) -> Group:
            group = Group(tmp_path / f"group-{next(numbers)}", *arguments, **options)
            groups.enter_context(closing(group))
            groups.callback(group.print_logs)  # pytest shows this output only for a failed test.
            return group

        yield new_group
    shutil.rmtree(tmp_path)


@pytest.fixture
def group(new_group):
    """Returns three replicas on loopback that have elected a leader."""
    return new_group().start()


@pytest.fixture
def connect(broker):
    """Opens a connection of one of the kinds in `CLIENTS`, and drops it when the test ends."""
    clients = []

    def connect(kind, listener=0, **options):
        clients.append(CLIENTS[kind](broker.ports[listener], **options))
        return clients[-1]

    yield connect
    for client in clients:
        client.drop()


@pytest.fixture
def stomp(connect):
    return connect("stomp")


@pytest.fixture
def amqp(connect):
    return connect("amqp")


@pytest.fixture(params=both_directions("stomp"))
def pair(request, connect):
    """Runs the test twice: from a STOMP producer to an AMQP consumer, and the reverse."""
    return ProtocolPair(request.param, connect)


@pytest.fixture
def producer(pair):
    return pair.producer()


@pytest.fixture
def consumer(pair):
    return pair.consumer()
