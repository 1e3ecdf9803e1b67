import json

import pytest

from tests.support.api import ok, refusal


def test_search_finds_short_chinese_words_and_order_numbers_and_has_no_syntax(stack, fill):
    api, weather, *_ = fill(stack)
    hits = ["京", "北京", "北京 天气", "ai", "ＡＩ", "SO-2026-0042", "so-2026-0042", "100%", "晴"]
    misses = ["_", "%", 'a"b', "京北", "SO-2026-0043", "北京 OR parcel", "*", "\\", "§1"]
    for text in hits + misses:
        found = [
            [turn["session_id"] for turn in api.admin.all("admin/turns", q=text)],
            [session["id"] for session in api.admin.all("admin/sessions", q=text)],
            [session["id"] for session in api.all("sessions", q=text)],
        ]
        assert found == [[weather.id] * (text in hits)] * 3, text
    assert api.all("sessions", q="parcel") == []
    api.request("PATCH", weather.path, {"title": "Renamed"})
    assert [len(api.all("sessions", q=title)) for title in ("forecast", "renamed")] == [0, 1]


@pytest.mark.slow
def test_routes_and_commands_filter_alike(stack, fill):
    api, weather, bobs, long = fill(stack)
    for filters, sessions, turns in [
        ({}, [long, bobs, weather], 11),
        ({"user": "bob@example.com"}, [bobs], 2),
        ({"profile": "email", "q": "Parcels"}, [bobs], 2),
        ({"status": "archived"}, [bobs], 2),
        ({"status": "active"}, [long, weather], 9),
        ({"status": "failed"}, [weather], 1),
        ({"rating": "down"}, [weather], 1),
        ({"rating": "up"}, [], 0),
        ({"until": "2026-12-25"}, [weather], 3),
        ({"since": "2026-12-24T16:01:00Z", "until": "2026-12-25T00:03:00+08:00"}, [bobs], 2),
        ({"metadata": "plan=pro"}, [weather], 3),
        ({"metadata": "seats=3"}, [weather], 3),
        ({"metadata": "plan=Pro"}, [], 0),
    ]:
        found = {kind: api.admin.all(f"admin/{kind}", limit=2, **filters) for kind in ("sessions", "turns")}
        assert ([it["id"] for it in found["sessions"]], len(found["turns"])) == ([it.id for it in sessions], turns), (
            filters
        )
        flags = [f"--{name}={value}" for name, value in filters.items()]
        for kind, items in found.items():
            printed = stack.run(
                "archive", kind, "--json", *flags, timezone="Asia/Shanghai", sessions={"archive_after_days": 36500}
            )
            assert json.loads(printed.stdout)["items"] == items


def test_a_misspelt_or_malformed_filter_is_refused(lite):
    admin = lite.start().admin
    for name, value in [
        ("usr", "a"),
        ("since", "12/25"),
        ("until", "0001-01-01"),
        ("status", "open"),
        ("metadata", "a"),
    ]:
        assert refusal(admin.get("admin/export", **{name: value}))[2].startswith(f"{name}:")


def test_stats_by_local_day_profile_and_user(stack, fill):
    admin = fill(stack)[0].admin
    first, second = ok(admin.get("admin/stats"))["items"]
    assert first.pop("mean_first_token_ms") >= 0
    assert first == {
        "key": "2026-12-24",
        "turns": 3,
        "imported": 0,
        "failed": 1,
        "cancelled": 0,
        "cut_off": 1,
        "rated_up": 0,
        "rated_down": 1,
        "prompt_tokens": 80,
        "reply_tokens": 10,
        "cached_tokens": 20,
        "cache_write_tokens": 0,
        "cached_share": 0.25,
        "summary_tokens": 0,
        "reasoning_tokens": 0,
        "used_tools": 0,
    }
    assert (second["key"], second["turns"], second["imported"], second["summary_tokens"]) == ("2026-12-25", 8, 4, 90)
    for by, keys in [("user", ["alice", "bob@example.com"]), ("profile", ["default", "email"])]:
        stats = ok(admin.get("admin/stats", by=by))
        assert [(it["key"], it["turns"]) for it in stats["items"]] == list(zip(keys, [9, 2], strict=True))
        assert json.loads(stack.run("archive", "stats", "--by", by, "--json").stdout) == stats
    assert ok(admin.get("admin/stats", q="nothing"))["total"]["cached_share"] is None


@pytest.mark.slow
def test_the_commands_print_a_marked_transcript_and_its_prompts(lite, fill):
    _, weather, bobs, long = fill(lite)
    for arguments, expected in [
        (["show", weather.id], ["failed", "cut off; rated down", "太短", "40 tokens in (10 cached)", "first token"]),
        (["show", bobs.id], ["superseded by 2"]),
        (["show", long.id], ["imported"]),
        (["prompt", long.id, 6], ["<conversation_notes>", "- user: My badge is B-77."]),
        (["sessions", "--limit", 1], [long.id, "--cursor"]),
        (["turns", "-q", "北京"], [weather.id, "明天北京"]),
        (["stats"], ["total"]),
    ]:
        printed = lite.run("archive", *arguments).stdout
        assert [text for text in expected if text not in printed] == []


def test_reads_exports_and_erasures_leave_an_audit_line_without_text(lite):
    node = lite.node(log_level="error")
    chat, reviewer = node.api.session(), node.api.signed_in("rita", "reviewer")
    chat.say("private")
    for path in (
        "sessions",
        "turns",
        "stats",
        "export",
        chat.path,
        f"{chat.path}/turns",
        f"{chat.path}/turns/1/prompt",
    ):
        assert reviewer.get(f"admin/{path}", **({} if "/" in path else {"q": "private"})).is_success
    node.api.admin.delete(f"admin/{chat.path}")
    node.api.admin.delete("admin/users/alice")
    assert [line["actor"] for line in node.events("audit")] == ["rita"] * 7 + ["root"] * 2
    assert node.events("audit")[-2]["session_id"] == chat.id
    assert "private" not in node.log


@pytest.mark.parametrize(
    ("filters", "numbers"),
    [
        ({"active_since": "2026-12-25", "rating": "down"}, [2]),
        ({"active_until": "2026-12-25"}, [1]),
        ({"since": "2026-12-20", "q": "pear", "rating": "down"}, [2]),
        ({"q": "apple", "rating": "down"}, []),
        ({"comment": "TOO 100% 短"}, [2]),
        ({"comment": "_"}, []),
        ({"session_id": "alice_20261220_001"}, [1, 2]),
        ({"session_id": "alice_20261220_002"}, []),
    ],
)
def test_the_sessions_that_filters_select_are_those_of_the_turns_that_they_select(stack, filters, numbers):
    api = stack.start(timezone="Asia/Shanghai")
    stack.clock.set("2026-12-20T00:00:00Z")
    chat = api.session(title="Fruit").add(("apple", "a"))
    stack.clock.set("2026-12-24T16:00:00Z")
    chat.add(("pear", "b")).rate(2, "down", "Far too 100% 短")
    assert [turn["number"] for turn in api.admin.all("admin/turns", order="asc", **filters)] == numbers
    assert ok(api.admin.get("admin/stats", **filters))["total"]["turns"] == len(numbers)
    assert len(api.admin.all("admin/sessions", **filters)) == len(numbers[:1])
    assert api.admin.get("admin/export", **filters).text.count("\n") == len(numbers[:1])
