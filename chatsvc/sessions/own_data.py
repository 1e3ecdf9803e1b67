"""All the data that is kept about the caller: reading it, and deleting it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from chatsvc.concurrency import cooperatively
from chatsvc.domain.callers import Caller
from chatsvc.domain.errors import NotFound
from chatsvc.domain.files import File
from chatsvc.domain.memories import Memory
from chatsvc.domain.paging import iter_pages
from chatsvc.domain.parts import calls_of
from chatsvc.domain.sessions import Session, user_label
from chatsvc.domain.turns import Turn
from chatsvc.logs import audit
from chatsvc.sessions.service import SessionService
from chatsvc.storage.history import WrittenSummary
from chatsvc.storage.ledger import UsageFigures, UsageFilters
from chatsvc.storage.stores import Stores

SESSIONS_PER_READ, TURNS_PER_READ = 100, 50

OwnRecord = Session | Turn | WrittenSummary | Memory | tuple[File, bytes] | UsageFigures


@dataclass(frozen=True)
class OwnData:
    """Each method works on the caller's data, and writes an audit line."""

    stores: Stores
    sessions: SessionService
    keep_deleted: bool

    def export(self, caller: Caller) -> Iterator[OwnRecord]:
        """Each session with all its turns and summaries; then the memories, files and daily usage."""
        audit.info("audit", action="export_own_data", actor=user_label(caller.user))
        return cooperatively(self._records(caller.user))

    def delete(self, caller: Caller) -> None:
        """Erase it all. With `keep_deleted`, the sessions are only hidden, as when they are deleted one by one."""
        audit.info("audit", action="delete_own_data", actor=user_label(caller.user))
        if not self.keep_deleted:
            self.stores.erase_user(caller.user)
            return
        for session in cooperatively(self._sessions_of(caller.user)):
            with suppress(NotFound):
                self.sessions.delete(caller, session.id)
        self.stores.erase_outside_sessions(caller.user)

    def _records(self, user: str) -> Iterator[OwnRecord]:
        stores = self.stores
        for session in self._sessions_of(user):
            yield session
            read_turns = partial(stores.turns.list_for_session, session, include_superseded=True)
            has_private = False
            for turns in iter_pages(read_turns, TURNS_PER_READ):
                has_private = has_private or any(call.is_private for it in turns for call in calls_of(it.content))
                yield from turns
            if not has_private:  # a summary may repeat any result
                yield from stores.history.iter_summaries(session)
        yield from stores.memories.of_user(user)
        for file in stores.files.iter_owned(user):
            with suppress(NotFound):
                yield file, stores.files.content(file).original
        yield from stores.ledger.report("day", UsageFilters(user=user)).items

    def _sessions_of(self, user: str) -> Iterator[Session]:
        """From the least recently used, so that one which is used meanwhile is not missed. Each comes once."""
        seen = set[int]()
        for batch in iter_pages(partial(self.stores.sessions.list_for_user, user, None, None), SESSIONS_PER_READ):
            yield from (session for session in batch if session.key not in seen)
            seen.update(session.key for session in batch)
