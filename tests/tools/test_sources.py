"""Documents that a tool gives."""

import json

from tests.support.api import of_type, read_events
from tests.support.model import calls, says

A = {"order": "A"}


def answers(shop, document):
    shop.answers.append((200, "application/json", json.dumps(document).encode()))


def test_a_tools_documents_are_cited_and_only_its_own_turn_holds_them(stack, shop, model):
    answers(shop, {"found": 1, "context": [{"id": "faq", "title": "Returns", "text": "Within 30 days."}]})
    model.script(calls(("look_up", A)), says("A month."))
    chat = stack.start().session()
    turn = chat.say("Returns?")
    assert of_type(turn, "source") == [
        {
            "type": "source",
            "role": "tool",
            "step": 1,
            "id": "faq",
            "title": "Returns",
            "url": None,
            "page": None,
            "cited": False,
        }
    ]
    assert of_type(turn, "tool_result")[0]["output"] == {"found": 1, "context": ["faq"]}
    first, second = (it["messages"] for it in model.requests)
    assert (second[: len(first)], "<user_input>\nWithin 30 days." in second[-1]["content"]) == (first, True)
    assert chat.prompt(1)["follow_ups"][0]["messages"] == second
    chat.say("Thanks")
    assert "30 days" not in str(model.said)
    assert of_type(chat.say("Returns?", replaces=1), "source") == []


def test_long_documents_are_shortened_to_the_budget_and_reach_the_ai_sdk(lite, shop, model):
    answers(shop, {"context": [{"id": n, "url": "https://shop.test/", "text": "word " * 9000} for n in range(5)]})
    model.script(calls(("look_up", A)), says("Done [0, 1][2][3] [4]."))
    chat = lite.start().session()
    chunks = read_events(chat.api.post("ai-sdk/chat", id=chat.id, messages=[{"role": "user", "content": "Hi"}]))
    assert [it.data["sourceId"] for it in chunks if "source-url" in str(it.data)] == [*"01234"]
    assert (chat.turn(1)["reply"], model.said[-1].count("Shortened")) == ("Done [0, 1][2][3] [4].", 5)


def test_a_context_of_another_shape_is_an_ordinary_result(lite, shop, model):
    answers(shop, {"context": ["a", "b"]})
    model.script(calls(("look_up", A)), says("Done."))
    turn = lite.start().session().say("Hi")
    assert (of_type(turn, "tool_result")[0]["output"], of_type(turn, "source")) == ({"context": ["a", "b"]}, [])
