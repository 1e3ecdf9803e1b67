"""Recall by meaning, with a scripted embeddings server and with a real local model."""

import threading

import pytest

from tests.support.api import ok
from tests.support.hub import SMALL_EMBEDDING_MODEL
from tests.support.model import ScriptedModel
from tests.support.servers import eventually
from tests.support.small_talk import FILLER

TOLD, ASKED = "I drive a white Dolphin.", "Which vehicle is mine?"
CONCEPTS = [("drive", "vehicle"), ("topic",)]


def vectors(body):
    rows = [[0.1, *(float(any(word in text for word in it)) for it in CONCEPTS)] for text in body["input"]]
    return {"data": [{"index": index, "embedding": row} for index, row in enumerate(rows)][::-1]}


@pytest.fixture
def embedder():
    with ScriptedModel() as server:
        server.documents["/v1/embeddings"] = vectors
        yield server


def start(stack, embedder, name="first", **profile):
    models = {"meaning": {"base_url": embedder.url, "name": name}}
    return stack.start(models=models, profile={"max_turns": 4, "embedding_model": "meaning"} | profile)


def wait_for_vectors(stack):
    eventually(lambda: not stack.sql("SELECT 1 FROM jobs WHERE kind = 'embedding'"), 120)


def quoted(chat, message=ASKED):
    return [passage["text"] for passage in chat.preview(message)["passages"]]


def test_a_batch_that_the_server_refuses_is_halved(lite, embedder):
    embedder.documents["/v1/embeddings"] = lambda body: vectors(body) if len(body["input"]) <= 10 else (413, {})
    long_reply = "A sentence about nothing much. " * 600
    chat = start(lite, embedder).session().add((TOLD, long_reply), *FILLER)
    wait_for_vectors(lite)
    assert TOLD in quoted(chat)


def test_a_turn_is_found_by_meaning_and_its_vectors_go_when_it_does(stack, embedder):
    chat = start(stack, embedder).session()
    chat.say(TOLD)
    chat.add(*FILLER)
    wait_for_vectors(stack)
    assert TOLD in quoted(chat)
    assert quoted(chat, "Thanks!") == []
    assert stack.sql("SELECT model, count(*) FROM vectors GROUP BY model") == [("first", 61)]
    ok(chat.api.admin.delete(f"admin/{chat.path}"))
    assert stack.sql("SELECT count(*) FROM vectors") == [(0,)]


def test_older_turns_get_vectors_once_a_model_is_set_or_changed(lite, embedder):
    chat = lite.start(profile={"max_turns": 4}).session().add((TOLD, "Nice."), *FILLER, *FILLER)
    assert quoted(chat) == []
    for name in ("first", "second"):
        lite.service.jobs.close()  # or the worker with the old settings could take the job
        chat = chat.through(start(lite, embedder, name))
        assert quoted(chat) == []
        chat.say("ok")
        wait_for_vectors(lite)
        assert TOLD in quoted(chat)


def test_other_sessions_are_found_by_meaning_and_other_users_are_not(stack, embedder):
    api = start(stack, embedder, recall_scope="user", digest_tokens=0)
    api.session().add((TOLD, "Nice."), *FILLER[:5])
    api.signed_in("bob", "developer").session().add(("I drive a tractor.", "Nice."))
    wait_for_vectors(stack)
    assert [text for text in quoted(api.session()) if "drive" in text] == [TOLD]


@pytest.mark.parametrize("fault", ["missing", "nonsense", "slow"])
def test_words_alone_serve_the_turn_when_the_server_fails(lite, embedder, model, fault):
    api, released = start(lite, embedder, embedding_wait_seconds=0.2), threading.Event()
    chat = api.session().add((TOLD, "Nice."), *FILLER)
    wait_for_vectors(lite)
    missed = api.metric("chatsvc_missed_embeddings")
    answers = {"missing": None, "nonsense": {"data": [{"embedding": "x"}]}, "slow": lambda _: released.wait(30)}
    embedder.documents["/v1/embeddings"] = answers[fault]
    assert chat.say("What colour is my Dolphin?")["status"] == "completed"
    released.set()
    assert (TOLD in model.said[-1], api.metric("chatsvc_missed_embeddings")) == (True, missed + 1)


@pytest.mark.long
def test_a_local_model_runs_in_a_real_worker_and_passes_the_doctor(lite):
    settings = {
        "models": {"meaning": {"name": SMALL_EMBEDDING_MODEL}},
        "profile": {"max_turns": 4, "embedding_model": "meaning", "embedding_wait_seconds": 60},
    }
    assert "384 dimensions" in lite.run("doctor", **settings).stdout
    lite.start(**settings).session().add(("I am allergic to shrimp and peanuts.", "Noted."), *FILLER)
    wait_for_vectors(lite)
    api = lite.serve(**settings).api
    [session] = api.all("sessions")
    prompt = ok(api.post(f"sessions/{session['id']}/preview", message="Which foods must I avoid?"))
    assert 1 in prompt["recalled"]


def test_a_text_that_the_server_refuses_does_not_hold_up_the_others(lite, embedder):
    embedder.documents["/v1/embeddings"] = lambda body: {} if "Refused." in body["input"] else vectors(body)
    chat = start(lite, embedder).session().add((TOLD, "Nice."), *FILLER[:20], ("Refused.", "x"), *FILLER[:5])

    def is_found_later():
        lite.clock.advance(minutes=1)
        return TOLD in quoted(chat)

    eventually(is_found_later)


def test_an_embedding_server_that_hangs_holds_up_no_summary(lite, embedder):
    held, released = [], threading.Event()
    embedder.documents["/v1/embeddings"] = lambda body: held.append(body) or (released.wait(30) and vectors(body))
    api = start(lite, embedder, recall_scope="user", embedding_wait_seconds=0.01)
    lite.cleanup.callback(released.set)
    for user in "abcdef":
        api.signed_in(user, "developer").session().add((TOLD, "Noted."))
    eventually(lambda: len(held) >= 4)
    (chat := api.session().add(*FILLER)).say("Hello.")
    eventually(lambda: chat.preview("Hi.")["summary"], 20)
