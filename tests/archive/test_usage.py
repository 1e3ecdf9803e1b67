"""The ledger of tokens and cost."""

import json

import pytest

from tests.support.api import Api, ok, refusal
from tests.support.model import Held, calls, says
from tests.support.servers import eventually

PRICE = {"prompt": 2, "cached": 1, "reply": 10}
USAGE = {
    "prompt_tokens": 1000,
    "completion_tokens": 100,
    "prompt_tokens_details": {"cached_tokens": 400},
    "completion_tokens_details": {"reasoning_tokens": 30},
}
COST = (600 * 2 + 400 * 1 + 100 * 10) / 1e6


@pytest.fixture(autouse=True)
def known_usage(model):
    model.default = says("Hi.", usage=USAGE)


def usage(api, by, field="prompt_tokens", **filters):
    return {it["key"]: it[field] for it in ok(api.admin.get("admin/usage", by=by, **filters))["items"]}


def test_usage_is_priced_when_it_happens_and_summed_by_local_day(stack):
    stack.clock.set("2026-03-01T15:59:00Z")
    api = stack.start(model={"price": PRICE}, timezone="Asia/Shanghai")
    api.session().say("Hello")
    stack.clock.advance(minutes=2)
    stack.start(model={"price": {"prompt": 1}}).session(profile="creative").say("Hello")
    stack.start().signed_in("bob").session().say("Hello")
    assert usage(api, "day", "cost") == {"2026-03-01": COST, "2026-03-02": 0.001}
    assert (usage(api, "user"), usage(api, "profile", since="2026-03-02")) == (
        {"alice": 2000, "bob": 1000},
        {"creative": 1000, "default": 1000},
    )
    assert usage(api, "model", user="alice", until="2026-03-02") == {"scripted": 1000}
    total = {"prompt_tokens": 3000, "reply_tokens": 300, "cached_tokens": 1200, "reasoning_tokens": 90}
    total |= {"key": None, "cache_write_tokens": 0, "unpriced_tokens": 1100, "cost": pytest.approx(COST + 0.001)}
    assert ok(api.admin.get("admin/usage"))["total"] == total
    assert json.loads(stack.run("archive", "usage", "--by", "model", "--json").stdout)["total"] == total
    assert refusal(api.admin.get("admin/usage", usr="alice"))[0] == 422


def test_deleting_a_chat_leaves_its_usage_and_erasing_a_user_leaves_it_without_a_name(stack, model):
    api = stack.start(model={"price": PRICE})
    for name in ("alice", "bob", "carol"):
        chat = api.signed_in(name).session()
        chat.say("Hello")
        chat.api.delete(chat.path)
    assert usage(api, "user") == {"alice": 1000, "bob": 1000, "carol": 1000}
    ok(api.admin.delete("admin/users/alice"))
    api.signed_in("bob").delete("me")
    assert usage(api, "user", "cost") == {None: pytest.approx(2 * COST), "carol": COST}
    assert "alice" not in str(stack.sql("SELECT * FROM ledger"))


@pytest.mark.parametrize(("path", "name"), [("admin/users/alice", None), ("admin/{}", "alice")])
def test_a_reply_that_is_erased_as_it_runs_is_counted_and_brings_no_erased_name_back(stack, model, path, name):
    chat = stack.start().session()
    chat.say("Hello")
    model.script(Held())
    with chat.stream("Again") as events:
        next(event for event in events if event.name == "delta")
        ok(chat.api.admin.delete(path.format(chat.path)))
        list(events)
    found = usage(chat.api, "user")
    assert (list(found), found[name] > 1000) == ([name], True)


def test_summaries_titles_embeddings_and_unstored_turns_are_counted(stack, model):
    def embed(body):
        return {"data": [{"embedding": [1, len(it)]} for it in body["input"]], "usage": {"prompt_tokens": 7}}

    model.documents["/v1/embeddings"] = embed
    vectors = {"base_url": model.url, "name": "vectors", "price": {"prompt": 1e6}}
    profile = {"title_model": "default", "embedding_model": "vectors", "max_turns": 1}
    chat = stack.start(models={"vectors": vectors}, profile=profile).session()
    for message in ("My kettle is red", "My cup is blue", "What colour is my kettle?"):
        chat.say(message)
        stack.settle()
    ok(chat.api.post("/v1/responses", input="Hi", store=False))
    eventually(lambda: len(usage(chat.api, "purpose")) == 4)
    found = usage(chat.api, "purpose")
    assert (found["turn"], found["title"], found["summary"] > 0, found["embedding"] >= 14) == (4000, 1000, True, True)
    assert usage(chat.api, "model", "cost")["vectors"] == found["embedding"]


def test_a_guests_usage_goes_with_their_sessions(lite):
    api = lite.start(guests={"enabled": True})
    guest = ok(api.http.post("/api/v1/guests"))["token"]
    for client in (api, Api(api.http, guest)):
        client.session().say("Hello")
    ok(api.post("guests/claim", guest_token=guest))
    assert usage(api, "user") == {"alice": 2000}


def test_each_step_is_counted_once_as_soon_as_it_is_committed(stack, shop, model):
    model.script(calls(("refund", {"order": "A"}), ("look_up", {"order": "A"}), usage=USAGE))
    hold, chat = shop.hold("refund"), stack.start().session()
    with chat.stream("Refund") as events:
        hold.reached.wait()
        assert usage(chat.api, "user") == {"alice": 1000}
        hold.release()
        list(events)
    assert usage(chat.api, "user") == {"alice": 2000}


def test_an_unstored_reply_brings_no_erased_name_back(stack, model):
    held, api = model.script(Held()), stack.start()
    with api.events("POST", "/v1/responses", {"input": "Hi", "store": False, "stream": True}) as events:
        held.reached.wait()
        api.delete("me")
        held.release()
        list(events)
    assert list(usage(api, "user")) == [None]
