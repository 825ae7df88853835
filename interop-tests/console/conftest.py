"""Fixtures that open the console in Chromium.

A CSP violation, a script error or a cross-origin request fails the test.
"""

import pytest

from harness.browser import Browser
from harness.client_config import Certificate


@pytest.fixture(scope="session")
def chromium():
    browser = Browser()
    yield browser
    browser.close()


@pytest.fixture
def page(chromium, broker):
    chromium.new_tab(broker.origin)
    yield chromium
    assert chromium.errors == []


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Certificate(tmp_path_factory.mktemp("certificates"), "authority", is_ca=True)


@pytest.fixture(scope="session")
def certificate(authority):
    return authority.issue("server")
