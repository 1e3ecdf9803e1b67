"""A shop's desk in the middle of its work, with one of everything that 0.2.0 added to the record.

It has a database of its own, because a service that opens it goes on with the work: the queue, and the webhooks.
"""

import json

from tests.support import uploads
from tests.support.api import Api, Chat, ok
from tests.support.model import Held, call_delta, calls, deltas, refuses, says, thinks
from tests.support.openai_api import WEATHER, ResendingClient, output, respond, said
from tests.support.servers import eventually

# Deliveries belong to their receiver's address, which a port would make different in each run. So the address is
# fixed, and the receiver stands in as the proxy for it.
RECEIVER_URL = "http://receiver.invalid/events"
USAGE = {"prompt_tokens": 400, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 10}}
CAR, CAR_QUESTION = "I drive a white Dolphin.", "Which vehicle is mine?"
MANUAL = "".join(f"Step {n}: descale the kettle for {n} minutes.\n" for n in range(1, 600))
QUEUED_MESSAGE, KEYED_REFUND = "And another thing.", "Refund SO-2."


def settings_for(model, shop):
    server = {"base_url": model.url, "tokenizer": "estimate", "retries": 0}
    profile = {
        "system": "You help the customers of a tea shop.",
        "tools": [*shop.tools, "wire", "remember", "hand_over"],
        "recall_scope": "user",
        "embedding_model": "meaning",
        "summary": False,
    }
    return {
        "models": {
            "default": server | {"name": "chat", "context_tokens": 8192, "price": {"prompt": 2, "reply": 10}},
            "meaning": server | {"name": "meaning"},
        },
        "profiles": {"default": profile},
        "tools": shop.tools | {"wire": shop.tools["refund"] | {"approval": "agent"}},
        "webhooks": [{"url": RECEIVER_URL, "events": ["handover.requested", "feedback.given"], "attempts": 1}],
        "guests": {"enabled": True},
        "sessions": {"keep_deleted": True},
    }


def prepare(model):
    model.default = says("Noted.", usage=USAGE)
    model.documents["/v1/embeddings"] = lambda body: {
        "data": [{"embedding": [0.1, float("drive" in text or "vehicle" in text)]} for text in body["input"]]
    }


def play(api, model, shop, receiver, run_command):
    """Returns what a later version needs to go on with the work. Some turns are still running when it returns."""
    prepare(model)
    receiver.answer = lambda _: 500
    _memory(api, model)
    facts = {
        **_parts_and_files(api, model),
        **_other_protocols(api, model),
        **_hand_over(api, model),
        **_keys_and_guests(api, run_command),
        **_waiting_turns(api, model),
    }
    eventually(lambda: len(api.admin.all("admin/webhooks/deliveries", status="failed")) == 3)
    eventually(lambda: CAR in json.dumps(Chat(api, facts["parts"]).preview(CAR_QUESTION)))
    facts["reads"] = {path: read(api, path) for path in _readable_paths(api)}
    receiver.answer = receiver.hang
    return facts | _running_turns(api.signed_in("dave"), model, shop)


def read(api, path):
    response = (api.admin if path.startswith("admin/") else api).get(path)
    assert response.is_success, response.text
    return response.content.hex() if path.endswith("/content") else response.json()


def _parts_and_files(api, model):
    chat = api.session(metadata={"channel": "web"}, backend_metadata={"customer": 42})
    photo, receipt = api.upload("茶壶.png", uploads.image()), api.upload("receipt.pdf", uploads.pdf("One kettle"))
    look_up = call_delta("look_up", '{"order": "SO-1"}', index=0, id="call_0")
    model.script(thinks("I need the order.", "One moment.", look_up, usage=USAGE), says("It has shipped.", usage=USAGE))
    context = [{"id": "faq-1", "title": "Delivery", "url": "https://shop.example/faq", "text": "It takes two days."}]
    chat.say("Where is this?", attachments=[photo, receipt], context=context, message_id="m1")
    chat.say("How long in step 300?", attachments=[api.upload("manual.txt", MANUAL.encode())])
    model.script(deltas({"refusal": "I cannot do that."}, usage=USAGE))
    chat.say("Pick a lock.")
    chat.say("Open a tin.", replaces=3)
    ok(chat.select(3))
    ok(chat.rate(3, "down", "没有帮助"))
    return {"parts": chat.id, "unused_file": api.upload("unsent.txt", b"Never attached.")}


def _memory(api, model):
    ok(api.post("memories", text="The user likes oolong."))
    model.script(calls(("remember", {"text": "The user lives in Lyon."})), says("Saved.", usage=USAGE))
    chat = api.session()
    chat.say("Remember that I live in Lyon.")
    chat.say(CAR)


def _other_protocols(api, model):
    client = ResendingClient(api).say("Do you sell matcha?", "And sencha?")
    conversation = ok(api.post("/v1/conversations", items=said("My PIN is 4821.")))["id"]
    model.script(calls(("weather", {"city": "Oslo"})))
    first = respond(api, conversation=conversation, input="Weather?", instructions="Be formal.", tools=[WEATHER])
    second = respond(api, conversation=conversation, input=[output(first["output"][0], "sunny")], tools=[WEATHER])
    edited = ok(api.post("/v1/conversations", items=said("My old address is 3 Rue Cler.")))["id"]
    [item] = ok(api.get(f"/v1/conversations/{edited}/items"))["data"]
    ok(api.delete(f"/v1/conversations/{edited}/items/{item['id']}"))
    message = {"id": "ui-1", "role": "user", "parts": [{"type": "text", "text": "Hello from React."}]}
    assert api.post("ai-sdk/chat", id="made-up", messages=[message]).is_success
    (deleted := api.session()).say("Forget this chat.")
    assert api.delete(deleted.path).is_success
    return {
        "resent": {"session_id": client.session_id, "messages": client.messages},
        "responses": [first, second],
        "with_deleted_item": edited,
    }


def _hand_over(api, model):
    waiting, taken = api.session(), api.session()
    model.script(calls(("hand_over", {"reason": "Wants a person."}), text="A colleague will help."))
    waiting.say("A person, please.")
    taken.hand_over(reason="我要投诉")
    taken.say("The lid is cracked.")
    ok(taken.staff_says("We will send a new one."))
    return {"awaits_person": waiting.id, "taken": taken.id}


def _keys_and_guests(api, run_command):
    key = run_command("keys", "create", "web-ui", "--user-header", "X-User-Id", "--scope", "reviewer")
    revoked = run_command("keys", "create", "old")
    run_command("keys", "revoke", "old")
    guest = ok(api.http.post("/api/v1/guests"))
    Api(api.http, guest["token"]).session().say("Just looking.")
    return {"key": key, "revoked_key": revoked, "guest": guest["user"]}


def _waiting_turns(api, model):
    chats = {name: api.session() for name in ("awaits_user", "awaits_staff", "awaits_result", "failed_after_call")}
    model.script(calls(("pay", {"order": "SO-3"})), calls(("wire", {"order": "SO-4"})))
    chats["awaits_user"].say("Pay SO-3.")
    chats["awaits_staff"].say("Wire SO-4.")
    model.script(calls(("weather", {"city": "Oslo"})))
    chats["awaits_result"].say("Weather?", tools=[{"name": "weather", "parameters": WEATHER["parameters"]}])
    model.script(calls(("refund", {"order": "SO-2"})), refuses(500))
    assert chats["failed_after_call"].send(KEYED_REFUND, key="refund").status_code == 502
    return {name: chat.id for name, chat in chats.items()}


def _running_turns(api, model, shop):
    queue, in_call = api.session(), api.session()
    held, refund = model.script(Held(), calls(("refund", {"order": "SO-5"}))), shop.hold("refund")
    for chat, message, reached in [
        (queue, "Tell me a story.", held.reached),
        (queue, QUEUED_MESSAGE, held.reached),
        (in_call, "Refund SO-5.", refund.reached),
    ]:
        with chat.stream(message, if_busy="enqueue") as events:
            next(events)
        assert reached.wait(30)
    eventually(lambda: api.admin.all(f"admin/{queue.path}/turns")[0]["reply"] == "Once upon")
    ok(queue.rate(1, "up"))  # its event is still being sent
    return {"queue": queue.id, "in_call": in_call.id}


def _readable_paths(api):
    """Routes that together show everything that has been stored, each for one user or session."""
    yield from ("sessions", "memories", "ai-sdk/chat/made-up/messages", "admin/usage?user=alice&by=purpose")
    yield from ("admin/sessions?user=alice", "admin/turns?q=SO-1", "admin/webhooks/deliveries?status=failed")
    for session in api.admin.all("admin/sessions"):
        yield (turns := f"admin/sessions/{session['id']}/turns")
        for turn in api.admin.all(turns):
            yield from [f"{turns}/{turn['number']}/prompt"] * bool(turn["model"])
            files = (part["file_id"] for part in turn["parts"] if part["type"] == "file")
            yield from (f"admin/sessions/{session['id']}/files/{file}/content" for file in files)
