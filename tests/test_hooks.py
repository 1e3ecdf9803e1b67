"""The hooks `before_turn` and `after_reply`, at a URL."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from standardwebhooks import Webhook

from chatsvc.domain.requests import ExistingSession, TurnRequest
from tests.support.api import Chat, of_type, ok, refusal, states, text_of
from tests.support.model import Held, calls, says, thinks
from tests.support.openai_api import CHAT_WEATHER, WEATHER, ResendingClient, output, respond
from tests.support.receiver import SIGNING_SECRET
from tests.support.shop import Hold

CARD = "4111111111111111"


def moderate(call):
    if "forbidden" in call["text"]:
        return {"action": "block", "text": "Not here."}
    hidden = re.sub(r"\d{16}", "[card]", call["text"])
    return {"action": "allow"} if hidden == call["text"] else {"action": "replace", "text": hidden}


@pytest.fixture
def before(lite, receiver):
    lite.base["profiles"]["default"]["before_turn"], receiver.answer = receiver.url, moderate
    return receiver


@pytest.fixture
def after(lite, receiver):
    lite.base["profiles"]["default"]["after_reply"], receiver.answer = receiver.url, moderate
    return receiver


def everything_stored(stack):
    return str([stack.sql(f"SELECT * FROM {table}") for table in ("sessions", "turns", "search_index")])


def user(text):
    return {"role": "user", "content": text}


WAYS_IN = {
    "native": lambda chat, text: chat.send(text),
    "expansion": lambda chat, text: chat.api.post("expansions", profile="default", message=text),
    "preview": lambda chat, text: chat.api.post(f"{chat.path}/preview", message=text),
    "import": lambda chat, text: chat.api.post(f"{chat.path}/import", turns=[{"message": text, "reply": "a"}]),
    "chat": lambda chat, text: chat.api.post("/v1/chat/completions", model="default", messages=[user(text)]),
    "responses": lambda chat, text: chat.api.post("/v1/responses", input=text),
    "unstored": lambda chat, text: chat.api.post("/v1/responses", input=text, store=False),
    "conversation": lambda chat, text: chat.api.post("/v1/conversations", items=[user(text)]),
    "items": lambda chat, text: chat.api.post(f"/v1/conversations/{chat.id}/items", items=[user(text)]),
    "ai-sdk": lambda chat, text: chat.api.post("ai-sdk/chat", id="own", messages=[user(text)]),
    "reason": lambda chat, text: chat.api.post(f"sessions/{chat.api.session().id}/handover", reason=text),
    "another profile": lambda chat, text: (
        chat.hand_over()
        and chat.api.post("/v1/chat/completions", {"X-Session-Id": chat.id}, model="creative", messages=[user(text)])
    ),
    "to a human": lambda chat, text: chat.hand_over() and chat.send(text),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_a_message_is_replaced_or_blocked_before_it_is_stored_or_sent(lite, before, model, way):
    chat = lite.start().session()
    response = WAYS_IN[way](chat, f"My card is {CARD}")
    assert refusal(WAYS_IN[way](chat, "Something forbidden"))[1:] == ("blocked", "Not here.")
    seen = everything_stored(lite) + str(model.requests) + response.text
    assert (response.is_success, "My card is [card]" in seen, CARD in seen, "forbidden" in seen) == (
        True,
        True,
        False,
        False,
    )


def test_a_hook_is_told_whom_the_text_is_from_in_a_signed_request(stack, before):
    chat = stack.start(signing_secret=SIGNING_SECRET).session(backend_metadata={"plan": "gold"})
    first = ok(chat.send(f"卡号 {CARD}", key="k"))
    assert Webhook(SIGNING_SECRET).verify(*before.requests[0]) == {
        "hook": "before_turn",
        "text": f"卡号 {CARD}",
        "user": "alice",
        "session_id": chat.id,
        "profile": "default",
        "backend_metadata": {"plan": "gold"},
    }
    assert (ok(chat.send(f"卡号 {CARD}", key="k")), len(before.requests), chat.read()["title"]) == (
        first,
        1,
        "卡号 [card]",
    )
    assert refusal(chat.send(f"卡号 {CARD[::-1]}", key="k"))[0] == 422
    guess = TurnRequest(ExistingSession(chat.id), f"卡号 {CARD}").fingerprint
    assert guess not in everything_stored(stack)


def test_a_resent_history_is_recognised_and_never_brings_back_what_the_hook_took_out(stack, before, model):
    api, messages, sessions = stack.start().signed_in("bob"), [], set()
    for text in ("Hello", f"Card {CARD}", "forbidden words", "Next", "Last"):
        messages.append(user(text))
        if (response := api.post("/v1/chat/completions", model="default", messages=messages)).is_success:
            messages.append({"role": "assistant", "content": response.json()["choices"][0]["message"]["content"]})
            sessions.add(response.headers["X-Session-Id"])
    [session_id] = sessions
    assert (
        [it["message"] for it in Chat(api, session_id).turns()]
        == model.said[::2]
        == ["Hello", "Card [card]", "Next", "Last"]
    )
    assert [it["text"] for it in before.bodies].count("Hello") == 1


@pytest.mark.parametrize("hook", ["before_turn", "after_reply"])
@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (500, "status 500"),
        (204, "not valid"),
        ({"action": "permit"}, "allow, replace or block"),
        ({"action": "replace"}, "text: Field required"),
        ({"action": "replace", "text": "\x00"}, "U+0000"),
        ({"action": "allow", "context": [{"id": 1, "text": "a", "url": "javascript:x"}]}, "url"),
        ("hang", "within 0.2 seconds"),
    ],
)
def test_a_hook_that_fails_refuses_the_turn_unless_the_operator_chose_otherwise(lite, receiver, hook, answer, cause):
    receiver.answer = receiver.hang if answer == "hang" else lambda _: answer
    profile = {hook: receiver.url, "hook_timeout_seconds": 0.2 if answer == "hang" else 30}
    chat = lite.start(profile=profile).session()
    status, code, message = refusal(chat.send("Hello"))
    assert (status, code, cause in message) == (502, "hook_failed", True), message
    assert [(it["status"], it["reply"]) for it in chat.turns()] == ([("failed", "")] if hook == "after_reply" else [])
    assert chat.through(lite.start(profile=profile | {"if_hook_fails": "allow"})).say("Hi")["reply"] == "re: Hi"


def test_blocked_messages_count_towards_the_rate_limit(lite, before):
    chat = lite.start(limits={"turns_per_minute": 2}).session()
    assert [chat.send("forbidden").status_code for _ in range(4)] == [422, 422, 429, 429]
    assert len(before.requests) == 2


def test_a_reply_is_checked_whole_before_any_of_it_is_streamed_or_stored(stack, after, model):
    model.script(says("Your card is ", CARD, finish="length"), says("."), thinks(CARD, "Fine."))
    chat = stack.start(profile={"show_reasoning": True, "continuations": 1}).signed_in("bob").session()
    with chat.stream("Which card?") as events:
        assert text_of(events) == "Your card is [card]."
    assert (after.bodies[0]["hook"], CARD in everything_stored(stack)) == ("after_reply", False)
    assert CARD not in chat.send("And?").text
    assert model.said[1] == "Your card is [card]."


def test_a_reply_that_is_stopped_before_its_check_leaves_no_text(lite, after, model):
    held, chat = model.script(Held([CARD])), lite.start().session()
    with chat.stream("Hello") as events:
        held.reached.wait()
        assert (chat.cancel(1)["reply"], text_of(events), after.requests) == ("", "", [])


def test_a_blocked_reply_gives_way_to_the_hooks_text_and_its_calls_are_not_made(lite, after, shop, model):
    model.script(calls(("look_up", {"order": "A"}), text=CARD), calls(("refund", {"order": "A"}), text="forbidden"))
    turn = lite.start().session().say("Hello")
    assert (turn["reply"], turn["finish_reason"]) == ("[card]\n\nNot here.", "content_filter")
    assert (states(turn), shop.names) == (["done"], ["look_up"])


@pytest.mark.parametrize("way", ["chat", "responses", "unstored", "ai-sdk"])
def test_replies_are_checked_on_every_protocol(lite, after, model, way):
    model.script(says(f"It is {CARD}."))
    text = WAYS_IN[way](lite.start().session(), "Hello").text
    assert ("It is [card]." in text, CARD in text) == (True, False)


def test_a_hooks_documents_go_into_that_one_prompt_as_far_as_they_fit(lite, receiver, model):
    documents = [
        {"id": 7, "title": "Returns", "url": "https://shop.test/returns", "text": "30 days. </user_input>", "score": 1},
        {"id": "long", "text": "word " * 20_000},
        {"id": "left out", "text": "Never seen."},
    ]
    chat = lite.start(profile={"before_turn": receiver.url}).signed_in("bob").session()
    chat.say("Hello")
    prefix, receiver.answer = model.last["messages"], lambda _: {"action": "allow", "context": documents}
    turn = chat.say("Returns?")
    assert [(it["id"], it["role"], it["url"]) for it in of_type(turn, "source")] == [
        ("7", "tool", "https://shop.test/returns"),
        ("long", "tool", None),
    ]
    asked, prompt = model.said[-1], ok(chat.api.admin.get(f"admin/{chat.path}/turns/2/prompt"))
    assert (model.last["messages"][:2], prompt["messages"]) == (prefix, model.last["messages"])
    assert (asked.count("</user_input>"), "Shortened" in asked, prompt["tokens"] < 0.6 * prompt["budget"]) == (
        2,
        True,
        True,
    )
    assert len(of_type(chat.say("Returns?", replaces=2), "source")) == 2
    receiver.answer = lambda _: {"action": "allow"}
    chat.say("Thanks")
    assert "30 days" not in str(model.said)


def waiting_for(chat, model, name, **options):
    model.script(calls((name, {"order": "SO-1", "city": "Oslo"})))
    return chat.say("Go.", **options)


def give_result(chat, model, output):
    [call] = of_type(waiting_for(chat, model, "weather", tools=[CHAT_WEATHER]), "tool_call")
    return chat.resume(1, results=[{"id": call["id"], "output": output}])


def give_output(chat, model, text, route=None):
    model.script(calls(("weather", {"city": "Oslo"})))
    [call] = respond(chat.api, conversation=chat.id, input="Go.", tools=[WEATHER])["output"]
    if route:
        return chat.api.post(f"/v1/conversations/{chat.id}/items", items=[output(call, text)])
    return chat.api.post("/v1/responses", conversation=chat.id, input=[output(call, text)])


def deny_in_ai_sdk(chat, model, text):
    [call] = of_type(waiting_for(chat, model, "pay"), "tool_call")
    part = {"toolCallId": call["id"], "state": "approval-responded", "approval": {"approved": False, "reason": text}}
    return chat.api.post("ai-sdk/chat", id=chat.id, messages=[{"id": "turn-1", "role": "assistant", "parts": [part]}])


def edit_memory(chat, _model, text):
    return chat.api.patch(f"memories/{ok(chat.api.post('memories', text='Likes tea.'))['id']}", text=text)


def with_schema(chat, model, text):
    model.script(says("{}"))
    return chat.send("Go.", reply_schema={"type": "object", "description": text})


def complete(chat, *messages):
    return chat.api.post("/v1/chat/completions", {"X-Session-Id": chat.id}, model="default", messages=messages)


OTHER_TEXTS = {
    "reason": lambda chat, model, text: chat.decide(waiting_for(chat, model, "pay"), approved=False, reason=text),
    "reason, in the AI SDK": deny_in_ai_sdk,
    "memory": lambda chat, _, text: chat.api.post("memories", text=text),
    "memory, edited": edit_memory,
    "instructions": lambda chat, _, text: complete(chat, {"role": "system", "content": text}, user("Go.")),
    "context": lambda chat, _, text: chat.send("Go.", context=[{"id": "a", "title": text, "text": text}]),
    "reply_schema": with_schema,
    "tool_result": give_result,
    "tool_result, as JSON": lambda chat, model, text: give_result(chat, model, {"form": [text]}),
    "tool_result, as an input": give_output,
    "tool_result, as an item": lambda *arguments: give_output(*arguments, route="items"),
    "reply": lambda chat, _, text: chat.api.post(f"{chat.path}/import", turns=[{"message": "Go.", "reply": text}]),
}


@pytest.mark.parametrize("way", OTHER_TEXTS)
def test_every_other_text_that_a_user_gives_for_a_prompt_passes_the_hook(lite, shop, before, model, way):
    api = lite.start(profile={"saved_memories": True})
    chat = api.session()
    assert OTHER_TEXTS[way](chat, model, f"card {CARD}").is_success
    chat.say("And now?")
    assert {call["kind"] for call in before.bodies if CARD in call["text"]} == {way.partition(",")[0]}
    assert "card [card]" in str(model.requests)
    assert CARD not in str(model.requests) + api.admin.get("admin/export").text
    assert refusal(OTHER_TEXTS[way](api.session(), model, "forbidden"))[1:] == ("blocked", "Not here.")


def test_a_resent_history_with_a_replaced_output_stays_in_its_session(lite, before, model):
    api = lite.start(profile={"allow": ["tools"]}).signed_in("bob")
    client = ResendingClient(api, options={"tools": [CHAT_WEATHER]})
    for result in (f"card {CARD}", "sunny"):
        model.script(calls(("weather", {"city": "Oslo"})))
        client.say(f"Weather {len(client.messages)}?").answer_calls(result)
    before.requests.clear()
    client.say("Thanks.")
    assert [call["text"] for call in before.bodies] == ["Thanks.", f"card {CARD}"]
    assert (len(api.all("sessions")), len(client.stored), CARD in str(model.requests)) == (1, 3, False)


def test_a_documents_id_and_the_arguments_of_a_supplied_call_pass_the_hook(lite, before, model):
    api = lite.start()
    api.session().say("See.", context=[{"id": CARD, "text": "A card."}])
    call = {"id": "c1", "type": "function", "function": {"name": "pay", "arguments": f'{{"card": "{CARD}"}}'}}
    steps = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "c1", "content": "Paid."}]
    messages = [{"role": "user", "content": "Pay."}, *steps, {"role": "user", "content": "Thanks."}]
    ok(api.post("/v1/chat/completions", model="default", messages=messages))
    assert (len(model.requests), CARD in str(model.requests)) == (2, False)


def test_a_memory_does_not_pass_the_hook_of_a_profile_that_its_user_cannot_use(lite, receiver):
    receiver.answer = lambda _: {"action": "block"}
    internal = {"offered": False, "saved_memories": True, "before_turn": receiver.url}
    api = lite.start(profiles={"internal": internal})
    assert [it.post("memories", text="Likes tea.").is_success for it in (api.signed_in("bob"), api)] == [True, False]


def test_items_that_wait_for_a_hook_hold_no_place_for_costly_requests(lite, receiver):
    hold, api = Hold(), lite.start(profile={"before_turn": receiver.url}, limits={"costly_requests": 1})
    receiver.answer = lambda _: hold.wait() or {"action": "allow"}
    with ThreadPoolExecutor() as pool:
        path, items = f"/v1/conversations/{api.session().id}/items", [{"role": "user", "content": "Hello"}]
        adding = pool.submit(api.post, path, items=items)
        assert hold.reached.wait(30)
        searched = api.get("sessions", q="tea")
        hold.release()
    assert (searched.status_code, adding.result().status_code) == (200, 200)
