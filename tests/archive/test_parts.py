"""Tool calls, files, reasoning and versions in the archive: exported, imported, forked and printed."""

import csv
import io
import json

import pytest

from tests.support.api import Chat, ok, states
from tests.support.model import call_delta, calls, says, thinks
from tests.support.uploads import image

pytestmark = pytest.mark.slow


@pytest.fixture
def rich(stack, shop, model):
    """A session with one of everything, whose last turn is waiting."""
    chat = stack.start().session()
    files = [chat.api.upload("a.png", image()), chat.api.upload("long.txt", b"Words and words. " * 3000)]
    model.script(thinks("=Hmm", call_delta("refund", '{"order": "A"}')), says("Refunded."))
    chat.say("Refund this", attachments=files)
    chat.say("Thanks")
    chat.say("Thank you", replaces=2)
    ok(chat.select(2))
    model.script(calls(("pay", {"order": "B"})))
    chat.say("Pay")
    return chat


def export(chat, **query):
    return chat.api.admin.get("admin/export", **query).content


def test_an_export_restores_everything_and_the_waiting_turn_goes_on(stack, shop, rich):
    def everything():
        files = [part["file_id"] for part in rich.turn(1)["parts"] if part["type"] == "file"]
        contents = [rich.api.get(f"files/{file}/content").content for file in files]
        return rich.api.exported_sessions(), contents, [(rich.turn(n), rich.prompt(n)) for n in range(1, 5)]

    before = everything()
    ok(rich.api.admin.delete("admin/users/alice"))
    for counts in ("imported 1", "skipped 1"):
        assert counts in stack.run("archive", "import", "-", input=before[0]).output
    assert everything() == before
    assert states(ok(rich.decide(rich.turn(4)))) == ["done"]
    ok(rich.select(3))
    assert ([it["number"] for it in rich.turns()], shop.names) == ([1, 3], ["refund", "pay"])


def test_a_line_whose_parts_or_files_are_wrong_is_refused(stack, rich):
    line = rich.api.exported_sessions()
    ok(rich.api.admin.delete("admin/users/alice"))
    for damage, cause in [
        (lambda it: it["files"].pop(), "neither in this line"),
        (lambda it: it["files"][0].update(for_model="http://127.0.0.1/"), "data URL"),
        (lambda it: it["files"][0].update(media_type="text/html"), "media_type"),
        (lambda it: it["turns"][0]["parts"].pop(-2), "do not agree"),
        (lambda it: it["turns"][0]["parts"][-1].update(text="\0"), "U+0000"),
        (lambda it: it["turns"][1].update(parent=2), "earlier turns"),
    ]:
        damage(record := json.loads(line))
        assert cause in stack.run("archive", "import", "-", input=json.dumps(record)).stderr
    assert rich.api.all("sessions") == []


def test_a_fork_keeps_the_calls_and_files_and_runs_nothing(shop, model, rich):
    fork = Chat(rich.api, ok(rich.api.post(f"{rich.path}/fork"))["id"])
    assert [it["parts"] for it in fork.turns()[:2]] == [it["parts"] for it in rich.turns()[:2]]
    assert fork.preview("Next")["messages"] == rich.preview("Next")["messages"]
    assert shop.names == ["refund"]


def test_the_commands_and_the_csv_show_every_part(stack, rich):
    shown = stack.run("archive", "show", rich.id).output
    for text in (
        "file:\n    a.png (image/png",
        "reasoning:\n    =Hmm",
        '(done):\n    refund {"order": "A"}',
        "(awaiting_approval)",
    ):
        assert text in shown
    prompt = stack.run("archive", "prompt", rich.id, 4).output
    assert all(text in prompt for text in ("tool definition:", "tool_calls:", "images:"))
    row = next(csv.DictReader(io.StringIO(export(rich, format="csv").decode("utf-8-sig"))))
    assert (row["attachments"], row["reasoning"], row["tool_calls"][:6]) == ("a.png\nlong.txt", "'=Hmm", "refund")


def test_the_deepest_result_that_is_stored_can_be_imported(lite, shop, model):
    shop.answers.append((200, "application/json", b"[" * 32 + b"]" * 32))
    model.script(calls(("refund", {"order": "A"})), says("Done."))
    chat = lite.start().session()
    assert isinstance(chat.say("Go")["parts"][2]["output"], list)
    assert "skipped 1" in lite.run("archive", "import", "-", input=export(chat)).output
