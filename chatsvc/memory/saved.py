"""Saved memories, for the routes and for the built-in tool `remember`."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from chatsvc.concurrency import Cancellation
from chatsvc.domain.callers import Caller
from chatsvc.domain.errors import InvalidRequest, NotFound
from chatsvc.domain.memories import MAX_MEMORY_CHARS, MEMORY_ID, Memory
from chatsvc.domain.text import repair_text
from chatsvc.domain.tools import Invocation, Output
from chatsvc.storage.memories import no_such_memory
from chatsvc.storage.stores import Stores


@dataclass(frozen=True)
class SavedMemories:
    """Each method works on the memories of one user: the caller, or the owner of the turn that makes the call."""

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
        return self.stores.memories.change(caller.user, memory_id, self._screened(caller, text))

    def delete(self, caller: Caller, memory_id: str) -> None:
        """Delete a memory. Raises NotFound."""
        if not (re.fullmatch(MEMORY_ID, memory_id) and self.stores.memories.delete(caller.user, memory_id)):
            raise no_such_memory()

    def remember(self, invocation: Invocation, cancellation: Cancellation) -> Output:
        """Run a call of the tool. A refusal goes to the model, which can tell the user."""
        try:
            text = _checked(repair_text(invocation.call.arguments["text"]))
            session = self.stores.sessions.get_owned(invocation.user, invocation.session_id)
            self.stores.memories.add(invocation.user, text, (session, invocation.turn))
        except (InvalidRequest, NotFound) as error:
            return Output(error.message, is_error=True)
        return Output("Saved.")

    def _screened(self, caller: Caller, text: str) -> str:
        return _checked(self.screen(caller, _checked(text)))


def _checked(text: str) -> str:
    if not (text := text.strip()):
        raise InvalidRequest("text: it is empty.")
    if len(text) > MAX_MEMORY_CHARS:
        raise InvalidRequest(f"text: it has {len(text)} characters; the limit is {MAX_MEMORY_CHARS}.")
    return text
