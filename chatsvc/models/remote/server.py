"""The HTTP connection to one model server."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, urlsplit

import orjson

from chatsvc.concurrency import Cancellation, DeadlineExceeded
from chatsvc.domain.errors import ModelError
from chatsvc.http_client import HttpClient, HttpResponse, NetworkError
from chatsvc.models.remote.errors import RetryableModelError
from chatsvc.settings import ModelSettings
from chatsvc.settings.section import revealed

FETCH_SECONDS = 5
MAX_DOCUMENT_BYTES = 4 * 2**20
ANTHROPIC_VERSION = "2023-06-01"


class ModelServer:
    """Sends JSON requests to the server at a model's `base_url`, with its key and through its proxy."""

    def __init__(self, settings: ModelSettings) -> None:
        assert settings.base_url
        url = urlsplit(settings.base_url)
        self.base_path = quote(url.path.rstrip("/"), "/%:@")
        self._query = f"?{url.query}" if url.query else ""
        headers = {"Content-Type": "application/json"}
        key = settings.api_key.get_secret_value() if settings.api_key else None
        if settings.api == "anthropic":
            headers |= {"anthropic-version": ANTHROPIC_VERSION} | ({"x-api-key": key} if key else {})
        elif key:
            headers["Authorization"] = f"Bearer {key}"
        self._client = HttpClient(settings.base_url, headers | revealed(settings.headers), settings.proxy)

    @contextmanager
    def request(self, path: str, body: Mapping[str, Any] | None, cancellation: Cancellation) -> Iterator[HttpResponse]:
        """POST `body`, or GET if there is none. A network failure within the block is a RetryableModelError."""
        method, content = ("GET", None) if body is None else ("POST", orjson.dumps(body))
        for may_repeat in (True, False):
            try:
                with self._client.request(method, path + self._query, content, cancellation) as response:
                    yield response
                return
            except NetworkError as error:
                if not (may_repeat and error.stale_connection):
                    failure = RetryableModelError(f"The connection to the model server failed ({error.kind}).")
                    failure.detail = str(error)
                    raise failure from None
                self._client.close()  # the other idle connections are probably stale too

    def fetch_json(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        """Fetch a small JSON document. Raises ModelError, which is retryable if the server is down or starting."""
        try:
            with self.request(path, body, Cancellation(FETCH_SECONDS)) as response:
                text = response.text(MAX_DOCUMENT_BYTES)
        except DeadlineExceeded:
            raise RetryableModelError(f"The model server did not answer within {FETCH_SECONDS} seconds.") from None
        if response.status != 200:
            is_down = response.status in (429, 500, 502, 503, 504)
            raise (RetryableModelError if is_down else ModelError)(f"The model server answered {response.status}.")
        try:
            return json.loads(text)
        except ValueError:
            raise ModelError("The model server's answer is not JSON.") from None

    def close(self) -> None:
        """Close the idle connections."""
        self._client.close()
