"""What a user is shown of their turns. Every route, event, protocol and export for users goes through this."""

from dataclasses import dataclass, field, replace

from chatsvc.domain.callers import Caller
from chatsvc.domain.parts import Content, Part, ToolCall, without_private_results
from chatsvc.domain.turns import Turn
from chatsvc.profiles import Profiles
from chatsvc.wording import Wording


@dataclass(frozen=True)
class TurnView:
    """Hides private results, and reasoning unless the caller may see it. Titles and notices are in their language."""

    profiles: Profiles
    wording: Wording
    caller: Caller
    _titles: dict[str, str] = field(default_factory=dict)  # by the IDs of their calls

    def shows_reasoning(self, turn: Turn) -> bool:
        """Whether the caller may see this turn's."""
        return self.profiles.shows_reasoning(self.caller, turn.profile)

    def turn(self, turn: Turn) -> Turn:
        """The turn as it is shown."""
        notice = (code := turn.notice_code) and self.wording.say(code, turn.session_id, turn.message)
        content = self.content(turn, turn.content)
        return replace(turn, content=content, worded_notice=notice) if notice or content is not turn.content else turn

    def content(self, turn: Turn, content: Content) -> Content:
        """The parts that a turn has so far, as they are shown."""
        if not any(part.type in ("reasoning", "tool_call") for part in content):
            return content
        with_reasoning = self.shows_reasoning(turn)
        shown = (part for part in without_private_results(content) if with_reasoning or part.type != "reasoning")
        return tuple(self._titled(turn, part) for part in shown)

    def _titled(self, turn: Turn, part: Part) -> Part:
        if not (isinstance(part, ToolCall) and isinstance(part.title, dict)):
            return part
        if part.id not in self._titles:
            self._titles[part.id] = self.wording.localised(part.title, turn.session_id, turn.message)
        return replace(part, title=self._titles[part.id])
