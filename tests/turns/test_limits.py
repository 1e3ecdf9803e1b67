from tests.support.api import refusal
from tests.support.database_faults import Outage, intercept
from tests.support.model import Held, says


def test_the_rate_limit_holds_across_workers_and_stores_nothing(stack):
    stack.clock.set("2026-12-25T10:00:00Z")
    first, second = (stack.start(limits={"turns_per_minute": 2}) for _ in range(2))
    chat = first.session()
    chat.say("one")
    stack.clock.advance(seconds=20)
    chat.through(second).say("two")
    for response in (chat.send("three"), second.post("expansions", profile="default", message="three")):
        assert (refusal(response)[:2], response.headers["Retry-After"]) == ((429, "rate_limited"), "40")
    assert [session["turn_count"] for session in first.all("sessions")] == [2]
    assert first.signed_in("bob").session().send("hi").is_success
    stack.clock.advance(seconds=40)
    assert chat.say("three")["number"] == 3


def test_the_quota_outlasts_a_flush_and_a_deletion_until_local_midnight(stack, model):
    stack.clock.set("2026-12-25T15:00:00Z")
    api = stack.start(limits={"tokens_per_day": 100}, timezone="Asia/Shanghai")
    model.script(says("ok", usage={"prompt_tokens": 60, "completion_tokens": 40}))
    chat = api.session()
    chat.say("one")
    api.delete(chat.path)
    stack.flush_redis()
    response = api.session().send("two")
    assert (refusal(response)[:2], response.headers["Retry-After"]) == ((429, "quota_exceeded"), "3600")
    stack.clock.advance(hours=1)
    assert api.session().send("two").is_success


def test_past_its_limit_of_running_turns_a_worker_is_overloaded(lite, model):
    api, held = lite.start(limits={"running_turns": 1}), model.script(Held())
    waiting = api.session()
    with api.session().stream("one") as events:
        response = waiting.send("two")
        assert (refusal(response)[:2], response.headers["Retry-After"]) == ((503, "overloaded"), "1")
        held.release()
        list(events)
    assert waiting.say("two")["number"] == 1


def test_a_commit_whose_answer_is_lost_draws_on_the_quota_once(stack, model, monkeypatch):
    chat = stack.start(limits={"tokens_per_day": 100}).session()
    intercept(monkeypatch, Outage(lambda it: it.ends_a_run, committed=True, times=1))
    model.script(says("ok", usage={"prompt_tokens": 40, "completion_tokens": 20}))
    assert chat.say("one")["status"] == "completed"
    assert chat.send("two").is_success


def test_a_refused_completion_adds_no_history_and_changes_no_profile(stack):
    api = stack.start(limits={"turns_per_minute": 1})
    chat = api.session()
    chat.say("one")
    messages = [{"role": role, "content": "x"} for role in ("user", "assistant", "user")]
    for sent in (messages, messages[:1]):
        response = api.post("/v1/chat/completions", {"X-Session-Id": chat.id}, model="creative", messages=sent)
        assert response.status_code == 429
    assert (chat.read()["turn_count"], chat.read()["profile"]) == (1, "default")
