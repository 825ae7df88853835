"""Tests of the login page, of the sessions that it begins, and of cross-site requests."""

import time
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import quote, urlencode

import pytest

from harness.client import TIMEOUT_SECONDS, wait_until
from harness.client_config import ClientConfig
from harness.console import NAMES, PREVIEWS, queue
from harness.providers import BASE, GROUPS, PEOPLE, Directory, basic, save_users
from harness.proxies import path_proxy
from harness.secured import SecuredBroker, ferrymq, tls_settings

pytestmark = pytest.mark.xdist_group("console")

ENDED, WRONG = "Your session has ended.", "The user or the password is wrong."
HERE = "location.pathname + location.search"


@pytest.fixture
def broker(request, tmp_path):
    settings = request.node.get_closest_marker("settings", pytest.mark.settings(""))
    with SecuredBroker(tmp_path, *settings.args) as broker:
        yield broker


@pytest.fixture
def root(broker):
    return broker.add("root", "--admin")


@pytest.fixture
def second(tmp_path_factory):
    """Returns another broker on the same host, whose administrator is `other`."""
    with SecuredBroker(tmp_path_factory.mktemp("second")) as second:
        second.add("other", "--admin", "other password")
        yield second


def enter(page, user: ClientConfig, path: str = "/queues"):
    page.go(path)
    page.log_in(user.user, user.password)


def cookies(page) -> list[dict]:
    return page.call(("context",), ("cookies",))


def ask(broker, method: str, path: str, form: dict | None = None, **headers: str):
    """Makes a request without a browser, and returns the status, the headers and the body."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    headers |= {"Content-Type": "application/x-www-form-urlencoded"} if form else {}
    with closing(HTTPConnection("127.0.0.1", broker.http_port, timeout=TIMEOUT_SECONDS)) as http:
        http.request(method, path, form and urlencode(form), headers)
        response = http.getresponse()
        return response.status, response.headers, response.read().decode()


def session_cookie(broker, user: ClientConfig) -> str:
    _, headers, _ = ask(broker, "POST", "/login", {"user": user.user, "password": user.password})
    return headers["Set-Cookie"].partition(";")[0]


def test_a_login_leads_to_the_page_that_was_asked_for_and_logging_out_ends_it(page, broker, root):
    broker.add("reader", "--consume orders", "reader password")
    page.go("/queues?sort=name&search=a%26b")
    page.submit_login("<b>root", "a guess")
    page.expect(".login [role=alert]", WRONG)
    assert page.run("document.querySelector('[name=user]').value") == "<b>root"
    assert cookies(page) == []
    page.log_in("root ", root.password)
    assert page.run(HERE) == "/queues?sort=name&search=a%26b"

    [cookie] = cookies(page)
    assert (cookie["httpOnly"], cookie["sameSite"], cookie["secure"]) == (True, "Lax", False)
    assert len(cookie["value"]) == 43
    assert cookie["value"] not in broker.log
    stolen = f"{cookie['name']}={cookie['value']}"
    assert ask(broker, "GET", "/queues", Cookie=stolen)[0] == 200
    page.press("Log out", ".sidebar")
    page.expect(".login [role=status]", "You have logged out.")
    assert cookies(page) == []
    assert ask(broker, "GET", "/queues", Cookie=stolen)[0] == 401

    page.log_in("reader", "reader password")
    page.expect(".user", "reader")


def test_logging_in_and_out_needs_no_script(chromium, broker, root):
    chromium.new_tab(broker.origin, javaScriptEnabled=False)
    enter(chromium, root)
    chromium.press("Log out", ".sidebar")
    chromium.expect(".login [role=status]", "You have logged out.")


def test_a_broker_without_users_has_no_login_until_it_gets_one(page, broker):
    page.go("/login?next=queues")
    assert (page.run(HERE), page.texts(".account")) == ("/queues", [])
    root = broker.add("root", "--admin")
    page.log_in(root.user, root.password)
    assert page.run(HERE) == "/queues"


@pytest.mark.settings("allow_anonymous = true")
def test_the_anonymous_user_can_log_in_and_return(page, broker, root):
    page.go("/queues")
    page.expect(".user", "anonymous")
    page.click(".account a")
    page.log_in(root.user, root.password)
    broker.user("passwd", "root", password="a new password")
    page.expect(".login [role=status]", ENDED)
    page.press("Continue as anonymous")
    page.expect(".user", "anonymous")


def test_the_login_page_leads_to_no_other_site(broker, root):
    login = {"user": root.user, "password": root.password}
    for target in "//a.test", "https://a.test/", "/\\a.test", "../a", "a?\r\nSet-Cookie: b=c":
        status, headers, _ = ask(broker, "POST", f"/login?next={quote(target, safe='')}", login)
        assert (status, headers["Location"]) == (303, "./"), target


def test_the_login_form_is_throttled_and_limited(broker, root):
    began = time.monotonic()
    for _ in range(4):
        assert ask(broker, "POST", "/login", {"user": "root", "password": "a guess"})[0] == 401
    assert time.monotonic() - began >= 0.1 + 0.2 + 0.4 + 0.8
    status, _, body = ask(broker, "POST", "/login", {"user": "root", "password": "x" * 17_000})
    assert (status, "larger than 16" in body) == (400, True)


def test_a_new_password_sends_a_live_page_to_the_login_page_and_back(page, broker, root):
    enter(page, root, "/queues?sort=name")
    before = broker.users_file.read_text()
    broker.user("passwd", "root", password="a new password")
    page.expect(".login [role=status]", ENDED)
    page.log_in("root", "a new password")
    assert page.run(HERE) == "/queues?sort=name"

    # Removing a user ends the session for good, even if the user returns before the next request.
    save_users(broker, before)
    cookie = session_cookie(broker, root)
    save_users(broker, "")
    save_users(broker, before)
    assert ask(broker, "GET", "/queues", Cookie=cookie)[0] == 401


def test_a_form_keeps_its_input_when_the_session_has_ended(page, broker, root):
    enter(page, root, "/send?to=orders")
    page.fill("[name=body]", "a long text")
    broker.user("remove", "root")
    page.press("Send")
    page.wait_for("main [role=alert]", "Your session has ended")
    assert page.run("document.querySelector('[name=body]').value") == "a long text"


def test_changed_permissions_apply_at_once_and_keep_the_session(page, broker, root, connect):
    for name in "orders", "prices":
        connect("stomp", config=root).send(f"/queue/{name}", "hello")
    enter(page, broker.add("reader", "--consume orders"))
    page.expect(NAMES, "orders")
    broker.user("grant", "reader", "--consume", "prices")
    broker.user("revoke", "reader", "--consume", "orders")
    assert [page.go(queue(name)) for name in ("orders", "prices")] == [403, 200]


@pytest.mark.settings("[console]\nsession_idle_time = '1h'")
def test_a_page_that_only_updates_itself_does_not_keep_its_session(page, root, tmp_path):
    enter(page, root)
    page.run("setInterval(() => document.dispatchEvent(new Event('visibilitychange')), 200)")
    (tmp_path / "ferrymq.toml").write_text("[console]\nsession_idle_time = '3s'")
    page.wait_for(".login [role=status]", ENDED)


@pytest.mark.settings("[console]\nsession_lifetime = '1h'")
def test_a_reloaded_lifetime_ends_a_session_that_is_in_use(broker, root, tmp_path):
    cookie = session_cookie(broker, root)

    def status():
        return ask(broker, "GET", "/queues", Cookie=cookie, Accept="text/html")[0]

    assert status() == 200
    (tmp_path / "ferrymq.toml").write_text("[console]\nsession_lifetime = '2s'")
    wait_until(lambda: status() == 303, "the end of the session")

    (tmp_path / "wrong.toml").write_text("[console]\nsession_idle_time = '0s'")
    assert "expected at least 1s" in ferrymq("check", "--config", tmp_path / "wrong.toml")[1]


def test_a_directory_users_session_has_a_lifetime_of_its_own(
    page, broker, certificate, authority, tmp_path_factory
):
    slapd = Directory(tmp_path_factory.mktemp("slapd"), certificate, {"ann": ["ops"]})
    with closing(slapd):
        users = f"""
            roles.operator.admin = true
            [ldap]
            url = '{slapd.url}'
            ca = '{authority.path}'
            bind_dn = 'cn=broker,{BASE}'
            bind_password = 'broker in LDAP'
            user_base = '{PEOPLE}'
            roles.'cn=ops,{GROUPS}' = ['operator']
        """
        save_users(broker, users)
        enter(page, ClientConfig("ANN", "ann in LDAP"))
    assert page.go("/connections") == 200
    page.expect(".user", "ann")
    save_users(broker, users + "session_lifetime = '2s'")
    page.expect(".login [role=status]", ENDED)
    page.submit_login("ann", "ann in LDAP")
    page.wait_for(".login [role=alert]", "The LDAP directory is unavailable")


@pytest.mark.parametrize("host", ["127.0.0.1", "mq.test"], ids=["fetch-metadata", "origin"])
def test_a_page_on_another_port_cannot_act_or_change_the_user(
    chromium, broker, root, second, connect, host
):
    page, client = chromium, connect("stomp", config=root)
    client.send("/queue/orders", "kept")
    # The page is the other broker's health check, which has no content security policy.
    console, foreign = f"http://{host}:{broker.http_port}", f"http://{host}:{second.http_port}"
    page.new_tab(console, otherOrigins=[foreign])
    enter(page, root)
    mallory = broker.add("mallory", "--send x")
    for path, fields in [
        ("act?name=orders&verb=purge", {"confirmed": "yes"}),
        ("api/queues/orders/purge", {}),
        ("login", {"user": mallory.user, "password": mallory.password}),
        ("logout", {}),
    ]:
        page.go(f"{foreign}/healthz")
        page.run(f"""{{
            const form = document.body.appendChild(document.createElement("form"));
            Object.assign(form, {{ method: "post", action: "{console}/{path}" }});
            for (const [name, value] of Object.entries({fields}))
                form.append(Object.assign(document.createElement("input"), {{ name, value }}));
            setTimeout(() => form.submit());
        }}""")
        page.call(("waitForURL", f"{console}/**"))
        assert page.run("performance.getEntriesByType('navigation')[0].responseStatus") == 403, path
    page.go(queue("orders"))
    page.expect(".user", "root")
    page.expect(PREVIEWS, "kept")
    assert page.errors == []


@pytest.mark.settings("allowed_origins = ['http://proxy.test']")
def test_a_form_with_the_cookie_must_show_that_it_is_from_the_console(broker, root):
    cookie = session_cookie(broker, root)

    def create(**headers) -> int:
        return ask(broker, "POST", "/create", {"name": "a"}, Cookie=cookie, **headers)[0]

    assert [create(), create(Origin="http://127.0.0.1:1")] == [403, 403]
    assert create(Origin="http://proxy.test", Sec_Fetch_Site="same-site") == 403
    assert [create(Origin=broker.origin), create(Origin="http://proxy.test")] == [200, 200]


def test_the_api_takes_the_cookie_only_for_reading_from_the_console(page, broker, root, connect):
    connect("stomp", config=root).send("/queue/orders", "the whole body")
    enter(page, root, queue("orders"))
    page.click(f"{PREVIEWS} a")
    page.wait_for("main a[href*='/body']")
    link = page.run("document.querySelector('main a[href*=\"/body\"]').href")
    assert page.run(f"fetch('{link}').then((response) => response.text())") == "the whole body"

    cookie, path = session_cookie(broker, root), link.removeprefix(broker.origin)
    assert ask(broker, "GET", path, Cookie=cookie, Sec_Fetch_Site="same-site")[0] == 403
    purge = broker, "POST", "/api/queues/orders/purge"
    assert ask(*purge, Cookie=cookie, Origin=broker.origin)[0] == 403
    assert ask(*purge, Cookie=cookie, Authorization=basic(root))[0] == 200

    # Only the API asks for HTTP Basic, and not of a browser whose session has ended.
    assert ask(broker, "GET", "/api/queues")[1]["WWW-Authenticate"].startswith("Basic")
    assert ask(broker, "GET", "/queues")[1]["WWW-Authenticate"].startswith("Cookie")
    status, headers, _ = ask(broker, "GET", "/api/queues", Cookie=cookie + "x")
    assert (status, headers["WWW-Authenticate"]) == (403, None)
    assert ask(broker, "GET", "/queues", Authorization=basic(root))[0] == 200


def test_two_brokers_on_one_host_keep_their_sessions_apart(page, broker, root, second):
    page.new_tab(broker.origin, otherOrigins=[second.origin])
    enter(page, root)
    enter(page, ClientConfig("other", "other password"), f"{second.origin}/queues")
    page.press("Log out", ".sidebar")
    page.wait_for(".login")
    page.go("/queues")
    page.expect(".user", "root")


def test_a_proxy_may_end_tls_and_serve_two_consoles_under_prefixes(
    page, broker, root, second, certificate
):
    with path_proxy(certificate, one=broker.origin, two=second.origin) as port:
        page.new_tab(f"https://mq.test:{port}", ignoreHTTPSErrors=True)
        enter(page, root, "/one/queues?sort=name")
        assert page.run(HERE) == "/one/queues?sort=name"
        enter(page, ClientConfig("other", "other password"), "/two/")
        scopes = sorted((cookie["path"], cookie["secure"]) for cookie in cookies(page))
        assert scopes == [("/one", True), ("/two", True)]
        page.press("Log out", ".sidebar")
        page.wait_for(".login")
        assert page.run("location.pathname") == "/two/login"
        page.go("/one/send?to=orders")
        page.press("Send")
        page.wait_for("#toast", "Sent")


def test_the_cookie_is_secure_over_tls(chromium, certificate, tmp_path):
    with SecuredBroker(tmp_path, tls_settings(certificate)) as broker:
        chromium.new_tab(f"https://mq.test:{broker.http_port}", ignoreHTTPSErrors=True)
        enter(chromium, broker.add("root", "--admin"))
        [cookie] = cookies(chromium)
        assert cookie["secure"]
        assert cookie["name"] == f"__Secure-ferrymq-session-{broker.http_port}"
        chromium.press("Log out", ".sidebar")
        chromium.expect(".login [role=status]", "You have logged out.")
        assert chromium.errors == []


def test_a_follower_forwards_the_login_and_a_new_leader_asks_again(chromium, new_group, tmp_path):
    page, users = chromium, tmp_path / "users.toml"
    # The harness reads the replicas' state without a login.
    for arguments in ["root"], ["anonymous", "--no-password"]:
        status, printed = ferrymq(
            "user", "add", *arguments, "--admin", "--users", users, stdin=b"secret\n"
        )
        assert status == 0, printed
    group = new_group(f"--users={users}", "--allow-anonymous").start()
    leader, follower, other = group.by_role()
    page.new_tab(follower.origin)
    enter(page, ClientConfig("root", "secret"), "/login?next=replicas")
    page.expect(".user", "root")
    group.move_leader(other)
    page.expect(".login [role=status]", ENDED)
    page.log_in("root", "secret")
    assert page.run(HERE) == "/replicas"

    # A follower with no leader does not know the session, and must not say that it has ended.
    leader.kill()
    other.kill()
    assert (page.go("/queues"), page.run(HERE), page.errors) == (503, "/queues", [])
