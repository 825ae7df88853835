"""Tests logins with the tokens of a real OIDC issuer."""

import hmac
import json
import time
from base64 import urlsafe_b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from harness.client import Refused, wait_until
from harness.client_config import Certificate, ClientConfig
from harness.drivers import Drivers
from harness.providers import Issuer, request, save_users
from harness.sasl import OK, Sasl
from harness.secured import ferrymq, log_in
from test_matrix import EMPTY, address, check, message_from

# One pytest worker runs all of these tests, so that they can share an issuer.
pytestmark = pytest.mark.xdist_group("oidc")

SASL_SYS_TEMP = 4


@pytest.fixture(scope="module")
def issuer(tmp_path_factory, certificate, authority):
    with closing(Issuer(tmp_path_factory.mktemp("issuer"), certificate, authority)) as issuer:
        yield issuer


@pytest.fixture
def own_issuer(tmp_path_factory, certificate, authority):
    """Returns an issuer that the test may stop."""
    with closing(Issuer(tmp_path_factory.mktemp("issuer"), certificate, authority)) as issuer:
        yield issuer


@pytest.fixture
def trust(broker, authority):
    """Writes a users file that has an issuer and no users, and returns its text."""

    def trust(issuer, **settings) -> str:
        table = {"issuer": issuer.url, "audience": "ferrymq", "ca": str(authority.path)} | settings
        text = "[oidc]\n" + "".join(f"{key} = {json.dumps(table[key])}\n" for key in table)
        text += "[oidc.roles]\nbuyers = ['orders']\nops = ['operator']\n"
        text += "[roles.orders]\nsend = ['orders.>']\nconsume = ['orders.>']\n"
        text += "[roles.operator]\nadmin = true\n"
        save_users(broker, text)
        return text

    return trust


def login(token: str) -> ClientConfig:
    return ClientConfig("token", token)


def answer(broker, token: str) -> str:
    return log_in(broker.port, login(token))


def is_admitted(broker, token: str) -> bool:
    return answer(broker, token).startswith("CONNECTED")


def encoded(data: bytes) -> str:
    return urlsafe_b64encode(data).decode().rstrip("=")


def test_stock_clients_of_each_protocol_log_in_with_a_token(broker, issuer, trust):
    trust(issuer)
    # Real tokens are often several kilobytes long.
    token = issuer.token(groups=[f"group-{number}" for number in range(300)])
    with closing(Drivers()) as drivers:
        for name in "stomp.py", "proton", "rhea", "qpid-jms", "activemq":
            queue = address(name, "orders.new")
            drivers[name].send(broker.port, queue, message_from(name, EMPTY, name), login(token))
            check(drivers[name].receive(broker.port, queue, login(token)), EMPTY, name, name)
    assert token.split(".")[2] not in broker.log


def test_a_management_command_logs_in_with_a_token(broker, issuer, trust, monkeypatch):
    trust(issuer)
    monkeypatch.setenv("FERRYMQ_PASSWORD", issuer.token())
    status, printed = ferrymq("queues", f"--api={broker.origin}", "--user=token")
    assert status == 0, printed


def test_send_and_receive_log_in_with_a_long_token(broker, issuer, trust, monkeypatch):
    trust(issuer)
    groups = [f"group-{number}" for number in range(300)]
    options = f"--url=amqp://127.0.0.1:{broker.port}", "--user=token", "orders.new"
    monkeypatch.setenv("FERRYMQ_PASSWORD", issuer.token(groups=groups))
    status, printed = ferrymq("send", *options, "hello")
    assert status == 0, printed
    assert ferrymq("receive", "--count=1", *options) == (0, "hello\n")
    monkeypatch.setenv("FERRYMQ_PASSWORD", issuer.token(groups=groups, aud="other"))
    assert "refused the login" in ferrymq("send", *options, "hello")[1]


def test_a_token_gives_its_subject_the_mapped_roles_and_no_more(broker, issuer, trust, connect):
    trust(issuer)
    assert "a login is needed" in log_in(broker.port)
    shop = connect("stomp", config=login(issuer.token(roles=["buyers", "operator"])))
    shop.send("/queue/orders.new", "hello")
    with pytest.raises(Refused, match='the user "shop" has no send permission'):
        shop.send("/queue/payments", "hello")
    assert request(broker, f"Bearer {issuer.token()}", "/api/queues/orders.new")[0] == 200
    assert request(broker, f"Bearer {issuer.token()}", "/metrics")[0] == 403
    assert request(broker, f"bearer {issuer.token(roles='ops')}", "/metrics")[0] == 200
    assert request(broker, "Bearer nonsense", "/api/queues")[0] == 401


def test_each_algorithm_is_verified_unless_it_is_left_out(broker, issuer, trust):
    trust(issuer)
    rsa = [padding + bits for padding in ("RS", "PS") for bits in ("256", "384", "512")]
    for algorithm in *rsa, "ES256", "ES384", "EdDSA":
        assert is_admitted(broker, issuer.token(algorithm)), algorithm
    trust(issuer, algorithms=["ES256"])
    assert is_admitted(broker, issuer.token("ES256"))
    assert "algorithm RS256 is not allowed" in answer(broker, issuer.token("RS256"))


def test_a_bad_token_is_refused_with_its_cause(broker, issuer, trust):
    trust(issuer)
    broker.add("root", "--admin")
    now, promoted = int(time.time()), issuer.token(roles=["ops"]).split(".")[1]
    head = encoded(b'{"alg":"HS256","kid":"first-0"}') + "." + promoted
    cases = [
        (issuer.token(iss="https://other.example"), "from another issuer"),
        (issuer.token(aud="billing"), "for another audience"),
        (issuer.token(exp=now - 1), "has expired"),
        (issuer.token(nbf=now + 300), "not valid yet"),
        *((issuer.token(**{name: None}), f'no valid "{name}"') for name in ("exp", "aud", "iss")),
        (issuer.token(sub=None), "no user name"),
        (issuer.token(sub="a\nb"), "no user name"),
        (issuer.token(sub="root"), "belongs to a user of the users file"),
        (issuer.token(roles="not buyers"), "has no role"),
        (issuer.token(cnf={"jkt": "a"}), "bound to a key"),
        (encoded(b'{"alg":"none"}') + f".{promoted}.", "not a signed JWT"),
        (head + "." + encoded(hmac.digest(b"key", head.encode(), "sha256")), "HS256 is not"),
    ]
    for algorithm in "RS256", "ES256", "EdDSA":
        header, _, signature = issuer.token(algorithm).split(".")
        cases.append((f"{header}.{promoted}.{signature}", "signature is wrong"))
    for number, (token, cause) in enumerate(cases):
        # Each failure comes from its own address, so that the delays do not grow.
        assert cause in log_in(broker.port, login(token), f"127.0.1.{number + 1}")


def test_other_claims_can_name_the_user_and_the_roles(broker, issuer, trust):
    for roles_claim, claims in [
        ("realm_access.roles", {"realm_access": {"roles": ["ops"]}}),
        ("https://shop.example/roles", {"https://shop.example/roles": ["ops"]}),
        ("scope", {"scope": "openid ops"}),
    ]:
        trust(issuer, user_claim="email", roles_claim=roles_claim, jwks_url=f"{issuer.url}/jwks")
        token = issuer.token(email="ann@example.org", sub=None, **claims)
        assert request(broker, f"Bearer {token}", "/metrics")[0] == 200


def test_a_connection_ends_when_its_token_expires(broker, issuer, trust, connect):
    trust(issuer)
    lasting = connect("stomp", config=login(issuer.token()))
    lasting.send("/queue/orders.new", "hello")
    expires = int(time.time()) + 3
    token = issuer.token(exp=expires)
    clients = [connect(kind, config=login(token)) for kind in ("stomp", "amqp")]
    status, body = request(broker, f"Bearer {token}", "/api/queues/orders.new/receive", "POST")
    assert status == 200, body
    for client in clients:
        with pytest.raises(Refused, match='the token of the user "shop" has expired'):
            client.wait(lambda: False, "the end of the connection")
        assert time.time() >= expires
    lasting.round_trip()
    assert request(broker, f"Bearer {token}", "/api/queues")[0] == 401

    # The user's next token settles what the expired one received, and another user's does not.
    ack = f"/api/receipts/{json.loads(body)['receipt']}/ack"
    assert request(broker, f"Bearer {issuer.token(sub='other')}", ack, "POST")[0] == 410
    assert request(broker, f"Bearer {issuer.token()}", ack, "POST")[0] == 204


def test_an_edit_disconnects_only_those_who_lose_something(broker, issuer, trust, connect):
    text = trust(issuer)
    shop, ops = (
        connect("stomp", config=login(issuer.token(sub=role, roles=[role])))
        for role in ("buyers", "ops")
    )
    save_users(broker, text.replace("send = ['orders.>'", "send = ['orders.>', 'payments'"))
    shop.send("/queue/payments", "hello")
    save_users(broker, text)
    with pytest.raises(Refused, match="fewer permissions"):
        shop.wait(lambda: False, "the end of the connection")
    ops.round_trip()
    trust(issuer, audience="another")
    with pytest.raises(Refused, match="was removed"):
        ops.wait(lambda: False, "the end of the connection")


def test_a_new_key_is_accepted_at_once_and_a_withdrawn_one_is_not(broker, own_issuer, trust):
    trust(own_issuer, key_refresh="1h")
    old = own_issuer.token()
    assert is_admitted(broker, old)
    own_issuer.stop()
    own_issuer.start("second")
    new = own_issuer.token()
    assert is_admitted(broker, new)
    assert "the issuer has no key for the token" in answer(broker, old)

    # No token with an unknown key prompts a fetch here, so only the keys' age does.
    trust(own_issuer, key_refresh="1s")
    own_issuer.stop()
    own_issuer.start("first")
    wait_until(lambda: "has no key" in answer(broker, new), "the refresh of the keys")


def test_an_outage_admits_no_unverified_token_and_drops_nobody(broker, own_issuer, trust, connect):
    trust(own_issuer, timeout="1s", key_refresh="1s")
    token = own_issuer.token()
    with own_issuer.frozen():
        assert "the OIDC issuer is unavailable" in answer(broker, token)
    broker.await_log("no answer within 1s")

    trust(own_issuer, key_refresh="1s")
    with ThreadPoolExecutor() as pool:
        with own_issuer.frozen():
            slow = pool.submit(connect, "stomp", config=login(token))
            time.sleep(0.5)
            assert not slow.done()
        connected = slow.result()

    own_issuer.stop()
    unknown = ".".join([encoded(b'{"alg":"RS256","kid":"new"}'), *token.split(".")[1:]])
    assert request(broker, f"Bearer {unknown}", "/api/queues")[0] == 503
    assert is_admitted(broker, token)
    connected.send("/queue/orders.new", "hello")

    # A broker starts while the issuer is down, and then has no keys.
    broker.restart()
    with Sasl(broker.port) as sasl:
        assert sasl.offer == ["PLAIN"]
        assert sasl.begin("PLAIN", f"\0token\0{token}".encode())[1][0] == SASL_SYS_TEMP
    own_issuer.start("first")
    with Sasl(broker.port) as sasl:
        assert sasl.begin("PLAIN", f"\0token\0{token}".encode())[1][0] == OK


def test_keys_are_not_taken_from_a_server_that_is_not_the_issuer(broker, issuer, trust, tmp_path):
    trust(issuer, ca=str(Certificate(tmp_path, "stranger", is_ca=True).path))
    assert "unavailable" in answer(broker, issuer.token())
    broker.await_log("invalid peer certificate")
    save_users(broker, trust(issuer).replace(issuer.url, issuer.url + "/"))
    assert "unavailable" in answer(broker, issuer.token())
    broker.await_log("is of the issuer")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("issuer = 'http://id.example'", "must be fetched over https://"),
        ("issuer = 'https://id.example'\nalgorithms = ['HS256']", "algorithms must be some of"),
        ("issuer = 'https://id.example'\nca = 'missing.pem'", "missing.pem"),
        ("issuer = 'https://id.example'\naudiance = 'b'", "line 5: unknown field `audiance`"),
    ],
)
def test_check_names_a_wrong_setting(tmp_path, settings, cause):
    (tmp_path / "users.toml").write_text(f"[oidc]\naudience = 'a'\nroles = {{}}\n{settings}")
    status, printed = ferrymq("check", "--data-dir", tmp_path)
    assert status != 0
    assert cause in printed
