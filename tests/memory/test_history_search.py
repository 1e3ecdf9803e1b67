"""The built-in tool `search_history`."""

import json

import pytest

from tests.support.api import of_type, ok, states
from tests.support.model import calls
from tests.support.small_talk import FILLER

TOLD = "The spare key is under the blue flowerpot."
PROFILE = {"tools": ["search_history"], "max_turns": 2, "recall": False, "digest_tokens": 0}


def search(chat, model, query="", **dates):
    """What the model is given for its call."""
    model.script(calls(("search_history", {"query": query, **dates})))
    chat.say("How do we get in?")
    return model.last["messages"][-1]["content"]


def texts(result):
    return [it["text"] for it in json.loads(result)]


@pytest.mark.parametrize(("told", "query"), [(TOLD, "keys door"), ("备用钥匙在蓝色的花盆下面。", "钥匙")])
def test_the_model_finds_what_left_the_window_and_only_that_turns_prompts_hold_it(stack, model, told, query):
    stack.clock.set("2026-03-04T10:00:00Z")
    chat = stack.start(profile=PROFILE).session().add((told, "Noted."), *FILLER)
    assert {"date": "2026-03-04", "from": "user", "text": told} in json.loads(search(chat, model, query))
    turn = chat.turns()[-1]
    assert chat.prompt(turn["number"])["follow_ups"][0]["messages"] == model.last["messages"]
    assert (states(turn), told in str(turn)) == (["done"], False)
    assert told not in str(chat.preview("Thanks."))


def test_dates_narrow_a_search_in_the_services_timezone_and_can_stand_alone(lite, model):
    chat = lite.start(profile=PROFILE, timezone="Asia/Shanghai").session()
    for moment, colour in [("03-01T12", "red"), ("03-04T20", "green"), ("03-09T12", "blue")]:
        lite.clock.set(f"2026-{moment}:00:00Z")
        chat.add((f"I painted the door {colour}.", "Nice."))
    for query, dates, found in [
        ("door", {}, ["red", "green", "blue"]),
        ("door", {"since": "2026-03-05"}, ["green", "blue"]),
        ("door", {"until": "2026-03-04"}, ["red"]),
        ("", {"since": "2026-03-05", "until": "2026-03-05T23:59:59"}, ["green"]),
    ]:
        said = [it for it in texts(search(chat, model, query, **dates)) if "painted" in it]
        assert said == [f"I painted the door {it}." for it in found]


def test_a_bad_call_or_an_empty_result_tells_the_model_why(lite, model):
    chat = lite.start(profile=PROFILE).session().add((TOLD, "Noted."))
    for query, dates, cause in [
        ("the", {}, "no word to look for"),
        ("key", {"since": "last week"}, "since: it should be a date"),
        ("key", {"since": "2026-02-01", "until": "2026-01-01"}, "later than until"),
        ("zebra", {}, "Nothing was found"),
    ]:
        assert cause in search(chat, model, query, **dates)


@pytest.mark.parametrize(("scope", "is_found"), [("session", False), ("user", True)])
def test_it_keeps_to_the_profiles_scope_and_to_its_user(stack, model, scope, is_found):
    api = stack.start(profile=PROFILE | {"recall_scope": scope})
    api.session().add((TOLD, "Noted."))
    api.signed_in("bob", "developer").session().add(("My key is in the shed.", "Noted."))
    result = search(api.session(), model, "key")
    assert (TOLD in result, "shed" in result) == (is_found, False)


def test_a_turn_that_waited_gets_its_results_again_less_what_was_erased_meanwhile(stack, model, shop):
    api = stack.start(profile=PROFILE | {"recall_scope": "user", "tools": ["search_history", "pay"]})
    gone, chat = api.session().add((TOLD, "Noted.")), api.session()
    api.session().add(("The car key is on the hook.", "Fine."))
    model.script(calls(("search_history", {"query": "key"})), calls(("pay", {"order": "1"})))
    turn = chat.say("Find it, then pay.")
    api.delete(gone.path)
    ok(chat.decide(turn))
    result = next(it["content"] for it in model.last["messages"] if it["role"] == "tool")
    assert ("flowerpot" in result, "[erased]" in result, "on the hook" in result) == (False, True, True)
    assert "flowerpot" not in str(chat.prompt(1))


def test_its_result_fits_a_small_budget(lite, model):
    chat = lite.start(profile=PROFILE).session().add(*[(f"Key {n} opens room {n}. " * 9, "OK") for n in range(200)])
    assert 3 < len(texts(search(chat, model, "key room"))) < 20


@pytest.mark.parametrize("name", ["search_history", "forget"])
def test_an_operators_own_tool_of_that_name_takes_its_place(lite, model, shop, name):
    chat = lite.start(tools={name: shop.tools["look_up"]}, profile={"tools": [name]}).session()
    model.script(calls((name, {"order": "1"})))
    assert (len(of_type(chat.say("Go."), "tool_result")), [it["name"] for it in shop.calls]) == (1, [name])
