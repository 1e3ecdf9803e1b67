"""The terminal chat, with tools, files and versions."""

import json

import pytest

from tests.support.model import call_delta, calls, says, thinks


def test_it_shows_each_part_and_asks_for_approval(lite, shop, model):
    pay = call_delta("pay", '{"order": "\\u001b[2J"}')
    model.script(
        thinks("Hmm.", "One moment.", pay), says("Paid."), calls(("pay", {"order": "B"})), says("As you wish.")
    )
    result = lite.run("chat", input="Pay\ny\nPay again\n\n")
    assert (result.exit_code, result.stdout) == (0, "One moment.\nPaid.\nAs you wish.\n")
    assert [line.split()[0] for line in result.stderr.splitlines()[:4]] == ["Hmm.", "calls", "Run", "gets"]
    assert (shop.names, "\x1b[2J" in result.output) == (["pay"], False)


def test_a_turn_that_was_left_waiting_is_asked_about_next_time(lite, shop, model):
    model.script(calls(("pay", {"order": "A"})), says("Paid."))
    session_id = lite.run("chat", input="Pay\n").stderr.split()[-1]
    assert (lite.run("chat", "--session", session_id, input="y\n").stdout, shop.names) == ("Paid.\n", ["pay"])


@pytest.mark.slow
def test_it_attaches_files_and_moves_between_versions(lite, model, tmp_path):
    (file := tmp_path / "my notes.txt").write_text("Zebra")
    model.script(says("First."), says("Second."))
    result = lite.run("chat", input=f"/attach {file}\nRead\n/retry\n/versions\n/select 1\nAnd?\n/attach {tmp_path}\n")
    assert ["Zebra" in request["messages"][1]["content"] for request in model.requests] == [True] * 3
    assert (model.said[1], "superseded by 2" in result.stdout) == ("First.", True)
    assert (result.exit_code, "Cannot read" in result.stderr) == (1, True)


def test_it_takes_a_schema(lite, model, tmp_path):
    (schema := tmp_path / "schema.json").write_text(json.dumps({"type": "integer"}), encoding="utf-8-sig")
    model.script(says("seven"), says("7"))
    assert lite.run("chat", "--reply-schema", schema, input="How many?\n").stdout == "7\n"


def test_a_line_that_is_no_answer_is_the_next_message(lite, shop, model):
    model.script(calls(("pay", {"order": "A"})))
    assert (lite.run("chat", input="Pay\nWait a moment\n").stdout, shop.calls) == ("re: Wait a moment\n", [])
