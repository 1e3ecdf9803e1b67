"""Keeps a step's text from everyone until the profile's `after_reply` hook has passed it."""

from chatsvc.domain.hooks import Block, HookCall, Replace
from chatsvc.domain.parts import OutputKind
from chatsvc.hooks import Hook
from chatsvc.models.backend import Finish
from chatsvc.turns.live import LiveTurn

BLOCKED_REPLY = "The reply was withheld."


class HeldReply:
    """The text is only in this object until then. So if the step is cut short, none of it is shown or stored."""

    def __init__(self, live: LiveTurn, hook: Hook, max_chars: int) -> None:
        self._live = live
        self._hook = hook
        self._max_chars = max_chars
        self._pieces: list[str] = []
        self._kind: OutputKind = "text"

    def hold(self, kind: OutputKind, text: str) -> None:
        """Take a piece of the model's output. Reasoning passes, since plain users of such a profile never see it."""
        self._live.append(kind, text if kind == "reasoning" else "")
        if text and kind != "reasoning":
            follows_commentary = self._kind == "commentary" != kind
            self._pieces.append(f"\n\n{text}" if follows_commentary else text)
            self._kind = kind

    def release(self, finish: Finish) -> Finish:
        """Add what the hook leaves of the text to the turn. If it blocks, the step's calls are not made either."""
        live, kind, text = self._live, self._kind, "".join(self._pieces)
        if not text:
            return finish
        session_id = live.session.id if live.session.key else None
        call = HookCall(
            "after_reply", text, live.current_user(), session_id, live.turn.profile, live.session.backend_metadata
        )
        match self._hook.run(call, live.cancellation):
            case Block(notice):
                kind, text, finish = "text", notice or BLOCKED_REPLY, Finish("content_filter")
            case Replace(replacement):
                text = replacement[: max(0, self._max_chars)]
        live.append(kind, text)
        return finish
