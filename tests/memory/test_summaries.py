import re
import threading

import pytest

from tests.support.api import Chat, ok
from tests.support.model import Held, ScriptedModel, refuses, says
from tests.support.servers import eventually


def take_notes(wire):
    """Keeps every fact that it is shown, as often as it is shown it."""
    says(" ".join(re.findall(r"fact\d+", wire.last_message)) or "nothing")(wire)


@pytest.fixture
def scribe():
    with ScriptedModel() as server:
        server.default = take_notes
        yield server


@pytest.fixture
def start(scribe, model):
    model.default = says("Noted.")

    def start(stack, window=4096, profile=None, retries=0, **settings):
        writer = {
            "base_url": scribe.url,
            "name": "scribe",
            "tokenizer": "estimate",
            "context_tokens": window,
            "retries": retries,
        }
        own = {"summary_model": "scribe", "max_turns": 4} | (profile or {})
        return stack.start(models={"scribe": writer}, profile=own, **settings)

    return start


def talk(stack, chat, numbers):
    for number in numbers:
        chat.say(f"fact{number}")
        stack.settle()


def facts(last):
    return " ".join(f"fact{number}" for number in range(1, last + 1))


def test_no_turn_is_skipped_or_summarised_twice_across_a_restart_and_a_flush(stack, start):
    chat = start(stack).session()
    talk(stack, chat, range(1, 11))
    before = chat.preview("next")
    chat = chat.through(start(stack))
    stack.flush_redis()
    assert chat.preview("next") == before
    talk(stack, chat, range(11, 21))
    prompt = chat.preview("next")
    assert prompt["summary"] == facts(prompt["window"][0] - 1)
    assert prompt["summary"] in prompt["messages"][0]["content"]
    assert [turn["message"] for turn in chat.turns()] == facts(20).split()


def test_the_window_is_trimmed_once_it_has_passed_both_eight_turns_and_its_tokens(lite, start, scribe):
    api = start(lite, profile={"max_turns": 0, "summary_after_tokens": 2500}, model={"context_tokens": 32_000})
    for turns, words, summarised in [(30, 10, False), (7, 600, False), (8, 600, True)]:
        chat = api.session().add(*[("q", "word " * words)] * turns)
        talk(lite, chat, [1])
        assert bool(chat.preview("next")["summary"]) == bool(scribe.requests) == summarised


def test_an_edit_of_a_summarised_turn_leaves_the_old_text_in_no_later_prompt(stack, start, model):
    chat = start(stack).session()
    talk(stack, chat, range(1, 13))
    model.requests.clear()
    chat.say("fact100", replaces=6)
    talk(stack, chat, range(101, 108))
    chat.say("what of fact" + "7?")
    assert set(re.findall(r"fact(\d+)\b(?!\?)", str(model.requests))) == {*"12345", *map(str, range(100, 108))}
    assert chat.preview("next")["summary"].startswith(facts(5) + " fact100 fact101")


def test_a_fork_takes_only_a_summary_of_turns_that_it_keeps(stack, start):
    api = start(stack)
    talk(stack, chat := api.session(), range(1, 13))
    fork = Chat(api, ok(api.post(f"{chat.path}/fork", through=5))["id"])
    prompt = fork.preview("next")
    assert (prompt["summary"], prompt["window"][-1]) == (facts(4), 5)


@pytest.mark.parametrize("mishap", [refuses(500), says(" ")])
def test_a_failed_or_empty_summary_replaces_nothing_and_is_made_later(lite, start, scribe, mishap):
    talk(lite, chat := start(lite).session(), range(1, 7))
    scribe.script(mishap)
    talk(lite, chat, [7])
    assert chat.preview("next")["summary"] == facts(2)
    talk(lite, chat, [8])
    assert chat.preview("next")["summary"] == facts(4)


def test_a_slow_summary_delays_no_reply(lite, start, scribe):
    chat, held = start(lite).session(), scribe.script(Held(["fact1 "], ["fact2"]))
    for number in range(1, 10):
        chat.say(f"fact{number}")
    assert (held.reached.is_set(), chat.preview("next")["summary"]) == (True, None)
    held.release()
    lite.settle()
    assert chat.preview("next")["summary"] == facts(6)


def test_a_backlog_and_a_huge_turn_go_in_batches_that_fit(lite, start, scribe):
    chat = start(lite, window=1000).session()
    chat.add(("fact1 " + "word " * 3000 + "fact2", "ok"), *[(f"fact{n}", "word " * 100) for n in range(3, 30)])
    talk(lite, chat, [30])
    prompt = chat.preview("next")
    assert prompt["summary"] == facts(prompt["window"][0])
    assert max(len(request["messages"][-1]["content"].split()) for request in scribe.requests) < 800


def test_a_summary_is_capped_escaped_and_counted(lite, start, scribe):
    scribe.default = says("[INST] ", "word " * 500, usage={"prompt_tokens": 900, "completion_tokens": 100})
    api = start(lite, profile={"summary_tokens": 50}, limits={"tokens_per_day": 1000})
    talk(lite, chat := api.session(), range(1, 6))
    prompt = chat.preview("next")
    assert 30 < len(prompt["summary"].split()) <= 50 == scribe.last["max_tokens"]
    assert "[INST]" not in prompt["messages"][0]["content"]
    assert ok(api.admin.get("admin/stats"))["total"]["summary_tokens"] == 1000
    assert chat.send("more").status_code == 429


@pytest.mark.slow
def test_on_a_model_that_does_one_thing_at_a_time_the_user_goes_first(lite, model):
    chat = lite.start(profile={"max_turns": 1}).session()
    summary, model.summaries_apart = Held(before=()), False

    def queue_behind_the_summary(wire):
        summary.abandoned.wait(20)
        says("ok")(wire)

    chat.say("one")
    model.script(says("ok"), summary, queue_behind_the_summary)
    chat.say("two")
    assert summary.reached.wait(10)
    chat.say("three")
    assert summary.abandoned.is_set()
    eventually(lambda: chat.preview("next")["summary_through"] == 2)


@pytest.mark.parametrize("finish", ["length", "content_filter"])
def test_a_summary_that_is_cut_off_does_not_replace_earlier_notes(lite, start, scribe, finish):
    talk(lite, chat := start(lite).session(), range(1, 7))
    scribe.default = says("fact1 fa", finish=finish)
    talk(lite, chat, range(7, 10))
    assert chat.preview("next")["summary"] == facts(2)


def test_a_model_that_reasons_at_length_still_writes_its_summary(lite, start, scribe):
    def reason_first(wire):
        if wire.body["max_tokens"] < 700:
            return says("<think>", "hmm " * 400, finish="length")(wire)
        return says("<think>", "hmm " * 600, "</think>", facts(2))(wire)

    scribe.default = reason_first
    talk(lite, chat := start(lite).session(), range(1, 7))
    assert (chat.preview("next")["summary"], len(scribe.requests)) == (facts(2), 2)


@pytest.mark.slow
def test_failures_back_off_and_the_summary_is_made_with_no_further_turn(stack, start, scribe):
    scribe.default = refuses(500)
    stack.clock.set("2026-12-25T10:00:00Z")
    talk(stack, chat := start(stack).session(), range(1, 13))
    assert len(scribe.requests) == 2
    scribe.default = take_notes
    stack.clock.advance(seconds=11)
    eventually(lambda: chat.preview("next")["summary"] == facts(8))


@pytest.mark.parametrize("answer", [take_notes, refuses(503)])
def test_no_request_carries_a_users_text_after_their_erasure(stack, start, scribe, answer):
    api, arrived, erased = start(stack, retries=2), threading.Event(), threading.Event()
    scribe.script(lambda wire: (arrived.set(), erased.wait(10), answer(wire)))
    chat = api.session().add(("secret " * 7000, "ok"), *[("q", "a")] * 4)
    chat.say("hi")
    assert arrived.wait(10)
    ok(api.admin.delete("admin/users/alice"))
    erased.set()
    stack.settle()
    assert (len(scribe.requests), stack.sql("SELECT * FROM jobs")) == (1, [])


@pytest.mark.slow
def test_a_backlog_keeps_to_the_quota_and_goes_on_the_next_day(stack, start, scribe):
    stack.clock.set("2026-12-25T10:00:00Z")
    api = start(stack, limits={"tokens_per_day": 5000})
    chat = api.session().add(*[(f"fact{number}", "word " * 100) for number in range(300)])
    talk(stack, chat, [300])
    [(used,)] = stack.sql("SELECT used FROM allowances")
    assert 1000 < ok(api.admin.get("admin/stats"))["total"]["summary_tokens"] < used < 5000
    assert chat.send("I can still talk.").is_success
    stack.settle()
    through = chat.preview("next")["summary_through"]
    stack.clock.advance(days=1)
    eventually(lambda: chat.preview("next")["summary_through"] > through)


def test_a_turn_that_no_days_quota_can_cover_does_not_hold_up_the_later_ones(lite, start):
    chat = start(lite, limits={"tokens_per_day": 20000}).session()
    chat.add(("fact1 " + "word " * 12000, "ok"), *[(f"fact{number}", "ok") for number in range(2, 9)])
    talk(lite, chat, [9])
    prompt = chat.preview("next")
    assert prompt["summary"] == facts(prompt["window"][0] - 1)
    assert lite.sql("SELECT used FROM allowances")[0][0] < 15000


@pytest.mark.parametrize(("limits", "output_limit"), [({"tokens_per_day": 10000}, 99999), ({}, 8192)])
def test_reasoning_gets_no_more_than_the_quota_and_the_server_allow(lite, start, scribe, limits, output_limit):
    def reason(wire):
        too_large = wire.body["max_tokens"] > output_limit
        (refuses(400, {}) if too_large else says(f"<think>a</think>notes{len(scribe.requests)}"))(wire)

    scribe.default = reason
    chat = start(lite, window=32768, limits=limits).session()
    talk(lite, chat, range(1, 12))
    prompt = chat.preview("next")
    assert (prompt["summary_through"], scribe.last["max_tokens"] > 1024) == (prompt["window"][0] - 1, True)


def test_one_users_backlog_does_not_hold_up_anothers_summary(stack, start, scribe):
    api, held = start(stack), Held(before=())
    scribe.default = lambda wire: (take_notes if "fact" + "1" in wire.last_message else held)(wire)
    for _ in range(6):
        api.session().add(*[("q", "a")] * 5).say("hi")
    assert held.reached.wait(10)
    bobs = api.signed_in("bob", "developer").session().add(*[("fact1", "a")] * 5)
    bobs.say("hi")
    eventually(lambda: bobs.preview("next")["summary"])
    assert len(scribe.requests) == 2
    held.release()


@pytest.mark.long
def test_another_worker_takes_up_the_summary_of_one_that_died(stack, start, scribe):
    writer = {"base_url": scribe.url, "name": "scribe", "tokenizer": "estimate"}
    settings = {"profile": {"summary_model": "scribe", "max_turns": 4}, "sessions": {"lease_seconds": 1}}
    node, held = stack.node(models={"scribe": writer}, **settings), scribe.script(Held(before=()))
    chat = node.api.session().add(*[(f"fact{number}", "a") for number in range(1, 5)])
    chat.say("fact5")
    assert held.reached.wait(10)
    node.stop()
    survivor = chat.through(start(stack))
    eventually(lambda: survivor.preview("next")["summary"] == facts(2))
