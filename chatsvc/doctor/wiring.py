"""Checks that a model's settings agree with its tokenizer and its server."""

from chatsvc.doctor.finding import Finding
from chatsvc.models import probes
from chatsvc.models.catalog import Model
from chatsvc.models.hub import own_template
from chatsvc.models.tokenizers import HubTokenizer
from chatsvc.prompts.templates import MarkerTemplate


def markers(model: Model) -> Finding:
    template, tokenizer = model.dialect.meter.template, model.dialect.tokenizer
    if not template or not template.tags:
        return Finding("skip", "No control markers are written here.")
    broken, judges = set[str](), []
    if isinstance(tokenizer, HubTokenizer):
        judges.append(tokenizer.name)
        broken |= {tag for tag in template.tags if not tokenizer.is_one_token(tag)}
    counts = {tag: probes.token_count(model.settings, tag) for tag in template.tags}
    if None not in counts.values():
        judges.append("the server")
        broken |= {tag for tag, count in counts.items() if count != 1}
    if not judges:
        return Finding("skip", 'The server does not tokenize for us. Set tokenizer = "hf:…" to have this checked.')
    if broken:
        return Finding(
            "FAIL",
            f"The model reads {', '.join(sorted(broken))} as plain text, not as one token, so {template.name} is not "
            'its format. Set template and tokenizer to the model\'s own, as "hf:REPO".',
        )
    return Finding("ok", f"{', '.join(template.tags)}: one token each, by {' and '.join(judges)}.")


def stop_strings(model: Model) -> Finding:
    template, stop, tokenizer = model.dialect.template, model.dialect.rules.stop, model.dialect.tokenizer
    if not template:
        return Finding("skip", "In chat mode, the server knows where its model stops.")
    ending = template.after_reply
    if isinstance(template, MarkerTemplate) and ending == template.separator:
        return Finding("skip", f"{template.name} writes no end marker to compare with.")
    first_tag = min((tag for tag in template.tags if tag in ending), key=ending.index, default="")
    if not any(
        it in ending and ending.index(it) <= (ending.index(first_tag) if first_tag else len(ending)) for it in stop
    ):
        wanted = first_tag or ending.rstrip()
        return Finding("FAIL", f"A reply ends at {wanted!r}, which is no stop string. Add it to the template's stop.")
    own = own_template(tokenizer.name.removeprefix("hf:")) if isinstance(tokenizer, HubTokenizer) else None
    if own and template.tags and own.stop and own.stop[0] not in stop:
        advice = f'Add it to stop, or set template = "{tokenizer.name}".'
        return Finding("FAIL", f"The model ends its replies with {own.stop[0]!r}, which is no stop string. {advice}")
    return Finding("ok", f"They cover what follows a reply, {ending!r}.")


def window(model: Model) -> Finding:
    if not (real := probes.context_tokens(model.settings)):
        return Finding(
            "skip", f"The server does not tell its window. Make sure that it is {model.context_tokens} or more."
        )
    if real < model.context_tokens:
        advice = f"Set context_tokens = {real}, or give the server a larger window."
        return Finding(
            "FAIL", f"The real window is {real} tokens, and context_tokens is {model.context_tokens}. {advice}"
        )
    return Finding("ok", f"context_tokens is {model.context_tokens}, within the real {real}.")
