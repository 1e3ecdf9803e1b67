import json

import pytest

from tests.support.model import refuses, says

MESSAGES = [{"role": "human", "content": "你好"}, {"from": "Bot", "value": "Hi"}, {"role": "USER", "content": "Q"}]
PROMPT = "<|user|>\n你好\n<|assistant|>\nHi\n<|user|>\nQ\n<|assistant|>\n"
LINES = "\n".join(json.dumps(message, ensure_ascii=False) for message in MESSAGES)


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(MESSAGES).encode(),
        json.dumps({"messages": MESSAGES}, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
        LINES.encode(),
        f"\n{LINES}\n\n".replace("\n", "\r\n").encode("utf-8-sig"),
    ],
)
def test_render_reads_json_and_jsonl_as_people_save_them(lite, model, content):
    result = lite.run("render", input=content)
    assert (result.stdout, result.stderr) == (PROMPT, "\n37 tokens (estimate)\n")
    assert (model.requests, lite.base["data_dir"].exists()) == ([], False)


def test_render_with_no_messages_and_in_reverse(lite):
    assert lite.run("render", input="[]").stdout == "<|assistant|>\n"
    assert lite.run("render", "--extract", input=f"{PROMPT}A\nB<|end|>".replace("\n", "\r\n")).stdout == "A\nB\n"


@pytest.mark.parametrize(
    ("arguments", "content", "cause"),
    [
        (["render"], '[{"role": "wizard", "content": "x"}]', "message 1: unknown role 'wizard'"),
        (["render"], f"{LINES}\n{{oops", "line 4: it is not valid JSON"),
        (["render"], "\r\n", "is empty"),
        (["render"], "7", "list of messages"),
        (["render"], LINES.encode("utf-16"), "UTF-8"),
        (["render", "--template", "chatlm"], "[]", "'chatlm'; there are"),
        (["render", "nothing.json"], "", "nothing.json"),
        (["--config", "nothing.toml", "migrate"], "", "nothing.toml"),
        (["token", "a", "--scope", "root"], "", "'root' is not one of"),
        (["token", ""], "", "1 to 255"),
        (["serve", "--workers", "2"], "", "redis_url"),
        (["serve", "--port", "0"], "", "port"),
        (["compare", "hi", "--profile", "poet"], "", "no profile called 'poet'"),
        (["chat", "--session", "me_20260101_001"], "", "no such session"),
        (["archive", "sessions", "--since", "yesterday"], "", "since: should be a date"),
        (["archive", "erase"], "", "--session or --user"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(lite, arguments, content, cause):
    result = lite.run(*arguments, input=content)
    [line] = result.stderr.splitlines()
    assert result.exit_code
    assert cause in line


def test_chat_holds_a_conversation_that_a_later_run_carries_on(lite, model):
    model.script(says("Hello \x1b[2J"), refuses(500))
    first = lite.run("chat", input="one\n\nlost\ntwo\n")
    assert (first.stdout, first.exit_code) == ("Hello \ufffd[2J\n\nre: two\n", 1)
    assert lite.run("chat", "--session", first.stderr.split()[-1], input="three\n").exit_code == 0
    assert model.said[::2] == ["one", "lost\n\ntwo", "three"]


def test_compare_sets_temperatures_side_by_side(lite, model, monkeypatch):
    monkeypatch.setenv("COLUMNS", "43")
    model.script(says("中文" * 7), says("hot and wild and long words", finish="length"))
    assert lite.run("compare", "hi", "-t", "0", "-t", "1.5").stdout.splitlines()[2:] == [
        "中文中文中文中文中文 │ hot and wild and",
        "中文中文             │ long words [cut off]",
    ]
    assert [request["temperature"] for request in model.requests] == [0, 1.5]
