"""Checks the turns that a caller supplies, before they are stored or sent to a model."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass, replace

from chatsvc.concurrency import cooperatively
from chatsvc.domain.callers import Caller
from chatsvc.domain.clock import Clock
from chatsvc.domain.errors import InvalidRequest
from chatsvc.domain.parts import Content, TextPart, ToolResult, files_of, for_prompts
from chatsvc.domain.text import require_length
from chatsvc.domain.turns import PastTurn
from chatsvc.profiles import Profile
from chatsvc.prompts.inputs import HistoryTurn, PromptInputs
from chatsvc.sessions.attachments import FileSource, attach
from chatsvc.settings.schema import LimitSettings
from chatsvc.storage.transcripts import CountedTurn

MAX_IMPORTED_TURNS = 1000
# Anyone may send this many messages of their own in a row. More would be a way round the limit on turns.
MAX_UNANSWERED_TURNS = 10


def require_may_supply(caller: Caller, profile: Profile, turns: Sequence[PastTurn]) -> None:
    """Raise Forbidden if these turns put words into the assistant's mouth, and the caller may not do that."""
    supplied = (turn for turn in turns if not turn.on_record)
    if len(turns) > MAX_UNANSWERED_TURNS or any(it.reply or any(part.step for part in it.content) for it in supplied):
        profile.require_allowed(caller, "history")


def require_few_enough(turns: Sized, limit: int = MAX_IMPORTED_TURNS) -> None:
    """Raise InvalidRequest if one request brings too many turns."""
    if len(turns) > limit:
        raise InvalidRequest(f"turns: there are {len(turns)}; the limit is {limit} at a time.")


def require_within_limits(field: str, content: Content, limits: LimitSettings) -> None:
    """Raise MessageTooLong if a text or a result among these parts is too long."""
    for part in content:
        if isinstance(part, TextPart):
            require_length(field, part.text, limits.message_chars)
        elif isinstance(part, ToolResult):
            require_length(f"{field}, in a tool's output", part.text, limits.tool_result_chars)


@dataclass(frozen=True)
class SuppliedTurns:
    """Prepares turns that took place elsewhere for one profile's prompts."""

    files: FileSource
    limits: LimitSettings
    clock: Clock

    def count(self, user: str, profile: Profile, turns: Sequence[PastTurn]) -> list[CountedTurn]:
        """Size each turn and its files. Raises InvalidRequest or MessageTooLong past a limit."""
        require_few_enough(turns)
        for index, turn in enumerate(turns):
            require_length(f"turns.{index}.message", turn.message, self.limits.message_chars)
            require_length(f"turns.{index}.reply", turn.reply, self.limits.message_chars)
            require_within_limits(f"turns.{index}", turn.content, self.limits)
        return [self._counted(user, profile, turn) for turn in cooperatively(turns)]

    def _counted(self, user: str, profile: Profile, turn: PastTurn) -> CountedTurn:
        if file_ids := [file.file_id for file in files_of(turn.content)]:
            assembler = profile.assembler({}, self.clock().date())
            sized = attach(PromptInputs(""), user, file_ids, self.files, profile, assembler).content
            turn = replace(turn, content=(*sized, *(part for part in turn.content if part.type != "file")))
        in_prompts = HistoryTurn(0, turn.message, turn.reply, turn.opening, content=for_prompts(turn.content))
        return CountedTurn(turn, profile.count_tokens(in_prompts), profile.counter_name)
