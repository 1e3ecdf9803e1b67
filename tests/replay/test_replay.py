"""`chatsvc replay`, saved cases, and rolling a profile back."""

import json
from itertools import cycle

import pytest

from tests.support.api import Chat, ok, refusal
from tests.support.model import calls, refuses, says
from tests.support.openai_api import WEATHER, output, respond

A = {"order": "A"}
PRICED = {"price": {"prompt": 1000, "cached": 100, "reply": 0}, "context_tokens": 100_000}
ONE_AT_A_TIME = ("--concurrency", 1)


def changes(found):
    return {it["turn"]: it["changes"] for it in found["items"]}


def export(api):
    lines = api.admin.get("admin/export").text.splitlines(keepends=True)
    return "".join(it for it in lines if '"purpose":"replay"' not in it)


def test_unchanged_settings_send_the_same_prompts_and_change_nothing(stack, shop, model, replay):
    profile = {"system": "{{ date }} {{ claims.plan }}", "claims": ["plan"], "max_turns": 2, "summary": False}
    profile |= {"recall_scope": "user", "tools": ["refund", "remember"]}
    stack.clock.set("2026-03-02T15:00:00Z")
    api = stack.start(profile=profile).signed_in("bob", "developer", plan="gold")
    script = [says("Noted."), calls(("refund", A)), says("Done."), says("a"), says("b"), says("Biscuit."), says("c")]
    model.script(*script)
    chat = api.session()
    for message in ("My cat is Biscuit.", "Refund", "one", "two", "What is my cat called?"):
        stack.clock.advance(seconds=1)
        chat.say(message, context=[{"id": "page", "text": "Cart"}])
    chat.say("Locate me", tools=[{"name": "locate"}])
    sent = list(model.requests)
    stack.clock.advance(days=30)
    api.session().say("My cat is called Later.")
    api.post("memories", text="Likes tea.")
    before = export(api)

    model.requests.clear()
    model.script(*script)
    found = replay("", "--session-id", chat.id, *ONE_AT_A_TIME, profile=profile)
    assert (model.requests, shop.names, export(api)) == (sent, ["refund"], before)
    assert (found["status"], found["summary"]["replayed"], found["summary"]["changed"]) == (0, 6, 0)
    prompt = ok(api.admin.get(f"admin/replays/{found['summary']['id']}/{chat.path}/turns/2/prompt"))
    assert prompt["follow_ups"][0]["messages"] == sent[2]["messages"]
    assert ok(api.admin.get("admin/usage", purpose="replay"))["total"]["prompt_tokens"] > 0


def test_each_kind_of_change_is_found_and_the_largest_comes_first(lite, shop, model, replay):
    tools = {"tools": ["look_up", "refund", "hand_over"]}
    chat, source = lite.start(profile=tools).session(), [{"id": "faq", "text": "30 days."}]
    model.script(says("Same."), says("Old words."), calls(("look_up", A)), says("Here."), *[says("See [faq].")] * 5)
    for number in range(8):
        chat.say(f"m{number}", context=source)
    model.script(says("Same."), says("New words."), calls(("look_up", {"order": "B"})), calls(("refund", A)))
    model.script(calls(("hand_over", {})), says("See [faq].", finish="length"), says("See faq."), refuses(500))
    found = replay("", *ONE_AT_A_TIME, profile=tools)
    assert changes(found) == {
        1: [],
        2: ["reply"],
        3: ["arguments"],
        4: ["tools"],
        5: ["hand_over", "tools"],
        6: ["cut_off"],
        7: ["citations", "reply"],
        8: ["failed"],
    }
    assert (list(changes(found)), shop.names) == ([5, 8, 4, 3, 6, 7, 2, 1], ["look_up"])
    assert chat.read()["handler"] == "bot"
    broken = replay('[profiles.default]\nreply_schema = { type = "object" }', "--sample", 1)
    assert list(changes(broken).values()) == [["schema"]]


@pytest.mark.parametrize(("before", "after"), [(2, 6), (8, 2)])
def test_the_window_is_the_one_that_the_other_settings_would_have_had(lite, model, replay, before, after):
    plain = {"summary": False, "recall": False, "digest_tokens": 0}
    chats = [lite.start(profile=plain | {"max_turns": it}).session() for it in (before, after)]
    for chat in chats:
        model.requests.clear()
        for number in range(12):
            chat.say(f"m{number}")
    real = [it["messages"] for it in model.requests]
    model.requests.clear()
    replay(
        f"[profiles.default]\nmax_turns = {after}",
        "--session-id",
        chats[0].id,
        *ONE_AT_A_TIME,
        profile=plain | {"max_turns": before},
    )
    assert [it["messages"] for it in model.requests] == real


def test_a_dry_run_forecasts_with_caching_and_a_limit_stops_a_run_that_can_be_continued(lite, model, replay):
    model.default = says("Fine.", usage={"prompt_tokens": 1000, "completion_tokens": 1})
    settings = {"model": PRICED, "budgets": {"total_per_day": 7}}
    chat = lite.start(**settings).session()
    for number in range(6):
        chat.say(f"m{number} " + "word " * 600)
    model.requests.clear()
    dry = replay("[models.default.price]\nprompt = 2000\ncached = 200", "--dry-run", **settings)
    summary = dry["summary"]
    assert (model.requests, len(dry["items"]), summary["original"]["cost"]) == ([], 6, pytest.approx(6))
    assert summary["cost_without_caching"] == pytest.approx(summary["candidate"]["prompt_tokens"] / 500)
    assert summary["candidate"]["cost"] < summary["cost_without_caching"] / 2
    assert "models.default.price" in dry["notes"]

    first = replay("", "--max-cost", 2, *ONE_AT_A_TIME, **settings)
    assert (first["status"], first["summary"]["replayed"], "Forecast for 6" in first["notes"]) == (1, 2, True)
    chat.say("A customer is not held up by it, nor added to it.")
    rest = replay("", **settings)
    assert (rest["status"], rest["summary"]["id"], rest["summary"]["replayed"]) == (0, first["summary"]["id"], 6)
    assert len(model.requests) == 7
    assert "has no price" in lite.run("replay", "--max-cost", 1).stderr


def test_a_sample_follows_its_seed_and_a_turn_whose_history_is_gone_is_skipped(lite, replay):
    chat = lite.start().session().add(*[(f"m{n}", f"re: m{n}") for n in range(30)])
    one, again, other = (set(changes(replay("", "--sample", 5, "--seed", it, "--dry-run"))) for it in (1, 1, 2))
    assert (len(one), one == again, one == other) == (5, True, False)
    chat.say("new", replaces=29)
    assert [it["turn"] for it in replay("", "--dry-run")["items"] if it["skipped"]] == [30]
    assert "select no turn" in lite.run("replay", "--user", "nobody").stderr


@pytest.mark.parametrize(("answers", "verdict"), [("BA", "candidate"), ("AB", "original"), ("AA", "undecided")])
def test_a_judge_sees_both_orders_and_is_not_told_which_is_which(lite, model, replay, answers, verdict):
    lite.start().session().add(("Hi", "first"))
    model.script(says("second"), *(says(json.dumps({"better": it})) for it in answers))
    found = replay("", "--judge", "Be kind.")
    shown = [json.loads(it["messages"][-1]["content"]) for it in model.requests[1:]]
    assert [(it["A"]["reply"], it["B"]["reply"]) for it in shown] == [("first", "second"), ("second", "first")]
    assert ("Be kind." in str(model.last), "original" in str(model.last)) == (True, False)
    assert found["summary"]["model_labelled_verdicts"] == {verdict: 1}


def test_a_suite_gates_is_exported_and_goes_with_its_turn(stack, shop, model, replay, tmp_path):
    api = stack.start()
    chat, script = api.session(), cycle([calls(("look_up", A)), says("Within 30 DAYS [faq].")])
    model.default = lambda wire: next(script)(wire)
    chat.say("Where?", context=[{"id": "faq", "text": "30 days."}])
    path, reviewer = f"admin/suites/refunds/cases/{chat.id}/1", api.signed_in("rita", "reviewer")
    wanted = {
        "calls": ["look_up"],
        "does_not_call": ["refund"],
        "has": ["30 days"],
        "lacks": ["sorry"],
        "cites": ["faq"],
    }
    assert "at least one" in refusal(reviewer.request("PUT", path, {}))[2]
    assert reviewer.request("PUT", path, wanted).status_code == 204
    assert replay("", "--suite", "refunds")["status"] == 0
    model.script(says("Sorry."))
    failed = stack.run("replay", "--suite", "refunds")
    assert (failed.exit_code, failed.stdout.count("\nIt")) == (1, 4)
    assert "there are: refunds" in stack.run("replay", "--suite", "other").stderr

    (backup := tmp_path / "all.jsonl").write_text(export(api))
    api.delete(chat.path)
    assert [stack.sql(f"SELECT 1 FROM {it}") for it in ("cases", "replay_results", "replay_formats")] == [[], [], []]
    assert stack.run("archive", "import", backup).exit_code == 0
    assert ok(reviewer.get("admin/suites/refunds/cases"))["items"][0]["expectations"] == wanted


def test_turns_are_found_and_grouped_by_what_answered(stack, shop, model):
    model.script(calls(("look_up", A)), says("a"), says("b", finish="length"), refuses(500))
    chat = stack.start().session()
    old = chat.say("tool")["profile_version"]
    assert chat.through(stack.start(model={"api_key": "new"})).say("cut")["profile_version"] == old
    chat = chat.through(stack.start(model={"name": "other"}))
    chat.send("fails")
    chat.hand_over()
    chat.say("person")
    for filters, found in [
        ({"tool": "look_up"}, ["tool"]),
        ({"finish_reason": "length"}, ["cut"]),
        ({"error": "model_error", "model": "other"}, ["fails"]),
        ({"handed_over": True}, ["person"]),
        ({"profile_version": old}, ["cut", "tool"]),
    ]:
        assert [it["message"] for it in chat.api.admin.all("admin/turns", **filters)] == found
    for by in ("model", "profile_version"):
        assert [it["turns"] for it in ok(chat.api.admin.get("admin/stats", by=by))["items"]] == [2, 1, 1]


def test_the_sessions_of_a_removed_profile_are_named_taken_over_or_moved(lite, shop, model):
    model.script(calls(("pay", A)))
    before = lite.start(profiles={"v2": {"tools": ["pay"]}})
    first, second = (before.session(profile="v2") for _ in range(2))
    waiting = first.say("Pay")
    assert "not in the settings: v2 (2)" in lite.run("doctor").stdout
    moved = second.through(lite.start())
    assert moved.send("Hi").status_code == 422
    ok(moved.api.admin.patch(f"admin/{moved.path}", profile="default"))
    assert moved.say("Hi")["profile"] == "default"

    taken = Chat(lite.start(profile={"formerly": ["v2"]}).signed_in("alice"), first.id)
    assert (ok(taken.decide(waiting))["status"], taken.say("Hi")["profile"]) == ("completed", "default")
    assert taken.api.session(profile="v2").read()["profile"] == "default"
    assert "still a profile" in lite.run("doctor", profile={"formerly": ["support"]}).stderr


def test_more_turns_than_one_page_are_all_replayed_and_listed(stack, replay):
    chat = stack.start().session().add(*[(f"q{n}", "a") for n in range(60)])
    assert sorted(changes(replay("", "--yes"))) == list(range(1, 61))
    [found] = ok(chat.api.admin.get("admin/replays"))["items"]
    assert len(chat.api.admin.all(f"admin/replays/{found['id']}/results", limit=25)) == 60


def test_a_client_that_still_names_the_former_profile_resumes_its_turn_and_finds_its_session(lite, model):
    model.script(calls(("weather", {"city": "Oslo"})))
    fields = {"model": "v2", "tools": [WEATHER]}
    first = respond(lite.start(profiles={"v2": {}}), input="Weather?", **fields)
    api = lite.start(profile={"formerly": ["v2"]})
    assert len(api.all("sessions", profile="default")) == 1
    respond(api, input=[output(first["output"][0], "Rain")], previous_response_id=first["id"], **fields)
    assert [it["status"] for it in api.admin.all("admin/turns")] == ["completed"]


def test_a_case_whose_replay_ends_early_cannot_show_what_it_lacks(lite, shop, model, replay):
    model.script(calls(("look_up", A)))
    (chat := lite.start().session()).say("Where is it?")
    expected = {"calls": ["look_up"], "does_not_call": ["refund"]}
    assert chat.api.admin.request("PUT", f"admin/suites/gate/cases/{chat.id}/1", expected).is_success
    model.script(calls(("look_up", {"order": "B"})))
    assert replay("", "--suite", "gate")["status"] == 1


def test_the_limit_on_spending_holds_at_any_concurrency(lite, model, replay):
    model.default = says("Fine.", usage={"prompt_tokens": 20, "completion_tokens": 1})
    lite.start(model=PRICED).session().add(*[("q", "a")] * 12)
    assert replay("", "--max-cost", 0.01, "--concurrency", 32, model=PRICED)["summary"]["replayed"] == 1


def test_a_replays_replies_pass_the_hook(lite, model, receiver, replay):
    receiver.answer, profile = lambda _: {"action": "replace", "text": "Card [hidden]"}, {"after_reply": receiver.url}
    model.default = says("Card 4111")
    lite.start(profile=profile).session().say("Which card?")
    assert (changes(replay("", profile=profile)), "4111" in str(lite.sql("SELECT * FROM replay_results"))) == (
        {1: []},
        False,
    )


def test_continuations_and_the_copies_in_forks_are_not_replayed(lite, model, replay):
    model.script(says("Once", finish="length"), says(" more."), says("Once", finish="length"))
    (chat := lite.start().session()).say("Go")
    ok(chat.api.post(f"{chat.path}/turns/1/continue"))
    ok(chat.api.post(f"{chat.path}/fork"))
    summary = replay()["summary"]
    assert [summary[it] for it in ("turns", "skipped", "changed")] == [2, 1, 0]


def test_a_turn_with_more_rounds_of_client_tools_than_max_steps_is_unchanged(lite, model, replay):
    script, profile = [*(calls(("weather", {"city": it})) for it in "abc"), says("Done.")], {"max_steps": 2}
    model.script(*script, *script)
    answer = respond(api := lite.start(profile=profile), input="Weather?", tools=[WEATHER])
    for _ in range(3):
        answer = respond(
            api, input=[output(answer["output"][0], "Rain")], previous_response_id=answer["id"], tools=[WEATHER]
        )
    assert changes(replay("", profile=profile)) == {1: []}


def test_a_forecast_leaves_out_what_would_be_refused(lite, replay):
    lite.start(model=PRICED).session().say("word " * 5000)
    found = replay("models.default.context_tokens = 2000", "--dry-run", model=PRICED)
    assert (found["summary"]["replayed"], "would be refused" in found["notes"]) == (0, True)
