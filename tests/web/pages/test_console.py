import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.api import token
from tests.support.model import refuses
from tests.support.servers import Nginx

pytestmark = pytest.mark.slow


def test_search_review_chart_export_and_erase(visit, node, model, hostile):
    chat = node.api.session(title=hostile, metadata={"note": hostile}).add((hostile, hostile))
    model.script(refuses(500))
    chat.send("订单SO-2026-0042")
    chat.say("订单SO-2026-0042 在北京", replaces=2)
    chat.rate(3, "down", hostile)
    node.api.signed_in("bob").session().say("hello")
    page = visit(f"{node.url}/admin#token={token('root', 'admin')}")
    rows = page.locator("#results tbody tr")
    expect(rows).to_have_count(2)

    page.get_by_label("Statistics").check()
    expect(page.locator(".tiles dd").first).to_have_text("4")
    expect(page.locator(".chart title").filter(has_text="1 failed")).to_have_count(1)

    page.get_by_label("Turns", exact=True).first.check()
    page.get_by_label("Text").fill("北京")
    page.keyboard.press("Enter")
    expect(rows).to_have_count(1)
    with page.expect_download() as download:
        page.get_by_role("button", name="Export CSV").click()
    assert download.value.path().read_text(encoding="utf-8-sig").count(chat.id) == 1

    rows.get_by_role("link").click()
    expect(page.locator("#transcript .badge")).to_have_text(["imported", "failed", "superseded by 3", "rated down"])
    for place in ("h2", ".message", ".reply", "q", "code"):
        expect(page.locator(f"#transcript {place}").first).to_contain_text("<img src=x onerror=alert(1)>")
    expect(page.locator("aside img, a[href^=javascript]")).to_have_count(0)
    page.get_by_label("Show the prompt").last.click()
    expect(page.locator("#prompt pre")).to_have_text([it["content"] for it in chat.prompt(3)["messages"]])

    for answer, left in [("Cancel", 1), ("Erase", 0)]:
        page.get_by_role("button", name="Erase user").click()
        page.get_by_role("dialog").get_by_role("button", name=answer).click()
        expect(rows).to_have_count(left)
        assert len(node.api.all("sessions")) == left
    expect(page.get_by_role("alert")).to_contain_text("sessions 1, turns 3")


def test_a_reviewer_is_offered_no_erasure_and_a_user_is_told_why_not(visit, node):
    chat = node.api.session().add(("q", "a"))
    page = visit(f"{node.url}/admin#token={token('rita', 'reviewer')}&session={chat.id}")
    expect(page.locator("#transcript .reply")).to_have_text("a")
    expect(page.get_by_role("button", name="Erase")).to_have_count(0)
    expect(visit(f"{node.url}/admin#token={token()}").get_by_role("alert")).to_contain_text("'reviewer' scope")


def test_results_and_transcripts_grow_a_page_at_a_time(visit, node):
    chat = node.api.session().add(*[(f"q{number}", "a") for number in range(1, 402)])
    page = visit(f"{node.url}/admin#token={token('root', 'admin')}")
    page.get_by_label("Turns", exact=True).first.check()
    expect(page.locator("#results tbody tr")).to_have_count(50)
    page.locator("#results").get_by_role("button", name="Show more").click()
    expect(page.locator("#results tbody tr")).to_have_count(100)

    page.goto(f"{node.url}/admin#session={chat.id}&turn=201")
    expect(page.locator("#transcript .message")).to_have_count(400)
    more = page.locator("#transcript").get_by_role("button", name="Show more")
    more.click()
    expect(page.locator("#transcript .message").last).to_have_text("q401")
    expect(more).to_be_hidden()


def test_the_pages_work_under_a_sub_path(visit, lite):
    node = lite.node(trusted_proxies=1)
    guide = (Path(__file__).parents[3] / "docs/guides/frontend.md").read_text()
    location = re.search(r"location /chat/ \{.*?\}", guide, re.DOTALL)[0].replace("http://127.0.0.1:8000", node.url)
    proxy = lite.cleanup.enter_context(Nginx(location))
    page, requests = visit("about:blank"), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(f"{proxy.url}/chat/#token={token(scope='admin')}")
    expect(page.locator("#profile")).to_have_value("default")
    page.get_by_label("Message", exact=True).fill("*hi*")
    with page.expect_response(lambda response: response.status == 201) as created:
        page.keyboard.press("Enter")
    assert created.value.headers["location"].startswith("/chat/api/v1/sessions/alice_")
    expect(page.locator(".completed .reply em")).to_have_text("hi")
    page.goto(f"{proxy.url}/chat/admin#token={token(scope='admin')}")
    expect(page.locator("#results tbody tr")).to_have_count(1)
    page.goto(f"{proxy.url}/chat/docs")
    expect(page.locator(".servers")).to_contain_text(f"{proxy.url}/chat")
    assert [url for url in requests if url.startswith("http") and not url.startswith(f"{proxy.url}/chat/")] == []
