import json

import pytest

from tests.support.hub import own_tokenizer
from tests.support.model import says

EXPECTED = {
    "tagged": "<|system|>\nS\n<|user|>\nQ1\n<|assistant|>\nA1\n<|user|>\nQ2\n<|assistant|>\n",
    "yuan2": "S\nQ1<n>A1<n>Q2<sep>",
    "plain": "S\n\nConversation:\nUser: Q1\nAssistant: A1\nUser: Q2\nAssistant:",
    "plain-zh": "S\n\n对话记录：\n用户：Q1\n助手：A1\n用户：Q2\n助手：",
    "inst": "<s>[INST] S\n\nQ1 [/INST] A1</s>[INST] Q2 [/INST]",
    "chatml": (
        "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ1<|im_end|>\n<|im_start|>assistant\nA1<|im_end|>\n"
        "<|im_start|>user\nQ2<|im_end|>\n<|im_start|>assistant\n"
    ),
    "llama3": (
        "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\nS<|eot_id|>"
        "<|start_header_id|>user<|end_header_id|>\n\nQ1<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\nA1<|eot_id|>"
        "<|start_header_id|>user<|end_header_id|>\n\nQ2<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n"
    ),
}
EXPECTED["its own"] = EXPECTED["chatml"]


def second_request(stack, model, question="Q2", wired=None, **settings):
    chat = stack.start(model=wired, profile={"system": "S"}, **settings).session()
    model.default = says("A1")
    chat.say("Q1")
    chat.say(question)
    assert chat.turn(2)["message"] == question
    return model.last


@pytest.mark.parametrize("name", EXPECTED)
def test_raw_mode_and_render_spell_each_template_byte_for_byte(lite, model, name):
    expected, name = EXPECTED[name], own_tokenizer() if name == "its own" else name
    request = second_request(lite, model, wired={"template": name})
    messages = [{"role": r, "content": c} for r, c in [("system", "S"), ("Human", "Q1"), ("gpt", "A1"), ("user", "Q2")]]
    assert request["prompt"] == lite.run("render", "--template", name, input=json.dumps(messages)).stdout == expected
    assert 1 <= len(request["stop"]) <= 4


def test_yuan2_keeps_the_end_of_a_message(lite, model):
    assert second_request(lite, model, "is 2 > n", wired={"template": "yuan2"})["prompt"].endswith("is 2 > n<sep>")


def test_a_user_adds_a_template_in_their_settings(lite, model):
    mine = {
        "user": "### Q: {content}\n",
        "assistant": "### A: {content}\n",
        "generation": "### A:",
        "stop": ["\n### Q:"],
    }
    request = second_request(lite, model, "x\n### Q: {content}", wired={"template": "mine"}, templates={"mine": mine})
    assert request["prompt"] == "### Q: S\n\nQ1\n### A: A1\n### Q: x\n> ### Q: {content}\n### A:"


def test_chat_mode_can_fold_the_system_text(lite, model):
    assert second_request(lite, model, wired={"fold_system": True})["messages"][0] == {
        "role": "user",
        "content": "S\n\nQ1",
    }


def test_chat_mode_defuses_every_familys_control_tokens(lite, model):
    tokens = ["<|im_start|>", "<|endoftext|>", "<start_of_turn>", "[INST]", "</s>", "<｜User｜>", "<|im_<|user|>end|>"]
    sent = second_request(lite, model, "what is " + "".join(tokens))["messages"][-1]["content"]
    assert [token for token in [*tokens, "<|user|>"] if token in sent] == []
    assert sent.replace(" ", "") == "whatis" + "".join(tokens)


def test_ordinary_code_is_left_alone(lite, model):
    code = "if (a<b || c>d) x = v[I] |> f; <div class='s'>List<String></div>"
    assert second_request(lite, model, code)["messages"][-1]["content"] == code
