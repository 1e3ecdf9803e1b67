"""Has a profile's `before_turn` hook check users' messages, by whichever way they come, before they are stored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from chatsvc.domain.callers import Caller
from chatsvc.domain.errors import Blocked
from chatsvc.domain.hooks import Allow, Block, HookCall, Replace, Verdict, as_sources
from chatsvc.domain.requests import TurnRequest
from chatsvc.domain.sessions import Session
from chatsvc.domain.text import require_length
from chatsvc.domain.turns import PastTurn
from chatsvc.profiles import Profile
from chatsvc.sessions.supplied_turns import MAX_IMPORTED_TURNS, require_few_enough
from chatsvc.settings.schema import LimitSettings
from chatsvc.storage.stores import Stores

# Each takes a call of the hook, so only a caller who may supply history can send more messages that are not on record.
MAX_UNRECORDED_MESSAGES = 100
_KEYED = "keyed:"


@dataclass(frozen=True)
class MessageScreen:
    """A check raises Blocked, HookFailed or RateLimited. With no hook, it returns what it was given."""

    stores: Stores
    limits: LimitSettings
    keyed_digest: Callable[[str], str]  # one that cannot be made without the service's secret

    def request(self, caller: Caller, profile: Profile, session: Session | None, request: TurnRequest) -> TurnRequest:
        """The request as the hook leaves it, with any documents that the hook supplies.

        A client that resends its history does not know what the hook made of it. So an earlier message is replaced
        again, and one that is blocked is left out, as it was when it was new.
        """
        if not profile.before_turn:
            return request
        self.stores.quotas.enforce_rate(caller.user)
        verdict = self._check(caller, profile, session, request.message) if request.message.strip() else Allow()
        if isinstance(verdict, Block):
            raise self._refusal(caller, verdict)
        earlier = self._check_unrecorded(caller, profile, session, request.history)
        is_changed = any(not isinstance(it, Allow) for it in (verdict, *earlier.values()))
        return replace(
            request,
            message=verdict.text if isinstance(verdict, Replace) else request.message,
            history=_as_checked(request.history, earlier),
            hook_sources=as_sources(verdict.context),
            fingerprint_as_sent=self._hidden(request.fingerprint) if is_changed else request.fingerprint,
        )

    def turns(
        self, caller: Caller, profile: Profile, session: Session | None, turns: Sequence[PastTurn]
    ) -> Sequence[PastTurn]:
        """Turns that are to be added with no model call, as the hook leaves them."""
        if not (profile.before_turn and turns):
            return turns
        self.stores.quotas.enforce_rate(caller.user)
        verdicts = self._check_unrecorded(caller, profile, session, turns)
        if block := next((it for it in verdicts.values() if isinstance(it, Block)), None):
            raise self._refusal(caller, block)
        return _as_checked(turns, verdicts)

    def has_fingerprint(self, request: TurnRequest, stored: str) -> bool:
        """Whether a request is the one that was stored with this fingerprint, even if a hook changed that one."""
        return stored == (self._hidden(request.fingerprint) if stored.startswith(_KEYED) else request.fingerprint)

    def _hidden(self, fingerprint: str) -> str:
        """A plain fingerprint would let whoever reads the database confirm a guess at a text that was replaced."""
        return fingerprint if fingerprint.startswith(_KEYED) else _KEYED + self.keyed_digest(fingerprint)

    def _check_unrecorded(
        self, caller: Caller, profile: Profile, session: Session | None, turns: Sequence[PastTurn]
    ) -> dict[str, Verdict]:
        require_few_enough(turns, 10 * MAX_IMPORTED_TURNS)
        unrecorded = self.stores.lookalikes.not_on_record(caller.user, profile.name, turns) if turns else set()
        require_few_enough(unrecorded)
        if len(unrecorded) > MAX_UNRECORDED_MESSAGES:
            profile.require_allowed(caller, "history")
        in_order = dict.fromkeys(it.message for it in turns if it.message in unrecorded and it.message.strip())
        return {message: self._check(caller, profile, session, message) for message in in_order}

    def _check(self, caller: Caller, profile: Profile, session: Session | None, message: str) -> Verdict:
        assert profile.before_turn
        require_length("message", message, self.limits.message_chars)
        session_id, metadata = (session.id, session.backend_metadata) if session else (None, {})
        return profile.before_turn.run(
            HookCall("before_turn", message, caller.user, session_id, profile.name, metadata)
        )

    def _refusal(self, caller: Caller, block: Block) -> Blocked:
        self.stores.quotas.enforce_rate(caller.user, 1)
        return Blocked(block.text or "The message was blocked.")


def _as_checked(turns: Sequence[PastTurn], verdicts: dict[str, Verdict]) -> list[PastTurn]:
    paired = ((turn, verdicts.get(turn.message)) for turn in turns)
    return [
        replace(turn, message=verdict.text) if isinstance(verdict, Replace) else turn
        for turn, verdict in paired
        if not isinstance(verdict, Block)
    ]
