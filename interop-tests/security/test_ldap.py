"""Tests logins against a real OpenLDAP server."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from harness.client import Refused, wait_until
from harness.client_config import Certificate, ClientConfig
from harness.providers import BASE, GROUPS, PEOPLE, Directory, basic, request, save_users
from harness.secured import ferrymq, log_in

MEMBERS = {"ann": ["buyers"], "bob": ["buyers", "ops"], "eve": ["guests"], "a (b)*": ["buyers"]}
WRONG = "the user or the password is wrong"


def person(name: str) -> ClientConfig:
    return ClientConfig(name, f"{name} in LDAP")


@pytest.fixture
def directory(tmp_path_factory, certificate):
    with closing(Directory(tmp_path_factory.mktemp("slapd"), certificate, MEMBERS)) as directory:
        yield directory


@pytest.fixture
def trust(broker, directory, authority):
    """Writes a users file that has a directory and no users, as an editor on Windows would."""

    def trust(**settings):
        (broker.data / "bind-password").write_bytes(b"\xef\xbb\xbfbroker in LDAP\r\n")
        table = {"url": directory.url, "ca": str(authority.path), "user_base": PEOPLE}
        table |= {"bind_dn": f"cn=broker,{BASE}", "bind_password_file": "bind-password"} | settings
        lines = ["\ufeff[ldap]", *(f"{key} = {json.dumps(table[key])}" for key in table)]
        lines += ["[ldap.roles]", f"'CN=Buyers,{GROUPS}' = ['orders']"]
        lines += [f"'cn=ops,{GROUPS}' = ['watcher']", "[roles.watcher]", "monitor = true"]
        lines += ["[roles.orders]", "send = ['orders.>']", "consume = ['orders.>']"]
        save_users(broker, "\r\n".join(lines))

    yield trust
    assert " in LDAP" not in broker.log


def is_admitted(broker, config: ClientConfig) -> bool:
    return log_in(broker.port, config).startswith("CONNECTED")


@pytest.mark.parametrize("groups", [{}, {"group_base": GROUPS}], ids=["memberOf", "search"])
def test_groups_give_roles(broker, trust, connect, groups):
    trust(**groups)
    connect("amqp", config=person("a (b)*")).send("/queue/orders.new", "hello")
    ann = connect("stomp", config=person("ann"))
    ann.subscribe("/queue/orders.new").expect("hello")
    with pytest.raises(Refused, match="no send permission"):
        ann.send("/queue/payments", "hello")
    assert request(broker, basic(person("ann")), "/metrics")[0] == 403
    assert request(broker, basic(person("bob")), "/metrics")[0] == 200
    assert request(broker, basic(person("bob")), "/api/queues/orders.new/messages")[0] == 200
    assert 'the user "eve" has no role' in log_in(broker.port, person("eve"))


def test_a_wrong_or_empty_password_and_a_name_with_filter_syntax_are_refused(broker, trust):
    trust()
    assert is_admitted(broker, person("ann"))
    logins = [("ann", "wrong"), ("ann", ""), ("ann", "\0"), ("nobody", "x"), ("", "ann in LDAP")]
    logins += [(name, "ann in LDAP") for name in ("an*", "*nn", "ann)(sn=*", r"\61nn")]
    for number, (name, password) in enumerate(logins):
        # Each failure comes from its own address, so that the delays do not grow.
        login, source = basic(ClientConfig(name, password)), f"127.0.1.{number + 1}"
        status, body = request(broker, login, "/api/queues", source=source)
        assert (status, json.loads(body)["error"]) == (401, WRONG), (name, password)


def test_a_new_user_filter_disconnects_the_directorys_users(broker, trust, connect):
    trust()
    ann = connect("stomp", config=person("ann"))
    trust(user_filter="(&(uid={user})(!(uid=ann)))")
    with pytest.raises(Refused, match='the user "ann"'):
        ann.wait(lambda: False, "the end of the connection")
    assert not is_admitted(broker, person("ann"))


def test_a_user_has_the_name_in_the_directory_however_it_was_typed(broker, trust, connect):
    trust(user_filter="(|(uid={user})(mail={user})(sn={user}))")
    for typed in "ANN", "ann@example.org":
        client = connect("stomp", config=ClientConfig(typed, "ann in LDAP"))
        with pytest.raises(Refused, match='the user "ann" has no send'):
            client.send("/queue/payments", "hello")
    # Everyone has this surname.
    assert WRONG in log_in(broker.port, ClientConfig("Smith", "ann in LDAP"))


def test_a_local_user_hides_the_directorys_user_of_that_name(broker, trust, connect):
    trust()
    of_directory = connect("stomp", config=person("ann"))
    local = broker.add("ann", "--admin")
    with pytest.raises(Refused, match="was removed"):
        of_directory.wait(lambda: False, "the end of the connection")
    assert is_admitted(broker, local)
    assert WRONG in log_in(broker.port, person("ann"))
    assert "belongs to a user of" in log_in(broker.port, ClientConfig("Ann", "ann in LDAP"))
    # The command has rewritten the file, and has kept the directory in it.
    assert is_admitted(broker, person("bob"))


def test_a_schedule_fires_only_while_its_sender_is_connected(broker, trust, connect):
    trust()
    ann = connect("stomp", config=person("ann"))
    headers = {"AMQ_SCHEDULED_PERIOD": "100", "AMQ_SCHEDULED_REPEAT": "1000"}
    ann.send_frame("/queue/orders.due", "tick", headers)
    connect("stomp", config=person("bob")).subscribe("/queue/orders.due").receive()
    ann.close()
    broker.await_log("a schedule cannot fire")


def test_an_outage_admits_nobody_and_drops_nobody(broker, directory, trust, connect):
    trust(cache_time="0s")
    with ThreadPoolExecutor() as pool:
        with directory.frozen():
            slow = pool.submit(connect, "stomp", config=person("ann"))
            time.sleep(0.3)
            assert not slow.done()
        connected = slow.result()

    trust(cache_time="0s", timeout="1s")
    root = broker.add("root", "--admin")
    with directory.frozen():
        assert "the LDAP directory is unavailable" in log_in(broker.port, person("ann"))
        assert is_admitted(broker, root)
    broker.await_log("no answer within 1s")
    directory.stop()
    assert request(broker, basic(person("ann")), "/api/queues")[0] == 503
    connected.send("/queue/orders.new", "hello")
    directory.start()
    assert is_admitted(broker, person("ann"))
    connected.round_trip()


def test_a_confirmed_password_is_remembered_only_for_the_cache_time(broker, directory, trust):
    trust(cache_time="2s")
    assert is_admitted(broker, person("ann"))
    directory.stop()
    assert is_admitted(broker, person("ann"))
    assert not is_admitted(broker, ClientConfig("ann", "wrong"))
    wait_until(lambda: not is_admitted(broker, person("ann")), "the end of the cache time")


def test_the_log_says_why_the_directory_cannot_be_used(broker, trust, tmp_path):
    for settings, cause in [
        ({"ca": str(Certificate(tmp_path, "stranger", is_ca=True).path)}, "invalid peer cert"),
        ({"bind_dn": f"cn=nobody,{BASE}"}, "binding as bind_dn.*invalidCredentials"),
        ({"user_base": f"ou=nowhere,{BASE}"}, "searching user_base.*noSuchObject"),
    ]:
        trust(**settings)
        assert "unavailable" in log_in(broker.port, person("ann"))
        broker.await_log(cause)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("url = 'ldap://a.example'", "url must be ldaps://HOST"),
        ("url = 'ldaps://a.example'\nuser_filter = '(uid=ann)'", "contains {user}"),
        ("url = 'ldaps://a.example'\nuser_filter = '(uid={user}'", "must be an LDAP filter"),
        ("url = 'ldaps://a.example'\nbind_dn = 'a'\nbind_password = ''", "is empty"),
    ],
)
def test_check_names_a_wrong_setting(tmp_path, settings, cause):
    (tmp_path / "users.toml").write_text(f"[ldap]\nuser_base = 'a'\nroles = {{}}\n{settings}")
    status, printed = ferrymq("check", "--data-dir", tmp_path)
    assert status != 0
    assert cause in printed
