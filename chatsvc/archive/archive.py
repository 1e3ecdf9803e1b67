"""What admins can do, for the routes and the commands alike. Each use is checked and leaves an audit line."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from chatsvc.archive.export import csv_lines, jsonl_lines
from chatsvc.archive.importing import Importer, Outcome
from chatsvc.archive.retention import Retention
from chatsvc.archive.stats import Stats, gather
from chatsvc.cooperation import cooperatively
from chatsvc.domain import Caller, Erased, Page, Scope, Session, Turn, user_label
from chatsvc.logs import audit
from chatsvc.prompts.assembly import Prompt
from chatsvc.settings import Settings
from chatsvc.storage.filters import Filters
from chatsvc.storage.paging import PageRequest
from chatsvc.storage.stores import Stores
from chatsvc.storage.tallies import Grouping

ExportFormat = Literal["jsonl", "csv"]
ERASED_AT_A_TIME = 100


@dataclass(frozen=True)
class Archive:
    stores: Stores
    settings: Settings

    def sessions(self, caller: Caller, filters: Filters, request: PageRequest) -> Page[Session]:
        _reading(caller, "list_sessions", **_described(filters))
        return self.stores.finder.sessions(filters, request)

    def turns(self, caller: Caller, filters: Filters, request: PageRequest) -> Page[Turn]:
        _reading(caller, "list_turns", **_described(filters))
        return self.stores.finder.turns(filters, request)

    def session(self, caller: Caller, session_id: str) -> Session:
        return self._opened(caller, "read_session", session_id)

    def transcript(self, caller: Caller, session_id: str, request: PageRequest) -> Page[Turn]:
        """Superseded turns included."""
        return self.stores.turns.of_session(self._opened(caller, "read_turns", session_id), request, superseded=True)

    def prompts(self, caller: Caller, session_id: str, number: int) -> list[Prompt]:
        session = self._opened(caller, "read_prompt", session_id, turn=number)
        return self.stores.history.prompts(session, self.stores.turns.get(session, number))

    def stats(self, caller: Caller, filters: Filters, by: Grouping) -> Stats:
        _reading(caller, "read_stats", by=by, **_described(filters))
        return gather(self.stores, filters, by, self.settings.timezone)

    def export(self, caller: Caller, filters: Filters, form: ExportFormat) -> Iterator[bytes]:
        """JSONL has the sessions that `filters` select, each whole; CSV has the turns that they select."""
        _reading(caller, "export", format=form, **_described(filters))
        self.stores.turns.interrupt_lapsed_if_any()
        return (jsonl_lines if form == "jsonl" else csv_lines)(self.stores, filters)

    def import_lines(self, caller: Caller, lines: Iterable[bytes], user: str | None, profile: str) -> Iterator[Outcome]:
        """`user` and `profile` are for lines of plain messages; an export's sessions have their own."""
        caller.require(Scope.ADMIN, "Importing")
        audit.info("audit", action="import", actor=caller.user, user=user)
        return Importer(self.stores, self.settings, user, profile).run(lines)

    def erase_session(self, caller: Caller, session_id: str) -> Erased:
        caller.require(Scope.ADMIN, "Erasing")
        session = self.stores.sessions.any(session_id)
        # Before the work, so that an erasure which is cut short has its line too.
        audit.info("audit", action="erase_session", actor=caller.user, session_id=session_id)
        return self.stores.erase(session)

    def erase_user(self, caller: Caller, user: str) -> Erased:
        caller.require(Scope.ADMIN, "Erasing")
        audit.info("audit", action="erase_user", actor=caller.user, user=user_label(user))
        erased = Erased()
        while batch := self.stores.finder.owned_by(user, ERASED_AT_A_TIME):
            erased = sum(map(self.stores.erase, cooperatively(batch)), erased)
        return erased

    def prune(self, caller: Caller, *, dry_run: bool) -> Erased:
        """Erases now what `delete_after_days` has made due. A dry run counts its sessions and turns."""
        caller.require(Scope.ADMIN, "Erasing")
        audit.info("audit", action="prune", actor=caller.user, dry_run=dry_run)
        retention = Retention(self.stores, self.settings.sessions.delete_after_days)
        return retention.due() if dry_run else retention.enforce()

    def _opened(self, caller: Caller, action: str, session_id: str, **details: object) -> Session:
        caller.require(Scope.REVIEWER, "Reading the archive")
        session = self.stores.sessions.any(session_id)
        _reading(caller, action, session_id=session.id, **details)
        return session


def _reading(caller: Caller, action: str, **details: object) -> None:
    caller.require(Scope.REVIEWER, "Reading the archive")
    audit.info("audit", action=action, actor=caller.user, **details)


def _described(filters: Filters) -> dict[str, object]:
    """What was searched for may be someone's words, so the log says only that there was a search."""
    given = filters.model_dump(mode="json", include=set(Filters.model_fields), exclude_none=True)
    return {"filters": given | {name: True for name in ("q", "metadata") if name in given}}
