"""Calls the HTTP API of a broker or a node."""

import json
from contextlib import closing
from http.client import HTTPConnection

from harness.client import TIMEOUT_SECONDS


def call(node, method: str, path: str, body: str | None = None):
    with closing(
        HTTPConnection(node.origin.removeprefix("http://"), timeout=TIMEOUT_SECONDS)
    ) as page:
        page.request(method, f"/api/{path}", body)
        response = page.getresponse()
        return response.status, json.loads(response.read() or "null")
