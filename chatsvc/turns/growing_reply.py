"""One step's reply, as it grows over the requests that write it."""

from chatsvc.domain.parts import OutputKind
from chatsvc.models.call import Emit
from chatsvc.prompts.assembly import Prompt
from chatsvc.prompts.continuing import CONTINUE, Seam
from chatsvc.prompts.inputs import FollowUp


class GrowingReply:
    """Passes the output on, up to `room` characters of it. `begun` is the start of the reply, from an earlier turn."""

    def __init__(self, emit: Emit, room: int, begun: str) -> None:
        self._emit = emit
        self._pieces = [begun]
        self._unsent = begun  # it waits for new text, so that a model which fails before any leaves nothing behind
        self._seam: Seam | None = None
        self.room = room - len(begun)
        self.has_output = False

    @property
    def text(self) -> str:
        """The reply so far, without reasoning or commentary."""
        return "".join(self._pieces)

    def ask_for_more(self, prompt: Prompt, held: str) -> FollowUp:
        """What to add to a prompt to get the rest. `held` is output that has not been passed on yet."""
        if prompt.text is not None:
            return FollowUp(self.text + held, None)
        self._seam = Seam(self.text)
        return FollowUp(self.text + held, CONTINUE)

    def add(self, kind: OutputKind, text: str) -> None:
        """Take a piece of the model's output."""
        self.has_output = self.has_output or bool(text)
        self._pass_on(kind, self._seam.feed(text) if self._seam and kind == "text" else text)

    def end_piece(self) -> None:
        """One request's output is over."""
        if seam := self._seam:
            self._seam = None
            self._pass_on("text", seam.finish())

    def end(self) -> None:
        """The reply is over."""
        self.end_piece()
        self._send_begun()

    def _pass_on(self, kind: OutputKind, text: str) -> None:
        if kind != "reasoning" and text:
            self._send_begun()
            text, self.room = text[: max(0, self.room)], self.room - len(text)
            self._pieces += [] if kind == "commentary" else [text]
        self._emit(kind, text)

    def _send_begun(self) -> None:
        if text := self._unsent:
            self._unsent = ""
            self._emit("text", text)
