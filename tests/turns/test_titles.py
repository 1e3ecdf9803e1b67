"""Titles that a model writes."""

import pytest

from tests.support.api import ok
from tests.support.model import Held, ScriptedModel, refuses, says


@pytest.fixture
def titler(lite):
    with ScriptedModel() as server:
        server.default = says('"退货流程"\nI hope that helps.')
        lite.base["models"]["small"] = lite.base["models"]["default"] | {"base_url": server.url}
        lite.base["profiles"]["default"]["title_model"] = "small"
        yield server


def test_the_first_turn_gets_a_session_its_title_and_an_edit_gets_it_another(stack, titler):
    chat = stack.start().session()
    for message in ("My password is zebra", "Second"):
        chat.say(message)
        stack.settle()
    assert (chat.read()["title"], len(titler.requests), "zebra" in titler.said[0]) == ("退货流程", 1, True)
    assert [it["id"] for it in chat.api.all("sessions", q="退货")] == [chat.id]
    titler.script(says("Greetings"))
    chat.say("Hello", replaces=1)
    stack.settle()
    assert (chat.read()["title"], "zebra" in titler.said[0]) == ("Greetings", False)


def test_a_chosen_title_is_never_replaced(lite, titler):
    api = lite.start()
    named, renamed = api.session(title="Mine"), api.session()
    named.say("Hello")
    held = titler.script(Held(before=()))
    renamed.say("Hello")
    held.reached.wait()
    ok(api.patch(renamed.path, title="Also mine"))
    held.release()
    lite.settle()
    assert ([it.read()["title"] for it in (named, renamed)], len(titler.requests)) == (["Mine", "Also mine"], 1)


def test_a_failing_title_model_leaves_the_usual_title(lite, titler):
    titler.default, chat = refuses(500), lite.start().session()
    chat.say("Hello")
    lite.settle()
    assert (chat.read()["title"], len(titler.requests)) == ("Hello", 1)


def test_a_title_that_came_from_a_file_follows_an_edit(lite):
    chat = lite.start().session()
    chat.say("", attachments=[chat.api.upload("report.txt", b"Figures.")])
    chat.say("Sum this up", replaces=1)
    assert chat.read()["title"] == "Sum this up"
