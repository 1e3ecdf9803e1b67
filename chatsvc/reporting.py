"""The metrics and the log line for a turn that has stopped running, however that came about."""

from chatsvc import metrics
from chatsvc.domain.turns import Turn
from chatsvc.logs import log


def report_turn(turn: Turn) -> None:
    """Count and log a turn that has ended or begun to wait."""
    outcome = turn.error.code if turn.error else turn.status
    metrics.turns.labels(turn.profile, outcome).inc()
    if turn.first_token_ms is not None and turn.status != "waiting":
        metrics.first_token_seconds.labels(turn.profile).observe(turn.first_token_ms / 1000)
    if turn.finish_reason == "length":
        metrics.truncations.labels("reply").inc()
    (log.warning if turn.error else log.info)(
        "turn",
        session_id=turn.session_id,
        turn=turn.number,
        outcome=outcome,
        cause=turn.error and turn.error.message,
        first_token_ms=turn.first_token_ms,
        prompt_tokens=turn.usage.prompt_tokens,
        reply_tokens=turn.usage.reply_tokens,
        cached_tokens=turn.usage.cached_tokens,
        omitted_turns=turn.omitted and turn.omitted.turns,
    )
