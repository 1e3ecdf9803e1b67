"""Forwarded claims, private results, titles, and profiles that require a claim."""

import json

import pytest

from chatsvc.domain.errors import SetupError
from tests.support.api import Chat, of_type, ok, refusal, states
from tests.support.model import calls, says

A = {"order": "A"}
TOKEN = "shop-token-zqxjv"


def test_a_tool_gets_the_users_claims_and_nothing_keeps_them(stack, shop, model, logged):
    forwarding = {"forward_claims": ["shop_token", "org.id", "absent"]}
    tools = {"look_up": forwarding, "pay": forwarding, "refund": forwarding | {"approval": "agent"}}
    api = stack.start(tools=tools)
    chat = api.signed_in("bob", shop_token=TOKEN, org={"id": 7}, other="x").session()
    shop.answers.append((401, "text/plain", f"Bad token {TOKEN}".encode()))
    model.script(calls(("look_up", A), ("pay", A)), calls(("refund", A)))
    waiting = chat.say("Go")
    assert of_type(waiting, "tool_result")[0]["output"].endswith("Bad token [hidden]")
    kept = [api.admin.get("admin/export").text, stack.sql("SELECT * FROM turns"), logged]
    waiting = ok(chat.through(api.signed_in("bob", shop_token="a newer token")).decide(waiting))
    decision = [{"id": of_type(waiting, "tool_call")[-1]["id"], "approved": True}]
    ok(
        api.signed_in("ann", "agent", shop_token="of staff").post(
            f"admin/{chat.path}/turns/1/resume", approvals=decision
        )
    )
    assert [it.get("claims") for it in shop.calls] == [
        {"shop_token": TOKEN, "org.id": 7},
        {"shop_token": "a newer token"},
        None,
    ]
    assert "zqxjv" not in str([kept, model.requests])


def test_a_claim_cannot_be_both_forwarded_and_shown_to_the_model(lite, shop):
    with pytest.raises(SetupError, match=r"would store 'shop\.token'"):
        lite.start(tools={"pay": {"forward_claims": ["shop.token"]}}, profile={"claims": ["shop"]})


@pytest.mark.parametrize("scope", ["", "developer"])
@pytest.mark.parametrize("status", [200, 500])
def test_a_private_result_reaches_the_model_and_staff_and_no_route_of_the_users(lite, shop, model, scope, status):
    result = {"margin": "zqxjv", "context": [{"id": "d", "title": "zqxjv memo", "text": "zqxjv"}]}
    shop.answers.extend([(status, "application/json", json.dumps(result).encode())] * 9)
    model.summaries_apart, api = (
        False,
        lite.start(tools={"look_up": {"private": True}}, profile={"max_turns": 2}).signed_in("bob", scope),
    )
    model.default = lambda wire: (
        says("Notes: zqxjv")
        if wire.asks_for_summary
        else says("See [d].")
        if wire.body["messages"][-1]["role"] == "tool"
        else calls(("look_up", A))
    )(wire)
    chat, asked = api.session(), [{"role": "user", "content": "Hi"}]
    seen = [chat.send("Hi", **options).text for options in ({}, {"stream": True}, {"stream": True, "events": "parts"})]
    assert "zqxjv" in model.requests[1]["messages"][-1]["content"]
    seen.append(api.post("ai-sdk/chat", id=chat.id, messages=asked).text)
    for stream in (False, True):
        seen.append(api.post("/v1/responses", input=f"{stream}", conversation=chat.id, stream=stream).text)
        seen.append(
            api.post(
                "/v1/chat/completions",
                model="default",
                messages=[{"role": "user", "content": f"{stream}"}],
                stream=stream,
            ).text
        )
    lite.settle()
    with chat.listen("0") as events:
        seen += [next(events) for _ in range(6)]
    later = lite.start().signed_in("bob", scope)  # the tool is no longer private
    fork = Chat(later, ok(api.post(f"{chat.path}/fork"))["id"])
    paths = [
        f"{it.path}/turns{rest}" for it in (chat, fork) for rest in ("", "/1", "/1/versions", "/1/events?events=parts")
    ]
    paths += [
        "me/export",
        f"ai-sdk/chat/{chat.id}/messages",
        f"/v1/conversations/{chat.id}/items",
        f"/v1/responses/resp_{chat.id}_5",
    ]
    answers = [later.get(it) for it in paths] + [later.post(f"{chat.path}/turns/1/cancel")]
    assert all(it.is_success for it in answers)
    assert ("zqxjv" in str([seen, [it.text for it in answers]]), later.all("sessions", q="zqxjv")) == (False, [])
    assert (of_type(chat.turn(1), "tool_call")[0]["is_private"], of_type(chat.turn(1), "tool_result")[0]["output"]) == (
        True,
        None,
    )
    assert "zqxjv" in api.staff().get(f"admin/{chat.path}/turns").text


def test_a_tools_title_is_in_the_users_language(lite, shop, model):
    tools = {"look_up": {"title": {"en": "Find the order", "zh-CN": "查询订单"}}, "refund": {"title": "Refund"}}
    model.script(calls(("look_up", A), ("refund", A)))
    chat = lite.start(tools=tools).session()
    assert [it["title"] for it in of_type(chat.say("我的订单呢"), "tool_call")] == ["查询订单", "Refund"]
    assert of_type(chat.api.admin.all("admin/turns")[0], "tool_call")[0]["title"] == "Find the order"


@pytest.mark.parametrize(
    ("claims", "allowed"),
    [({"role": "employee"}, True), ({"role": ["a", "manager"]}, True), ({"role": "employees"}, False), ({}, False)],
)
def test_a_profile_requires_a_claim_whatever_the_scope(lite, claims, allowed):
    profiles = {"internal": {"requires": {"role": ["employee", "manager"]}}}
    api = lite.start(profiles=profiles).signed_in("bob", "developer", **claims)
    asked = {"model": "internal", "messages": [{"role": "user", "content": "Hi"}]}
    answers = [
        api.post("sessions", profile="internal"),
        api.post("expansions", profile="internal", message="Hi"),
        api.post("/v1/chat/completions", **asked),
        api.post("/v1/chat/completions", {"X-Session-Id": api.session().id}, **asked),
    ]
    assert [it.status_code != 403 for it in answers] == [allowed] * 4
    assert ["internal" in api.get(it).text for it in ("profiles", "/v1/models")] == [allowed] * 2


def test_someone_who_has_lost_the_claim_can_neither_write_nor_approve(lite, shop, model):
    api = lite.start(profile={"requires": {"org.staff": True}})
    model.script(calls(("pay", A)))
    chat = api.signed_in("bob", org={"staff": True}).session()
    waiting, later = chat.say("Pay"), chat.through(api.signed_in("bob", org={"staff": 1}))
    assert [refusal(it)[0] for it in (later.send("Hi"), later.decide(waiting))] == [403, 403]
    assert (states(ok(chat.decide(waiting))), shop.names) == (["done"], ["pay"])
