"""A customer and two members of staff, each in a browser of their own."""

import pytest
from playwright.sync_api import expect

from tests.support.api import token
from tests.support.model import calls, says
from tests.support.pages import PHONE, button, confirm, downloaded, send

pytestmark = pytest.mark.slow
A = {"order": "A-17"}


@pytest.mark.long
def test_a_refund_is_decided_while_the_customer_goes_on_writing(chat_page, console, node, site, scripted):
    customer = chat_page(bearer=token(node.user, ""), **PHONE)
    ann, bo = (console("view=inbox", name, "agent") for name in ("ann", "bo"))
    scripted.script(calls(("waive", A)), says("Not yet."), says("It is waived."), calls(("waive", {"order": "B"})))
    send(customer, "Waive the fee")
    expect(customer.locator(".call.asking")).to_contain_text("Waive a fee")
    expect(customer.locator(".call.asking")).to_contain_text("This request stays open until")
    send(customer, "thanks, any news?")
    expect(customer.locator(".markdown")).to_have_text(["Not yet."])
    for page in (ann, bo):
        page.locator("#waiting a").click()
        expect(button(page, "Approve")).to_be_visible()
    button(ann, "Approve").click()
    expect(customer.locator(".markdown")).to_have_text(["Not yet.", "It is waived."])
    expect(customer.locator(".call .badge")).to_have_text(["approved", "done"])
    expect(button(bo, "Approve")).to_have_count(0)
    expect(bo.locator("#transcript .call").last).to_contain_text("did")
    expect(customer.locator(".call").last).not_to_contain_text("did")

    send(customer, "And for B")
    button(customer, "Withdraw the request").click()
    expect(bo.locator(".call .badge").last).to_have_text("unanswered")
    expect(bo.locator("#waiting a")).to_have_count(0)
    assert site.shop.names == ["waive"]


def test_a_case_goes_from_nobody_to_two_colleagues_and_is_closed(chat_page, console, node, site):
    customer = chat_page(bearer=token(node.user, ""))
    ann, bo = (console("view=inbox", name, "agent") for name in ("ann", "bo"))
    button(customer, "Ask for a person").click()
    expect(button(customer, "Back to the assistant")).to_be_visible()
    send(customer, "我的发票错了")
    expect(ann).to_have_title("(1) Inbox · chatsvc")
    expect(ann.locator("#waiting a")).to_have_text("我的发票错了")
    site.end_waits()
    expect(customer.locator(".from-service")).to_contain_text("暂无人工客服")
    expect(customer.locator(".markdown")).to_have_count(1)
    button(customer, "Leave your contact").click()
    customer.get_by_label("Email address or phone number").fill("li@example.com")
    confirm(customer, "Save")

    for page in (ann, bo):
        expect(page.locator("#follow-ups")).to_contain_text("li@example.com")
        page.locator("#follow-ups a").click()
    button(bo, "Add a note").click()
    bo.get_by_label("Note", exact=True).fill("Second complaint")
    confirm(bo, "Save")
    expect(ann.locator(".note")).to_contain_text("Second complaint")
    button(ann, "Take over").click()
    expect(ann.locator("#reply")).to_be_visible()
    ann.locator("#files").set_input_files({"name": "invoice.txt", "mimeType": "text/plain", "buffer": b"No. 7"})
    expect(button(ann, "Remove invoice.txt")).to_be_visible()
    ann.locator("#reply").fill("Here it is")
    ann.keyboard.press("Enter")
    assert downloaded(customer, "invoice.txt") == "No. 7"
    expect(ann).to_have_title("Inbox · chatsvc")
    send(customer, "谢谢")
    expect(ann).to_have_title("(1) Inbox · chatsvc")
    expect(bo.locator("#others .badge.bad")).to_have_text("under a minute")

    button(bo, "Close the case").click()
    expect(bo.get_by_role("dialog")).to_contain_text("ann has this session.")
    confirm(bo, "Go ahead")
    expect(ann.locator("#results a")).to_have_count(0)
    expect(customer.locator(".markdown")).to_have_count(2)
    expect(customer.locator("body")).not_to_contain_text("Second complaint")


def test_a_person_is_offered_only_where_the_profile_has_one(chat_page):
    page = chat_page()
    expect(button(page, "Ask for a person")).to_be_visible()
    page.locator("#profile").select_option("email")
    expect(button(page, "Ask for a person")).to_have_count(0)
