"""Tools that the service runs by posting to an address."""

import base64
import hmac
import json
import time
from contextlib import suppress
from urllib.parse import quote, urlsplit

from pydantic_core import from_json

from chatsvc.concurrency import Cancellation
from chatsvc.domain.tools import Invocation, Output
from chatsvc.http_client import HttpClient, NetworkError
from chatsvc.settings import Settings
from chatsvc.settings.section import revealed
from chatsvc.settings.tools import ToolSettings
from chatsvc.tools.tool import NoAnswer, Unreachable

# A gateway gives these when the server behind it may have had the request.
_GATEWAY_STATUSES = (502, 504)


class HttpEndpoint:
    """Posts each call on a connection of its own.

    A request that fails on a kept-alive connection may or may not have arrived, and could not safely be sent again.
    """

    def __init__(self, tool: ToolSettings, settings: Settings) -> None:
        url = urlsplit(tool.url)
        self._path = quote(url.path or "/", "/%:@") + (url.query and f"?{url.query}")
        self._client = HttpClient(tool.url, {"Content-Type": "application/json", **revealed(tool.headers)})
        self._secret = settings.signing_secret.get_secret_value() if settings.signing_secret else None
        self._max_bytes = 4 * settings.limits.tool_result_chars + 4

    def run(self, invocation: Invocation, cancellation: Cancellation) -> Output:
        """See `Tool.run`."""
        call, user, session_id, turn = invocation
        fields = {"id": call.id, "name": call.name, "arguments": call.arguments}
        body = json.dumps(fields | {"user": user, "session_id": session_id, "turn": turn}, ensure_ascii=False).encode()
        headers = {"Idempotency-Key": call.id, "Connection": "close"}
        headers |= signature_headers(self._secret, call.id, body) if self._secret else {}
        try:
            with self._client.request("POST", self._path, body, cancellation, headers) as response:
                text = response.text(self._max_bytes).removeprefix("\ufeff")
        except NetworkError as error:
            if error.connected:
                raise NoAnswer(f"The connection to the tool broke ({error.kind}).") from None
            raise Unreachable(f"The tool could not be reached ({error.kind}).") from None
        finally:
            self._client.close()
        if response.status in _GATEWAY_STATUSES:
            raise NoAnswer(f"A gateway in front of the tool answered {response.status}.")
        if response.status >= 300:
            return Output(f"The tool answered with status {response.status}. {text}".strip(), is_error=True)
        if "json" in response.headers.get("content-type", ""):
            with suppress(ValueError):
                return Output(from_json(text, allow_inf_nan=False))
        return Output(text)


def signature_headers(secret: str, message_id: str, body: bytes) -> dict[str, str]:
    """The headers that sign a request, as Standard Webhooks specifies."""
    key, timestamp = base64.b64decode(secret.removeprefix("whsec_")), str(int(time.time()))
    signature = base64.b64encode(hmac.digest(key, f"{message_id}.{timestamp}.".encode() + body, "sha256")).decode()
    return {"webhook-id": message_id, "webhook-timestamp": timestamp, "webhook-signature": f"v1,{signature}"}
