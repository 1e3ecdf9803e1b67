"""Checks each screen with axe-core. With SCREENSHOTS set to a folder, it also saves a picture of each there."""

import json
import os

import pytest
from playwright.sync_api import expect

from tests.support.api import token
from tests.support.model import call_delta, calls, refuses, says, thinks
from tests.support.npm import package_file
from tests.support.pages import PHONE
from tests.support.uploads import image

pytestmark = pytest.mark.long

DEVICES = {
    "desktop": {"viewport": {"width": 1440, "height": 860}},
    "phone": PHONE | {"color_scheme": "dark", "locale": "zh-CN"},
}
LESSON = r"""The area is \(\pi r^2\), so for a ring:

$$A = \pi \left(R^2 - r^2\right) = \int_r^R 2 \pi x \, dx$$

```python
def ring(outer, inner):
    # both in centimetres
    return 3.14159 * (outer**2 - inner**2), "cm²"
```

**注意：**单位要一致。

| Teapot | Material | Capacity | Diameter | Weight | Dishwasher |
|-|-|-:|-:|-:|-|
| Yixing | Stoneware | 200 ml | 9 cm | 180 g | Never |
"""


@pytest.fixture
def chats(node, scripted):
    """Conversations with every kind of part between them."""
    api, order = node.api, {"order": "A-17"}
    lesson, refund, person = (
        api.session(title=it) for it in ("The area of a ring", "A cracked teapot", "发票抬头写错了")
    )
    scripted.script(says("Soon."), says(LESSON), says('{"total": 19.90, "items": [{"tea": "龙井", "grams": 50}]}'))
    lesson.say("How large is a ring?")
    lesson.say("What is the area of a ring?", replaces=1)
    lesson.say("And my order, as JSON?")
    lesson.rate(2, "down", "Too much at once")

    look_up = call_delta("look_up", json.dumps(order), index=0, id="a")
    answer = "I am sorry about that. Order A-17 arrived on Monday, so it is **within the 30 days** for a replacement."
    scripted.script(thinks("I should find the order first.", look_up), says(answer), calls(("pay", order)))
    returns = {"id": "returns", "title": "Returns and replacements", "url": "https://example.com", "text": "30 days."}
    files = [api.upload("receipt.txt", b"Order A-17")]
    refund.say("My teapot arrived cracked. Can I get another?", attachments=files, context=[returns])
    refund.say("Yes please, and I will pay for express delivery.")

    scripted.script(refuses(500))
    person.send("能重新开一张发票吗？", attachments=[api.upload("invoice.png", image())])
    person.hand_over(reason="需要重开发票")
    person.staff_says("您好，请告诉我正确的抬头和税号。")
    person.say("好的，稍等。")
    api.signed_in("bob", "developer").session(title="Parcel is late").add(("Where is it?", "Sorry.")).hand_over(
        reason="Tracking stopped"
    )
    api.staff().post(f"admin/{person.path}/notes", text="Second time this month.")
    api.admin.request("PUT", "admin/knowledge/shop/documents/returns", {"title": "Returns", "text": "30 days."})
    api.post("memories", text="I drink green tea, with no sugar.")
    return lesson, refund, person


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture
def check(device):
    found = {}

    def check(page, name, shown):
        expect(page.locator(shown).last).to_be_visible()
        expect(page.locator(".loading, .pending")).to_have_count(0)
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{device}-{name}.png")
        if not page.evaluate("'axe' in window"):
            page.evaluate(package_file("axe-core/axe.min.js").read_text())
        results = page.evaluate("axe.run({ preload: false, resultTypes: ['violations'] })")
        found[name] = [
            (it["id"], it["nodes"][0]["html"], it["nodes"][0]["failureSummary"]) for it in results["violations"]
        ]
        found[name] += page.locator("html, .scroll").evaluate_all(
            "all => all.filter((it) => it.scrollWidth > it.clientWidth).map((it) => `${it.className} scrolls sideways`)"
        )

    yield check
    assert {name: faults for name, faults in found.items() if faults} == {}


def test_the_chat_page(chat_page, node, chats, device, check):
    lesson, refund, person = chats
    page = chat_page(**DEVICES[device])
    check(page, "new", ".opening")
    if device == "phone":
        page.locator("#menu").tap()
        check(page, "menu", "#sessions a")
    for name, place, shown in [
        ("markdown", f"session={lesson.id}", ".versions"),
        ("tools", f"session={refund.id}", ".call.asking"),
        ("prompt", f"session={refund.id}&prompt=1", ".sent"),
        ("person", f"session={person.id}", ".file img"),
        ("data", "view=data", "#memories"),
    ]:
        page.goto(f"{node.url}/#{place}")
        check(page, name, shown)
    page.locator(".danger").click()
    check(page, "dialog", "dialog")
    page.goto(f"{node.url}/#token={token(exp=1)}")
    check(page, "sign-in", "dialog input")


def test_the_console(console, node, chats, device, check):
    _, refund, person = chats
    page = console(name="agent-1", **DEVICES[device])
    for name, place, shown in [
        ("inbox", "view=inbox", "#mine a"),
        ("inbox-open", f"view=inbox&session={person.id}", ".from-staff"),
        ("sessions", "view=sessions", "tbody a"),
        ("turns", "view=turns", "tbody .badge.bad"),
        ("transcript", f"view=turns&session={refund.id}&turn=1", ".step"),
        ("transcript-prompt", f"view=turns&session={refund.id}&turn=1&prompt=1", ".sent"),
        ("knowledge", "view=knowledge", ".collection"),
        ("replays", "view=replays", "#results h2"),
        ("stats", "view=stats", ".chart"),
        ("usage", "view=usage&by=model", ".chart"),
    ]:
        page.goto(f"{node.url}/admin#{place}")
        check(page, name, shown)
    page.goto(f"{node.url}/admin#view=import")
    lines = b'{"user": "bob", "messages": [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]}\n{'
    page.locator("[type=file]").set_input_files({"name": "chats.jsonl", "mimeType": "", "buffer": lines})
    page.locator(".import button").click()
    check(page, "import", "#report li")
