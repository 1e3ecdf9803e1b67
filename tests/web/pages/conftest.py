"""The tests share a service with two workers, on PostgreSQL and Redis."""

from contextlib import ExitStack
from itertools import count
from types import SimpleNamespace

import psycopg
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.api import token
from tests.support.link import Link
from tests.support.model import ScriptedModel
from tests.support.node import Node
from tests.support.servers import Missing, Redis, program
from tests.support.shop import Shop
from tests.support.website import Website

# The browser is to talk to the service under test and to nothing else.
OFFLINE = [
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
    "--test-third-party-cookie-phaseout",
    "--no-proxy-server",
]
expect.set_options(timeout=15_000)
_users = count(1)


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
        context.set_default_timeout(15_000)
        context.on("weberror", lambda it: problems.append(it.error.stack))
        context.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        context.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
        page = context.new_page()
        page.goto(url)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert problems == []


@pytest.fixture(scope="session")
def site(postgresql):
    with ExitStack() as stack:
        servers = (ScriptedModel(summaries_apart=True), Shop(), Redis(), Link(postgresql.port), Website())
        model, shop, redis, database, website = map(stack.enter_context, servers)
        tools = shop.tools | {
            "waive": shop.tools["refund"] | {"approval": "agent", "title": "Waive a fee", "private": True}
        }
        scripted = {"base_url": model.url, "name": "scripted", "tokenizer": "estimate", "retries": 0}
        settings = {
            "workers": 2,
            "timezone": "Asia/Shanghai",
            "database_url": postgresql.new_database().replace(f":{postgresql.port}/", f":{database.port}/"),
            "redis_url": redis.url,
            "guests": {"enabled": True, "per_address_per_hour": 0},
            "cors_origins": [website.origin],
            "limits": {"turns_per_minute": 0, "message_chars": 500, "file_bytes": 2**20},
            "models": {"default": scripted | {"price": {"prompt": 2, "reply": 10}}},
            "tools": tools,
            "profiles": {"default": {"system": "Be brief.", "tools": [*tools, "hand_over", "remember"]}},
        }

        def end_waits():
            """As if five minutes had passed."""
            with psycopg.connect(settings["database_url"], autocommit=True) as connection:
                connection.execute("UPDATE sessions SET answer_by = now() WHERE answer_by IS NOT NULL")

        node = stack.enter_context(Node(settings))
        yield SimpleNamespace(
            node=node,
            model=model,
            shop=shop,
            database=database,
            website=website,
            settings=settings,
            end_waits=end_waits,
        )


@pytest.fixture
def node(site):
    """The service with an empty archive. Its `api` speaks for a user whom no other test has."""
    node = site.node
    node.user = f"user{next(_users)}"
    node.api.token = token(node.user)
    for user in {session["user"] for session in node.api.admin.all("admin/sessions", limit=200)}:
        assert node.api.admin.request("DELETE", "admin/users", user=user).is_success
    for record in (site.model.requests, site.model.scripted, site.shop.calls):
        record.clear()
    return node


@pytest.fixture
def scripted(site, node):
    """The model of `node`."""
    return site.model


@pytest.fixture
def network(node):
    """A link between the browser and the service."""
    with Link(node.port) as link:
        yield link


@pytest.fixture
def chat_page(visit, node):
    def open_page(chat=None, url=node.url, bearer=None, **device):
        page = visit(f"{url}/#token={bearer or node.api.token}" + (f"&session={chat.id}" if chat else ""), **device)
        expect(page.locator("#profile")).to_be_visible()
        return page

    return open_page


@pytest.fixture
def console(visit, node):
    def open_page(place="", name="root", scope="admin", **device):
        page = visit(f"{node.url}/admin#token={token(name, scope)}&{place}", **device)
        expect(page.locator(".tabs")).to_be_attached()
        return page

    return open_page


@pytest.fixture
def hostile():
    return "<img src=x onerror=alert(1)> [a](javascript:alert(2)) ![b](http://127.0.0.1:1/b)"
