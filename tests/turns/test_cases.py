"""Users who ask for a person, when nobody comes and when somebody does."""

import pytest

from tests.support.api import Chat, of_type, ok, refusal, states
from tests.support.model import calls, says
from tests.support.servers import eventually
from tests.support.uploads import image

DESK = {"profile": {"tools": ["hand_over"]}}
HOURS = {"handover": {"hours": {"mon": "09:00-12:00, 13:00-18:00", "fri": "22:00-02:00"}}, "timezone": "Asia/Shanghai"}


def inbox(api):
    with api.staff().events("GET", "admin/inbox/events") as events:
        return [it["session"] for it in next(events).data["items"]]


def ended(chat, count):
    return eventually(lambda: (turns := chat.turns())[count - 1 :] and turns[-1]["finished_at"] and turns)


def test_when_nobody_comes_the_user_is_told_and_answered_and_the_case_stays_open(stack, model, receiver):
    stack.clock.set("2026-03-02T10:00:00Z")
    events = ["handover.missed", "handover.contact_left"]
    chat = stack.start(webhooks=[{"url": receiver.url, "events": events}], **DESK).session()
    stack.start(webhooks=[{"url": receiver.url, "events": events}], **DESK)
    chat.hand_over(reason="发票")
    assert chat.say("请问有人吗")["notice"] == chat.say("ok")["notice"] == "人工客服将在本对话中回复您。"
    model.script(calls(("hand_over", {})), says("我来帮您。"))
    stack.clock.advance(seconds=301)
    *_, notice, answer = ended(chat, 4)
    assert ("暂无人工客服" in notice["reply"], answer["reply"], states(answer)) == (True, "我来帮您。", ["failed"])
    assert all(it in model.requests[0]["messages"][-1]["content"] for it in ("请问有人吗", "back with you"))
    assert chat.prompt(4)["messages"] == model.requests[0]["messages"]

    ok(chat.api.request("PUT", f"{chat.path}/contact", {"contact": "li@example.com"}))
    [case] = inbox(chat.api)
    assert (case["handler"], case["handover_reason"], case["contact"]) == ("bot", "发票", "li@example.com")
    assert case["waiting_since"] == "2026-03-02T10:00:00Z"
    assert [it["type"] for it in eventually(lambda: receiver.bodies[1:] and receiver.bodies)] == events
    ok(chat.set_handler("human"))
    assert ok(chat.set_handler("bot"))["needs_follow_up"]
    assert [it["id"] for it in chat.api.admin.all("admin/sessions", needs_follow_up=True)] == [chat.id]
    assert not ok(chat.api.staff().patch(f"admin/{chat.path}", needs_follow_up=False))["needs_follow_up"]
    assert (chat.api.admin.all("admin/sessions", needs_follow_up=True), len(chat.turns())) == ([], 4)


def test_the_wait_runs_only_while_staff_owe_an_answer(lite):
    lite.clock.set("2026-03-02T10:00:00Z")
    chat = lite.start(**DESK).session()
    ok(chat.staff_says("Hello"))
    lite.clock.advance(hours=1)
    lite.service.handovers.end_overdue_waits()
    assert [(it["handler"], it["waiting_since"]) for it in inbox(chat.api)] == [("human", None)]
    chat.say("Still there?")
    lite.clock.advance(seconds=200)
    chat.say("Hello?")
    assert chat.read()["waiting_since"] == "2026-03-02T11:00:00Z"
    lite.clock.advance(seconds=100)
    assert "Nobody from our team" in ended(chat, 5)[3]["reply"]
    assert [(it["handler"], it["assignee"], it["needs_follow_up"]) for it in [chat.read()]] == [("bot", None, True)]


def test_staff_who_take_a_session_and_leave_do_not_keep_it(lite):
    chat = lite.start().session()
    ok(chat.set_handler("human"))
    lite.clock.advance(seconds=301)
    assert (ended(chat, 1)[0]["parts"][0]["role"], inbox(chat.api)[0]["needs_follow_up"]) == ("service", True)


@pytest.mark.parametrize("by", ["staff", "user"])
def test_a_message_that_is_left_is_answered_with_the_users_claims_and_articles(lite, model, by):
    profile = {"system": "Plan {{ claims.plan }}.", "claims": ["plan"], "knowledge": ["help"]}
    api = lite.start(profile=profile)
    ok(
        api.admin.request(
            "PUT", "admin/knowledge/help/documents/returns", {"text": "Kettles can be returned in 30 days."}
        )
    )
    chat = api.signed_in("bob", plan="gold").session()
    chat.hand_over()
    chat.say("Can I return a kettle?")
    session = ok(chat.set_handler("bot") if by == "staff" else chat.api.delete(f"{chat.path}/handover"))
    assert ([it["id"] for it in of_type(ended(chat, 2)[1], "source")], session["needs_follow_up"]) == (
        ["returns"],
        False,
    )
    assert (model.last["messages"][0]["content"], "return a kettle" in model.said[-1]) == ("Plan gold.", True)


def test_the_model_is_told_that_the_conversation_is_back(lite, model):
    model.script(calls(("hand_over", {})))
    chat = lite.start(**DESK).session()
    chat.say("A person")
    ok(chat.set_handler("bot"))
    chat.say("Hello")
    assert "come back to you" in model.said[2]


@pytest.mark.parametrize(
    ("local", "is_open"),
    [
        ("02T09:00", True),
        ("02T12:30", False),
        ("02T17:59", True),
        ("02T18:00", False),
        ("03T10:00", False),
        ("07T01:59", True),
        ("07T02:00", False),
    ],
)
def test_office_hours_are_in_the_services_zone(lite, local, is_open):
    lite.clock.set(f"2026-03-{local}+08:00")
    chat = lite.start(**HOURS).session(language="zh")
    session = chat.hand_over()
    assert (session["handler"], session["needs_follow_up"]) == ("human" if is_open else "bot", True)
    assert ["非工作时间" in it["reply"] for it in chat.turns()] == [True] * (not is_open)


def test_outside_office_hours_the_model_goes_on(lite, model):
    lite.clock.set("2026-03-02T03:00+08:00")
    model.script(calls(("hand_over", {"reason": "Angry"})), says("They are away."))
    chat = lite.start(**HOURS, **DESK).session()
    turn = chat.say("I would like to talk to a person")
    assert (turn["reply"], turn["notice_code"], "mon 09:00" in model.said[-1]) == (
        "They are away.",
        "outside_hours",
        True,
    )
    assert [(it["handler"], it["handover_reason"]) for it in inbox(chat.api)] == [("bot", "Angry")]


@pytest.mark.parametrize("hours", ["9-18", "09:00-25:00", "10:00-10:00", ""])
def test_bad_office_hours_are_named(lite, hours):
    assert "handover.hours.mon" in lite.run("doctor", handover={"hours": {"mon": hours or " "}}).output


def test_a_chat_ui_is_told_of_the_person_and_stays_in_the_session(lite, model):
    model.script(calls(("hand_over", {})))
    api, messages, sessions = lite.start(**DESK).signed_in("bob"), [], set()
    for text in ("我要人工", "在吗", "你好"):
        messages.append({"role": "user", "content": text})
        response = api.post("/v1/chat/completions", model="default", messages=messages)
        messages.append({"role": "assistant", "content": ok(response)["choices"][0]["message"]["content"]})
        sessions.add(response.headers["X-Session-Id"])
    assert ({it["content"] for it in messages[1::2]}, len(model.requests)) == ({"人工客服将在本对话中回复您。"}, 1)
    [chat] = [Chat(api, it) for it in sessions]
    response = ok(api.post("/v1/responses", input="Hello, is there anyone?", conversation=chat.id))
    assert (response["output"][0]["content"][0]["text"], len(chat.turns())) == (
        "A person will answer, in this session.",
        4,
    )


def test_the_operator_words_notices_and_greetings_and_adds_languages(lite):
    notices = {"handed_over": {"de": "Einen Moment.", "zh": "请稍候。", "zh-TW": "請稍候。"}}
    greeting = {"en": "Hello!", "zh-CN": "您好！"}
    api = lite.start(notices=notices, language="de", profile={"greeting": greeting})

    def notice(message, accepted):
        chat = Chat(api, ok(api.post("sessions", {"Accept-Language": accepted}))["id"])
        chat.hand_over()
        return chat.say(message)["notice"]

    assert notice("Guten Tag, wo ist meine Bestellung geblieben?", "en") == notice("42", "fr") == "Einen Moment."
    assert [notice("我的 iPhone 坏了", it) for it in ("en", "zh-TW")] == ["请稍候。", "請稍候。"]
    assert (
        notice("42", "en-GB")
        == notice("Where is the parcel for 王伟 now?", "zh")
        == "A person will answer, in this session."
    )
    listed = (api.request("GET", "profiles", None, {"Accept-Language": it}) for it in ("fr, zh;q=0.5", "fr", "*"))
    assert [ok(it)["items"][0]["greeting"] for it in listed] == ["您好！", "Hello!", "Hello!"]


@pytest.mark.parametrize(
    ("profile", "offered"), [({}, False), ({"tools": ["hand_over"]}, True), ({"handover": True}, True)]
)
def test_a_profile_says_whether_to_offer_a_person(lite, profile, offered):
    assert lite.start(profile=profile).all("profiles")[0]["handover"] == offered


def test_staff_attach_files_which_become_the_users(stack, model):
    chat = stack.start().signed_in("bob", "developer").session()
    uploads = [chat.api.staff().upload(*it) for it in [("label.txt", b"Return label"), ("map.png", image("PNG"))]]
    assert refusal(chat.staff_says("", by="agent-2", attachments=uploads))[0] == 404
    turn = ok(chat.staff_says("", key="k", attachments=uploads))
    assert ok(chat.staff_says("", key="k", attachments=uploads)) == turn
    [label, _] = files = of_type(chat.turn(1), "file")
    assert ({it["role"] for it in files}, chat.api.get(f"files/{label['file_id']}/content").text) == (
        {"agent"},
        "Return label",
    )
    ok(chat.set_handler("bot"))
    chat.say("Thanks")
    assert ('"map.png"' in model.said[1], "image_url" in str(model.last)) == (True, False)
    assert chat.prompt(2)["messages"] == model.last["messages"]
    assert ok(chat.api.admin.delete("admin/users/bob"))["files"] == 2


def test_notes_are_for_staff_alone_and_are_in_backups(stack, model):
    chat = stack.start().session()
    api, path = chat.api, f"admin/{chat.path}/notes"
    for _ in range(2):
        ok(api.staff().post(path, text="A zebra of a customer"))
    chat.say("Hello zebra")
    seen = [api.get(it).text for it in (chat.path, f"{chat.path}/turns", "me/export")]
    assert ("customer" in str([seen, model.requests]), api.all("sessions", q="customer")) == (False, [])
    notes, export = ok(api.staff().get(path))["items"], api.admin.get("admin/export").content
    ok(api.admin.delete("admin/users/alice"))
    assert stack.sql("SELECT * FROM notes") == []
    ok(api.admin.request("POST", "admin/import", export))
    assert ([it["author"] for it in notes], ok(api.staff().get(path))["items"]) == (["agent-1"], notes)


def test_a_case_that_staff_keep_open_stays_so_after_a_missed_wait_and_an_answer(lite):
    chat = lite.start().session()
    ok(chat.api.staff().patch(f"admin/{chat.path}", needs_follow_up=True))
    chat.hand_over()
    lite.clock.advance(seconds=301)
    eventually(lambda: chat.read()["handler"] == "bot")
    ok(chat.staff_says("Sorry for the wait."))
    assert ok(chat.set_handler("bot"))["needs_follow_up"]


def test_a_late_answer_keeps_the_profile_that_an_admin_has_given_the_session(lite, model):
    chat = lite.start(profiles={"vip": {"system": "Be lavish."}}).session()
    chat.hand_over()
    chat.say("Anyone there?")
    ok(chat.api.admin.patch(f"admin/{chat.path}", profile="vip"))
    ok(chat.set_handler("bot"))
    eventually(lambda: chat.turns()[-1]["reply"].startswith("re: "))
    assert (chat.read()["profile"], model.last["messages"][0]["content"]) == ("vip", "Be lavish.")


def test_a_wait_that_is_restored_from_a_backup_still_ends(lite):
    chat = lite.start().session()
    chat.hand_over()
    backup = chat.api.admin.get("admin/export").content
    ok(chat.api.admin.delete(f"admin/{chat.path}"))
    assert ok(chat.api.admin.request("POST", "admin/import", backup))["counts"]["imported"] == 1
    lite.clock.advance(seconds=301)
    eventually(lambda: chat.read()["handler"] == "bot")


def test_the_notice_in_place_of_a_reply_can_be_referred_to_and_reloaded(lite):
    chat = lite.start().session()
    chat.hand_over()
    [item] = ok(chat.api.post("/v1/responses", input="Hello?", conversation=chat.id))["output"]
    resent = [{"role": "user", "content": "Hello?"}, {"type": "item_reference", "id": item["id"]}]
    ok(chat.api.post("/v1/responses", {"X-Session-Id": chat.id}, input=[*resent, {"role": "user", "content": "Well?"}]))
    reloaded = ok(chat.api.get(f"ai-sdk/chat/{chat.id}/messages"))["items"]
    assert reloaded[1]["parts"] == [{"type": "text", "text": item["content"][0]["text"]}]
