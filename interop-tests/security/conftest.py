"""Fixtures for the security tests: a broker that accepts new users, and certificates."""

import shutil

import pytest

from harness.client_config import Certificate
from harness.secured import SecuredBroker


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Certificate(tmp_path_factory.mktemp("certificates"), "authority", is_ca=True)


@pytest.fixture(scope="session")
def certificate(authority):
    return authority.issue("broker")


@pytest.fixture
def settings(request):
    """Returns the TOML of the test's `settings` mark. A module may override this fixture."""
    return request.node.get_closest_marker("settings", pytest.mark.settings("")).args[0]


@pytest.fixture
def broker(settings, tmp_path):
    with SecuredBroker(tmp_path, settings) as broker:
        yield broker
    shutil.rmtree(tmp_path)


@pytest.fixture(params=["stomp", "amqp"])
def kind(request):
    return request.param


@pytest.fixture
def root(broker):
    return broker.add("root", "--admin")
