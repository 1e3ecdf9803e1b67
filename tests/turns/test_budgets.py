"""Daily budgets in money."""

import pytest

from chatsvc.domain.errors import SetupError
from tests.support.api import Api, ok, refusal
from tests.support.model import Held, calls, says
from tests.support.servers import eventually

PRICED = {"price": {"prompt": 1000, "reply": 0}}


@pytest.fixture(autouse=True)
def each_request_costs_one(lite, model):
    lite.clock.set("2026-03-02T15:00:00Z")
    model.default = says("Fine.", usage={"prompt_tokens": 1000, "completion_tokens": 1})
    lite.base["models"]["default"] |= PRICED | {"context_tokens": 100_000}


def guest(api):
    return Api(api.http, ok(api.http.post("/api/v1/guests"))["token"])


@pytest.mark.parametrize(
    ("settings", "allowed"),
    [
        ({"budgets": {"total_per_day": 2}}, [False, False, False, False]),
        ({"budgets": {"guests_per_day": 2}}, [False, False, True, True]),
        ({"budgets": {"user_per_day": 2}}, [False, True, True, True]),
        ({"profile": {"budget_per_day": 2}}, [False, False, False, True]),
    ],
)
def test_each_budget_holds_across_workers_until_midnight(stack, settings, allowed):
    settings |= {"guests": {"enabled": True}, "timezone": "Asia/Shanghai", "profiles": {"other": {}}}
    api, there = stack.start(**settings), stack.start(**settings)
    chat = guest(api).session()
    chat.say("One")
    chat.through(Api(there.http, chat.api.token)).say("Two")
    chats = [chat, guest(there).session(), api.session(), api.session(profile="other")]
    assert [it.send("Three").is_success for it in chats] == allowed
    refused = chat.send("还在吗")
    assert (*refusal(refused), refused.headers["Retry-After"]) == (
        429,
        "budget_exceeded",
        "智能助手今日的使用额度已用完，请明天再试。",
        "3600",
    )
    stack.clock.advance(hours=1)
    assert chat.say("Four")["number"] == 3


def test_a_user_whose_name_begins_like_a_guests_is_no_guest(lite):
    chat = lite.start(budgets={"guests_per_day": 1}).signed_in("guest-relations", "").session()
    assert [chat.send("Hi").is_success for _ in range(3)] == [True] * 3


def test_past_a_budget_the_user_still_reaches_a_person_and_is_never_left_without_a_word(lite, model):
    chat = lite.start(budgets={"total_per_day": 1}).session()
    chat.say("One")
    assert refusal(chat.api.post("/v1/responses", input="Hi", store=False))[0] == 429
    chat.hand_over()
    assert chat.say("Please help me with this")["handed_over"]
    ok(chat.set_handler("bot"))
    assert ("limit for today" in chat.turns()[-1]["reply"], len(model.requests)) == (True, 1)


def test_a_running_turn_ends_and_the_one_queued_behind_it_is_refused(lite, model):
    api = lite.start(budgets={"total_per_day": 1})
    held, chat = model.script(Held()), api.session()
    with chat.stream("One") as first, chat.stream("Two", if_busy="enqueue") as second:
        held.reached.wait(30)
        api.session().say("Spend it")
        held.release()
        assert (list(first)[-1].data["status"], list(second)[-1].data["error"]["code"]) == (
            "completed",
            "budget_exceeded",
        )


def test_titles_summaries_and_embeddings_count_and_wait_once_it_is_spent(lite, model):
    model.summaries_apart = False
    model.documents["/v1/embeddings"] = lambda body: {
        "data": [{"embedding": [1, 0]} for _ in body["input"]],
        "usage": {"prompt_tokens": 1000},
    }
    profile = {"title_model": "default", "embedding_model": "vectors", "max_turns": 2}
    api = lite.start(
        budgets={"total_per_day": 12},
        profile=profile,
        models={"vectors": {"base_url": model.url, "name": "v", **PRICED}},
    )
    chat = api.session()
    while chat.send("Tell me about kettles").is_success:
        lite.settle()
    usage = ok(api.admin.get("admin/usage", by="purpose"))
    assert {it["key"] for it in usage["items"]} == {"turn", "title", "summary", "embedding"}
    assert 12 <= usage["total"]["cost"] <= 14
    assert api.metric("chatsvc_budget_used_ratio") == pytest.approx(usage["total"]["cost"] / 12)


def test_a_webhook_warns_once_at_four_fifths_even_if_the_session_is_gone(stack, receiver):
    hook = {"url": receiver.url, "events": ["budget.warning", "budget.exceeded"]}
    api = stack.start(budgets={"total_per_day": 5, "user_per_day": 100}, webhooks=[hook])
    for count in range(1, 6):
        (chat := api.session()).say("Hi")
        api.delete(chat.path)
        assert api.metric('chatsvc_budget_used_ratio{budget="total"') == count / 5
    eventually(lambda: receiver.bodies[1:] and not api.admin.all("admin/webhooks/deliveries"))
    about = {"budget": "total", "limit": 5, "user": None, "profile": None}
    assert [(it["type"], it["data"]) for it in receiver.bodies] == [
        ("budget.warning", about | {"share": 0.8}),
        ("budget.exceeded", about | {"share": 1}),
    ]
    assert api.metric('chatsvc_budget_used_ratio{budget="user"') == 0.05


def test_erasing_a_user_takes_their_warning_and_leaves_their_budget_spent(lite, receiver):
    receiver.answer = lambda _: 500
    api = lite.start(budgets={"user_per_day": 1}, webhooks=[{"url": receiver.url, "events": ["budget.warning"]}])
    api.session().say("Hi")
    assert [it["session_id"] for it in api.admin.all("admin/webhooks/deliveries")] == [None]
    api.delete("me")
    assert (api.admin.all("admin/webhooks/deliveries"), api.session().send("Hi").status_code) == ([], 429)


@pytest.mark.parametrize("use", ["fallback", "summary_model", "title_model", "embedding_model"])
def test_a_budget_with_a_model_that_has_no_price_stops_start_up(lite, model, use):
    named = {"model": {"fallback": ["other"]}} if use == "fallback" else {"profile": {use: "other"}}
    with pytest.raises(SetupError, match=r"budgets\.total_per_day cannot be kept, since models\.other has no price"):
        lite.start(budgets={"total_per_day": 1}, models={"other": {"base_url": model.url, "name": "x"}}, **named)


def test_past_a_budget_a_decision_is_carried_out_and_leads_to_no_other(lite, shop, model):
    model.default = calls(("pay", {"order": "A"}), usage={"prompt_tokens": 1000, "completion_tokens": 1})
    chat = lite.start(budgets={"total_per_day": 1}).session()
    waiting = chat.say("Pay")
    chat.hand_over()
    chat.say("And another thing")
    ok(chat.api.delete(f"{chat.path}/handover"))
    assert (ok(chat.decide(waiting))["status"], shop.names) == ("completed", ["pay"])


def test_a_token_for_metrics_reads_the_cost_and_the_inbox_and_no_conversation(stack):
    chat = stack.start().session()
    chat.say("One")
    chat.hand_over()
    stack.clock.advance(seconds=40)
    scraper = chat.api.signed_in("prometheus", "metrics")
    assert {
        'chatsvc_cost_today{profile="default"} 1.0',
        'chatsvc_inbox_sessions{kind="waiting"} 1.0',
        'chatsvc_inbox_longest_wait_seconds{kind="waiting"} 40.0',
    } <= set(scraper.get("/metrics").text.splitlines())
    assert refusal(scraper.get("admin/sessions"))[0] == 403
