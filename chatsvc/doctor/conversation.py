"""Checks that hold a short conversation with the model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from chatsvc.concurrency import Cancellation, Cancelled
from chatsvc.doctor.result import CheckResult
from chatsvc.domain.errors import ChatError
from chatsvc.domain.requests import TurnOverrides
from chatsvc.domain.turns import FinishReason
from chatsvc.models.backend import Finish, Sampling
from chatsvc.models.call import ModelCall
from chatsvc.models.catalog import Model
from chatsvc.models.tokenizers import Estimate
from chatsvc.profiles import Profile
from chatsvc.prompts.assembly import Assembler, Prompt
from chatsvc.prompts.inputs import History, HistoryTurn, PromptInputs
from chatsvc.turns.generation import ReplyGenerator

SYSTEM = "You are a helpful assistant. Answer in one short sentence."
FACT = "Biscuit"
MAX_REPLY_TOKENS = 1024
_USER_LINE = re.compile(r"^\W{0,4}(user|human|用户)\W{0,2}([:：]|$)", re.IGNORECASE | re.MULTILINE)
_WRONG_FORMAT = "Check that the model is instruction-tuned, and that the template (here or on the server) is its own."


@dataclass(frozen=True)
class _Answer:
    prompt: Prompt
    call: ModelCall
    text: str
    reason: FinishReason
    leaked_tag: bool  # a chat server sent a role tag as text


def token_count(model: Model) -> CheckResult:
    """Check that our count of a prompt is not below the server's, and equals it where it should be exact."""
    said = [("订单 SO-2026-0042 还没到，请帮我查一下。", "好的。It ships on 2026-12-28, for $19.90.")] * 2
    answer = _ask(model, said, "Thanks. Say OK.")
    if not answer.call.reported_usage:
        return CheckResult("skip", "The server reported no usage.")
    ours, theirs, name = (
        answer.prompt.tokens,
        answer.call.reported_usage.prompt_tokens,
        model.chat_format.tokenizer.name,
    )
    counts = f"We count {ours} tokens by {name}, and the server {theirs}."
    exact = answer.prompt.text is not None and name != Estimate.name
    if ours < theirs or (exact and ours != theirs):
        return CheckResult("FAIL", f'{counts} Set tokenizer to the model\'s own, as "hf:REPO_OR_FOLDER".')
    return CheckResult("ok", counts)


def reference(model: Model) -> CheckResult:
    """Check that the model can use what it was told a turn earlier."""
    told = f"My cat is called {FACT}."
    answer = _ask(model, [(told, _ask(model, [], told).text or "Noted.")], "What is my cat called?")
    if FACT.lower() not in answer.text.lower():
        said = f"Told {told!r} and then asked for the name, it said {answer.text[:120]!r}."
        return CheckResult("FAIL", f"{said} {_WRONG_FORMAT}")
    return CheckResult("ok", "It gave back in turn 2 what it was told in turn 1.")


def stopping(model: Model) -> CheckResult:
    """Check that the model stops at the end of its own reply."""
    answer = _ask(model, [("Hello!", "Hello! How can I help?")], "What is the capital of France?")
    if _USER_LINE.search(answer.text):
        return CheckResult("FAIL", f"It went on to play the user. Add the start of that line to stop. {_WRONG_FORMAT}")
    if answer.leaked_tag:
        return CheckResult("FAIL", f"It wrote a role tag as text, where it should have stopped. {_WRONG_FORMAT}")
    if answer.reason == "length":
        return CheckResult("FAIL", f"It did not stop by itself: {answer.text[:120]!r}. {_WRONG_FORMAT}")
    return CheckResult("ok", "It stopped after its own reply.")


def profiles(of_one_model: Sequence[Profile]) -> CheckResult:
    """Check that the server accepts what the profiles send: each different temperature, reply size and schema."""
    distinct = {str((it.settings.temperature, it.sizes.reply, it.settings.reply_schema)): it for it in of_one_model}
    if not distinct or not of_one_model[0].model.settings.base_url:
        return CheckResult("skip", "No profile sends its requests to a server here.")
    for profile in distinct.values():
        assembler = profile.assembler({}, datetime.now(UTC).date())
        prompt = assembler.assemble(assembler.plan(PromptInputs("a", opening=True), History()))
        cancellation = Cancellation(profile.model.settings.timeout_seconds)
        generator = ReplyGenerator(profile, assembler, TurnOverrides(), profile.schema, cancellation)
        try:
            # The first output shows that the request was accepted, so the rest is not waited for.
            generator.generate(prompt, _stop_at_first_output, profile.model.max_reply_chars)
        except Cancelled:
            continue
        except ChatError as error:
            return CheckResult("FAIL", f"A turn under the profile '{profile.name}' fails. {error.for_operator}")
    return CheckResult("ok", f"The server accepts the requests of all {len(of_one_model)}.")


def complete(model: Model, prompt: Prompt, reply_tokens: int) -> tuple[ModelCall, str, Finish]:
    """Get a whole answer at temperature 0, with as much room for reasoning as the window has."""
    room = model.context_tokens - prompt.tokens - reply_tokens
    call = ModelCall(model, prompt, Sampling(reply_tokens + min(model.reasoning.tokens, max(0, room)), 0))
    return call, *call.complete(Cancellation(model.settings.timeout_seconds))


def _stop_at_first_output(_kind: str, _text: str) -> None:
    raise Cancelled


def _ask(model: Model, said: list[tuple[str, str]], message: str) -> _Answer:
    counter, reply_tokens = model.chat_format.counter, min(MAX_REPLY_TOKENS, model.context_tokens // 4)
    prompt_format = model.chat_format.prompt_format(SYSTEM, datetime.now(UTC).date())
    turns = [HistoryTurn(n, *texts, tokens=sum(map(counter.count, texts))) for n, texts in enumerate(said, 1)]
    assembler = Assembler(prompt_format, counter, model.context_tokens - reply_tokens)
    prompt = assembler.assemble(assembler.plan(PromptInputs(message), History(1, turns)))
    call, text, finish = complete(model, prompt, reply_tokens)
    leaked_tag = call.met_stop_string and prompt.text is None and not model.settings.stop
    return _Answer(prompt, call, text, finish.reason, leaked_tag)
