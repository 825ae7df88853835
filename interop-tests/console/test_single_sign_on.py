"""Tests of single sign-on to the console, with a real OIDC issuer on another site."""

import json
from contextlib import closing
from urllib.parse import parse_qs, urlsplit

import pytest

from harness.console import queue
from harness.providers import Issuer, save_users
from harness.proxies import path_proxy
from harness.secured import SecuredBroker, ferrymq

pytestmark = pytest.mark.xdist_group("console")

CONFIDENTIAL = "client_id = 'console'\nclient_secret = 's3cret: with+signs%'"
ALERT, STATUS = ".login [role=alert]", ".login [role=status]"


@pytest.fixture
def broker(tmp_path):
    with SecuredBroker(tmp_path) as broker:
        yield broker
        assert "s3cret" not in broker.log


@pytest.fixture
def console(request, broker, certificate):
    """Returns the console's URL, which is behind a proxy if the test's parameter says so."""
    if getattr(request, "param", None) == "proxy":
        with path_proxy(certificate, mq=broker.origin) as port:
            yield f"https://mq.test:{port}/mq/"
    else:
        yield f"http://localhost:{broker.http_port}/"


@pytest.fixture
def issuer(tmp_path_factory, certificate, authority, console):
    directory = tmp_path_factory.mktemp("issuer")
    with closing(Issuer(directory, certificate, authority, [f"{console}sso-callback"])) as issuer:
        yield issuer


@pytest.fixture
def trust(broker, issuer, authority, console):
    def trust(client: str = CONFIDENTIAL, operator: str = "admin = true"):
        users = f"""
            [oidc]
            issuer = '{issuer.url}'
            audience = 'ferrymq'
            ca = '{authority.path}'
            roles.ops = ['operator']
            [oidc.console]
            urls = ['{console}']
            scopes = ['groups']
            {client}
            [roles.operator]
            {operator}
        """
        save_users(broker, users)

    trust()
    return trust


@pytest.fixture
def page(chromium, broker, issuer, console, trust):
    """Returns a tab on the login page, which leads to the list of queues."""
    origin = "/".join(console.split("/")[:3])
    chromium.new_tab(origin, otherOrigins=[issuer.url, broker.origin], ignoreHTTPSErrors=True)
    chromium.go(f"{console}queues?sort=name")
    yield chromium
    assert chromium.errors == []


def sign_on(page, account: str, **claims):
    page.click("#sign-on")
    page.fill("[name=account]", account)
    page.fill("[name=claims]", json.dumps({"roles": ["ops"]} | claims))
    page.press("Sign in", "form")


@pytest.mark.parametrize("console", ["direct", "proxy"], indirect=True)
def test_a_user_signs_on_returns_to_the_page_and_can_become_another(page, console):
    sign_on(page, "ann")
    page.expect(".user", "ann")
    assert page.run("location.href") == f"{console}queues?sort=name"
    [cookie] = page.call(("context",), ("cookies", console))
    assert "ferrymq-session" in cookie["name"]
    assert cookie["secure"] == console.startswith("https")

    # The issuer still knows the browser, and asks for a login all the same.
    page.press("Log out", ".sidebar")
    sign_on(page, "<i>bob")
    page.expect(".user", "<i>bob")


def test_a_public_client_signs_on_from_a_url_that_is_not_listed(page, broker, trust, console):
    trust("client_id = 'public-console'")
    # This command rewrites the users file, and must keep the client in it.
    broker.add("root", "--admin")
    page.go(f"{broker.origin}/topics")
    sign_on(page, "ann")
    page.expect(".user", "ann")
    assert page.run("location.href") == f"{console}topics"


def test_a_session_ends_with_its_token_and_one_click_renews_it(page, console):
    sign_on(page, "ann", lifetime=8)
    page.expect(".user", "ann")
    page.wait_for(STATUS, "Your session has ended.")
    page.click("#sign-on")
    page.expect(".user", "ann")
    assert page.run("location.href") == f"{console}queues?sort=name"


def test_a_changed_role_applies_at_once_and_a_removed_issuer_ends_the_session(page, broker, trust):
    sign_on(page, "ann")
    page.expect(".user", "ann")
    trust(operator="consume = ['orders']")
    assert [page.go(path) for path in ("/connections", queue("secrets"), "/queues")] == [
        403,
        403,
        200,
    ]
    save_users(broker, "")
    page.expect(STATUS, "Your session has ended.")
    assert page.texts("#sign-on") == []


def test_each_refusal_names_its_cause(page, trust):
    page.click("#sign-on")
    page.press("Cancel", "form")
    page.expect(ALERT, "The issuer refused the login: access_denied.")
    sign_on(page, "eve", roles=["guests"])
    page.expect(ALERT, 'The user "eve" has no role on this broker.')
    sign_on(page, "eve", nonce="of another login")
    page.expect(ALERT, "The ID token has the nonce of another login.")
    trust("client_id = 'console'\nclient_secret = 'wrong'")
    sign_on(page, "eve")
    page.expect(ALERT, "The issuer refused the login: invalid_client.")


def begin(page, console: str) -> dict[str, str]:
    """Begins a single sign-on with the tab's cookies, and returns the query for the issuer."""
    headers = page.call("request", ("get", f"{console}sso", {"maxRedirects": 0}), ("headers",))
    return {name: value for name, [value] in parse_qs(urlsplit(headers["location"]).query).items()}


def test_an_answer_counts_only_for_the_browser_that_asked(page, console, issuer):
    earlier, latest = begin(page, console), begin(page, console)
    assert latest["code_challenge_method"] == "S256"
    assert [
        name for name in ("state", "nonce", "code_challenge") if earlier[name] == latest[name]
    ] == []

    assert page.go(f"/sso-callback?code=a&state={earlier['state']}") == 401
    page.expect(ALERT, "This is not the single sign-on that this browser began last.")
    forged = f"/sso-callback?code=a&state={latest['state']}"
    page.go(forged)
    page.expect(ALERT, "The issuer refused the login: invalid_grant.")
    issuer.stop()
    assert page.go(forged) == 503
    page.expect(ALERT, "The OIDC issuer is unavailable; try again later.")
    page.call(("context",), ("clearCookies",))
    assert page.go(forged) == 401


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("console = {client_id = 'a', urls = ['http://mq.example/']}", "uses https://"),
        ("console = {client_id = 'a', urls = ['https://mq.example/mq']}", "ends with /"),
        ("console = {client_id = 'a', urls = []}", "must list"),
        ("console = {client_id = '', urls = ['https://mq.example/']}", "must not be empty"),
        ("jwks_url = 'https://id.example'\nconsole = {client_id = 'a', urls = []}", "discovery"),
    ],
)
def test_check_names_a_wrong_setting(tmp_path, settings, cause):
    table = "[oidc]\nissuer = 'https://id.example'\naudience = 'a'\nroles = {}"
    (tmp_path / "users.toml").write_text(f"{table}\n{settings}")
    status, printed = ferrymq("check", "--data-dir", tmp_path)
    assert (status, cause in printed) == (1, True), printed


def test_a_link_on_another_site_does_not_undo_logging_out(page, issuer, console):
    sign_on(page, "ann")
    page.expect(".user", "ann")
    page.press("Log out", ".sidebar")
    page.go(f"{issuer.url}/.well-known/openid-configuration")
    page.run(f"location.href = {json.dumps(console + 'sso')}")
    page.wait_for("[name=account]")
