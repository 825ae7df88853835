"""Tests every stock client over TLS with a login, and two of them in a browser."""

import random
import uuid
from contextlib import closing
from dataclasses import replace

import pytest

from harness.client_config import ClientConfig
from harness.drivers import DRIVERS, STOMP_DRIVERS, Drivers, node_driver
from harness.secured import SecuredBroker, tls_settings
from test_matrix import BODIES, EMPTY, address, binary, check, message_from

# One pytest worker runs all of these tests, so that each driver starts only once.
pytestmark = pytest.mark.xdist_group("secured clients")

LARGE = binary(random.Random(1).randbytes(300_000))
ODD_PASSWORDS = ["colon:in:it", r"back\slash \c \\n", 'sp ace,="%@']


@pytest.fixture(scope="module")
def broker(tmp_path_factory, certificate, authority):
    settings = tls_settings(certificate, f"client_ca = '{authority.path}'")
    with SecuredBroker(tmp_path_factory.mktemp("secured"), settings) as broker:
        yield broker


@pytest.fixture(scope="module")
def ann(broker, authority):
    return replace(broker.add("ann", "--send > --consume >"), authority=authority)


@pytest.fixture(scope="module")
def odd_users(broker, authority):
    users = (
        broker.add(f"odd {index}@x", "--admin", odd) for index, odd in enumerate(ODD_PASSWORDS)
    )
    return [replace(user, authority=authority) for user in users]


@pytest.fixture(scope="module")
def drivers():
    with closing(Drivers()) as drivers:
        yield drivers


@pytest.fixture(scope="module", params=["stompjs", "rhea"])
def browser(request):
    with closing(node_driver(request.param, "localhost")) as driver:
        yield request.param, driver


@pytest.fixture
def exchange(broker):
    """Sends and checks a message. Each side is a client name, a driver and a `ClientConfig`."""

    def exchange(sender, receiver, body):
        (source, sender_driver, sender_config), (sink, receiver_driver, receiver_config), queue = (
            sender,
            receiver,
            uuid.uuid4().hex,
        )
        sender_driver.send(
            broker.port, address(source, queue), message_from(source, body, sink), sender_config
        )
        received = receiver_driver.receive(broker.port, address(sink, queue), receiver_config)
        check(received, body, source, sink)
        return received

    return exchange


@pytest.mark.parametrize("name", DRIVERS)
def test_each_client_logs_in_over_tls(exchange, drivers, ann, name):
    other = "proton" if name in STOMP_DRIVERS else "stomp.py"
    client, partner = (name, drivers[name], ann), (other, drivers[other], ann)
    exchange(client, partner, LARGE)
    exchange(partner, client, LARGE)


@pytest.mark.parametrize("name", DRIVERS)
def test_each_client_can_log_in_with_special_characters(exchange, drivers, odd_users, name):
    for user in odd_users:
        exchange((name, drivers[name], user), (name, drivers[name], user), EMPTY)


# rhea truncates a non-ASCII login, and Qpid JMS can send one only with PLAIN.
@pytest.mark.parametrize("name", [name for name in DRIVERS if name != "rhea"])
def test_a_login_may_contain_non_ascii_characters(broker, exchange, drivers, name):
    user = replace(broker.add(f"Zoë {name}", "--admin", "Färja 渡し"), mechanism="PLAIN")
    exchange((name, drivers[name], user), (name, drivers[name], user), EMPTY)


@pytest.mark.parametrize("websocket", [False, True], ids=["amqps", "amqpwss"])
@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-256", "EXTERNAL"])
def test_qpid_jms_logs_in_by_each_mechanism(exchange, drivers, ann, mechanism, websocket):
    config = replace(ann, mechanism=mechanism, websocket=websocket)
    if mechanism == "EXTERNAL":
        config = replace(config, user=None, password=None, certificate=ann.authority.issue("ann"))
    java = "qpid-jms", drivers["qpid-jms"], config
    exchange(java, java, LARGE)


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-256"])
def test_qpid_jms_reports_a_wrong_password_as_a_security_exception(broker, drivers, ann, mechanism):
    config = ClientConfig("ann", "wrong", mechanism=mechanism, websocket=True)
    with pytest.raises(AssertionError, match="JMSSecurity"):
        drivers["qpid-jms"].receive(broker.port, "a", config)


@pytest.mark.parametrize("scheme", ["ws", "wss"])
@pytest.mark.parametrize("other", ["stomp.py", "proton", "qpid-jms"])
def test_a_browser_exchanges_every_body(exchange, drivers, ann, browser, other, scheme):
    config = replace(ann, websocket=True, authority=ann.authority if scheme == "wss" else None)
    page = *browser, config
    partner = other, drivers[other], replace(ann, authority=None, websocket=other == "qpid-jms")
    for body in *BODIES, LARGE:
        exchange(page, partner, body)
        exchange(partner, page, body)


@pytest.mark.parametrize("name", ["stompjs", "rhea"])
def test_a_page_from_a_foreign_origin_is_refused_until_it_is_listed(tmp_path, name):
    message, config = message_from(name, EMPTY, name), ClientConfig(websocket=True)
    with closing(node_driver(name, "foreign.test")) as page:
        origin = page.call(op="origin")["message"]
        with SecuredBroker(tmp_path) as broker:
            with pytest.raises(AssertionError, match="closed the socket"):
                page.send(broker.port, "a", message, config)
            broker.await_log(f"this Origin is neither loopback.*{origin}")
        with SecuredBroker(tmp_path, f"allowed_origins = ['{origin}']") as broker:
            page.send(broker.port, "a", message, config)
            check(page.receive(broker.port, "a", config), EMPTY, name, name)
