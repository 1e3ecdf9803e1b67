import pytest
from hypothesis import given
from hypothesis import strategies as st

from chatsvc.models.chat_format import find_template
from chatsvc.prompts.extraction import ReplyExtractor, ReplyRules, extract_from_transcript, extract_reply
from chatsvc.settings import load_settings

TEMPLATES = load_settings(environ={}).templates
RULES = {name: ReplyRules.of(find_template(name, TEMPLATES)) for name in TEMPLATES}
RULES |= {"chat": ReplyRules(), "thinking": ReplyRules(starts_thinking=True)}
HARMONY = "<|channel|>analysis<|message|>They want hours.<|end|><|start|>assistant<|channel|>final<|message|>"


def streamed(chunks, rules):
    extractor = ReplyExtractor(rules)
    return "".join([*map(extractor.feed, chunks), extractor.finish()])


@pytest.mark.parametrize(
    ("rules", "output", "reply"),
    [
        ("tagged", "<|assistant|>\n Hello.\n<|user|>\nmore", "Hello."),
        ("tagged", "Hello.<|end|><|assistant|>again", "Hello."),
        ("tagged", "1 < 2 <e", "1 < 2 <e"),
        ("tagged", "ends in <|en", "ends in <|en"),
        ("plain", "Assistant: Hello.\nUser: thanks\nAssistant: bye", "Hello."),
        ("plain", "The User: field is required.", "The User: field is required."),
        ("plain-zh", "助手：你好。\n用户：谢谢", "你好。"),
        ("chatml", "<|im_start|>assistant\nHi<|im_end|>\n", "Hi"),
        ("llama3", "Hi<|eot_id|>x", "Hi"),
        ("inst", " Hi</s>[INST] x", "Hi"),
        ("yuan2", "return n<eod>", "return n"),
        ("yuan2", "1 < 2 <e", "1 < 2 <e"),
        ("chat", "a\n\n  b<|im_end|>", "a\n\n  b"),
        ("chat", "\n<think>x <|user|></think>\n\n42", "42"),
        ("chat", "Write <think> tags so.", "Write <think> tags so."),
        ("chat", "<think>never finished", ""),
        ("thinking", "x</think>42", "42"),
        ("thinking", "x[/THINK]42", "42"),
        ("thinking", "We open at nine.<|im_end|>", "We open at nine."),
        ("thinking", "<think>never finished", ""),
        ("chat", f"{HARMONY}We open at nine.<|return|>", "We open at nine."),
        ("chat", "<|channel|>final<|message|>Hi", "Hi"),
        ("chat", "<|channel|>final <|constrain|>json<|message|>{}", "{}"),
        ("chat", HARMONY.replace("analysis", "commentary") + "Nine.", "Nine."),
        ("thinking", "Close it with `</think>` and go on.", None),
        ("chat", "<think>secret `</think>` more secret", ""),
        ("chat", "[THINK]Seven times six.[/THINK]Forty-two.", "Forty-two."),
        ("chatml", "<thought>a</thought><thinking>b</thinking>\n42", "42"),
        ("chat", "◁think▷a◁/think▷42", "42"),
        ("chat", "<|START_THINKING|>a<|END_THINKING|><|START_RESPONSE|>42<|END_RESPONSE|>", "42"),
        ("chat", "[1] is the source.", "[1] is the source."),
        ("chat", "<think>They ask what `</think>` does.</think>It ends the block.", "It ends the block."),
        ("chat", "<think>```\n</think>\n```\nSo.</think>42", "42"),
        ("chat", "<think>A stray ` here.</think>\nUse `x`.", "Use `x`."),
        ("chat", "<think>A stray ` here.</think>Use `x`.", "Use `x`."),
        ("chat", "Each turn is closed by `<|im_end|>`, and a newline follows.", None),
        ("chat", "So:\n```\n<|im_start|>user\nHi<|im_end|>\n```\nand ``<|end|>``.", None),
        ("chat", "Use `<|end|>`.<|im_end|>`x`", "Use `<|end|>`."),
        ("chat", "```py\nx = 1<|im_end|>\n", "```py\nx = 1"),
        ("chat", "A stray `.<|im_end|>\n`x`", "A stray `."),
        ("chat", "\n \n    return x\n", "    return x"),
        ("chat", "<think>a</think>\n\n\treturn x", "\treturn x"),
    ],
)
def test_the_reply_is_bare_wherever_the_output_is_cut(rules, output, reply):
    reply = output if reply is None else reply
    assert extract_reply(output, RULES[rules]) == streamed(output, RULES[rules]) == reply
    for cut in range(len(output)):
        assert streamed([output[:cut], output[cut:]], RULES[rules]) == reply


@given(st.sampled_from(sorted(RULES)), st.data())
def test_a_reply_is_the_same_however_its_chunks_are_cut(name, data):
    rules = RULES[name]
    tags = [*rules.stop, *rules.openers, "<think>", "</think>"]
    bits = [
        *tags,
        *(tag[:3] for tag in tags),
        *(tag[3:] for tag in tags),
        " ",
        "\n",
        "a",
        "`",
        "```",
        "中",
        "\ud83d",
        "\ude00",
        "\x00",
    ]
    output = "".join(data.draw(st.lists(st.sampled_from(bits), max_size=12)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(output)))))
    reply = streamed([output[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)], rules)
    assert reply == extract_reply(output, rules) == reply.rstrip().lstrip("\n")
    assert "`" in reply or not any(stop in reply for stop in rules.stop)


@pytest.mark.parametrize(
    ("rules", "transcript", "reply"),
    [
        ("tagged", "<|user|>\nQ1\n<|assistant|>\nA1\n<|user|>\nQ2\n<|assistant|>\nA2\n<|end|>", "A2"),
        ("tagged", "  no tag \n", "no tag"),
        ("tagged", "<|user|>\nQ\n<|assistant|>\n", ""),
        ("plain", "User: Q\nAssistant: The Assistant: field.\nUser: ok", "The Assistant: field."),
        ("inst", "<s>[INST] Q1 [/INST] A1</s>[INST] Q2 [/INST] A2</s>", "A2"),
        ("yuan2", "Q1<n>A1<n>Q2<sep>A2<eod>", "A2"),
    ],
)
def test_in_a_transcript_the_reply_follows_the_last_assistant_tag(rules, transcript, reply):
    assert extract_from_transcript(transcript, RULES[rules]) == reply
