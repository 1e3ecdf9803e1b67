import base64
import csv
import io
import json

import pytest

from tests.support.api import Api, Chat, ok
from tests.support.model import Held, says
from tests.support.stack import Stack

MESSAGES = {
    "messages": [
        {"role": "system", "content": "S"},
        {"role": "user", "content": "你好"},
        {"role": "assistant", "content": "Hi"},
    ]
}


def export(api, **options):
    response = api.admin.get("admin/export", **options)
    assert response.is_success
    return response.content


@pytest.fixture
def empty(lite, tmp_path):
    """A second SQLite service."""
    return Stack(
        lite.base | {"data_dir": tmp_path / "second", "database_url": None, "redis_url": None}, lite.cleanup, lite.clock
    )


def test_an_archive_moves_from_sqlite_to_postgresql_and_the_conversation_goes_on(full, empty, fill, model, tmp_path):
    _, weather, _, long = fill(empty)
    file = tmp_path / "backup.jsonl"
    assert empty.run("archive", "export", "-o", file).exit_code == 0
    assert full.run("archive", "import", file).stdout.startswith("imported 3, skipped 0, refused 0, turns 11")
    assert full.run("archive", "import", file).stdout.startswith("imported 0, skipped 3, refused 0, turns 0")
    there = full.start(timezone="Asia/Shanghai", profile={"max_turns": 2})
    assert export(there) == file.read_bytes()
    moved, expected = long.through(there), long.preview("And my badge?")
    assert (moved.prompt(6), weather.through(there).turns()) == (long.prompt(6), weather.turns())
    assert expected["summary"]
    assert expected["recalled"]
    assert moved.prompt(moved.say("And my badge?")["number"]) == expected
    assert weather.through(there).say(weather.turn(1)["message"], key="k")["number"] == 1
    assert there.session().id == "alice_20261225_002"


def test_a_bad_line_is_reported_by_number_and_leaves_nothing(stack, empty, fill):
    lines = export(fill(empty)[0]).splitlines()
    long = json.loads(lines[2])
    broken = [
        lines[0][:-20],
        json.dumps(long | {"version": 99}).encode(),
        json.dumps(long | {"turns": long["turns"][1:]}).encode(),
        json.dumps(long | {"frames": {}}).encode(),
        lines[2].replace(b"Which badge?", b"\\u0000"),
        json.dumps(MESSAGES).encode(),
        "你好".encode("gbk"),
        b"[]",
    ]
    result = stack.run(
        "archive", "import", "-", input=b"\xef\xbb\xbf" + b"\r\n".join([lines[1], b"", *broken, lines[0], b""])
    )
    problems = [line for line in result.stderr.splitlines() if line.startswith("line")]
    causes = [
        "not valid JSON",
        "version is 99",
        "numbered from 1",
        "refers to",
        "turns.5.message",
        "a user",
        "UTF-8",
        "neither",
    ]
    for number, (problem, cause) in enumerate(zip(problems, causes, strict=True), 3):
        assert problem.startswith(f"line {number}: ")
        assert cause in problem
    assert (result.exit_code, export(stack.start()).splitlines()) == (1, lines[:2])


def test_an_import_never_overwrites_or_passes_over_a_different_session(lite, empty):
    chat, other = lite.start().session(), empty.start()
    chat.say("one")
    older = export(chat.api)
    chat.say("two")
    taken = other.session()
    assert "a different session" in ok(other.admin.request("POST", "admin/import", older))["problems"][0]
    other.delete(taken.path)
    assert ok(other.admin.request("POST", "admin/import", older))["counts"]["imported"] == 1
    assert "fewer turns" in ok(other.admin.request("POST", "admin/import", export(chat.api)))["problems"][0]


def test_a_turn_that_was_running_is_restored_as_interrupted(lite, empty, model):
    chat, other = lite.start().session(), empty.start()
    model.script(Held())
    with chat.stream("one"):
        other.admin.request("POST", "admin/import", export(chat.api))
    assert chat.through(other).turn(1)["error"]["code"] == "interrupted"
    assert chat.through(other).say("two")["number"] == 2


def test_lists_of_messages_go_to_the_named_user_once(stack, model):
    content = f"{json.dumps(MESSAGES)}\n" * 2
    runs = [stack.run("archive", "import", "-", "--user", "alice", input=content).stdout for _ in range(2)]
    assert runs[0] == "imported 2, skipped 0, refused 0, turns 2, system messages left out 2\n"
    assert runs[1].startswith("imported 0, skipped 2")
    api = stack.start()
    Chat(api, api.all("sessions", q="你好")[1]["id"]).say("next")
    assert model.said == ["你好", "Hi", "next"]


def test_csv_is_safe_and_readable_in_excel(api, chat, model):
    texts = ["=1+1", "- item", " @cmd", '你好,"x"\nsecond line', "😀" * 20_000]
    chat.add(*[("q", text) for text in texts])
    model.script(says("+2"))
    chat.rate(chat.say("=A1")["number"], "up", "=HYPERLINK()")
    content = export(api, format="csv")
    rows = list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"), newline="")))
    assert content.startswith(b'\xef\xbb\xbf"session_id","number"')
    assert [row["reply"] for row in rows[:4]] == ["'=1+1", "'- item", "' @cmd", texts[3]]
    assert len(rows[4]["reply"].encode("utf-16-le")) / 2 < 32_767
    assert rows[4]["reply"].endswith("has the whole text]")
    assert [rows[5][name] for name in ("message", "reply", "comment")] == ["'=A1", "'+2", "'=HYPERLINK()"]
    assert export(api, format="csv", rating="up").count(b"\r\n") == 2


@pytest.mark.slow
def test_an_export_spans_many_batches_in_order(lite):
    api = lite.start()
    chats = [api.session().add(*[("q", "a")] * size) for size in (700, 1, 400, 200)] + [
        api.session() for _ in range(200)
    ]
    assert [json.loads(line)["id"] for line in export(api).splitlines()] == [chat.id for chat in chats]
    assert export(api, format="csv").count(b"\r\n") == 1302


def test_an_import_streams_its_progress_and_ends_with_the_report(lite, monkeypatch):
    monkeypatch.setattr("chatsvc.web.admin.importing.PROGRESS_SECONDS", 0)
    admin, line = lite.start().admin, b'{"user": "bob", "messages": [{"role": "user", "content": "q"}]}\n'
    with admin.events("POST", "admin/import?stream=true", line * 2 + b"{") as stream:
        events = list(stream)
    seen = [(it.name, it.data["counts"]["imported"], len(it.data["problems"])) for it in events]
    assert seen == [("progress", 0, 0), ("progress", 1, 0), ("progress", 2, 0), ("progress", 2, 1), ("done", 2, 1)]
    assert (events[0].data["share"], events[-1].data["share"]) == (0, 1)


def test_a_backup_has_the_keys_the_ledger_and_unused_uploads_and_each_file_once(stack, empty):
    chat, key = empty.start().session(), empty.run("keys", "create", "shop").stdout.split()[0]
    chat.say("Read this.", attachments=[chat.api.upload("shared.txt", b"Shared by forks.")])
    forks = [ok(chat.api.post(f"{chat.path}/fork"))["id"] for _ in range(3)]
    unused, backup = chat.api.upload("unused.txt", b"Not attached yet."), export(chat.api)
    assert backup.count(base64.b64encode(b"Shared by forks.")) == 1

    there = stack.start()
    assert "only by `chatsvc archive import`" in ok(there.admin.request("POST", "admin/import", backup))["problems"][0]
    assert "api keys 1, already here 2" in stack.run("archive", "import", "-", input=backup).stdout
    assert ok(Api(there.http, key).get("me"))["user"] == "key:shop"
    assert ok(there.admin.get("admin/usage")) == ok(chat.api.admin.get("admin/usage"))
    assert there.get(f"files/{unused}/content").content == b"Not attached yet."
    assert "Shared by forks." in json.dumps(Chat(there, forks[-1]).preview("And?"))
    assert (
        b"chatsvc.key"
        not in export(there, user="alice") + there.signed_in("ann", "reviewer").get("admin/export").content
    )

    ok(there.admin.delete("admin/users/alice"))
    stack.run("archive", "import", "-", input=backup)
    assert ok(there.admin.get("admin/usage"))["total"] == ok(chat.api.admin.get("admin/usage"))["total"]
