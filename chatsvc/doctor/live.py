"""Checks that talk to the model."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime

from chatsvc.doctor.finding import Finding
from chatsvc.domain import FinishReason
from chatsvc.models.backend import Control, Sampling
from chatsvc.models.call import Call
from chatsvc.models.catalog import Model
from chatsvc.models.tokenizers import Estimate
from chatsvc.prompts.assembly import Assembler, History, Prompt
from chatsvc.prompts.frame import Exchange, Parts
from chatsvc.prompts.window import WindowPolicy

SYSTEM = "You are a helpful assistant. Answer in one short sentence."
FACT = "Biscuit"
MOST_REPLY_TOKENS = 1024
_USER_LINE = re.compile(r"^\W{0,4}(user|human|用户)\W{0,2}([:：]|$)", re.IGNORECASE | re.MULTILINE)
_WRONG_FORMAT = "Check that the model is instruction-tuned, and that the template (here or on the server) is its own."


@dataclass(frozen=True)
class _Answer:
    prompt: Prompt
    call: Call
    text: str
    reason: FinishReason
    leaked_tag: bool  # a chat server sent a role tag as text


def token_count(model: Model) -> Finding:
    said = [("订单 SO-2026-0042 还没到，请帮我查一下。", "好的。It ships on 2026-12-28, for $19.90.")] * 2
    answer = _ask(model, said, "Thanks. Say OK.")
    if not answer.call.reported:
        return Finding("skip", "The server reported no usage.")
    ours, theirs, name = answer.prompt.tokens, answer.call.reported.prompt_tokens, model.dialect.tokenizer.name
    counts = f"We count {ours} tokens by {name}, and the server {theirs}."
    exact = answer.prompt.text is not None and name != Estimate.name
    if ours < theirs or (exact and ours != theirs):
        return Finding("FAIL", f'{counts} Set tokenizer to the model\'s own, as "hf:REPO_OR_FOLDER".')
    return Finding("ok", counts)


def reference(model: Model) -> Finding:
    told = f"My cat is called {FACT}."
    answer = _ask(model, [(told, _ask(model, [], told).text or "Noted.")], "What is my cat called?")
    if FACT.lower() not in answer.text.lower():
        said = f"Told {told!r} and then asked for the name, it said {answer.text[:120]!r}."
        return Finding("FAIL", f"{said} {_WRONG_FORMAT}")
    return Finding("ok", "It gave back in turn 2 what it was told in turn 1.")


def stopping(model: Model) -> Finding:
    answer = _ask(model, [("Hello!", "Hello! How can I help?")], "What is the capital of France?")
    if _USER_LINE.search(answer.text):
        return Finding("FAIL", f"It went on to play the user. Add the start of that line to stop. {_WRONG_FORMAT}")
    if answer.leaked_tag:
        return Finding("FAIL", f"It wrote a role tag as text, where it should have stopped. {_WRONG_FORMAT}")
    if answer.reason == "length":
        return Finding("FAIL", f"It did not stop by itself: {answer.text[:120]!r}. {_WRONG_FORMAT}")
    return Finding("ok", "It stopped after its own reply.")


def _ask(model: Model, said: list[tuple[str, str]], message: str) -> _Answer:
    meter, reply_tokens = model.dialect.meter, min(MOST_REPLY_TOKENS, model.context_tokens // 4)
    frame = model.dialect.frame(SYSTEM, datetime.now(UTC).date())
    turns = [Exchange(n, *texts, tokens=sum(map(meter.count, texts))) for n, texts in enumerate(said, 1)]
    assembler = Assembler(frame, meter, model.context_tokens - reply_tokens, WindowPolicy())
    prompt = assembler.assemble(Parts(message), History(1, turns))
    call = Call(model, prompt, Sampling(reply_tokens, 0))
    text, reason = call.whole(Control(model.settings.timeout_seconds))
    leaked_tag = call.met_stop_string and prompt.text is None and not model.settings.stop
    return _Answer(prompt, call, text, reason, leaked_tag)
