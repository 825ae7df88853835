"""Tests the first administrator, whom the environment names."""

import pytest

from harness.client import Refused, wait_until
from harness.client_config import ClientConfig
from harness.providers import basic, request
from harness.secured import SecuredBroker, ferrymq, log_in

ADMIN = ClientConfig("admin", "from the secret")
WITH_ADMIN = ["env", f"FERRYMQ_ADMIN_PASSWORD={ADMIN.password}"]


def test_a_broker_with_an_empty_data_directory_has_the_administrator(tmp_path):
    with SecuredBroker(tmp_path, launcher=WITH_ADMIN) as broker:
        assert "a login is needed" in log_in(broker.port)
        assert request(broker, basic(ADMIN), "/api/connections")[0] == 200
        assert not broker.users_file.exists()
        assert ADMIN.password not in broker.log

        # A user of that name in the users file takes its place.
        of_file = broker.add("admin")
        assert request(broker, basic(ADMIN), "/api/connections")[0] == 401
        assert request(broker, basic(of_file), "/api/connections")[0] == 403


class TestPasswordFile:
    @pytest.fixture
    def broker(self, tmp_path):
        (tmp_path / "secret").write_bytes(b"\xef\xbb\xbffirst password\r\n")
        variables = [f"FERRYMQ_ADMIN_PASSWORD_FILE={tmp_path}/secret", "FERRYMQ_ADMIN_USER=root"]
        with SecuredBroker(tmp_path, launcher=["env", *variables]) as broker:
            yield broker

    def test_only_a_new_password_disconnects_the_administrator(self, broker, connect, tmp_path):
        root = connect("amqp", config=ClientConfig("root", "first password"))
        connect("stomp", config=broker.add("ann"))
        root.send("/queue/orders", "hello")
        (tmp_path / "secret").write_text("second password")
        with pytest.raises(Refused, match="new password"):
            root.wait(lambda: False, "the end of the connection")
        connect("stomp", config=ClientConfig("root", "second password"))


def test_every_replica_has_the_administrator(new_group):
    group = new_group(hosts=[{"launcher": WITH_ADMIN}] * 3)
    for replica in group.replicas:
        replica.start()
    for replica in group.replicas:
        wait_until(replica.is_active, "the replica to be ready")
        assert "a login is needed" in log_in(replica.port)
        assert log_in(replica.port, ADMIN).startswith("CONNECTED")
        assert request(replica, basic(ADMIN), "/metrics")[0] == 200


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"PASSWORD": ""}, "FERRYMQ_ADMIN_PASSWORD: the password is empty"),
        ({"PASSWORD_FILE": "missing"}, "cannot read the password in missing"),
        ({"PASSWORD": "a", "PASSWORD_FILE": "b"}, "are both set"),
        ({"USER": "root"}, "FERRYMQ_ADMIN_USER needs FERRYMQ_ADMIN_PASSWORD"),
        ({"USER": "a:b", "PASSWORD": "c"}, "FERRYMQ_ADMIN_USER: expected a name"),
    ],
)
def test_a_wrong_variable_is_an_error(tmp_path, monkeypatch, variables, cause):
    for name, value in variables.items():
        monkeypatch.setenv(f"FERRYMQ_ADMIN_{name}", value)
    status, printed = ferrymq("check", "--data-dir", tmp_path)
    assert status != 0
    assert cause in printed
