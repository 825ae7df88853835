"""One tab of a real Chromium or Firefox, which js/tab.js drives through Playwright."""

import json
import subprocess
import time
from pathlib import Path

from .client import TIMEOUT_SECONDS

DRIVER = Path(__file__).resolve().parents[1] / "js" / "tab.js"


class Browser:
    """A browser tab. Selectors use Playwright's syntax, and actions wait for their element."""

    def __init__(self, name: str = "chromium"):
        self._process = subprocess.Popen(
            ["node", DRIVER, name], stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8"
        )

    def close(self):
        self._process.communicate(timeout=TIMEOUT_SECONDS)

    def new_tab(self, origin: str, **options):
        """Opens a tab with no history or storage.

        The `options` configure its Playwright context. The tab may also make requests to the
        origins in the option `otherOrigins`.
        """
        self._request(open={"baseURL": origin, "timeout": TIMEOUT_SECONDS * 1000, **options})

    def call(self, *chain):
        """Runs a chain of Playwright calls, starting from the page.

        Each step is a property name, or a tuple of a method name and its arguments.
        """
        calls = [[step, None] if isinstance(step, str) else [step[0], step[1:]] for step in chain]
        return self._request(calls=calls)

    @property
    def errors(self) -> list[str]:
        """Returns the CSP violations, script errors, alerts and cross-origin requests so far."""
        return self._request(log=True)

    def go(self, path: str) -> int:
        return self.call(("goto", path), ("status",))

    def click(self, selector: str):
        self.call(("locator", selector), ("click",))

    def press(self, label: str, within: str = "main"):
        """Clicks the button that has exactly this label."""
        self.click(f"{within} button:text-is({json.dumps(label)})")

    def fill(self, selector: str, text: str):
        self.call(("locator", selector), ("fill", text))

    def log_in(self, user: str, password: str):
        """Logs in on the login page that the tab shows, and waits for the page that follows."""
        self.submit_login(user, password)
        self.wait_for(".account button", "Log out")

    def submit_login(self, user: str, password: str):
        self.fill(".login [name=user]", user)
        self.fill(".login [name=password]", password)
        self.press("Log in")

    def choose(self, name: str, value: str):
        self.call(("locator", f"select[name={name}]"), ("selectOption", value))

    def keys(self, *keys: str):
        for key in keys:
            self.call("keyboard", ("press", key))

    def run(self, script: str):
        return self.call(("evaluate", script))

    def texts(self, selector: str) -> list[str]:
        """Returns the text of each element that matches now, with whitespace collapsed."""
        return [" ".join(text.split()) for text in self._request(texts=selector)]

    def text(self, selector: str) -> str:
        """Returns the exact text content of the matching element."""
        return self.call(("locator", selector), ("textContent",))

    def wait_for(self, selector: str, text: str = ""):
        self.call(("locator", selector, {"hasText": text}), ("first",), ("waitFor",))

    def expect(self, selector: str, *texts: str):
        """Waits until the matching elements have exactly these texts."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while self.texts(selector) != list(texts) and time.monotonic() < deadline:
            time.sleep(0.03)
        assert self.texts(selector) == list(texts)

    def update_now(self):
        """Makes a live page update at once, as it does when its tab becomes visible again."""
        self.run("document.dispatchEvent(new Event('visibilitychange'))")

    def _request(self, **request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        assert line, f"the browser's driver ended with status {self._process.wait()}"
        response = json.loads(line)
        assert "error" not in response, response["error"]
        return response["value"]
