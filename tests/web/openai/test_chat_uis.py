"""The recipes in the docs, with requests of the shape that each UI's source or docs give. The UIs are not run."""

import tomllib

import pytest

from tests.docs.test_docs import ROOT, blocks
from tests.support.api import Api, ok
from tests.support.openai_api import said

SAMPLING = {"temperature": 0.5, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0}
UIS = {
    "Open WebUI": ("X-OpenWebUI-User-Id", {}, 100),
    "LibreChat": ("X-User-Id", SAMPLING | {"user": "65f1c0de"}, 100),
    "NextChat": (None, SAMPLING, 4),
}


@pytest.mark.parametrize(("header", "parameters", "messages_kept"), UIS.values(), ids=UIS)
def test_a_chat_is_one_session_of_its_user(lite, model, header, parameters, messages_kept):
    [settings] = blocks("toml", ROOT / "docs/guides/chat-uis.md")
    admin = lite.start(**tomllib.loads(settings)).admin
    key = lite.run("keys", "create", "ui", *(["--user-header", header] if header else [])).output.splitlines()[-1]
    ui, history, headers = Api(admin.http, key), [], {header: "65f1c0de"} if header else {}
    for text in "abcdef":
        messages = [*history[-messages_kept:], *said(text)]
        answer = ok(ui.post("/v1/chat/completions", headers, model="default", messages=messages, **parameters))
        history += [*said(text), {"role": "assistant", "content": answer["choices"][0]["message"]["content"]}]
    [session] = admin.all("admin/sessions")
    assert (session["user"], session["turn_count"]) == ("65f1c0de" if header else "key:ui", 6)
    assert model.said == [message["content"] for message in history[:-1]]
