"""What reviewers do with replays and saved cases."""

from dataclasses import dataclass, replace

from chatsvc.archive.service import authorise_and_audit
from chatsvc.domain.callers import Caller, Scope
from chatsvc.domain.errors import InvalidRequest
from chatsvc.domain.paging import Page, PageRequest
from chatsvc.domain.replay import Case, Expectations, Replay
from chatsvc.prompts.assembly import Prompt
from chatsvc.storage.replays import ReplayedTurn
from chatsvc.storage.stores import Stores


@dataclass(frozen=True)
class ReplayService:
    """Every method checks the caller's scope and writes an audit line."""

    stores: Stores

    def replays(self, caller: Caller) -> list[Replay]:
        """The latest replays, newest first."""
        authorise_and_audit(caller, "list_replays")
        return self.stores.replays.latest()

    def results(self, caller: Caller, replay_id: str, request: PageRequest) -> Page[ReplayedTurn]:
        """A page of a replay's results, the largest changes first."""
        authorise_and_audit(caller, "read_replay", replay=replay_id)
        return self.stores.replays.page(self.stores.replays.get(replay_id), replace(request, descending=True))

    def prompts(self, caller: Caller, replay_id: str, session_id: str, number: int) -> list[Prompt]:
        """What the candidate was sent for a turn."""
        authorise_and_audit(caller, "read_prompt", replay=replay_id, session_id=session_id, turn=number)
        session, replay = self.stores.sessions.get(session_id), self.stores.replays.get(replay_id)
        result, manifests, formats = self.stores.replays.prompts_of(replay, session, number)
        turn = self.stores.turns.get(session, number).with_content(result.content)
        return self.stores.history.rebuild(session, replace(turn, opening=result.opening), manifests, formats)

    def delete(self, caller: Caller, replay_id: str) -> None:
        """Delete a replay with its results."""
        caller.require(Scope.ADMIN, "Deleting a replay")
        authorise_and_audit(caller, "delete_replay", replay=replay_id)
        self.stores.replays.delete(self.stores.replays.get(replay_id))

    def suites(self, caller: Caller) -> dict[str, int]:
        """How many cases each suite has."""
        authorise_and_audit(caller, "list_suites")
        return self.stores.cases.suites()

    def cases(self, caller: Caller, suite: str) -> list[Case]:
        """The cases of a suite."""
        authorise_and_audit(caller, "list_cases", suite=suite)
        return self.stores.cases.of_suite(suite)

    def save_case(
        self, caller: Caller, suite: str, session_id: str, number: int, expectations: Expectations | None
    ) -> None:
        """Add a turn to a suite or change what is expected of it. With no `expectations`, take it out."""
        authorise_and_audit(
            caller, "save_case" if expectations else "delete_case", suite=suite, session_id=session_id, turn=number
        )
        session = self.stores.sessions.get(session_id)
        if not self.stores.turns.get(session, number).subject:
            raise InvalidRequest(f"Turn {number} has no message of the user's, so it cannot be replayed.")
        if expectations and not any(expectations.model_dump().values()):
            raise InvalidRequest("Give at least one of calls, does_not_call, has, lacks and cites.")
        self.stores.cases.put(suite, session, number, expectations)
