"""Notices a server that cuts a prompt without saying so, as Ollama does, by the tokens that it reports."""

from chatsvc import metrics
from chatsvc.logs import log
from chatsvc.models.catalog import Model
from chatsvc.models.limits import MIN_LEARNED_WINDOW
from chatsvc.models.tokenizers import Estimate
from chatsvc.prompts.assembly import Prompt

# Tokenizers differ, so only a count below this share of ours is worth asking the server about.
SUSPICIOUS_SHARE = 0.8
MIN_MISSING_TOKENS = 16


def check_for_truncation(model: Model, prompt: Prompt, server_tokens: int) -> bool:
    """Whether the server read only a part of the prompt. If so, the model's window is lowered to the real one.

    A count that is merely odd is logged, and changes nothing.
    """
    if server_tokens >= SUSPICIOUS_SHARE * prompt.tokens:
        return False
    # Our count of images, reasoning and tools is too rough to compare.
    rough = sum(it.extra_tokens for it in prompt.messages) + model.chat_format.counter.count_tools(prompt.format.tools)
    sent, limits = prompt.tokens - rough, model.limits
    may_ask = prompt.tokens > MIN_LEARNED_WINDOW and (server_tokens < SUSPICIOUS_SHARE * sent or not limits.hosted)
    if may_ask and (window := limits.reported_window()):
        if sent + rough // 2 <= window:
            return False
        limits.note_overflow(window)
        is_certain = True
    elif _is_far_below(model, prompt, server_tokens, sent):
        is_certain = not _is_just_new_text(prompt, server_tokens) and limits.note_probable_cut(sent, server_tokens)
    else:
        return False
    metrics.truncations.labels("server").inc()
    log.warning(
        "prompt_truncated_by_server",
        model=model.name,
        sent_tokens=prompt.tokens,
        server_tokens=server_tokens,
        advice="Give the server a larger window.",
    )
    return is_certain


def _is_just_new_text(prompt: Prompt, server_tokens: int) -> bool:
    """Some servers leave out what they had in their cache, which is all but the last turn and the new message."""
    if not (window := prompt.inputs.window):
        return False
    new = prompt.breakdown.message + prompt.breakdown.recall
    return new / 2 <= server_tokens <= (new + window[-1].tokens) / SUSPICIOUS_SHARE


def _is_far_below(model: Model, prompt: Prompt, server_tokens: int, our_tokens: int) -> bool:
    if 2 * server_tokens >= our_tokens or our_tokens - server_tokens < MIN_MISSING_TOKENS:
        return False
    # For Chinese, the estimate can be three times the real count. So with it, compare the characters as well.
    characters = sum(len(message.content) for message in prompt.messages)
    return model.chat_format.tokenizer.name != Estimate.name or server_tokens < characters / 4
