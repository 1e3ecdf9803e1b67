"""The example shop, started as its one command starts it."""

import re
import subprocess
import sys
from pathlib import Path

import httpx

from chatsvc.testing import Call, scripted
from examples.shop.assistant import chat as assistant
from tests.support.api import Api, of_type, ok
from tests.support.node import Node, environment
from tests.support.servers import eventually

ROOT = Path(__file__).parents[2]


class Shop(Node):
    def wait_for_workers(self):
        self.wait_until(lambda: self.http.get("/chat/healthz").is_success, [httpx.TransportError], 240)


def replay_without_refunds(shop, folder):
    """Runs the command that the shop has printed, on a changed copy of its profile."""
    settings = (ROOT / "examples/shop/chatsvc.toml").read_text()
    (folder / "new.toml").write_text(settings[settings.index("[profiles.default]") :].replace('"refund", ', ""))
    command, env = re.search(r"To replay: +(.*)", shop.banner)[1], environment({}) | {"PYTHONPATH": str(ROOT)}
    return subprocess.check_output(["sh", "-c", command], cwd=folder, env=env, text=True, timeout=60)


def test_the_assistant_does_all_that_the_tutorial_says(tmp_path):
    shop = Shop({}, PYTHONUNBUFFERED="1")
    shop.command = [sys.executable, "-m", "examples.shop", "--port", str(shop.port)]
    with shop, httpx.Client(base_url=f"{shop.url}/chat", trust_env=False) as browser:
        assert "/chat/static/widget.js" in browser.get(shop.url).text
        chat = Api(browser, "only the shop's cookie").session()
        assert "Jasmine tea" in chat.say("Where is order A-17?")["reply"]
        assert "no order B-52" in chat.say("And B-52?")["reply"]

        waiting = chat.say("Refund A-17 to my card 4111 1111 1111 1111")
        assert (waiting["status"], waiting["message"]) == ("waiting", "Refund A-17 to my card [card number]")
        assert "is refunded" in ok(chat.decide(waiting))["reply"]

        cited = chat.say("Can I return a teapot?")
        assert [it["title"] for it in of_type(cited, "source") if it["cited"]] == ["Returns"]
        assert "30 days" in cited["reply"]

        assert chat.say("I want a person")["handed_over"]
        staff = Api(browser, eventually(lambda: re.search(r"token=(\S+)", shop.banner))[1])
        assert [it["id"] for it in staff.all("admin/sessions", handler="human", assigned=False)] == [chat.id]
        ok(staff.post(f"admin/{chat.path}/messages", text="How can I help?"))
        assert chat.turns()[-1]["parts"][0]["author"] == "staff"

        report = replay_without_refunds(shop, tmp_path)
        assert re.findall(r"^  message +(.*)", report, re.MULTILINE) == [waiting["message"]]


def test_a_refund_waits_for_the_customer():
    with scripted(assistant) as model:
        model.script(Call("refund", {"number": "A-18"}), "As you wish.")
        turn = assistant.send("customer", "I want my money back for A-18.")
        assert turn.status == "waiting"
        assert assistant.decide("customer", turn, approved=False).reply == "As you wish."
        assert "denied" in model.requests[-1]["messages"][-1]["content"]
