"""Gives reasoning tokens of its own. Servers count reasoning against the same cap as the reply."""

from chatsvc.models.limits import ModelLimits

MIN_AUTOMATIC_TOKENS, MAX_AUTOMATIC_TOKENS = 1024, 8192


class ReasoningAllowance:
    """The tokens that one model may spend on reasoning, on top of a reply or a summary.

    A configured allowance is always sent, and room is kept for it in the window. Otherwise there is none until the
    model has been seen to reason, and after that an automatic one, which takes nothing from the prompt's budget.
    """

    def __init__(self, configured: int | None, limits: ModelLimits, *, known_to_reason: bool) -> None:
        self._configured = configured
        self._limits = limits
        self._most = MAX_AUTOMATIC_TOKENS
        self.known_to_reason = known_to_reason

    @property
    def reserved_tokens(self) -> int:
        """The part of the window that prompts must leave free for reasoning."""
        return self._configured or 0

    @property
    def tokens(self) -> int:
        """What to add to the cap of the next request."""
        if self._configured is not None:
            return self._configured
        if not self.known_to_reason:
            return 0
        return min(max(MIN_AUTOMATIC_TOKENS, self._limits.window.tokens // 2), self._most)

    def to_try(self, room: int) -> list[int]:
        """The allowances to send one after another, for as long as the server refuses the request.

        `room` is what the prompt and the reply leave of the window. Some servers refuse a cap that reaches past the
        window, and some have a lower limit on their output.
        """
        if self._configured is not None:
            return [self._configured]
        fitted = min(self.tokens, max(0, room))
        return list(dict.fromkeys([self.tokens, fitted, fitted // 2, 0]))

    def note_accepted(self, tokens: int, room: int) -> None:
        """The server took this allowance. If it had refused a larger one that fits the window, send less from now."""
        if tokens < (fitted := min(self.tokens, room)):
            self._most = max(MIN_AUTOMATIC_TOKENS, fitted // 2)
