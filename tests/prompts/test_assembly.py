from dataclasses import replace
from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chatsvc.domain.errors import MessageTooLong
from chatsvc.domain.sessions import Summary
from chatsvc.models.chat_format import ChatFormat
from chatsvc.models.tokenizers import Estimate
from chatsvc.prompts.assembly import Assembler
from chatsvc.prompts.inputs import History, HistoryTurn, Passage, PromptInputs
from chatsvc.prompts.window import WindowPolicy
from chatsvc.settings import ModelSettings, load_settings

DAY = date(2026, 12, 25)
SETTINGS = load_settings(environ={})
TEMPLATES = SETTINGS.templates
CHAT_FORMATS = {
    name: ChatFormat.from_settings(ModelSettings(template=name), Estimate(), SETTINGS) for name in [None, *TEMPLATES]
}
texts = st.lists(st.sampled_from(["word ", "中文", "\n", "<|user|>", "42", "😀"]), min_size=1, max_size=20).map("".join)


def assemble(name, budget, message, turns=(), summary=None, recalled=(), max_turns=0, digested=()):
    chat_format = CHAT_FORMATS[name]
    prompt_format = chat_format.prompt_format("Be brief.", DAY)
    history = [
        HistoryTurn(number, *texts, tokens=sum(Estimate().count(prompt_format.escape(text)) for text in texts))
        for number, texts in enumerate(turns, 10)
    ]
    passages = [Passage(1, "reply", 0, len(text), DAY, text) for text in recalled]
    assembler = Assembler(prompt_format, chat_format.counter, budget, WindowPolicy(max_turns, None, 1000))
    said = [Passage(number, "message", 0, len(text), DAY, text) for number, text in enumerate(digested, 2)]
    digest = replace(assembler.digests, room=300).choose([((it.number,), it) for it in said], 10) if said else None
    earlier = History(1, history, summary and Summary(9, summary), digest=digest)
    return assembler.assemble(assembler.plan(PromptInputs(message), earlier), passages)


@given(
    st.sampled_from(list(CHAT_FORMATS)),
    st.integers(1, 900),
    texts,
    st.lists(st.tuples(texts, texts), max_size=12),
    st.none() | texts,
    st.lists(texts, max_size=3),
    st.integers(0, 4),
    st.lists(texts, max_size=3),
)
def test_a_prompt_never_exceeds_its_budget_or_splits_a_turn(
    name, budget, message, turns, summary, recalled, max_turns, digested
):
    if assemble(name, 10_000, message).tokens > budget:
        with pytest.raises(MessageTooLong):
            assemble(name, budget, message, turns, summary, recalled, max_turns)
        return
    prompt = assemble(name, budget, message, turns, summary, recalled, max_turns, digested)
    recount = (
        Estimate().count(prompt.text) if name else 6 + sum(6 + Estimate().count(it.content) for it in prompt.messages)
    )
    slack = 0 if name else 10 * (len(recalled) + len(digested))  # with no template, quotations are counted by the line
    assert recount <= prompt.tokens <= min(budget, recount + slack)
    said, kept = [it for it in prompt.messages if it.role != "system"], len(prompt.inputs.window)
    assert [it.role for it in said] == ["user", "assistant"] * kept + ["user"]
    assert kept <= (max_turns or kept)
    wanted = [text for turn in turns[len(turns) - kept :] for text in turn] + [message]
    assert all(it.content.endswith(prompt.format.escape(text)) for it, text in zip(said, wanted, strict=True))


def test_when_space_is_short_recall_goes_first_then_old_turns_then_the_summary():
    def kept(budget):
        inputs = assemble(None, budget, "hi", [("q " * 10, "a " * 10)] * 2, "notes", ["old " * 20]).inputs
        return bool(inputs.passages), len(inputs.window), bool(inputs.summary)

    assert [kept(budget) for budget in (300, 170, 120, 90, 40)] == [
        (True, 2, True),
        (False, 2, True),
        (False, 1, True),
        (False, 0, True),
        (False, 0, False),
    ]


@given(st.sampled_from(sorted(TEMPLATES)), st.data())
def test_no_text_adds_a_marker_to_the_prompt(name, data):
    template = CHAT_FORMATS[name].template
    markers = [*template.tags, *template.stop]
    bits = [*markers, *(it[:2] for it in markers), *(it[2:] for it in markers), *(it.strip() for it in markers), "\n"]
    text = "".join(data.draw(st.lists(st.sampled_from(bits), min_size=1, max_size=8)))
    hostile, plain = (assemble(name, 10_000, it, [(it, it)], it, [it]).text for it in (text, "x"))
    assert [hostile.count(marker) for marker in markers] == [plain.count(marker) for marker in markers]
