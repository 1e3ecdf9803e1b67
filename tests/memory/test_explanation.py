"""Where the earlier passages with a phrase went when a turn's prompt was built."""

import json

import pytest

from tests.support.api import ok, refusal
from tests.support.model import calls, refuses, says
from tests.support.small_talk import FILLER

PROFILE = {"max_turns": 4, "digest_tokens": 100, "summary": False, "tools": ["search_history"]}


def why(chat, number, phrase):
    return chat.api.get(f"{chat.path}/turns/{number}/prompt/why", phrase=phrase)


def test_each_place_is_told_apart(stack, model):
    api, model.default = stack.start(profile=PROFILE), says("Fine.")
    api.session().add(("The walrus is elsewhere.", "OK"))
    api.signed_in("bob", "developer").session().add(("A zebra!", "OK"))
    chat = api.session().add(
        ("I am allergic to peanuts.", "Noted."),
        ("Where is it?", "The locker is beside the lift."),
        *FILLER[:9],
        ("Which one?", "请在周五之前提交发票。"),
        ("And the other?", "Ask for the harpsichord."),
        ("And its code?", "It is 884199."),
    )
    api.delete(f"memories/{ok(api.post('memories', text='The code is 884199.'))['id']}")
    replaced = chat.say("I play the tuba.")["number"]
    chat.say("I play the oboe.", replaces=replaced)
    model.script(refuses(400), *[refuses(400)] * 9)
    chat.send("The gondola sank.")
    model.scripted.clear()
    chat.add(*FILLER[9:18], ("It rains in Porto.", "OK"))
    model.script(calls(("search_history", {"query": "harpsichord"})))
    number = chat.say("Where was the locker?")["number"]
    chat.say("A zebra again.")
    places = {
        "porto": "window",
        "PEANUT allerg": "digest",
        "lift": "recalled",
        "harpsichord": "searched",
        "tuba": "edited_away",
        "gondola": "failed",
        "884199": "forgotten",
        "walrus": "other_session",
        "zebra": "never_said",
    }
    assert {phrase: ok(why(chat, number, phrase))["verdict"] for phrase in places} == places
    [item] = ok(why(chat, number + 1, "发票"))["items"]
    assert (item["place"], item["turn"], item["side"], item["shared_words"]) == ("outranked", 12, "reply", [])


def test_a_later_edit_does_not_change_what_an_earlier_prompt_had(lite):
    chat = lite.start().session()
    for message in ("I play the tuba.", "Which instrument?"):
        chat.say(message)
    chat.say("I play the oboe.", replaces=1)
    assert [ok(why(chat, number, "tuba"))["verdict"] for number in (2, 3)] == ["window", "edited_away"]


def test_it_says_when_a_summary_or_a_memory_stood_in_and_hides_deleted_sessions(lite, model):
    api = lite.start(profile={"max_turns": 2, "saved_memories": True}, sessions={"keep_deleted": True})
    api.delete(api.session().add(("Some notes on tea.", "OK")).path)
    ok(api.post("memories", text="Likes tea."))
    (chat := api.session().add(*FILLER[:6])).say("Hello.")
    lite.settle()
    number = chat.say("Hello.")["number"]
    answers = [ok(why(chat, number, phrase)) for phrase in ("notes", "tea")]
    assert [(it["in_summary"], it["in_memories"]) for it in answers] == [(True, False), (False, True)]
    assert "Some notes" not in str(answers)


@pytest.mark.parametrize(
    ("phrase", "cause"), [("", "no word"), ("?!", "no word"), ("x" * 201, "200"), ("\0", "phrase")]
)
def test_a_bad_phrase_is_refused(lite, phrase, cause):
    (chat := lite.start().session()).say("Hello.")
    assert cause in refusal(why(chat, 1, phrase))[2]
    assert cause in lite.run("archive", "why", chat.id, 1, phrase).output


def test_the_command_and_the_archive_give_the_same_and_a_plain_user_gets_neither(lite):
    chat = lite.start(profile={"max_turns": 2}).session().add(("I play the tuba.\x1b[31m", "OK"), *FILLER[:4])
    number = chat.say("Which instrument?")["number"]
    answer = ok(why(chat, number, "tuba"))
    assert ok(chat.api.admin.get(f"admin/{chat.path}/turns/{number}/prompt/why", phrase="tuba")) == answer
    assert json.loads(lite.run("archive", "why", chat.id, number, "tuba", "--json").stdout) == answer
    printed = lite.run("archive", "why", chat.id, number, "tuba").stdout
    assert printed.startswith("It was outside the window, and neither the digest nor recall chose it.\n\noutranked:")
    assert ("words shared with the message: none" in printed, "\x1b" in printed) == (True, False)
    for user, scope, status in [("alice", "", 403), ("bob", "developer", 404)]:
        assert why(chat.through(chat.api.signed_in(user, scope)), number, "tuba").status_code == status


def test_words_that_stand_apart_in_one_message_were_said(lite):
    (chat := lite.start().session()).say(f"I have a dog. {'This is filler. ' * 60} He is called Rex.")
    chat.say("Who?")
    assert ok(why(chat, 2, "dog Rex"))["verdict"] == "window"


def test_a_session_that_did_not_pass_the_profiles_hook_is_out_of_reach(lite, receiver):
    hooked = {"recall_scope": "user", "before_turn": receiver.url, "if_hook_fails": "allow"}
    api = lite.start(profile=hooked, profiles={"open": {}})
    api.session(profile="open").say("The spare key is under the pot.")
    (chat := api.session()).say("Where is the spare key?")
    assert ok(why(chat, 1, "spare key"))["verdict"] == "other_session"
