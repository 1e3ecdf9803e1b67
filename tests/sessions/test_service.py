from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.api import ok, refusal
from tests.support.model import Held


def test_ids_are_the_user_the_local_day_and_a_count(stack):
    api = stack.start(timezone="Asia/Shanghai")
    stack.clock.set("2026-12-24T15:59:00Z")
    before_midnight = [api.session().id, api.session().id, api.signed_in("bob").session().id]
    stack.clock.advance(minutes=2)
    assert before_midnight == ["alice_20261224_001", "alice_20261224_002", "bob_20261224_001"]
    assert api.session().id == "alice_20261225_001"


def test_sessions_made_at_once_on_two_workers_get_different_ids(stack):
    workers = [stack.start(), stack.start()]
    with ThreadPoolExecutor(8) as pool:
        ids = list(pool.map(lambda n: workers[n % 2].session().id, range(40)))
    assert sorted(int(it.rpartition("_")[2]) for it in ids) == list(range(1, 41))


def test_an_id_is_not_reused_after_deletion(api, chat):
    assert api.delete(chat.path).status_code == 204
    assert api.session().id.endswith("_002")


@pytest.mark.parametrize("user", ["li@example.com", "auth0|42", "张三", "a" * 41, "../x", "bob\n"])
def test_an_awkward_name_becomes_a_digest_and_still_owns_its_sessions(lite, user):
    api = lite.start()
    chat = api.signed_in(user).session()
    label = chat.id.split("_")[0]
    assert label.isalnum()
    assert label.isascii()
    assert chat.read()["user"] == user
    assert api.signed_in(label).get(chat.path).status_code == 404
    assert api.signed_in(label).session().id != chat.id


def test_the_title_comes_from_the_first_message_unless_given(api, model):
    untitled, titled = api.session(), api.session(title="Mine")
    for chat in (untitled, titled):
        chat.say("  明天北京的\n天气 " + "x" * 100)
        chat.say("second")
    assert untitled.read()["title"] == "明天北京的 天气 " + "x" * 50 + "…"
    assert titled.read()["title"] == "Mine"
    assert len(model.requests) == 4


def test_a_change_touches_only_the_fields_it_names(api):
    chat = api.session(title="Old", metadata={"plan": "pro"})
    renamed = ok(api.request("PATCH", chat.path, {"title": "New"}))
    assert (renamed["title"], renamed["metadata"]) == ("New", {"plan": "pro"})
    assert ok(api.request("PATCH", chat.path, {"metadata": {}}))["metadata"] == {}
    assert chat.read()["title"] == "New"


def test_the_list_has_the_latest_activity_first_and_pages_without_gaps(stack, api):
    stack.clock.set("2026-12-25T10:00:00Z")
    chats = [api.session() for _ in range(5)]
    api.signed_in("bob").session()
    stack.clock.advance(seconds=1)
    chats[1].say("hello")
    assert [it["id"] for it in api.all("sessions", limit=2)] == [chats[n].id for n in (1, 4, 3, 2, 0)]


def test_a_closed_or_idle_session_is_archived_and_wakes_with_the_same_prompt(stack, api, chat):
    chat.say("one")
    hot = chat.preview("two")
    assert ok(api.post(f"{chat.path}/close"))["status"] == "archived"
    assert stack.redis(lambda redis: redis.keys()) == []
    chat.say("two")
    assert chat.prompt(2) == hot
    assert chat.read()["status"] == "active"
    stack.clock.advance(days=7, seconds=1)
    assert chat.read()["status"] == "archived"


def test_deleting_stops_the_running_turn_and_leaves_nothing(stack, api, chat, model):
    chat.say("one")
    held = model.script(Held())
    with chat.stream("two") as events:
        assert held.reached.wait(10)
        assert api.delete(chat.path).status_code == 204
        assert list(events)[-1].data["status"] == "cancelled"
    assert held.abandoned.wait(10)
    assert refusal(api.get(chat.path))[:2] == (404, "not_found")
    for table in ("sessions", "turns", "summaries", "frames", "search_index"):
        assert stack.sql(f"SELECT count(*) FROM {table}") == [(0,)]
    assert "alice" not in str(stack.sql("SELECT * FROM session_counters"))


def test_imported_turns_keep_their_dates_and_enter_the_prompt(api, chat, model):
    turns = [{"message": "q", "reply": "a", "created_at": "2020-01-02T08:00:00+08:00"}, {"message": "r", "reply": "b"}]
    assert ok(api.post(f"{chat.path}/import", turns=turns))["turn_count"] == 2
    assert model.requests == []
    assert (chat.turn(1)["created_at"], chat.turn(1)["imported"]) == ("2020-01-02T00:00:00Z", True)
    chat.say("next")
    assert model.said == ["q", "a", "r", "b", "next"]


def test_an_import_with_one_bad_turn_stores_none(api, chat):
    good = {"message": "q", "reply": "a"}
    assert "turns.1.message" in refusal(api.post(f"{chat.path}/import", turns=[good, good | {"message": " "}]))[2]
    assert "1000" in refusal(api.post(f"{chat.path}/import", turns=[good] * 1001))[2]
    assert chat.turns() == []


def test_a_fork_has_the_current_turns_and_then_goes_its_own_way(api, chat, model):
    for message, options in [("one", {}), ("tow", {}), ("two", {"replaces": 2}), ("three", {})]:
        chat.say(message, **options)
    response = api.post(f"{chat.path}/fork", through=3)
    fork = type(chat)(api, ok(response)["id"])
    fork.say("other")
    assert response.status_code == 201
    assert model.said == ["one", "re: one", "two", "re: two", "other"]
    assert [turn["message"] for turn in chat.turns()] == ["one", "two", "three"]
    assert refusal(api.post(f"{chat.path}/fork", through=9))[0] == 422


def test_the_list_can_be_filtered_by_profile(api):
    support = api.session(profile="support")
    api.session()
    assert [session["id"] for session in api.all("sessions", profile="support")] == [support.id]


def test_a_user_with_many_sessions_finds_the_same_as_one_with_few(api):
    edited, kept = api.session(title="x").add(("old parcel", "a")), api.session(title="y").add(("old parcel", "a"))
    edited.say("new", replaces=1)
    api.signed_in("bob", "developer").session().add(("old parcel", "a"))
    for more in (0, 60):
        for _ in range(more):
            api.session()
        assert [[it["id"] for it in api.all("sessions", q=text)] for text in ("parcels old", "x")] == [
            [kept.id],
            [edited.id],
        ]
