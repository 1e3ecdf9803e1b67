"""Recall with `recall_scope = "user"`."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.api import Chat, ok
from tests.support.model import calls

TOLD, ASKED = "My locker code is 8841.", "What is my locker code?"
ACROSS = {"recall_scope": "user", "digest_tokens": 0}


@pytest.fixture
def api(stack):
    return stack.start(profile=ACROSS)


def test_a_new_session_is_told_what_another_said_and_the_view_says_which(stack, api, model):
    stack.clock.set("2026-03-04T10:00:00Z")
    (source := api.session()).say(TOLD)
    stack.clock.advance(days=3)
    (chat := api.session()).say(ASKED)
    assert f"other conversations with this user:\n<earlier_turns>\n[2026-03-04]\n- user: {TOLD}" in model.said[-1]
    prompt = chat.prompt(1)
    assert (prompt["messages"], prompt["recalled"]) == (model.last["messages"], [])
    origin = {"session_id": source.id, "turn": 1, "side": "message", "day": "2026-03-04", "text": TOLD}
    assert origin in prompt["passages"]


def test_it_is_off_by_default(lite):
    api = lite.start()
    api.session().say(TOLD)
    assert "8841" not in str(api.session().preview(ASKED))


def test_nothing_comes_from_another_user(api):
    api.session().say(TOLD)
    assert "8841" in str(api.session().preview(ASKED))
    for other in ("bob", "Alice", "alice "):
        assert "8841" not in str(api.signed_in(other, "admin").session().preview(ASKED))


REMOVALS = {
    "deleted": lambda chat: chat.api.delete(chat.path),
    "erased": lambda chat: chat.api.admin.delete(f"admin/{chat.path}"),
    "an item erased": lambda chat: chat.api.delete(f"/v1/conversations/{chat.id}/items/msg_{chat.id}_1_user"),
}


@pytest.mark.parametrize("removal", REMOVALS)
@pytest.mark.parametrize("keep_deleted", [True, False])
def test_removed_text_is_neither_recalled_nor_shown_in_past_prompts(stack, removal, keep_deleted):
    api, other_worker = (stack.start(profile=ACROSS, sessions={"keep_deleted": keep_deleted}) for _ in range(2))
    source, chat = api.session(title="t").add((TOLD, "Noted.")), api.session()
    chat.say(ASKED)
    assert TOLD in str(chat.prompt(1))
    assert REMOVALS[removal](source.through(other_worker)).is_success
    for shown in (chat.prompt(1), ok(api.admin.get(f"admin/{chat.path}/turns/1/prompt"))):
        assert ("8841" in str(shown), "- user: [erased]" in shown["messages"][-1]["content"]) == (False, True)
    assert "8841" not in str(api.session().preview(ASKED))


def test_only_the_selected_version_of_a_turn_is_recalled(stack, api):
    source = stack.start(profile=ACROSS).session()

    def codes():
        prompt = str(api.session().preview(ASKED))
        return [code for code in ("8841", "5150") if code in prompt]

    source.say(TOLD)
    assert codes() == ["8841"]
    source.say("My locker code is 5150.", replaces=1)
    assert codes() == ["5150"]
    ok(source.select(1))
    assert codes() == ["8841"]


def test_an_export_of_one_session_holds_no_text_of_another_and_a_whole_one_restores_the_prompt(lite, full, tmp_path):
    api = lite.start(profile=ACROSS, database_url=None)
    api.session().add((TOLD, "Noted."))
    (chat := api.session(metadata={"kind": "asks"})).say(ASKED)
    assert "8841" not in api.admin.get("admin/export", metadata="kind=asks").text
    (file := tmp_path / "all.jsonl").write_bytes(api.admin.get("admin/export").content)
    assert full.run("archive", "import", file).exit_code == 0
    assert Chat(full.start(), chat.id).prompt(1) == chat.prompt(1)


def test_a_small_cache_covers_the_newest_turns(lite):
    api = lite.start(profile=ACROSS, limits={"recall_cache_bytes": 2**16})
    api.session().add((TOLD, "Noted."))
    api.session().add(*[(f"Parcel P{n} went to depot D{n}.", f"Depot D{n} has parcel P{n}.") for n in range(1500)])
    assert "Parcel P1490 went" in str(api.session().preview("Where is P1490?"))
    assert "8841" not in str(api.session().preview(ASKED))


def test_a_turn_that_is_running_drops_what_is_erased_from_its_later_steps(lite, shop, model):
    api = lite.start(profile=ACROSS | {"tools": ["look_up"]}, tools=shop.tools)
    source, chat = api.session().add((TOLD, "Noted.")), api.session()
    gone, _ = (ok(api.post("memories", text=text)) for text in ("Allergic to peanuts.", "Likes tea."))
    hold = shop.hold("look_up")
    model.script(calls(("look_up", {"order": "1"})))
    with ThreadPoolExecutor() as pool:
        pool.submit(chat.say, ASKED)
        assert hold.reached.wait(10)
        api.delete(source.path)
        api.delete(f"memories/{gone['id']}")
        hold.release()
    assert [[it in str(request) for it in ("8841", "peanuts", "Likes tea")] for request in model.requests] == [
        [True, True, True],
        [False, False, True],
    ]


def test_a_fork_is_not_quoted_what_its_window_has(lite):
    api = lite.start(profile=ACROSS)
    fork = ok(api.post(f"{api.session().add((TOLD, 'Noted.')).path}/fork"))
    assert Chat(api, fork["id"]).preview(ASKED)["passages"] == []


def test_an_import_refuses_a_prompt_that_quotes_an_impossible_turn(lite, tmp_path):
    api = lite.start(profile=ACROSS)
    api.session().say(TOLD)
    (chat := api.session()).say(ASKED)
    [record] = [it for it in map(json.loads, api.exported_sessions().splitlines()) if it["id"] == chat.id]
    record["turns"][0]["recipes"][0]["other_passages"][0][1] = 2**70
    api.delete(chat.path)
    (file := tmp_path / "edited.jsonl").write_text(json.dumps(record))
    assert "malformed reference" in lite.run("archive", "import", file).output
