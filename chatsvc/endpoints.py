"""Posts signed JSON to an address of the operator's: a tool, a hook, or the receiver of webhooks."""

import base64
import hmac
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from urllib.parse import quote, urlsplit

from pydantic import SecretStr

from chatsvc.concurrency import Cancellation
from chatsvc.http_client import HttpClient, NetworkError
from chatsvc.settings.section import revealed


class Answer(NamedTuple):
    """What an endpoint answered."""

    status: int
    is_json: bool
    text: str
    retry_after: str | None = None


class Endpoint:
    """Requests are signed as Standard Webhooks specifies, with each of the secrets. Redirects are not followed."""

    def __init__(self, url: str, headers: Mapping[str, SecretStr], secrets: Sequence[SecretStr]) -> None:
        parts = urlsplit(url)
        self._path = quote(parts.path or "/", "/%:@") + (parts.query and f"?{parts.query}")
        self._client = HttpClient(url, {"Content-Type": "application/json", **revealed(headers)})
        self._keys = [base64.b64decode(it.get_secret_value().removeprefix("whsec_")) for it in secrets]

    def post(self, message_id: str, body: bytes, cancellation: Cancellation, max_bytes: int) -> Answer:
        """Send a request that may safely arrive twice. Raises NetworkError, Cancelled or DeadlineExceeded."""
        try:
            return self._send(message_id, body, cancellation, max_bytes, {})
        except NetworkError as error:
            if not error.stale_connection:
                raise
        self._client.close()
        return self._send(message_id, body, cancellation, max_bytes, {})

    def post_once(self, message_id: str, body: bytes, cancellation: Cancellation, max_bytes: int) -> Answer:
        """Like `post`, but never twice. It takes a connection of its own, since a kept-alive one may be stale."""
        try:
            headers = {"Idempotency-Key": message_id, "Connection": "close"}
            return self._send(message_id, body, cancellation, max_bytes, headers)
        finally:
            self._client.close()

    def close(self) -> None:
        """Close the idle connections."""
        self._client.close()

    def _send(
        self, message_id: str, body: bytes, cancellation: Cancellation, max_bytes: int, headers: dict[str, str]
    ) -> Answer:
        timestamp = str(int(time.time()))
        headers = headers | {"webhook-id": message_id, "webhook-timestamp": timestamp}
        signatures = (hmac.digest(key, f"{message_id}.{timestamp}.".encode() + body, "sha256") for key in self._keys)
        if signed := " ".join(f"v1,{base64.b64encode(it).decode()}" for it in signatures):
            headers["webhook-signature"] = signed
        with self._client.request("POST", self._path, body, cancellation, headers) as response:
            text = response.text(max_bytes).removeprefix("\ufeff")
        return Answer(
            response.status,
            "json" in response.headers.get("content-type", ""),
            text,
            response.headers.get("retry-after"),
        )
