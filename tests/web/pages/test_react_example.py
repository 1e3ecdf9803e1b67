"""The example on assistant-ui, built and then driven in a browser."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.api import Chat
from tests.support.model import Held
from tests.support.npm import NODE_MODULES, package_file
from tests.support.pages import button

pytestmark = pytest.mark.slow
EXAMPLE = Path(__file__).parents[3] / "examples" / "react"


def test_threads_and_history_reload_and_staffs_messages_arrive(visit, node, site, scripted):
    for name, version in json.loads((EXAMPLE / "package.json").read_text())["dependencies"].items():
        assert json.loads(package_file(f"{name}/package.json").read_text())["version"] == version
    command = [package_file(".bin/esbuild"), EXAMPLE / "app.jsx", "--bundle", "--format=esm", "--jsx=automatic"]
    script = subprocess.check_output(command, env=os.environ | {"NODE_PATH": str(NODE_MODULES)}, text=True)
    site.website.pages |= {"/": (EXAMPLE / "index.html").read_text(), "/dist/app.js": script}
    page, held = visit(f"{site.website.origin}/?service={node.url}"), scripted.script(Held())

    def say(text):
        page.get_by_label("Message").fill(text)
        button(page, "Send").click()

    say("A story")
    expect(page.locator(".assistant")).to_contain_text("Once upon")
    page.reload()
    held.release()
    expect(page.locator(".message")).to_have_text(["A story", "Once upon a time."])
    button(page, "New thread").click()
    say("Other")
    expect(page.locator(".message")).to_have_text(["Other", "re: Other"])
    page.reload()
    button(page, "A story").click()
    expect(page.locator(".message")).to_have_text(["A story", "Once upon a time."])
    Chat(node.api, page.url.partition("#")[2]).staff_says("Hello", by="ann")
    expect(page.locator(".message").last).to_have_text("ann: Hello")
