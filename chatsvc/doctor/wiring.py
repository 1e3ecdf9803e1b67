"""Checks that a model's settings agree with its tokenizer and its server."""

from chatsvc.doctor.result import CheckResult
from chatsvc.models.catalog import Model
from chatsvc.models.hub import own_template, read_json, tokenizer_folder
from chatsvc.models.pricing import describe_price
from chatsvc.models.remote import probes
from chatsvc.models.tokenizers import HubTokenizer
from chatsvc.prompts.templates import MarkerTemplate


def markers(model: Model) -> CheckResult:
    """Check that each of the template's control markers is a single token for the model."""
    template, tokenizer = model.chat_format.counter.template, model.chat_format.tokenizer
    if not template or not template.tags:
        return CheckResult("skip", "No control markers are written here.")
    broken, checked_by = set[str](), []
    if isinstance(tokenizer, HubTokenizer):
        checked_by.append(tokenizer.name)
        broken |= {tag for tag in template.tags if not tokenizer.is_one_token(tag)}
    counts = {tag: probes.token_count(model.settings, tag) for tag in template.tags if model.settings.base_url}
    if counts and None not in counts.values():
        checked_by.append("the server")
        broken |= {tag for tag, count in counts.items() if count != 1}
    if not checked_by:
        return CheckResult("skip", 'The server does not tokenize for us. Set tokenizer = "hf:…" to have this checked.')
    if broken:
        return CheckResult(
            "FAIL",
            f"The model reads {', '.join(sorted(broken))} as plain text, not as one token, so {template.name} is not "
            'its format. Set template and tokenizer to the model\'s own, as "hf:REPO".',
        )
    return CheckResult("ok", f"{', '.join(template.tags)}: one token each, by {' and '.join(checked_by)}.")


def stop_strings(model: Model) -> CheckResult:
    """Check that the stop strings cover the marker that ends a reply."""
    template, stop, tokenizer = (
        model.chat_format.template,
        model.chat_format.reply_rules.stop,
        model.chat_format.tokenizer,
    )
    if not template:
        return CheckResult("skip", "In chat mode, the server knows where its model stops.")
    ending = template.after_reply
    if isinstance(template, MarkerTemplate) and ending == template.separator:
        return CheckResult("skip", f"{template.name} writes no end marker to compare with.")
    first_tag = min((tag for tag in template.tags if tag in ending), key=ending.index, default="")
    if not any(
        it in ending and ending.index(it) <= (ending.index(first_tag) if first_tag else len(ending)) for it in stop
    ):
        wanted = first_tag or ending.rstrip()
        return CheckResult(
            "FAIL", f"A reply ends at {wanted!r}, which is no stop string. Add it to the template's stop."
        )
    own = own_template(tokenizer.name.removeprefix("hf:")) if isinstance(tokenizer, HubTokenizer) else None
    if own and template.tags and own.stop and own.stop[0] not in stop:
        advice = f'Add it to stop, or set template = "{tokenizer.name}".'
        return CheckResult(
            "FAIL", f"The model ends its replies with {own.stop[0]!r}, which is no stop string. {advice}"
        )
    return CheckResult("ok", f"They cover what follows a reply, {ending!r}.")


def window(model: Model) -> CheckResult:
    """Check that the window in use is within the model's real one, and say where it came from."""
    if model.settings.base_url:
        real = model.limits.reported_window()
    else:
        real = read_json(tokenizer_folder(model.name) / "config.json").get("max_position_embeddings")
    tokens, source = model.limits.window
    used = f"The window is {tokens} tokens, from {source}."
    if real and real < (expected := model.settings.context_tokens or tokens):
        advice = f"Set context_tokens = {real}, or give the server a larger window."
        return CheckResult("FAIL", f"The real window is {real} tokens, and context_tokens is {expected}. {advice}")
    if real or source == "the table of hosted models":
        return CheckResult("ok", f"{used} The real one is {real}." if real and real != tokens else used)
    advice = "Make sure that it is no smaller." if model.settings.context_tokens else "Set context_tokens to its size."
    return CheckResult("skip", f"{used} The server does not tell its own. {advice}")


def price(model: Model) -> CheckResult:
    """Say what the model's tokens are priced at."""
    is_known = model.settings.price or model.limits.hosted
    return CheckResult("ok" if is_known else "skip", f"It is {describe_price(model.settings, model.limits.hosted)}.")
