"""The hot copy of each active session: its window, digest and summary as one Redis list, under a TTL that use extends.

The list is a random ID, the digest, the turns, and then a small trailer, which names that ID and the number of turns. A
turn replaces the trailer with itself and a new one. So a turn that is appended twice, too late, or to a list that has
been lost makes the copy a miss.

It never holds the text of another session, since erasing that one would have to find it.
"""

import secrets
from dataclasses import dataclass, replace
from datetime import date
from operator import is_

import orjson
from pydantic import TypeAdapter

from chatsvc.domain.parts import Content
from chatsvc.domain.quotes import Reference
from chatsvc.prompts.inputs import Digest, History, HistoryTurn, Passage
from chatsvc.storage.redis.client import RedisClient, session_key


@dataclass(frozen=True)
class _Trailer:
    stamp: str
    length: int
    history: History  # without its turns, and with only the small fields of its digest


_TRAILER, _CONTENT = TypeAdapter(_Trailer), TypeAdapter[Content](Content)
_PARTS, _DAY = HistoryTurn._fields.index("content"), Passage._fields.index("day")


class HotCopyStore:
    """Reads and writes hot copies. Each carries a stamp, and one with an unexpected stamp is stale."""

    def __init__(self, redis: RedisClient, ttl_seconds: int) -> None:
        self._redis = redis
        self._ttl_seconds = ttl_seconds

    def get(self, session_id: str, stamp: str) -> History | None:
        """The session's history, or None if the copy is missing, damaged or stale."""
        key = session_key(session_id, "window")
        answers = self._redis.pipeline(("LRANGE", key, 0, -1), ("EXPIRE", key, self._ttl_seconds))
        if not answers or len(answers[0]) < 3:
            return None
        copy_id, quoted, *turns, last = answers[0]
        try:
            trailer = _TRAILER.validate_json(last)
            if (trailer.stamp, trailer.history.copy_id, trailer.length) != (stamp, copy_id.hex(), len(turns)):
                return None
            digest = trailer.history.digest and _with_passages(trailer.history.digest, quoted)
            return replace(trailer.history, turns=_decoded(turns), digest=digest)
        except (ValueError, TypeError, LookupError):
            return None

    def put(self, session_id: str, stamp: str, history: History, read: History | None = None) -> None:
        """Make `history` the session's hot copy. If it goes on from the one that was `read`, only the rest is sent."""
        key = session_key(session_id, "window")
        if read and read.copy_id and _goes_on_from(read, history):
            clearing, copy_id, items, new = "RPOP", read.copy_id, [], history.turns[len(read.turns) :]
        else:
            items, new = [secrets.token_bytes(8), _encoded_passages(history.digest)], history.turns
            clearing, copy_id = "DEL", items[0].hex()
        items += map(_encoded, new)
        digest = history.digest and replace(history.digest, passages=(), ranks=(), references=(), text="")
        rest = replace(history, turns=(), digest=digest, copy_id=copy_id)
        trailer = _TRAILER.dump_json(_Trailer(stamp, len(history.turns), rest))
        self._redis.pipeline((clearing, key), ("RPUSH", key, *items, trailer), ("EXPIRE", key, self._ttl_seconds))

    def delete(self, session_id: str) -> int:
        """Delete all of a session's keys, and return how many there were. Earlier releases wrote `history`."""
        keys = [session_key(session_id, name) for name in ("window", "parts", "history")]
        return self._redis.call(lambda redis: redis.delete(*keys)) or 0


def _goes_on_from(read: History, history: History) -> bool:
    before, after = (it.digest.id if it.digest else "" for it in (read, history))
    return before == after and len(read.turns) <= len(history.turns) and all(map(is_, read.turns, history.turns))


def _encoded_passages(digest: Digest | None) -> bytes:
    if not (digest and digest.passages):
        return b""
    passages = [tuple(it._replace(text="") if it.session_id else it) for it in digest.passages]
    text = "" if digest.references else digest.text
    return orjson.dumps([passages, digest.ranks, list(map(tuple, digest.references)), text])


def _with_passages(digest: Digest, item: bytes) -> Digest:
    if not item:
        return digest
    rows, ranks, others, text = orjson.loads(item)
    for row in rows:
        row[_DAY] = date.fromisoformat(row[_DAY])
    references = [it._replace(day=date.fromisoformat(str(it.day))) for it in map(Reference._make, others)]
    return replace(digest, passages=list(map(Passage._make, rows)), ranks=ranks, references=references, text=text)


def _encoded(turn: HistoryTurn) -> bytes:
    row: list[object] = list(turn)
    row[_PARTS] = _CONTENT.dump_json(turn.content).decode() if turn.content else None
    return orjson.dumps(row)


def _decoded(items: list[bytes]) -> list[HistoryTurn]:
    """Most turns are only text, and those go through no validation, which would take longer than all the rest."""
    rows = orjson.loads(b"[%s]" % b",".join(items))
    for row in rows:
        row[_PARTS] = _CONTENT.validate_json(row[_PARTS]) if row[_PARTS] else ()
    return list(map(HistoryTurn._make, rows))
