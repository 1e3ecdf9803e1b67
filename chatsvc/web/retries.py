"""Reads what an HTTP request shows about whether it is a retry."""

import json
import re

from flask import request

from chatsvc.domain.retries import Attempt, ClientKind
from chatsvc.web.context import service

# OpenAI's SDKs count their retries in it. Libraries that retry around such an SDK always send 0.
_RETRY_COUNT = "X-Stainless-Retry-Count"
_SILENT_SDKS = re.compile(r"ai-sdk[/-]|langchainjs|litellm", re.IGNORECASE)
# A client may ask again for the same answer in another form.
_DELIVERY_FIELDS = ("stream", "stream_options", "events")


def current_attempt(*, is_marked: bool | None = None) -> Attempt:
    """The current request as an attempt."""
    body = dict(request.get_json())
    delivery = {name: body.pop(name, None) for name in _DELIVERY_FIELDS}
    # The digest is keyed, or whoever reads the database could confirm a guess at a text that a hook has replaced.
    digest = service().tokens.keyed_digest(
        json.dumps([request.path, request.headers.get("X-Session-Id"), body], sort_keys=True)
    )
    return Attempt(digest, service().stores.clock(), _client(), is_marked, bool(delivery["stream"]))


def openai_attempt() -> Attempt:
    """The same, for OpenAI's protocols."""
    return current_attempt(is_marked=request.headers.get(_RETRY_COUNT, "0") != "0")


def _client() -> ClientKind:
    if _SILENT_SDKS.search(request.headers.get("User-Agent", "")):
        return "silent_sdk"
    return "sdk" if _RETRY_COUNT in request.headers else "other"
