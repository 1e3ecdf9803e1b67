"""Gives reasoning tokens of its own. Servers count reasoning against the same cap as the reply."""

MIN_AUTOMATIC_TOKENS, MAX_AUTOMATIC_TOKENS = 1024, 8192


class ReasoningAllowance:
    """The tokens that one model may spend on reasoning, on top of a reply or a summary.

    A configured allowance is always sent, and room is kept for it in the window. Otherwise there is none until the
    model has been seen to reason, and after that an automatic one, which takes nothing from the prompt's budget.
    """

    def __init__(self, configured: int | None, context_tokens: int, *, known_to_reason: bool) -> None:
        self._configured = configured
        self._automatic = min(max(MIN_AUTOMATIC_TOKENS, context_tokens // 2), MAX_AUTOMATIC_TOKENS)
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
        return self._automatic if self.known_to_reason else 0
