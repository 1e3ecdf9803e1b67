"""The widget, on another site, in a browser that gives its frame no storage."""

import os
import time

import pytest
from playwright.sync_api import expect

from tests.support.api import Chat, token
from tests.support.model import calls, says
from tests.support.pages import PHONE, button, expect_texts, send
from tests.support.servers import eventually

pytestmark = pytest.mark.slow
NO_STORAGE = """if (top !== self) for (const name of ["localStorage", "sessionStorage"])
    Object.defineProperty(window, name, { get() { throw new DOMException("Denied", "SecurityError"); } });"""
BAD_STYLE = "<style>* { color: red !important; } button, iframe, div { display: none !important; }</style>"


@pytest.fixture
def embed(visit, node, site):
    def embed(attributes="", before="", origin=site.website.origin, **device):
        tag = f'<script src="{node.url}/static/widget.js" {attributes} defer></script>'
        head = '<!doctype html><meta name="viewport" content="width=device-width">'
        site.website.pages |= dict.fromkeys(("/", "/other"), f"{head}{BAD_STYLE}<h1>Shop</h1>{before}{tag}")
        page = visit("about:blank", **device)
        page.add_init_script(NO_STORAGE)
        page.clock.install()
        page.goto(origin)
        return page, page.frame_locator("iframe")

    return embed


def screenshot(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png")


def test_a_visitor_chats_by_keyboard_gets_staffs_answer_on_another_page_and_signs_in(embed, node, site, scripted):
    page, frame = embed('data-title="Tea shop" data-color="#b4451f"')
    requests = []
    page.on("request", lambda it: requests.append(it.url))
    page.reload()
    expect(button(page, "Open the chat")).to_be_visible()
    [script] = [it for it in requests if it.startswith(node.url)]
    assert len(node.http.get(script).content) < 10_000
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(frame.locator("#title")).to_have_text("Tea shop")
    expect(frame.locator("#message")).to_be_focused()
    assert [it for it in requests if "/api/" in it] == []

    scripted.script(calls(("pay", {"order": "A-17"})), says("Paid."))
    frame.locator("#files").set_input_files({"name": "bill.txt", "mimeType": "text/plain", "buffer": b"A-17"})
    send(frame, "Pay this")
    button(frame, "Approve").click()
    button(frame, "Good reply").click()
    button(frame, "Ask for a person").click()
    expect(frame.locator(".foot")).to_contain_text("Waiting for a person")
    screenshot(page, "desktop-widget")
    frame.locator("#message").fill("A draft")
    page.keyboard.press("Escape")
    expect(button(page, "Open the chat")).to_be_focused()
    assert (site.shop.names, page.evaluate("history.length")) == (["pay"], 2)

    page.goto(f"{site.website.origin}/other")
    [session] = node.api.admin.all("admin/sessions")
    Chat(node.api, session["id"]).staff_says("Hello")
    unread = button(page, "Open the chat: there is a new message")
    eventually(lambda: page.clock.fast_forward(10_000) or unread.is_visible())
    unread.click()
    expect(frame.locator(".from-staff")).to_contain_text("Hello")

    page.evaluate("token => chatsvc.configure({ token: async () => token })", token(node.user, ""))
    expect(frame.locator("#user")).to_have_text(node.user)
    expect_texts(frame, "Pay this", "Paid.")
    expect(frame.locator("#message")).to_have_value("A draft")
    page.evaluate("chatsvc.configure({ token: null })")
    expect(frame.locator(".opening")).to_be_visible()


def test_on_a_phone_the_site_opens_it_in_its_language_and_supplies_fresh_tokens(embed, node):
    first = token(node.user, "", exp=(ends := time.time() + 4))
    tokens = f"<script>const left = {[token(node.user, ''), first]}; chatsvc = {{ token: () => left.pop() }}</script>"
    page, frame = embed('data-language="zh-CN" data-position="left"', tokens, **PHONE)
    assert button(page, "打开对话").bounding_box()["x"] == 20
    page.evaluate("chatsvc.open()")
    expect(frame.locator("#user")).to_have_text(node.user)
    time.sleep(max(0, ends + 1 - time.time()))
    send(frame, "你好")
    expect_texts(frame, "你好", "re: 你好")
    assert page.locator("iframe").bounding_box() == {"x": 0, "y": 0, **PHONE["viewport"]}
    screenshot(page, "phone-widget")
    button(frame, "关闭对话").tap()
    expect(page.locator("iframe")).to_be_hidden()


def test_only_the_configured_origins_may_embed_it(embed, node, site):
    page, frame = embed(origin=f"http://127.0.0.1:{site.website.server_port}")
    button(page, "Open the chat").click()
    expect(frame.locator("main")).to_contain_text(f"add {page.url[:-1]} to chatsvc's setting cors_origins")
    policy = node.http.get("/widget", params={"origin": site.website.origin}).headers["Content-Security-Policy"]
    assert policy.endswith(f"frame-ancestors 'self' {site.website.origin}")


@pytest.mark.long
def test_a_guests_token_outlives_a_refusal_and_the_widget_follows_the_sites_user(embed, node):
    page, frame = embed(before='<script>chatsvc = { token: () => localStorage.getItem("site") }</script>')
    page.evaluate("chatsvc.open()")
    send(frame, "mine")
    expect_texts(frame, "mine", "re: mine")
    page.route("**/guests?", lambda route: route.fulfill(status=429), times=1)
    page.reload()
    page.evaluate("chatsvc.open()")
    button(frame, "Retry").click()
    expect_texts(frame, "mine", "re: mine")

    page.evaluate("token => localStorage.setItem('site', token)", node.api.token)
    page.reload()
    eventually(lambda: page.wait_for_timeout(10) or node.api.all("sessions"))
    page.evaluate("chatsvc.open()")
    expect_texts(frame, "mine", "re: mine")
    page.evaluate("token => (chatsvc.close(), localStorage.setItem('site', token), chatsvc.open())", token("bob", ""))
    expect(frame.locator("#user")).to_have_text("bob")
    expect_texts(frame)


@pytest.mark.long
def test_a_guests_draft_goes_to_who_signed_in_even_if_they_never_open_the_chat(embed, node):
    def come_back_as(bearer):
        page.evaluate("token => token ? localStorage.setItem('site', token) : localStorage.removeItem('site')", bearer)
        page.reload()

    page, frame = embed(before='<script>chatsvc = { token: () => localStorage.getItem("site") }</script>')
    page.evaluate("chatsvc.open()")
    send(frame, "mine")
    expect_texts(frame, "mine", "re: mine")
    frame.locator("#message").fill("private")
    come_back_as(node.api.token)
    eventually(lambda: page.evaluate("!Object.keys(localStorage).some(key => key.endsWith('guest'))"))

    come_back_as(token("bob", ""))
    page.evaluate("chatsvc.open()")
    expect(frame.locator("#user")).to_have_text("bob")
    drafts = page.evaluate("Object.entries(localStorage).filter(([, value]) => value.includes('private'))")
    assert [f'"{node.user}"]' in key for key, _ in drafts] == [True]
