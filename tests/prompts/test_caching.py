"""Between two trims, each prompt begins as the one before did, and the server is told where."""

import pytest
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import ResponseInputItemParam
from pydantic import TypeAdapter

from tests.support import messages_model, responses_model
from tests.support.api import ok
from tests.support.caches import MarkedCache, blocks_of
from tests.support.model import calls, data, refuses, says, writes

PAGE = "answer " * 500
DATED = {"system": "Today is {{ date }}.", "saved_memories": True}
MARKING = {
    "OpenAI chat": ({"name": "gpt-5.6"}, says),
    "OpenAI responses": ({"name": "gpt-5.6", "api": "responses"}, responses_model.says),
    "Claude through a gateway": ({"name": "anthropic/claude-sonnet-5"}, says),
    "Anthropic": ({"api": "anthropic"}, messages_model.says),
}


def words(text):
    return len(text.split())


@pytest.mark.parametrize("is_cold", [False, True])
def test_a_new_date_and_a_new_memory_go_after_the_cached_start_until_the_next_trim(lite, model, is_cold):
    lite.clock.set("2026-03-01T23:50:00Z")
    chat = lite.start(profile=DATED | {"max_turns": 4, "summary": False}).session()
    ok(chat.api.post("memories", text="Likes tea."))
    chat.say("one")
    first = model.last["messages"]
    lite.clock.advance(minutes=20)
    ok(chat.api.post("memories", text="Has a dog."))
    for number in range(2, 6):
        if is_cold:
            lite.flush_redis()
        chat.say("more")
        sent = model.last["messages"]
        assert (sent[:2], chat.prompt(number)["messages"]) == (first, sent)
        assert all(it in sent[-1]["content"] for it in ("2026-03-02", "Has a dog."))
    chat.say("more")
    assert all(it in model.last["messages"][0]["content"] for it in ("2026-03-02", "Likes tea.", "Has a dog."))
    assert model.said[-1] == "more"


def test_a_deleted_memory_and_an_old_date_are_not_kept_for_the_caches_sake(lite, model):
    lite.clock.set("2026-03-01T12:00:00Z")
    chat = lite.start(profile=DATED).session()
    memory = ok(chat.api.post("memories", text="Likes tea."))
    chat.say("one")
    chat.api.delete(f"memories/{memory['id']}")
    chat.say("two")
    assert "tea" not in str(model.last)
    lite.clock.advance(days=8)
    chat.say("three")
    assert (model.last["messages"][0]["content"], model.said[-1]) == ("Today is 2026-03-09.", "three")


@pytest.mark.parametrize("server", MARKING)
def test_marks_let_each_prompt_read_the_last_and_never_write_recalled_text(lite, model, server):
    wired, answer = MARKING[server]
    model.default = answer(PAGE)
    chat = lite.start(model=wired | {"context_tokens": 2**17}, profile={"summary": False, "max_turns": 20}).session()
    chat.add(("My locker's code is 4711.", "Noted."), *[("question", PAGE)] * 20)
    asked = [
        "Go on.",
        "What is my locker's code?",
        "Which code had my locker?",
        "Go on.",
        "Go on.",
        "My locker's code?",
    ]
    numbers = [chat.say(message)["number"] for message in asked]
    assert [bool(chat.prompt(it)["recalled"]) for it in numbers] == ["?" in it for it in asked]
    cache = MarkedCache()
    charges = [cache.charge(blocks_of(request, words)) for request in model.requests]
    for before, charge, message in zip(charges, charges[1:], asked[1:], strict=False):
        assert charge.read == before.read + before.written > before.prompt - 700
        assert (charge.read + charge.written < charge.prompt) == ("?" in message)
    if "OpenAI" in server:
        kind = ResponseInputItemParam if "responses" in server else ChatCompletionMessageParam
        for item in model.last.get("input") or model.last["messages"]:
            TypeAdapter(kind).validate_python(item)
            assert item["role"] != "assistant" or isinstance(item["content"], str)


def test_the_steps_of_a_turn_read_each_others_prompts(lite, model, shop):
    model.script(*[calls(("look_up", {"order": order})) for order in "AB"])
    chat = lite.start(model={"name": "gpt-5.6"}).session().add(*[("question", PAGE)] * 4)
    chat.say("Look.")
    chat.say("Thanks.")
    cache = MarkedCache()
    charges = [cache.charge(blocks_of(request, words)) for request in model.requests]
    assert [it.read for it in charges[1:]] == [it.prompt for it in charges[:-1]]


def test_the_cache_key_is_the_conversations_and_names_nobody(lite, model):
    api = lite.start(model={"name": "gpt-4o"})
    one, other = api.session(), api.session()
    for chat in (one, one, other):
        chat.say("hi")
    first, second, third = (request["prompt_cache_key"] for request in model.requests)
    assert (first == second != third, "alice" in first, "prompt_cache_breakpoint" in str(model.last)) == (
        True,
        False,
        False,
    )


@pytest.mark.parametrize("name", ["scripted", "gemini-2.5-flash", "deepseek-chat"])
def test_a_server_that_caches_by_itself_is_sent_no_hints(lite, model, name):
    lite.start(model={"name": name}).session().say("hi")
    assert "cache" not in str(model.last)


@pytest.mark.parametrize(("wording", "requests"), [("Unknown parameter: prompt_cache_breakpoint", 3), ("Bad.", 4)])
def test_a_server_that_refuses_the_hints_gets_the_whole_history_without_them(lite, model, wording, requests):
    refusing = refuses(400, {"error": {"message": wording}})
    model.default = lambda wire: (refusing if "breakpoint" in str(wire.body) else says("ok"))(wire)
    chat = lite.start(model={"name": "gpt-5.6"}).session().add(("question", "answer"))
    assert ([chat.say(text)["omitted"]["turns"] for text in "ab"], len(model.requests)) == ([0, 0], requests)


USAGES = {
    "reasoning inside": (
        {"completion_tokens": 1000, "completion_tokens_details": {"reasoning_tokens": 900}},
        1000,
        0,
        0,
    ),
    "reasoning only in the total": ({"completion_tokens": 100}, 1000, 0, 0),
    "reasoning apart": ({"completion_tokens": 100, "completion_tokens_details": {"reasoning_tokens": 900}}, 1000, 0, 0),
    "cached at the top": ({"completion_tokens": 1000, "cached_tokens": 900}, 1000, 900, 0),
    "written": ({"completion_tokens": 1000, "prompt_tokens_details": {"cache_write_tokens": 800}}, 1000, 0, 800),
}


@pytest.mark.parametrize("shape", USAGES)
@pytest.mark.parametrize("in_choice", [False, True])
def test_usage_is_read_in_every_shape_and_priced(lite, model, shape, in_choice):
    counts, reply, cached, written = USAGES[shape]
    usage = {"prompt_tokens": 1000, "total_tokens": 2000} | counts
    choice = {"delta": {"content": "Hi."}, "finish_reason": "stop"}
    model.script(
        writes(data({"choices": [choice | {"usage": usage}]} if in_choice else {"choices": [choice], "usage": usage}))
    )
    api = lite.start(model={"price": {"prompt": 2, "cached": 0.1, "cache_write": 2.5, "reply": 10}})
    response = ok(api.post("/v1/responses", input="Hi."))
    assert response["usage"]["input_tokens_details"] == {"cached_tokens": cached, "cache_write_tokens": written}
    total = ok(api.admin.get("admin/usage"))["total"]
    assert (total["reply_tokens"], total["cache_write_tokens"]) == (reply, written)
    assert total["cost"] == pytest.approx(
        (2 * (1000 - cached - written) + 0.1 * cached + 2.5 * written + 10 * reply) / 1e6
    )


@pytest.mark.parametrize("is_refused", [False, True])
def test_a_summary_is_not_written_to_a_cache_that_charges_for_it(lite, model, is_refused):
    def answer(wire):
        is_explicit = wire.asks_for_summary and wire.body.get("prompt_cache_options")
        return (refuses(400) if is_refused and is_explicit else says("Notes."))(wire)

    model.summaries_apart, model.default = False, answer
    chat = lite.start(model={"cache": "breakpoints"}, profile={"max_turns": 2}).session().add(*[("Hi.", "Hello.")] * 4)
    chat.say("Go on.")
    lite.settle()
    first = model.requests[1]
    assert (first["prompt_cache_options"], "prompt_cache_breakpoint" in str(first)) == ({"mode": "explicit"}, False)
    assert chat.preview("Hi.")["summary"] == "Notes."
