"""Tools that the service runs by posting to an address."""

import json
from contextlib import suppress

from pydantic_core import from_json

from chatsvc.concurrency import Cancellation
from chatsvc.domain.text import repair_text
from chatsvc.domain.tools import Invocation, Output
from chatsvc.endpoints import Endpoint
from chatsvc.http_client import NetworkError
from chatsvc.settings import Settings
from chatsvc.settings.tools import ToolSettings
from chatsvc.tools.tool import NoAnswer, Unreachable

# A gateway gives these when the server behind it may have had the request.
_GATEWAY_STATUSES = (502, 504)


class HttpEndpoint:
    """Posts each call once, and reads the answer as its result."""

    def __init__(self, tool: ToolSettings, settings: Settings) -> None:
        self._endpoint = Endpoint(tool.url, tool.headers, settings.signing_secrets)
        self._max_bytes = 4 * settings.limits.tool_result_chars + 4

    def run(self, invocation: Invocation, cancellation: Cancellation) -> Output:
        """See `Tool.run`."""
        call, user, session_id, turn, backend_metadata, claims = invocation
        fields: dict[str, object] = {"id": call.id, "name": call.name, "arguments": call.arguments}
        fields |= {"user": user, "session_id": session_id, "turn": turn}
        fields |= {"backend_metadata": backend_metadata} if backend_metadata else {}
        fields |= {"claims": claims} if claims else {}
        body = repair_text(json.dumps(fields, ensure_ascii=False)).encode()
        try:
            status, is_json, text, _ = self._endpoint.post_once(call.id, body, cancellation, self._max_bytes)
        except NetworkError as error:
            if error.connected:
                raise NoAnswer(f"The connection to the tool broke ({error.kind}).") from None
            raise Unreachable(f"The tool could not be reached ({error.kind}).") from None
        if status in _GATEWAY_STATUSES:
            raise NoAnswer(f"A gateway in front of the tool answered {status}.")
        if status >= 300:
            return Output(f"The tool answered with status {status}. {text}".strip(), is_error=True)
        if is_json:
            with suppress(ValueError):
                return Output(from_json(text, allow_inf_nan=False))
        return Output(text)
