import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.servers import Missing, program

# The browser is to talk to the service under test and to nothing else.
OFFLINE = [
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
]
expect.set_options(timeout=15_000)


def chromium():
    try:
        return program("chromium")
    except Missing:
        return program("google-chrome")


@pytest.fixture(scope="module")
def browser():
    path = chromium()
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture
def visit(browser):
    """Opens a URL. A script error, a dialog or a breach of the Content-Security-Policy fails the test."""
    problems, contexts = [], []

    def visit(url, **device):
        contexts.append(context := browser.new_context(**device))
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
        page.goto(url)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert problems == []


@pytest.fixture
def node(lite):
    return lite.node(limits={"message_chars": 500})


@pytest.fixture
def hostile():
    return "<img src=x onerror=alert(1)> [a](javascript:alert(2)) ![b](http://127.0.0.1:1/b)"
