"""Saved memories that are replaced or deleted, and the turns that said the same."""

import json
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from chatsvc.domain.errors import StorageUnavailable
from chatsvc.storage.memories import MemoryStore
from tests.memory.test_saved import listed, system_text
from tests.support.api import Chat, ok, refusal, states
from tests.support.model import Held, calls, says

PROFILE = {"tools": ["remember", "forget", "search_history"], "recall_scope": "user"}
PHONE, BERLIN, PARIS = (
    "The user's phone number is 555 0142 887.",
    "The user lives in Berlin.",
    "The user lives in Paris.",
)


@pytest.fixture
def api(stack, model):
    model.default = says("Fine.")
    return stack.start(model={"context_tokens": 32_000}, profile=PROFILE)


def call(chat, model, name, message="Do that.", **arguments):
    model.script(calls((name, arguments)))
    chat.say(message)
    return model.last["messages"][-1]["content"]


def all_that_a_new_session_gets(api, model, question):
    call(api.session(), model, "search_history", question, query=question)
    return json.dumps(model.last, ensure_ascii=False)


def first_id(api):
    return ok(api.get("memories"))["items"][0]["id"]


REMOVALS = {
    "by the user": lambda api, model: api.delete(f"memories/{first_id(api)}"),
    "by staff": lambda api, model: api.staff().delete(f"admin/memories/{first_id(api)}"),
    "by an edit": lambda api, model: api.patch(f"memories/{first_id(api)}", text="The user has no phone."),
    "by the model": lambda api, model: call(api.session(), model, "forget", "Forget 555 0142 887.", text=PHONE),
    "in other words": lambda api, model: call(api.session(), model, "forget", text="phone number"),
    "as it was shown": lambda api, model: call(api.session(), model, "forget", text=f"{PHONE} (saved 2026-03-04)"),
}


@pytest.mark.parametrize("removal", REMOVALS)
def test_a_deleted_memory_is_in_no_later_prompt_of_another_session_and_all_else_is(api, model, removal):
    source = api.session().add(("My locker number is 12.", "OK"), ("You can reach me on 555-0142-887.", "OK"))
    call(source, model, "remember", "Remember that.", text=PHONE)
    api.session().add(("How do people call me?", "On 5550142887."))
    (open_chat := api.session()).say("Hello.")
    assert "0142" in all_that_a_new_session_gets(api, model, "What is my phone number?")
    REMOVALS[removal](api, model)
    assert PHONE not in listed(api)
    prompts = all_that_a_new_session_gets(api, model, "Which number can people reach or call me on?")
    assert ("0142" in prompts, "locker number is 12" in prompts) == (False, True)
    assert "0142" not in str([open_chat.preview("What is my phone number?"), open_chat.prompt(1)])
    assert "0142" in source.turn(2)["message"]


@pytest.mark.parametrize(
    ("said", "note", "question", "gone", "kept"),
    [
        ("I'm allergic to peanuts.", "The user has a severe peanut allergy.", "Peanuts?", "allergic to", "I love tea."),
        ("I live in Berlin.", BERLIN, "Who lives where?", "Berlin", "My sister lives in Rome."),
        ("I have diabetes.", "Has type 2 diabetes and injects insulin.", "Diabetes?", "have diab", "I type fast."),
        ("My budget is 1000 euros.", "Budget: 1000 euros.", "1000?", "euros", "I take 1000 mg daily."),
        ("我对花生过敏。", "用户对花生过敏。", "我对什么过敏？", "花生", "我对花粉过敏。"),
        ("我住在成都。", "用户住在成都", "谁住在哪里？", "成都", "我妈妈住在成县。"),
        ("我有糖尿病。", "用户患有二型糖尿病，每天注射胰岛素。", "什么病？", "糖尿", "我每天跑步。"),
        ("我的手机号是13905712468。", "用户的手机号是 139 0571 2468", "手机号是多少？", "2468", "我的工号是17。"),
    ],
)
def test_a_note_is_recognised_in_the_users_own_wording(lite, model, said, note, question, gone, kept):
    api, model.default = lite.start(profile=PROFILE), says("Fine.")
    api.session().add((said, "OK"), (kept, "OK"))
    delete_note(api, note)
    prompts = all_that_a_new_session_gets(api, model, question)
    assert (gone in prompts, kept in prompts) == (False, True)


def delete_note(api, text):
    assert api.delete(f"memories/{ok(api.post('memories', text=text))['id']}").is_success


def test_a_match_in_a_reply_takes_only_that_reply(stack):
    api = stack.start(profile=PROFILE)
    api.session().add(("I have a nut allergy.", "Bakeries in Berlin label nuts."))
    api.session().add(*[(f"I have patient p{n}.", f"Ask a nurse about ward w{n}.") for n in range(12)])
    for note in (BERLIN, "The user is a nurse."):
        delete_note(api, note)
    prompt = str(api.session().preview("Which bakeries label nuts, and what of ward w7?"))
    assert [it in prompt for it in ("Berlin", "nut allergy", "nurse about ward w7")] == [False, True, True]


def test_no_other_version_of_a_turn_brings_it_back(api, model):
    said, asked = api.session(), api.session()
    for options in ({}, {"replaces": 1}):
        said.say("My door code is 8841.", **options)
    call(asked, model, "forget", "Forget my door code 8841.", text="The door code is 8841.")
    ok(said.select(1))
    asked.say("Forget my door code 8841.", replaces=1)
    assert "8841" not in all_that_a_new_session_gets(api, model, "What is my door code?")
    asked.say("I have a dog.", replaces=2)
    assert "I have a dog." in system_text(api)


@pytest.mark.parametrize(
    ("said", "old", "new", "is_kept"),
    [
        ("I am vegan.", "The user is vegan.", "The user is not vegan.", False),
        ("I love cilantro.", "The user loves cilantro.", "The user hates cilantro.", False),
        ("My daughter is in Oslo.", "Has a daughter in Oslo.", "Has a son in Oslo.", False),
        ("I moved from Berlin to Paris.", BERLIN, PARIS, True),
        ("I like tea a lot.", "The user likes tea.", "The user likes green tea.", True),
        ("I like tea a lot.", "Likes tea and coffee.", "Likes tea.", True),
        ("我喜欢茶。", "用户喜欢茶", "用户喜欢绿茶", True),
    ],
)
def test_a_correction_takes_the_turns_that_it_outdates_and_no_others(lite, said, old, new, is_kept):
    api = lite.start(profile=PROFILE)
    api.session().add((said, "OK"))
    ok(api.patch(f"memories/{ok(api.post('memories', text=old))['id']}", text=new))
    assert (said in system_text(api)) == is_kept


def test_a_note_does_not_take_a_whole_topic_with_it(lite):
    api = lite.start(profile=PROFILE)
    api.session().add(("I like Python.", "OK"), *[(f"Python module m{n} fails.", "OK") for n in range(20)])
    delete_note(api, "The user likes Python.")
    prompt = str(api.session().preview("Do I like Python, and what of m7?"))
    assert ("I like Python." in prompt, "module m7 fails" in prompt) == (False, True)


def test_what_was_never_saved_can_be_forgotten_and_said_again(api, model):
    api.session().add(("My door code is 8841.", "OK"))
    assert "will not be quoted" in call(api.session(), model, "forget", text="my door code")
    assert "8841" not in all_that_a_new_session_gets(api, model, "What is it for the door?")
    assert "no earlier turn" in call(api.session(), model, "forget", text="zebras")
    api.session().add(("My door code is 8841.", "OK"))
    assert "8841" in all_that_a_new_session_gets(api, model, "What is it for the door?")


def test_it_leaves_the_sessions_own_digest_even_if_a_turn_was_running(stack, model):
    api = stack.start(profile={"saved_memories": True, "digest_tokens": 300, "max_turns": 20, "summary": False})
    chat = api.session().add(("My door code is 8841.", "OK"), *[("Go on.", "OK")] * 30)
    memory = ok(api.post("memories", text="The door code is 8841."))
    model.script(held := Held())
    with ThreadPoolExecutor() as pool:
        pool.submit(chat.say, "Hello.")
        assert held.reached.wait(10)
        api.delete(f"memories/{memory['id']}")
        held.release()
    assert "- My door code is 8841." in model.last["messages"][0]["content"]
    assert "8841" not in str(chat.preview("What is my door code?"))


def test_a_fork_and_a_restored_export_do_not_bring_it_back(lite, full, model, tmp_path):
    api = lite.start(profile=PROFILE, database_url=None)
    source = api.session().add(("My door code is 8841.", "OK"))
    delete_note(api, "The door code is 8841.")
    ok(api.post(f"{source.path}/fork"))
    (file := tmp_path / "all.jsonl").write_bytes(api.admin.get("admin/export").content)
    assert full.run("archive", "import", file).exit_code == 0
    for there in (api, full.start(profile=PROFILE)):
        assert "8841" in Chat(there, source.id).turn(1)["message"]
        assert "8841" not in str(there.session().preview("What is my door code?"))


def test_a_correction_replaces_a_note_and_deleting_its_session_leaves_neither(api, model):
    call(api.session(), model, "remember", "I live in Berlin.", text=BERLIN)
    moved = api.session()
    assert call(moved, model, "remember", "I moved from Berlin to Paris.", text=PARIS, replaces=BERLIN) == "Saved."
    assert (listed(api), "from Berlin to Paris" in system_text(api)) == ([PARIS], True)
    api.delete(moved.path)
    prompts = all_that_a_new_session_gets(api, model, "Where do I live?")
    assert (listed(api), "Berlin" in prompts, "Paris" in prompts) == ([], False, False)


def test_words_that_fit_several_notes_or_none_delete_nothing(api, model):
    notes = ["The user's work phone is 555 0142 887.", "The user's home phone is 555 0199 113."]
    for note in notes:
        ok(api.post("memories", text=note))
    chat = api.session()
    assert "2 saved notes are like that" in call(chat, model, "forget", text="phone")
    assert "no other note is like" in call(chat, model, "remember", text=PARIS, replaces=BERLIN)
    assert (listed(api), [states(it) for it in chat.turns()]) == ([*notes, PARIS], [["failed"], ["done"]])
    for other in ("The user's son lives in Paris.", "The user does not live in Paris."):
        call(chat, model, "forget", text=other)
    call(api.signed_in("bob").session(), model, "forget", text=PARIS)
    assert PARIS in listed(api)


def test_staff_read_and_delete_them_with_an_audit_line_that_has_no_text(api, logged):
    memory = ok(api.post("memories", text=PHONE))
    reviewer, path = api.signed_in("rita", "reviewer"), f"admin/memories/{memory['id']}"
    assert [refusal(it)[0] for it in (api.get("admin/memories", user="alice"), reviewer.delete(path))] == [403, 403]
    assert refusal(api.signed_in("bob").delete(f"memories/{memory['id']}"))[0] == 404
    assert ok(reviewer.get("admin/memories", user="alice"))["items"] == [memory]
    assert [api.staff().delete(path).status_code for _ in range(2)] == [204, 404]
    audited = [(it["action"], it["actor"]) for it in logged if it["event"] == "audit"]
    assert audited == [("read_memories", "rita"), ("delete_memory", "agent-1")]
    assert (listed(api), "555 0142" in str(logged)) == ([], False)


def test_a_database_that_fails_under_forget_is_reported_to_the_model_and_is_no_crash(lite, model, monkeypatch):
    chat = lite.start(profile=PROFILE).session()
    ok(chat.api.post("memories", text=BERLIN))
    monkeypatch.setattr(MemoryStore, "forget_turns", Mock(side_effect=StorageUnavailable("The database is down.")))
    assert "The database is down." in call(chat, model, "forget", text=BERLIN)
