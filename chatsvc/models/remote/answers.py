"""What the answers of all the APIs have in common."""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from chatsvc.domain.errors import ModelError
from chatsvc.domain.turns import FinishReason, Usage
from chatsvc.http_client import HttpResponse, NetworkError
from chatsvc.logs import log
from chatsvc.models.backend import MAX_CALLS, ModelOutput
from chatsvc.models.remote.errors import RetryableModelError
from chatsvc.models.remote.sse import MAX_EVENT_BYTES, parse_json, read_json_events
from chatsvc.pacing import pace
from chatsvc.settings.servers import ServerSettings

CAUGHT_UP = object()
# A block of this size may have filled the buffer, so more is waiting, and the next read is not put off.
BACKLOG_BYTES = 4096


def documents(response: HttpResponse) -> Iterator[Any]:
    """Yield the JSON of each event, or the one document of a server that does not stream.

    CAUGHT_UP follows the events that have arrived together.
    """
    if "json" in response.headers.get("content-type", ""):
        yield parse_json(response.text(MAX_EVENT_BYTES).removeprefix("\ufeff").encode())
        return
    for events in read_json_events(_blocks(response)):
        yield from events
        yield CAUGHT_UP


def with_text_joined(output: Iterable[ModelOutput | None]) -> Iterator[ModelOutput]:
    """Join the pieces of text that have arrived together, so that they are handled once. None marks where that ends."""
    texts: list[str] = []
    try:
        for piece in output:
            if isinstance(piece, str):
                texts.append(piece)
                continue
            if texts:
                yield "".join(texts)
                texts.clear()
            if piece is not None:
                yield piece
    except ModelError:
        if texts:
            yield "".join(texts)
        raise


def finish_reason(reported: object, known: ServerSettings) -> FinishReason:
    """What a server's finish reason means. Raises RetryableModelError if that is a failure, or if there is none."""
    # Some servers add details after a colon, as in `content_filter: PROHIBITED_CONTENT`.
    name = str(reported).partition(":")[0].strip().lower()
    meaning = known.finish_reasons.get(name) if reported else "error"
    if meaning == "error":
        raise RetryableModelError("The model server's stream ended before the reply was finished.")
    if meaning is None:
        log.warning("unknown_finish_reason", reason=name[:48], advice="Add it to servers.finish_reasons.")
    return meaning or "stop"


def require_few_calls(count: int) -> None:
    """Raise ModelError if one answer has more tool calls than it may."""
    if count > MAX_CALLS:
        raise ModelError(f"The model called more than {MAX_CALLS} tools at once.")


def plausible_usage(prompt: Any, reply: Any, cached: Any, reasoning: Any, written: Any, total: Any = 0) -> Usage | None:
    """A server's token counts, or None if they are zeros or absurd. Our own count is used then.

    Some servers leave reasoning out of the reply's tokens. It then shows in the total, or by being the larger figure.
    """
    counts = [int(count or 0) for count in (prompt, reply, cached, reasoning, written, total)]
    if not (counts[0] and all(0 <= count < 10**8 for count in counts)):
        return None
    prompt, reply, cached, reasoning, written, total = counts
    apart = max(0, total - prompt - reply) or (reasoning if reasoning > reply else 0)
    return Usage(prompt, reply + apart, cached, min(reasoning or apart, reply + apart), written)


def _blocks(response: HttpResponse) -> Iterator[bytes]:
    """Some servers hang up without ending the body. The finish reason alone says whether the reply is whole."""
    with suppress(NetworkError):
        for block in response.blocks():
            yield block
            if pace.seconds and len(block) < BACKLOG_BYTES and not response.has_backlog:
                time.sleep(pace.seconds)
