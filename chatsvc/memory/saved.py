"""Saved memories, for the routes and for the built-in tools `remember` and `forget`."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from chatsvc.concurrency import Cancellation
from chatsvc.domain.callers import Caller, Scope
from chatsvc.domain.errors import InvalidRequest, NotFound
from chatsvc.domain.memories import MAX_MEMORY_CHARS, MEMORY_ID, Memory, wording
from chatsvc.domain.sessions import user_label
from chatsvc.domain.text import repair_text
from chatsvc.domain.tools import Invocation, Output
from chatsvc.logs import audit
from chatsvc.memory.forgetting import Outdated
from chatsvc.memory.note_words import NoteWords
from chatsvc.storage.memories import no_such_memory
from chatsvc.storage.stores import Stores

_DATE_SAVED = re.compile(r"\s*\(saved [\d-]+\)\s*$")  # a model may copy it along with a note


@dataclass(frozen=True)
class SavedMemories:
    """Unless it is for staff, a method works on the memories of the caller, or of the owner of the calling turn."""

    stores: Stores
    screen: Callable[[Caller, str], str]  # has the hooks check what a user writes

    def of(self, caller: Caller) -> list[Memory]:
        """All of the caller's memories, oldest first."""
        return self.stores.memories.of_user(caller.user)

    def add(self, caller: Caller, text: str) -> Memory:
        """Save a memory. Saving the same text twice keeps one."""
        return self.stores.memories.add(caller.user, self._screened(caller, text))

    def change(self, caller: Caller, memory_id: str, text: str) -> Memory:
        """Replace a memory's text. Raises NotFound."""
        text = self._screened(caller, text)
        self._forget_turns(caller.user, self._get(memory_id, caller.user).text, in_favour_of=text)
        return self.stores.memories.change(caller.user, memory_id, text)

    def delete(self, caller: Caller, memory_id: str) -> None:
        """Delete a memory. Raises NotFound."""
        self._delete(self._get(memory_id, caller.user))

    def review(self, caller: Caller, user: str) -> list[Memory]:
        """Any user's memories, for staff."""
        caller.require(Scope.REVIEWER, "Reading the archive")
        audit.info("audit", action="read_memories", actor=caller.user, user=user_label(user))
        return self.stores.memories.of_user(user)

    def delete_as_staff(self, caller: Caller, memory_id: str) -> None:
        """Delete any user's memory. Raises NotFound."""
        caller.require(Scope.AGENT, "Deleting a user's memory")
        memory = self._get(memory_id)
        audit.info("audit", action="delete_memory", actor=caller.user, user=user_label(memory.user), id=memory.id)
        self._delete(memory)

    def remember(self, invocation: Invocation, cancellation: Cancellation) -> Output:
        """Run a call of the tool. A refusal goes to the model, which can tell the user."""
        user, arguments = invocation.user, invocation.call.arguments
        try:
            text, replaces = _from_model(arguments["text"]), arguments.get("replaces")
            session = self.stores.sessions.get_owned(user, invocation.session_id)
            others = [it for it in self.stores.memories.of_user(user) if wording(it.text) != wording(text)]
            if old := replaces and replaces.strip() and _named(others, _from_model(replaces)):
                self._forget_turns(user, old.text, in_favour_of=text, sparing=(session.id, invocation.turn))
            self.stores.memories.add(user, text, (session, invocation.turn), old or None)
        except (InvalidRequest, NotFound) as error:
            return Output(error.message, is_error=True)
        return Output("Saved, but no other note is like the one to replace." if replaces and not old else "Saved.")

    def forget(self, invocation: Invocation, cancellation: Cancellation) -> Output:
        """Run a call of the tool. What was only said, and never saved, can be forgotten too."""
        user = invocation.user
        try:
            text = _from_model(invocation.call.arguments["text"])
            # The request most often repeats what is to be forgotten.
            self.stores.memories.forget_turns(user, {(invocation.session_id, invocation.turn): "turn"})
            memory = _named(self.stores.memories.of_user(user), text)
        except InvalidRequest as error:
            return Output(error.message, is_error=True)
        if memory:
            self._delete(memory)
            return Output("Forgotten. The note is deleted, and the earlier turns that said it will not be quoted.")
        if self._forget_turns(user, text):
            return Output("No saved note is like that. The earlier turns that said it will not be quoted.")
        return Output("No saved note and no earlier turn is like that.")

    def _get(self, memory_id: str, user: str | None = None) -> Memory:
        memory = self.stores.memories.get(memory_id) if re.fullmatch(MEMORY_ID, memory_id) else None
        if not memory or user not in (None, memory.user):
            raise no_such_memory()
        return memory

    def _delete(self, memory: Memory) -> None:
        """The turns go first, since without the note nothing would tell which they are."""
        self._forget_turns(memory.user, memory.text)
        self.stores.memories.delete(memory.user, memory.text)

    def _forget_turns(self, user: str, text: str, in_favour_of: str = "", sparing: tuple[str, int] = ("", 0)) -> bool:
        """Keep the turns that say `text` from being quoted, and return whether there are any."""
        outdated = Outdated(NoteWords.of(text), NoteWords.of(in_favour_of) if in_favour_of else None)
        if outdated.still_holds:
            return False
        turns = outdated.turns(self.stores.archive, user)
        turns |= dict.fromkeys(self.stores.memories.sources(user, text), "turn")
        turns.pop(sparing, None)
        self.stores.memories.forget_turns(user, turns)
        return bool(turns)

    def _screened(self, caller: Caller, text: str) -> str:
        return _checked(self.screen(caller, _checked(text)))


def _named(memories: Sequence[Memory], text: str) -> Memory | None:
    """The note with this text, or else the one that has all its words."""
    if same := [it for it in memories if wording(it.text) == wording(text)]:
        return same[0]
    given = NoteWords.of(text)
    alike = [it for it in memories if Outdated(given, NoteWords.of(it.text)).still_holds] if given.words else []
    if len(alike) > 1:
        raise InvalidRequest(f"{len(alike)} saved notes are like that, so none was changed. Give one word for word.")
    return alike[0] if alike else None


def _from_model(text: str) -> str:
    return _checked(_DATE_SAVED.sub("", repair_text(text)))


def _checked(text: str) -> str:
    if not (text := text.strip()):
        raise InvalidRequest("text: it is empty.")
    if len(text) > MAX_MEMORY_CHARS:
        raise InvalidRequest(f"text: it has {len(text)} characters; the limit is {MAX_MEMORY_CHARS}.")
    return text
