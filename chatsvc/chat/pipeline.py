"""The one path that every turn takes, whatever protocol it came by: admit, claim, assemble, generate, finish."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from chatsvc.chat.admission import Admission, Admitted
from chatsvc.chat.background import spawn
from chatsvc.chat.claims import Claims, Repeated
from chatsvc.chat.events import Ask
from chatsvc.chat.finishing import Finisher
from chatsvc.chat.following import Following
from chatsvc.chat.live import LiveTurn
from chatsvc.chat.memory import Memory
from chatsvc.chat.precedence import Precedence
from chatsvc.chat.reply import ReplyWriter
from chatsvc.chat.resending import align
from chatsvc.chat.sessions import Sessions
from chatsvc.chat.worker import Worker
from chatsvc.domain import Caller, Failure, PastTurn, Session, Turn
from chatsvc.errors import ChatError, InvalidRequest, SessionBusy, StorageUnavailable
from chatsvc.logs import log
from chatsvc.models.backend import Control, Stopped
from chatsvc.prompts.assembly import History
from chatsvc.storage.stores import Stores
from chatsvc.storage.turns import INTERRUPTED


@dataclass(frozen=True)
class Pipeline:
    stores: Stores
    worker: Worker
    sessions: Sessions
    admission: Admission
    claims: Claims
    memory: Memory
    finisher: Finisher
    precedence: Mapping[str, Precedence]

    def start(self, caller: Caller, session_id: str, ask: Ask, history: Sequence[PastTurn] = ()) -> Following:
        """Returns once the message is stored. The reply is generated whether or not anyone follows it."""
        session = self.stores.sessions.owned(caller.user, session_id)
        try:
            self.claims.raise_if_repeated(caller, session_id, ask)
            admitted = self.admission.to_session(caller, session, ask, has_history=bool(history))
            if history:
                admitted = self._caught_up(caller, session, admitted, history)
            return self._launch(caller, session, session_id, admitted)
        except Repeated as repeat:
            return repeat.following

    def start_session(self, caller: Caller, profile: str, ask: Ask, history: Sequence[PastTurn] = ()) -> Following:
        """The first turn of a new session."""
        target = f"new {profile} {[(turn.message, turn.reply) for turn in history]}"
        try:
            self.claims.raise_if_repeated(caller, target, ask)
            admitted = self.admission.to_new_session(caller, profile, ask, has_history=bool(history))
            return self._launch_in(self.sessions.create(caller, profile, history=history), caller, target, admitted)
        except Repeated as repeat:
            return repeat.following

    def start_after(self, caller: Caller, session_id: str, number: int, ask: Ask) -> Following:
        """The turn that follows turn `number`: in its session if that has not moved on, or else in a fork."""
        session, target = self.stores.sessions.owned(caller.user, session_id), f"after {session_id} {number}"
        previous = self.stores.turns.get(session, number)
        if previous.status == "running":
            raise SessionBusy.with_turn(session_id, number)
        if previous.superseded_by:
            raise InvalidRequest(f"Turn {number} was replaced by turn {previous.superseded_by}; nothing can follow it.")
        try:
            self.claims.raise_if_repeated(caller, target, ask)
            admitted = self.admission.to_session(caller, session, ask)
            with suppress(SessionBusy):
                if number == session.turn_count:
                    return self._launch(caller, session, target, replace(admitted, number=number + 1))
            return self._launch_in(self.sessions.fork(caller, session_id, number), caller, target, admitted)
        except Repeated as repeat:
            return repeat.following

    def whole(self, start: Callable[[], Following]) -> Turn:
        """Waits for a turn, and raises its error. A repeat whose first turn fails meanwhile runs as a new one."""
        following = start()
        turn = following.wait()
        if turn.error and not following.started_here:
            turn = start().wait()
        turn.raise_if_failed()
        return turn

    def _caught_up(self, caller: Caller, session: Session, admitted: Admitted, history: Sequence[PastTurn]) -> Admitted:
        stored = self.stores.history.walk(session, 1, session.turn_count, backwards=True)
        alignment = align(history, (it.exchange for it in stored))
        if alignment.unseen:
            # What would refuse the turn is asked first, since a refusal stores nothing.
            with self.worker.vacancy():
                self.claims.require_allowance(caller)
                self.sessions.append(caller, replace(session, profile=admitted.profile.name), alignment.unseen)
        return replace(admitted, replaces=alignment.replaces)

    def _launch_in(self, new: Session, caller: Caller, target: str, admitted: Admitted) -> Following:
        try:
            return self._launch(caller, new, target, admitted)
        except (ChatError, Repeated) as refusal:
            if not isinstance(refusal, StorageUnavailable):
                self.stores.transcripts.erase(new)  # a refusal leaves nothing behind
            raise

    def _launch(self, caller: Caller, session: Session, target: str, admitted: Admitted) -> Following:
        with self.worker.vacancy():
            session, turn = self.claims.claim(caller, session, target, admitted)
            control = Control(admitted.profile.model.settings.timeout_seconds)
            writer = ReplyWriter(admitted.profile, admitted.assembler, admitted.ask.steering, control)
            self.worker.add(live := LiveTurn(session, turn, writer, control))
        spawn(lambda: self._run(live, admitted))
        return Following(self.stores, self.worker, session, turn, live)

    def _run(self, live: LiveTurn, admitted: Admitted) -> None:
        final = live.turn.failed_by(INTERRUPTED)  # what its lease will say if finishing breaks
        try:
            final = self.finisher.finish(live, admitted, *self._generate(live, admitted))
        finally:
            live.end(final)
            self.worker.remove(live)

    def _generate(self, live: LiveTurn, admitted: Admitted) -> tuple[History, Turn]:
        profile, turn, history = admitted.profile, live.turn, History()
        try:
            history, prompt = self.memory.prompt(
                live.session, profile, admitted.assembler, admitted.question, turn.replaces
            )
            with self.precedence[profile.settings.model].user(live):
                return history, replace(turn, status="completed", finish_reason=live.writer.write(prompt, live.append))
        except Stopped:
            cause = live.stop_cause
        except ChatError as error:
            cause = error
        except Exception:
            log.exception("turn_crashed", session_id=turn.session_id, turn=turn.number)
            cause = ChatError("The turn met an unexpected error; the service's log has its place.")
        if not cause:
            return history, replace(turn, status="cancelled")
        return history, turn.failed_by(Failure.of(cause))
