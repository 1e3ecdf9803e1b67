"""A search selects the same in every view and format."""

from tests.support.api import ok, refusal


def test_a_word_that_is_only_in_a_title_selects_its_sessions_turns(stack):
    api = stack.start()
    titled = api.session(title="Zebra").add(("one", "a"), ("two", "b"))
    said = api.session().add(("zebra", "a"), ("other", "b"))
    for filters in ({"q": "zebra"}, {"q": "zebra", "active_since": "2020-01-01"}):
        found = {it["id"]: it.get("match") for it in api.admin.all("admin/sessions", **filters)}
        assert found == {titled.id: None, said.id: {"turn": 1, "excerpt": "zebra"}}
        assert sorted(it["message"] for it in api.admin.all("admin/turns", **filters)) == ["one", "two", "zebra"]
        assert ok(api.admin.get("admin/stats", **filters))["total"]["turns"] == 3
        assert len(api.admin.get("admin/export", format="csv", **filters).text.splitlines()) == 4


def test_a_title_of_spaces_is_refused_and_a_key_makes_one_session(lite):
    api = lite.start()
    assert "nothing but spaces" in refusal(api.patch(api.session().path, title="  "))[2]
    assert len({ok(api.post("sessions", {"Idempotency-Key": "a"}))["id"] for _ in range(2)}) == 1
