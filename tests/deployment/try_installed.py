"""Takes a turn with an installed `chatsvc`, from an empty folder. Usage: try_installed.py PATH_TO_CHATSVC."""

import sys

from tests.support.model import ScriptedModel
from tests.support.node import Node

with ScriptedModel() as model:
    command = [sys.argv[1], "serve", "--model-url", model.url]
    with Node({"models": {"default": {"tokenizer": "estimate"}}}, command, PYTHONPATH="") as node:
        assert node.api.session(profile="support").say("hi")["reply"] == "re: hi"
        assert node.api.upload("a.txt", b"The decoder runs.")
        for path in ("/", "/admin", "/docs", "/static/client.js"):
            assert node.http.get(path).is_success, path
        assert "<em>" in node.api.post("markdown", texts=["*a*"]).text
print("The installed package took a turn.")
