"""What admins can do, for the routes and the commands alike."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any, Literal

from chatsvc.archive.documents import Limits
from chatsvc.archive.export import csv_lines, jsonl_lines
from chatsvc.archive.importing import Importer, Outcome
from chatsvc.archive.retention import Retention
from chatsvc.domain.callers import Caller, Scope
from chatsvc.domain.errors import InvalidRequest
from chatsvc.domain.files import File
from chatsvc.domain.hooks import PythonHook
from chatsvc.domain.paging import Page, PageRequest
from chatsvc.domain.sessions import Erased, Note, Session, user_label
from chatsvc.domain.turns import Turn
from chatsvc.domain.webhooks import Delivery, DeliveryStatus
from chatsvc.logs import audit
from chatsvc.memory.explanation import Explainer, Explanation
from chatsvc.prompts.assembly import Prompt
from chatsvc.settings import Settings
from chatsvc.storage.archive.queries import Filters
from chatsvc.storage.archive.statistics import Grouping, Statistics, compute_statistics
from chatsvc.storage.ledger import UsageFilters, UsageGrouping, UsageReport
from chatsvc.storage.stores import Stores

ExportFormat = Literal["jsonl", "csv"]


@dataclass(frozen=True)
class ArchiveService:
    """Every method checks the caller's scope and writes an audit line. `reviewer` reads; `admin` also writes."""

    stores: Stores
    settings: Settings
    hooks: Sequence[PythonHook] = ()

    def sessions(self, caller: Caller, filters: Filters, request: PageRequest) -> Page[Session]:
        """A page of the sessions that `filters` select."""
        authorise_and_audit(caller, "list_sessions", **_for_audit(filters))
        return self.stores.archive.sessions(filters, request)

    def turns(self, caller: Caller, filters: Filters, request: PageRequest) -> Page[Turn]:
        """A page of the turns that `filters` select."""
        authorise_and_audit(caller, "list_turns", **_for_audit(filters))
        return self.stores.archive.turns(filters, request)

    def session(self, caller: Caller, session_id: str) -> Session:
        """Read any user's session."""
        return self._read_session(caller, "read_session", session_id)

    def session_to_listen_to(self, caller: Caller, session_id: str) -> Session:
        """Read any user's session, for a stream of its events."""
        return self._read_session(caller, "listen", session_id)

    def notes(self, caller: Caller, session_id: str) -> list[Note]:
        """What staff have noted about any session."""
        return self.stores.notes.of_session(self._read_session(caller, "read_notes", session_id))

    def transcript(self, caller: Caller, session_id: str, request: PageRequest) -> Page[Turn]:
        """A page of a session's turns, including superseded ones."""
        return self.stores.turns.list_for_session(
            self._read_session(caller, "read_turns", session_id), request, include_superseded=True
        )

    def prompts(self, caller: Caller, session_id: str, number: int) -> list[Prompt]:
        """What the model was sent for a turn."""
        session = self._read_session(caller, "read_prompt", session_id, turn=number)
        return self.stores.history.prompts(session, self.stores.turns.get(session, number))

    def explain(self, caller: Caller, session_id: str, number: int, phrase: str) -> Explanation:
        """Where the earlier passages with `phrase` went when a turn's prompt was built."""
        session = self._read_session(caller, "explain_prompt", session_id, turn=number)
        turn = self.stores.turns.get(session, number)
        prompts = self.stores.history.prompts(session, turn)
        return Explainer(self.stores, self.settings, self.hooks).explain(session, turn, prompts, phrase)

    def file(self, caller: Caller, session_id: str, file_id: str) -> tuple[File, bytes]:
        """A file that a session uses, with its bytes as they were uploaded."""
        session = self._read_session(caller, "read_file", session_id, file_id=file_id[:64])
        file = self.stores.files.get_attached(session, file_id)
        return file, self.stores.files.content(file).original

    def stats(self, caller: Caller, filters: Filters, by: Grouping) -> Statistics:
        """Statistics over the turns that `filters` select."""
        authorise_and_audit(caller, "read_stats", by=by, **_for_audit(filters))
        return compute_statistics(self.stores.database, self.stores.archive, filters, by)

    def usage(self, caller: Caller, filters: UsageFilters, by: UsageGrouping) -> UsageReport:
        """The tokens and cost in the ledger."""
        given = filters.model_dump(mode="json", include=set(UsageFilters.model_fields), exclude_none=True)
        authorise_and_audit(caller, "read_usage", by=by, filters=given)
        return self.stores.ledger.report(by, filters)

    def set_backend_metadata(self, caller: Caller, session_id: str, metadata: Mapping[str, Any]) -> Session:
        """Replace the metadata of any session that its user cannot change."""
        caller.require(Scope.ADMIN, "Setting another user's backend_metadata")
        self.stores.sessions.update(self.stores.sessions.get(session_id), backend_metadata=metadata)
        audit.info("audit", action="set_backend_metadata", actor=caller.user, session_id=session_id)
        return self.stores.sessions.get(session_id)

    def set_profile(self, caller: Caller, session_id: str, profile: str) -> Session:
        """Have another profile answer any session's next turns."""
        caller.require(Scope.ADMIN, "Changing a session's profile")
        if profile not in self.settings.profiles:
            raise InvalidRequest(
                f"profile: there is none called '{profile}'; there are: {', '.join(self.settings.profiles)}."
            )
        self.stores.sessions.update(self.stores.sessions.get(session_id), profile=profile)
        audit.info("audit", action="set_profile", actor=caller.user, session_id=session_id, profile=profile)
        return self.stores.sessions.get(session_id)

    def deliveries(self, caller: Caller, status: DeliveryStatus | None, request: PageRequest) -> Page[Delivery]:
        """A page of the webhook deliveries that have not succeeded."""
        caller.require(Scope.ADMIN, "Seeing webhook deliveries")
        audit.info("audit", action="list_deliveries", actor=caller.user)
        return self.stores.outbox.page(status, request)

    def retry_deliveries(self, caller: Caller, delivery_id: str | None) -> int:
        """Have one delivery attempted again now, or else all of them, and count them."""
        caller.require(Scope.ADMIN, "Retrying webhook deliveries")
        count = self.stores.outbox.retry(delivery_id)
        audit.info("audit", action="retry_deliveries", actor=caller.user, delivery=delivery_id, count=count)
        return count

    def export(self, caller: Caller, filters: Filters, form: ExportFormat) -> Iterator[bytes]:
        """Stream an export: the selected sessions, each whole, as JSONL; or the selected turns as CSV."""
        authorise_and_audit(caller, "export", format=form, **_for_audit(filters))
        if form == "csv":
            return csv_lines(self.stores, filters)
        return jsonl_lines(self.stores, filters, with_keys=caller.has_scope(Scope.ADMIN))

    def import_file(
        self,
        caller: Caller,
        file: IO[bytes],
        user: str | None,
        profile: str,
        limits: Limits | None = None,
        *,
        with_keys: bool = False,
    ) -> Iterator[Outcome]:
        """Import a file, yielding each conversation's outcome. `user` and `profile` are for those that name none.

        Only the operator may restore API keys, or a token that expires could be turned into one that does not.
        """
        caller.require(Scope.ADMIN, "Importing")
        audit.info("audit", action="import", actor=caller.user, user=user and user_label(user))
        return Importer(self.stores, self.settings, user, profile, with_keys=with_keys).run(file, limits)

    def erase_session(self, caller: Caller, session_id: str) -> Erased:
        """Erase a session for good."""
        caller.require(Scope.ADMIN, "Erasing")
        session = self.stores.sessions.get(session_id)
        # Logged first, so that an erasure which is cut short is in the audit log too.
        audit.info("audit", action="erase_session", actor=caller.user, session_id=session_id)
        return self.stores.erase(session)

    def holdings(self, caller: Caller, user: str) -> dict[str, int]:
        """Count what `erase_user` would erase or make anonymous."""
        authorise_and_audit(caller, "count_user", user=user_label(user))
        return self.stores.archive.holdings(user)

    def erase_user(self, caller: Caller, user: str) -> Erased:
        """Erase all of a user's sessions, files and saved memories for good. The ledger keeps their totals."""
        caller.require(Scope.ADMIN, "Erasing")
        audit.info("audit", action="erase_user", actor=caller.user, user=user_label(user))
        return self.stores.erase_user(user)

    def prune(self, caller: Caller, *, dry_run: bool) -> Erased:
        """Erase now the sessions that have been idle for `delete_after_days`. A dry run only counts them."""
        caller.require(Scope.ADMIN, "Erasing")
        audit.info("audit", action="prune", actor=caller.user, dry_run=dry_run)
        retention = Retention(self.stores, self.settings.sessions.delete_after_days)
        return retention.count_due() if dry_run else retention.enforce()

    def _read_session(self, caller: Caller, action: str, session_id: str, **details: object) -> Session:
        caller.require(Scope.REVIEWER, "Reading the archive")
        session = self.stores.sessions.get(session_id)
        authorise_and_audit(caller, action, session_id=session.id, **details)
        return session


def authorise_and_audit(caller: Caller, action: str, **details: object) -> None:
    """Raise Forbidden unless the caller is a reviewer, and write an audit line."""
    caller.require(Scope.REVIEWER, "Reading the archive")
    audit.info("audit", action=action, actor=caller.user, **details)


def _for_audit(filters: Filters) -> dict[str, object]:
    """The filters, for the audit log. A search may hold someone's words, so only the fact of it is logged."""
    given = filters.model_dump(mode="json", include=set(Filters.model_fields), exclude_none=True)
    return {"filters": given | {name: True for name in ("q", "comment", "metadata") if name in given}}
