"""An HTTP client for FerryMQ's console and API."""

from http.client import HTTPConnection, HTTPException
from typing import Self
from urllib.parse import urlsplit


class HttpClient:
    """Fetches pages over one persistent connection."""

    def __init__(self, url: str) -> None:
        self._connection = HTTPConnection(urlsplit(url).netloc, timeout=30)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()

    def get(self, path: str) -> bytes:
        try:
            self._connection.request("GET", path)
            response = self._connection.getresponse()
            page = response.read()
        except HTTPException as error:
            raise ConnectionError(f"{path}: {error!r}") from None
        if response.status != 200:
            raise ConnectionError(f"{path} was answered with {response.status}")
        return page
