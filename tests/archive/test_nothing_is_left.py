"""A marker is planted in every place that can hold text, deleted by every route, and then looked for everywhere.

Whatever new kind of text the service comes to store belongs in `plant_in_session` or `plant_outside_sessions`.
"""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from tests.support.api import Chat, ok
from tests.support.model import Held, ScriptedModel, call_delta, calls, deltas, refuses, says, thinks
from tests.support.openai_api import WEATHER, output, replied, respond, said
from tests.support.servers import eventually
from tests.support.shop import Hold
from tests.support.small_talk import FILLER

MARKER = "zqxjv"
QUESTION = "What do you know about the locker?"


def marked(place):
    return f"locker {place} {MARKER}"


@pytest.fixture
def embedder():
    with ScriptedModel() as server:
        server.inputs, server.hold = [], None

        def vectors(body):
            server.inputs.append(body["input"])
            if server.hold:
                server.hold.wait()
            return {"data": [{"embedding": [0.1, float("locker" in text)]} for text in body["input"]]}

        server.documents["/v1/embeddings"] = vectors
        yield server


@pytest.fixture
def start(stack, shop, model, embedder, receiver):
    """Starts a service with every feature that stores or passes on text. Its models repeat a marker that they see."""

    def in_background(wire):
        return says(marked("notes") if MARKER in json.dumps(wire.body) else "Notes.")(wire)

    def start(**settings):
        background = stack.cleanup.enter_context(ScriptedModel())
        background.default, receiver.answer = in_background, lambda _: 500
        stack.model, stack.requests = model, [model.requests, background.requests, embedder.inputs]
        profile = {
            "tools": [*shop.tools, "remember", "forget", "search_history", "hand_over"],
            "digest_tokens": 600,
            "max_turns": 4,
            "recall_scope": "user",
            "embedding_model": "meaning",
            "summary_model": "background",
            "title_model": "background",
        }
        models = {
            "meaning": {"base_url": embedder.url, "name": "meaning"},
            "background": {"base_url": background.url, "name": "background", "tokenizer": "estimate"},
        }
        return stack.start(models=models, profile=profile, webhooks=[{"url": receiver.url}], **settings)

    model.default = says("Fine.")
    return start


def places_with_marker(stack):
    """The tables and Redis keys that hold it. FTS5's own tables are rewritten in the background, or by `prune`."""
    assert stack.run("archive", "prune").exit_code == 0
    with stack.service.stores.database.read() as connection:
        tables = sa.inspect(connection).get_table_names()
    contents = {table: stack.sql(f'SELECT * FROM "{table}"') for table in tables}
    keys = stack.redis(lambda redis: redis.keys("chatsvc:{*"))
    for key in keys:
        is_list = stack.redis(lambda redis, key=key: redis.type(key)) == b"list"
        command = ("LRANGE", key, 0, -1) if is_list else ("GET", key)
        [contents[key.decode()]] = stack.service.stores.redis.pipeline(command)
    return {place for place, content in contents.items() if MARKER in str(content)}


def settle(stack):
    eventually(lambda: not stack.sql("SELECT 1 FROM jobs WHERE substr(kind, 1, 7) != 'webhook'"))


def assert_nothing_is_left(stack, api, *chats):
    settle(stack)
    assert places_with_marker(stack) == set()
    assert MARKER not in api.admin.get("admin/export").text
    assert api.admin.all("admin/turns", q=MARKER) == api.admin.all("admin/sessions", q=MARKER) == []
    for requests in stack.requests:
        requests.clear()
    for chat in (*chats, api.session()):
        stack.model.script(calls(("search_history", {"query": "locker"})))
        for _ in range(6):  # enough for a summary
            chat.say(QUESTION)
    settle(stack)
    assert all(stack.requests)
    assert MARKER not in json.dumps(stack.requests)


def plant_in_session(chat, model, shop):
    """Everything that belongs to one turn or another."""
    api, look_up = chat.api, call_delta("look_up", json.dumps({"order": marked("arguments")}), index=0, id="call_0")
    model.script(refuses(500))
    assert chat.send(marked("failed")).status_code == 502
    documents = [{"id": "faq", "title": marked("title"), "text": marked("context")}]
    shop.answers.append((200, "application/json", json.dumps({"a": marked("result"), "context": documents}).encode()))
    model.script(thinks(marked("reasoning"), marked("text"), look_up), says(marked("reply")))
    file = api.upload(f"{MARKER}.txt", marked("file").encode())
    first = chat.say(marked("message"), attachments=[file], context=documents)["number"]
    ok(chat.rate(first, "down", marked("comment")))
    assert api.admin.request("PUT", f"admin/suites/saved/cases/{chat.id}/{first}", {"has": [marked("case")]}).is_success
    superseded = chat.say(marked("superseded"))["number"]
    chat.say(marked("set aside"))
    model.script(deltas({"refusal": marked("refusal")}))
    chat.say(marked("edit"), replaces=superseded)
    model.script(calls(("remember", {"text": marked("memory")}), ("pay", {"order": "SO-1"})))
    ok(chat.decide(chat.say("Remember this."), approved=False, reason=marked("denial")))
    model.script(calls(("search_history", {"query": marked("query")}), ("forget", {"text": f"attic{MARKER}"})))
    chat.say("Search, and forget.")
    model.script(says('{"a": 1}'))
    chat.say("As JSON.", reply_schema={"type": "object", "description": marked("schema")})

    options = {"conversation": chat.id, "tools": [WEATHER | {"description": marked("tool")}]}
    model.script(calls(("weather", {"city": marked("city")})))
    [call] = respond(api, input="Weather?", instructions=marked("first"), metadata={"a": MARKER}, **options)["output"]
    respond(api, input=[output(call, marked("output"))], instructions=marked("second"), **options)
    ok(api.post(f"/v1/conversations/{chat.id}/items", items=said(marked("item"))))
    respond(api, conversation=chat.id)

    model.script(calls(("hand_over", {"reason": marked("hand-over")})))
    chat.say("A person, please.")
    chat.say(marked("for staff"))
    ok(chat.staff_says(marked("from staff")))
    ok(chat.set_handler("bot"))
    model.script(refuses(500))
    assert chat.send(marked("failed at the end")).status_code == 502


def plant_in_sessions_own_fields(chat):
    ok(chat.api.patch(chat.path, title=marked("name"), metadata={"a": MARKER}, backend_metadata={"b": MARKER}))
    chat.hand_over(reason=marked("wants a person"))
    ok(chat.api.staff().post(f"admin/{chat.path}/notes", text=marked("note")))
    ok(chat.api.request("PUT", f"{chat.path}/contact", {"contact": marked("contact")}))


def plant_outside_sessions(api):
    api.upload("unused.txt", marked("upload").encode())
    ok(api.post("memories", text=marked("own memory")))


def quote_elsewhere(stack, api, model):
    """Another session, whose stored prompts have had the marker from the digest, recall, a search or a memory."""
    settle(stack)
    model.script(calls(("search_history", {"query": "locker"})))
    (other := api.session()).say(QUESTION)
    assert MARKER in json.dumps(model.last)
    if len(api.all("sessions")) > 1:
        assert all(MARKER in str(it) for it in (other.prompt(1)["digest"], model.last["messages"][-1]))
    settle(stack)
    return other


def delete_every_item(chat, order):
    path = f"/v1/conversations/{chat.id}/items"
    while items := ok(chat.api.get(path, order=order, limit=1))["data"]:
        ok(chat.api.delete(f"{path}/{items[0]['id']}"))


def delete_an_item_and_erase_the_session(chat):
    [item] = ok(chat.api.get(f"/v1/conversations/{chat.id}/items", order="asc", limit=1))["data"]
    ok(chat.api.delete(f"/v1/conversations/{chat.id}/items/{item['id']}"))
    assert len(chat.api.admin.all("admin/sessions", status="deleted")) == 1
    return chat.api.admin.delete(f"admin/{chat.path}")


@pytest.mark.parametrize(("order", "scope"), [("asc", "developer"), ("desc", "")])
def test_deleting_every_item(stack, start, model, shop, order, scope):
    plant_in_session(chat := start().session(), model, shop)
    other = quote_elsewhere(stack, chat.api, model)
    assert {"turns", "frames", "summaries", "memories", "files", "search_index"} <= places_with_marker(stack)
    delete_every_item(chat.through(chat.api.signed_in("alice", scope)), order)
    assert_nothing_is_left(stack, chat.api, chat, other)


@pytest.mark.parametrize(
    ("delete", "keep_deleted"),
    [
        (lambda chat: chat.api.delete(chat.path), False),
        (lambda chat: chat.api.delete(f"/v1/conversations/{chat.id}"), False),
        (delete_an_item_and_erase_the_session, True),
    ],
    ids=["by its user", "as a conversation", "by an admin, with keep_deleted"],
)
def test_deleting_the_session(stack, start, model, shop, delete, keep_deleted):
    plant_in_session(chat := start(sessions={"keep_deleted": keep_deleted}).session(), model, shop)
    plant_in_sessions_own_fields(chat)
    other = quote_elsewhere(stack, chat.api, model)
    assert "sessions" in places_with_marker(stack)
    assert delete(chat).is_success
    assert_nothing_is_left(stack, chat.api, other)


@pytest.mark.parametrize("by_admin", [False, True])
def test_erasing_the_user(stack, start, model, shop, by_admin):
    plant_in_session(chat := start(sessions={"keep_deleted": by_admin}).session(), model, shop)
    api = chat.api
    ok(api.post(f"{chat.path}/fork"))
    plant_in_sessions_own_fields(chat)
    plant_outside_sessions(api)
    model.script(Held())
    with (busy := api.session()).stream(marked("running")), busy.stream(marked("queued"), if_busy="enqueue"):
        eventually(lambda: not model.scripted)
        assert (api.admin.delete("admin/users/alice") if by_admin else api.delete("me")).is_success
    assert_nothing_is_left(stack, api)


def test_deleting_a_memory(stack, start, model):
    memory = ok((api := start()).post("memories", text=marked("own memory")))
    other = quote_elsewhere(stack, api, model)
    assert api.delete(f"memories/{memory['id']}").is_success
    assert_nothing_is_left(stack, api, other)


@pytest.mark.parametrize("order", [1, -1], ids=["earlier first", "later first"])
@pytest.mark.parametrize("in_conversation", [True, False])
def test_deleting_every_response(stack, start, model, order, in_conversation):
    api, responses = start(), []
    place = {"conversation": api.session().id} if in_conversation else {}

    def take(input, **fields):
        responses.append(respond(api, input=input, instructions=marked(len(responses)), **place, **fields))
        place.update({} if in_conversation else {"previous_response_id": responses[-1]["id"]})
        return responses[-1]

    model.script(says(marked("reply")), calls(("weather", {"city": marked("city")})))
    supplied = [] if in_conversation else [*said(marked("supplied")), *replied("Yes.")]
    chat = Chat(api, take([*supplied, *said(marked("message"))], metadata={"a": MARKER})["conversation"]["id"])
    ok(chat.rate(len(chat.turns()), "down", marked("comment")))
    [call] = take(marked("second"), tools=[WEATHER])["output"]
    take([output(call, marked("output"))], tools=[WEATHER])
    if in_conversation:
        model.script(refuses(500))
        assert api.post("/v1/responses", input=marked("tried twice"), **place).status_code == 502
        take(marked("tried twice"))
    other = quote_elsewhere(stack, api, model)
    for response in responses[::order]:
        ok(api.delete(f"/v1/responses/{response['id']}"))
    assert_nothing_is_left(stack, api, other, *[chat] * in_conversation)


def test_deleting_one_message_takes_its_own_calls_versions_and_failures_and_no_others(lite, shop, model):
    chat, model.default = lite.start().session(), says("Fine.")
    for text in ("kept", marked("message")):
        model.script(refuses(500), says("First."), calls(("look_up", {"order": text})))
        chat.send(text)
        number = chat.say(text, replaces=chat.say(text)["number"])["number"]
    ok(chat.api.delete(f"/v1/conversations/{chat.id}/items/msg_{chat.id}_{number}_user"))
    left = [(it["message"], it["reply"], len(it["parts"])) for it in chat.api.admin.all(f"admin/{chat.path}/turns")]
    assert left == [
        ("kept", "", 1),
        ("kept", "First.", 2),
        ("kept", "Fine.", 4),
        ("", "", 0),
        ("", "", 0),
        ("", "Fine.", 1),
    ]
    assert places_with_marker(lite) == set()


@pytest.mark.parametrize("route", ["session", "item"])
def test_a_job_that_is_making_vectors_sends_nothing_that_was_erased_meanwhile(stack, start, embedder, route):
    api = start()
    stack.service.jobs.close()
    source = api.session().add((marked("message"), "Noted."))
    stack.sql("DELETE FROM jobs")
    embedder.hold, api = Hold(), start()
    api.session().add(*FILLER)
    assert embedder.hold.reached.wait(30)
    if route == "session":
        assert api.delete(source.path).is_success
    else:
        delete_every_item(source, "asc")
    embedder.hold.release()
    settle(stack)
    assert len(embedder.inputs) > 3
    assert MARKER not in json.dumps(embedder.inputs)


@pytest.mark.parametrize("failure", [refuses(503), says("Cut", finish="length")], ids=["retry", "continuation"])
def test_a_step_that_asks_the_model_again_leaves_out_what_was_erased_meanwhile(lite, model, failure):
    api = lite.start(model={"retries": 1}, profile={"recall_scope": "user", "continuations": 1})
    source, hold = api.session().add((marked("message"), "Noted.")), Hold()
    memory = ok(api.post("memories", text=marked("memory")))
    model.script(lambda wire: hold.wait() or failure(wire))
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(api.session().say, QUESTION)
        assert hold.reached.wait(30)
        assert api.delete(source.path).is_success
        assert api.delete(f"memories/{memory['id']}").is_success
        hold.release()
    assert asking.result()["status"] == "completed"
    assert [json.dumps(request).count(MARKER) for request in model.requests] == [2, 0]


def test_a_summary_that_is_tried_again_leaves_out_an_item_that_was_erased_meanwhile(lite, model):
    summariser, hold = lite.cleanup.enter_context(ScriptedModel()), Hold()
    summariser.script(lambda wire: hold.wait() or refuses(503)(wire))
    models = {"notes": {"base_url": summariser.url, "name": "notes", "tokenizer": "estimate"}}
    chat = lite.start(models=models, profile={"max_turns": 4, "summary_model": "notes"}).session()
    chat.add((marked("message"), "Noted."), *FILLER[:6]).say("Hello.")
    assert hold.reached.wait(30)
    ok(chat.api.delete(f"/v1/conversations/{chat.id}/items/msg_{chat.id}_1_user"))
    hold.release()
    eventually(lambda: chat.preview("Hi.")["summary"])
    assert [MARKER in json.dumps(request) for request in summariser.requests] == [True, False]


def test_a_failed_attempt_goes_with_its_message_whatever_came_between(lite, model):
    model.default = says("Fine.")
    model.script(refuses(500))
    chat = lite.start().session()
    for message in (marked("message"), "Are you there?", marked("message")):
        chat.send(message)
    ok(chat.api.delete(f"/v1/conversations/{chat.id}/items/msg_{chat.id}_3_user"))
    assert places_with_marker(lite) == set()


def test_a_failed_message_in_other_words_goes_with_the_last_response(lite, model):
    model.default = says("Fine.")
    model.script(refuses(500))
    chat = lite.start().session()
    _, answer = (chat.api.post("/v1/responses", input=marked(it), conversation=chat.id) for it in ("one", "other"))
    ok(chat.api.delete(f"/v1/responses/{ok(answer)['id']}"))
    assert places_with_marker(lite) == set()
