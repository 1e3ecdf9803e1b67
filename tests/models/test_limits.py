"""Finding a model's window, its largest reply and its price."""

import time
from types import SimpleNamespace

import pytest

from chatsvc.domain.errors import SetupError
from tests.support.api import ok, refusal
from tests.support.link import Link
from tests.support.model import calls, refuses, says

CONTRACT = "The tenant shall keep the premises in good repair. " * 1200


def listing(**fields):
    return {"/v1/models": {"data": [{"id": "other", "max_model_len": 512}, {"id": "scripted", **fields}]}}


def loaded(tokens):
    return {"models": [{"name": "scripted:latest", "context_length": tokens}]}


SERVERS = {
    "vLLM": listing(max_model_len=131_072),
    "llama.cpp": {"/v1/models": {"data": [{"id": "a.gguf", "meta": {"n_ctx": 131_072, "n_ctx_train": 2**20}}]}},
    "older llama.cpp": listing(meta={"n_ctx_train": 2**20})
    | {"/props": {"default_generation_settings": {"n_ctx": 131_072}}},
    "Ollama": {"/api/ps": loaded(131_072), "/api/show": {"model_info": {"llama.context_length": 2**20}}},
    "LM Studio": {
        "/api/v1/models": {"models": [{"key": "scripted", "loaded_instances": [{"config": {"context_length": 2**17}}]}]}
    },
    "OpenRouter": listing(context_length=2**20, top_provider={"context_length": 131_072}),
    "Groq": listing(context_window=131_072),
}


def cost(api):
    return ok(api.admin.get("admin/usage"))["total"]["cost"]


@pytest.mark.parametrize("server", SERVERS)
def test_the_window_is_the_servers(lite, model, server):
    model.documents |= SERVERS[server]
    chat = lite.start().session()
    chat.say(CONTRACT)
    assert (chat.prompt(1)["budget"], model.last["max_tokens"]) == (131_072 - 16_384, 16_384)


def test_a_setting_wins(lite, model):
    model.tell_window(131_072)
    assert lite.start(model={"context_tokens": 8192}).session().preview("hi")["budget"] == 8192 - 1024
    assert lite.start(profile={"reply_tokens": 500}).session().preview("hi")["budget"] == 131_072 - 500


@pytest.mark.parametrize("told", [{}, {"max_model_len": "many"}, {"context_length": -1}, {"context_length": None}])
def test_a_window_that_is_not_told_is_assumed_and_the_error_names_the_setting(lite, model, told):
    model.documents |= listing(**told)
    status, _, message = refusal(lite.start().session().send(CONTRACT))
    assert (status, "4096 is assumed. Set models.default.context_tokens" in message) == (413, True)


def test_a_server_that_is_down_at_first_is_asked_again(lite, model):
    model.tell_window(131_072)
    with Link(model.server_port) as link:
        link.cut()
        chat = lite.start(model={"base_url": f"{link.url}/v1"}, profile={"reply_tokens": 5000}).session()
        assert not chat.send("hi").is_success
        link.mend()
        assert chat.send(CONTRACT).is_success


def test_ollama_is_made_to_load_its_model_since_only_then_does_it_know(lite, model):
    model.documents["/api/ps"] = {"models": []}
    model.documents["/api/generate"] = lambda body: model.documents.update({"/api/ps": loaded(32_768)}) or body
    assert lite.start().session().preview("hi")["budget"] == 32_768 - 4096


def test_a_window_that_shows_only_after_the_first_reply_is_taken_then(lite, model):
    model.documents["/api/ps"] = {"models": []}
    model.script(lambda wire: (model.documents.update({"/api/ps": loaded(32_768)}), says("Hi.")(wire)))
    chat = lite.start().session()
    chat.say("hi")
    assert chat.preview("hi")["budget"] == 32_768 - 4096


def test_reply_tokens_that_leave_no_room_in_the_real_window_stop_start_up(lite, model):
    model.tell_window(8192)
    with pytest.raises(SetupError, match="leaves no room"):
        lite.start(profile={"reply_tokens": 9000})


@pytest.mark.parametrize("name", ["gpt-4o-mini", "openai/gpt-4o-mini"])
def test_a_hosted_model_behind_a_gateway_has_the_tables_window_and_price(lite, model, name):
    usage = {"prompt_tokens": 1000, "completion_tokens": 100, "prompt_tokens_details": {"cached_tokens": 400}}
    model.default = says("Hi.", usage=usage)
    chat = lite.start(model={"name": name}).session()
    assert chat.prompt(chat.say("hi")["number"])["budget"] == 128_000 - 16_000
    assert cost(chat.api) == pytest.approx((600 * 0.15 + 400 * 0.075 + 100 * 0.6) / 1e6)


def test_a_providers_address_decides_for_a_model_that_anyone_can_run(lite, model):
    """The scripted model stands in as the proxy, so nothing leaves this machine."""
    wired = {"base_url": "http://api.deepseek.com/v1", "proxy": model.url.removesuffix("/v1"), "name": "deepseek-chat"}
    chat = lite.start(model=wired).session()
    assert (chat.prompt(chat.say("hi")["number"])["budget"] > 50_000, cost(chat.api) > 0) == (True, True)


@pytest.mark.parametrize("name", ["llama3.2", "deepseek-chat", "gpt-oss-20b", "mistral-small"])
def test_a_local_model_never_gets_a_hosted_copys_figures(lite, name):
    chat = lite.start(model={"name": name}).session()
    assert (chat.prompt(chat.say("hi")["number"])["budget"], cost(chat.api)) == (3072, 0)


def test_nor_does_one_that_has_been_given_a_hosted_models_name(lite, model):
    model.documents["/props"] = {"default_generation_settings": {"n_ctx": 8192}}
    chat = lite.start(model={"name": "gpt-4o"}).session()
    assert (chat.prompt(chat.say("hi")["number"])["budget"], cost(chat.api)) == (7168, 0)


def test_the_largest_reply_is_the_servers(lite, model):
    model.documents |= listing(context_length=131_072, top_provider={"max_completion_tokens": 4000})
    lite.start().session().say("hi")
    assert model.last["max_tokens"] == 4000


@pytest.mark.parametrize(
    "wording",
    [
        "max_tokens is too large: 16384. This model supports at most 8192 completion tokens.",
        "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]",
        "max_tokens: 16384 > 8192, which is the maximum allowed number of output tokens for this model",
        "`max_tokens` must be less than or equal to `8192`",
    ],
)
def test_a_limit_on_replies_is_learned_from_a_refusal(lite, model, wording):
    model.tell_window(131_072)
    model.script(refuses(400, {"error": {"message": wording}}))
    chat = lite.start().session().add(("question", "answer"))
    assert [chat.say(text)["omitted"]["turns"] for text in "ab"] == [0, 0]
    assert [request["max_tokens"] for request in model.requests] == [16_384, 8192, 8192]


def test_a_smaller_window_is_learned_from_a_refusal(lite, model):
    overflow = refuses(400, {"error": {"type": "exceed_context_size_error", "n_ctx": 8192}})
    model.default = lambda wire: (overflow if len(str(wire.body)) > 40_000 else says("ok"))(wire)
    chat = lite.start(model={"context_tokens": 131_072}).session().add(*[("question", "answer " * 100)] * 100)
    turn = chat.say("one")
    assert (50 < turn["omitted"]["turns"] < 95, "did not take" in turn["notice"]) == (True, True)
    assert (chat.say("two")["notice"], len(model.requests), chat.prompt(102)["budget"]) == (None, 3, 7168)


@pytest.mark.parametrize("tells", [True, False])
def test_a_prompt_that_ollama_cuts_is_reported_and_the_next_one_fits(lite, model, shop, tells):
    model.documents |= {"/api/ps": loaded(4096)} if tells else {}
    chat = lite.start(model={"context_tokens": 131_072}).session().add(*[("question", "answer " * 100)] * 100)
    model.script(calls(("look_up", {"order": "A"}), usage={"prompt_tokens": 4000, "completion_tokens": 9}))
    turn = chat.say("one")
    assert (turn["omitted"]["turns"] > 50, "did not take" in turn["notice"]) == (True, True)
    assert chat.preview("two")["tokens"] <= 3072


def test_a_gateway_that_counts_only_what_was_not_cached_does_not_shrink_the_window(lite, model):
    chat = lite.start(model={"context_tokens": 131_072}).session()
    for message, counted in [(CONTRACT, chat.preview(CONTRACT)["tokens"]), ("And then?", 1500)]:
        model.script(says("ok", usage={"prompt_tokens": counted}))
        assert chat.say(message)["notice"] is None
    assert chat.preview("next")["window"] == [1, 2]


@pytest.mark.long
def test_start_up_and_the_doctor_say_where_each_figure_is_from(lite, model):
    model.tell_window(131_072)
    models = {name: {"base_url": model.url, "name": name, "tokenizer": "estimate"} for name in ("gpt-4o", "other")}
    model.documents["/v1/models"]["data"].append({"id": "other"})
    profiles = {"email": {"model": "gpt-4o"}, "tasks": {"model": "other"}}
    settings = {"model": {"price": {"prompt": 2}}, "models": models, "profiles": profiles}
    banner, report = lite.serve(**settings).banner, lite.run("doctor", **settings).output
    for said in [
        "131072 tokens, from the server",
        "128000 tokens, from the table of hosted models",
        "4096 tokens, from the default",
        "prompt 2, reply 0 for a million tokens, from the settings",
        "in US dollars, from the table of hosted models",
    ]:
        assert (said in banner, said in report) == (True, True), said
    assert "Set models.other.context_tokens" in banner


PAGE = ("question", "answer " * 500)


def test_a_server_is_asked_again_if_a_proxy_answered_for_it_at_first(lite, model):
    model.documents.clear()
    model.script(refuses(404))
    chat = lite.start().session()
    chat.send("hi")
    model.tell_window(131_072)
    chat.say("hi")
    assert chat.preview("hi")["budget"] > 100_000


@pytest.mark.parametrize(("later", "budget"), [(4096, 3072), (32_768, 28_672)])
def test_a_window_that_a_refusal_has_shown_lasts_only_while_it_is_true(lite, model, monkeypatch, later, budget):
    model.tell_window(4096)
    chat = lite.start(model={"context_tokens": 32_768}).session().add(*[PAGE] * 10)
    model.script(refuses(400, {"error": {"type": "exceed_context_size_error", "message": "too big", "n_ctx": 4096}}))
    chat.say("hi")
    lite.settle()
    model.tell_window(later)
    monkeypatch.setattr("chatsvc.models.limits.time", SimpleNamespace(monotonic=lambda: time.monotonic() + 3600))
    assert chat.preview("hi")["budget"] == budget


def test_a_server_that_counts_only_what_it_has_not_cached_has_cut_nothing(lite, model):
    chat = lite.start(model={"context_tokens": 131_072}).session()
    model.default = says("answer " * 1500, usage={"prompt_tokens": 1510, "completion_tokens": 1500})
    turns = [chat.say("question") for _ in range(8)]
    assert [(it["omitted"]["turns"], it["notice"]) for it in turns] == [(0, None)] * 8


def test_a_cut_is_noticed_if_tools_are_much_of_the_prompt(lite, model):
    model.documents["/api/ps"] = loaded(4096)
    chat = lite.start(model={"context_tokens": 32_768}).session().add(*[PAGE] * 4)
    tools = [{"name": f"t{number}", "description": "does a thing " * 30, "parameters": {}} for number in range(20)]
    model.default = says("ok", usage={"prompt_tokens": 4000, "completion_tokens": 1})
    assert "did not take the whole prompt" in chat.say("Hi.", tools=tools)["notice"]


def test_a_refusal_that_does_not_come_again_costs_no_history(lite, model):
    model.tell_window(32_768)
    chat = lite.start().session().add(*[PAGE] * 12)
    model.script(refuses(400, {"error": {"message": "Provider returned error"}}))
    assert chat.say("two")["omitted"]["turns"] == 0


def test_a_price_for_long_prompts_goes_by_each_request_and_not_by_their_sum(lite, model):
    usage = {"prompt_tokens": 110_000, "completion_tokens": 1}
    model.script(says("a", finish="length", usage=usage), says(" b", usage=usage))
    api = lite.start(model={"name": "claude-sonnet-4-5"}, profile={"continuations": 1})
    api.session().say("hi")
    assert ok(api.admin.get("admin/usage"))["total"]["cost"] == pytest.approx(0.66, abs=0.001)
