"""Listing a turn's versions, and making an earlier one current again."""

import random

import pytest

from tests.support.api import Chat, ok, refusal
from tests.support.model import Held, refuses, says


def versions(chat, number):
    return [turn["number"] for turn in chat.api.all(f"{chat.path}/turns/{number}/versions")]


def messages(chat):
    return [turn["message"] for turn in chat.turns()]


def test_an_earlier_version_comes_back_with_the_turns_that_followed_it(stack, model):
    chat = stack.start().session()
    for message, replaces in [("a", None), ("b", None), ("A", 1), ("B", None), ("A", 3)]:
        chat.say(message, replaces=replaces)
    assert [versions(chat, number) for number in (1, 3, 5, 4)] == [[1, 3, 5]] * 3 + [[4]]
    assert ok(chat.select(1))["superseded_by"] is None
    assert (messages(chat), chat.read()["title"]) == (["a", "b"], "a")
    chat.say("c")
    assert model.said == ["a", "re: a", "b", "re: b", "c"]
    ok(chat.select(4))
    assert messages(chat) == ["A", "B"]
    assert [it["id"] for it in chat.api.all("sessions", q="c")] == []


def test_its_summary_and_recall_come_back_and_the_other_branchs_go(stack, model):
    model.summaries_apart = False
    model.default = lambda wire: says(
        ("zebra" if "zebra" in wire.last_message else "walrus") if wire.asks_for_summary else "OK"
    )(wire)
    chat = stack.start(profile={"max_turns": 2}).session()
    before = {}
    for animal, replaces in [("zebra", None), ("walrus", 1)]:
        first = chat.say(f"My pet is a {animal}.", replaces=replaces)["number"]
        for message in ("two", "three", "four", "five"):
            chat.say(message)
            stack.settle()
        before[first] = chat.preview("Which pet?")
    for number, animal, other in [(1, "zebra", "walrus"), (6, "walrus", "zebra")]:
        ok(chat.select(number))
        prompt = chat.preview("Which pet?")
        assert (prompt["summary"], number in prompt["recalled"], other in str(prompt)) == (animal, True, False)
        assert prompt == before[number]


def test_a_version_that_never_took_effect_or_a_busy_session_is_refused(stack, model):
    chat = stack.start().session()
    chat.say("a")
    model.script(refuses(500), says("two"), held := Held())
    chat.send("b", replaces=1)
    chat.say("c", replaces=1)
    assert (versions(chat, 1), refusal(chat.select(2))[0], refusal(chat.select(9))[0]) == ([1, 2, 3], 422, 404)
    with chat.stream("d"):
        assert refusal(chat.select(1))[1] == "session_busy"
        held.release()
    assert chat.through(chat.api.signed_in("bob")).select(1).status_code == 404


def test_a_response_that_is_no_longer_current_is_continued_in_a_fork(lite, model):
    chat = lite.start().session()
    chat.say("a")
    chat.say("b", replaces=1)
    ok(chat.select(1))
    answer = ok(chat.api.post("/v1/responses", input="c", previous_response_id=f"resp_{chat.id}_2"))
    assert (answer["conversation"]["id"] != chat.id, model.said) == (True, ["b", "re: b", "c"])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_any_series_of_edits_and_selections_agrees_with_a_plain_tree(lite, model, seed):
    dice, chat = random.Random(seed), lite.start().session()
    current, paths, last_branch = [], {}, {}
    for number in range(1, 26):
        replaces = dice.choice(current) if current and dice.random() < 0.4 else None
        fails = dice.random() < 0.2
        model.script(refuses(500) if fails else says(dice.choice(["OK", ""])))
        chat.send(str(number), replaces=replaces)
        if not fails:
            current = paths[number] = [*(n for n in current if not replaces or n < replaces), number]
        last_branch |= dict.fromkeys(current, current)
        if paths and dice.random() < 0.4:
            ok(chat.select(chosen := dice.choice(list(paths))))
            current = last_branch[chosen]
            last_branch |= dict.fromkeys(current, current)
        assert [it for it in chat.preview("?")["window"] if it in paths] == current
    for through in [None, *dice.sample(list(paths), 5)]:
        fork = Chat(chat.api, ok(chat.api.post(f"{chat.path}/fork", through=through))["id"])
        assert [it for it in map(int, messages(fork)) if it in paths] == paths.get(through, current)


def test_an_edit_is_refused_if_the_conversation_has_changed_since_its_last_turn(chat):
    chat.add(("a", "1"), ("b", "2"))
    assert refusal(chat.send("A", replaces=1, last_turn=1))[:2] == (409, "stale_request")
    assert refusal(chat.send("c", last_turn=2))[:2] == (422, "invalid_request")
    tries = [chat.say("B", key="k", replaces=2, last_turn=2, message_id="m") for _ in range(2)]
    assert [(turn["number"], turn["message_id"]) for turn in tries] == [(3, "m")] * 2
    ok(chat.select(2))
    assert refusal(chat.send("A", replaces=1, last_turn=3))[:2] == (409, "stale_request")
    assert chat.say("A", replaces=1, last_turn=2)["number"] == 4


def test_a_sessions_version_groups_leave_out_edits_that_failed(chat, model):
    chat.add(("a", "1"), ("b", "2"), ("c", "3"))
    model.script(refuses(500))
    chat.send("A", replaces=1)
    for replaces in (3, 5, 2):
        chat.say("again", replaces=replaces)
    assert ok(chat.api.get(f"{chat.path}/versions"))["items"] == [[2, 7], [3, 5, 6]]
