"""What a user does on the pages."""

from playwright.sync_api import expect

PHONE = {"viewport": {"width": 390, "height": 780}, "is_mobile": True, "has_touch": True}


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def link(page, name):
    return page.get_by_role("link", name=name, exact=True)


def send(page, text):
    page.locator("#message").fill(text)
    is_touched = page.locator("#message").evaluate("() => matchMedia('(pointer: coarse)').matches")
    page.locator("#composer .primary" if is_touched else "#message").press("Enter")


def confirm(page, name):
    button(page.get_by_role("dialog"), name).click()


def expect_texts(page, *texts):
    """The messages and the replies that the page shows, in order."""
    expect(page.locator(".message, .markdown")).to_have_text(list(texts))


def second_tab(page):
    tab = page.context.new_page()
    tab.goto(page.url)
    return tab


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")


def downloaded(page, name):
    """The text of the file that this button saves."""
    with page.expect_download() as download:
        button(page, name).click()
    return download.value.path().read_text(encoding="utf-8-sig")
