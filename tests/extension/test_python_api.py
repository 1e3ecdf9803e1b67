"""Turns, tools and hooks in Python, with no HTTP."""

import threading
from datetime import date
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

import chatsvc
from chatsvc import Allow, Block, ChatError, Document, Replace, ToolContext, ToolError
from chatsvc.testing import Call, Failure, scripted


def offer(chat, *tools):
    chat.configure({"profiles": {"default": {"tools": list(tools)}}})


def results(turn):
    states = [part.state for part in turn.parts if part.type == "tool_call"]
    return list(zip(states, (part.output for part in turn.parts if part.type == "tool_result"), strict=True))


def test_every_public_name_is_documented():
    assert all(getattr(chatsvc, name).__doc__ for name in chatsvc.__all__)


def test_turns_are_sent_streamed_and_read(chat, model):
    model.script("Hello there.", "One two three", Failure(500))
    first = chat.send("alice", "Hi", context=[Document("faq", "Open at nine.", "Hours")], idempotency_key="k")
    assert (first.reply, [it.type for it in first.parts]) == ("Hello there.", ["text", "source", "text"])
    assert chat.send("alice", "Hi", context=[Document("faq", "Open at nine.", "Hours")], idempotency_key="k") == first
    stream = chat.stream("alice", "Count", session_id=first.session_id)
    assert ("".join(stream), chat.turns("alice", stream.session_id)) == ("One two three", [first, stream.wait()])
    for user, message, code in [
        ("alice", "Again", "model_error"),
        ("bob", "Hi", "not_found"),
        ("alice", "\x00", "invalid_request"),
        (7, "Hi", "invalid_request"),
    ]:
        with pytest.raises(ChatError) as refusal:
            chat.send(user, message, session_id=first.session_id)
        assert refusal.value.code == code


class Address(BaseModel):
    city: str


def test_a_tools_schema_and_arguments_come_from_its_types(chat, model):
    got = []

    @chat.tool
    def ship(
        to: Address,
        day: Annotated[date, Field(description="When.")],
        who: ToolContext,
        schema: Literal["fast", "slow"] = "slow",
    ) -> Address:
        """Ships a parcel."""
        got.append((to, day, who.user, who.backend_metadata, schema))
        return to

    offer(chat, "ship")
    good = {"to": {"city": "上海"}, "day": "2026-03-01"}
    model.script(*(Call("ship", it) for it in (good | {"who": "root"}, good | {"day": "soon"}, good)), "Done.")
    session = chat.create_session("alice", backend_metadata={"plan": "gold"})
    turn = chat.send("alice", "Ship it", session_id=session.id)
    assert got == [(Address(city="上海"), date(2026, 3, 1), "alice", {"plan": "gold"}, "slow")]
    assert ([state for state, _ in results(turn)], results(turn)[2][1]) == (
        ["failed", "failed", "done"],
        {"city": "上海"},
    )
    function = model.requests[0]["tools"][0]["function"]
    properties = function["parameters"]["properties"]
    assert (function["description"], function["parameters"]["required"]) == ("Ships a parcel.", ["to", "day"])
    assert (list(properties), properties["day"]["description"]) == (["to", "day", "schema"], "When.")


def test_whatever_a_tool_does_becomes_a_result(chat, model, logged):
    release = threading.Event()

    @chat.tool(timeout_seconds=1)
    def act(how: str) -> list[Document]:
        if how == "hang":
            release.wait()
        if how != "cite":
            raise ToolError("No such order.") if how == "refuse" else KeyError("a secret")
        return [Document("faq", "Within 30 days.")]

    offer(chat, "act")
    model.script(*(Call("act", {"how": it}) for it in ("refuse", "crash", "hang", "cite")), "Done.")
    turn = chat.send("alice", "Go")
    release.set()
    refused, crashed, hung, cited = results(turn)
    assert (refused, cited) == (("failed", "No such order."), ("done", {"context": ["faq"]}))
    assert (crashed[0], "secret" in crashed[1], hung[0], "timed out" in hung[1]) == ("unknown", False, "unknown", True)
    assert "secret" not in str(logged)
    assert next(it for it in logged if it["event"] == "tool_crashed").pop("exception") == "KeyError"


@pytest.mark.parametrize(("approval", "staff_member"), [("user", None), ("agent", "agent-1")])
def test_a_tool_that_needs_approval_runs_only_once_it_has_it(chat, model, approval, staff_member):
    refunds = []

    @chat.tool(approval=approval, name="refund")
    def pay_back(order: str) -> None:
        refunds.append(order)

    offer(chat, "refund")
    model.script(Call("refund", {"order": "A"}), "Done.")
    turn = chat.send("alice", "Refund")
    assert (turn.status, refunds) == ("waiting", [])
    assert (chat.decide("alice", turn, approved=True, staff_member=staff_member).reply, refunds) == ("Done.", ["A"])


def test_hooks_run_in_order_and_only_for_their_profiles(chat, model, logged):
    chat.before_turn(lambda call: Replace(call.text.upper()))
    chat.before_turn(lambda call: Block("No.") if call.text == "STOP" else Allow([Document("a", "A text.")]))
    chat.before_turn(profiles=["creative"])(lambda call: "yes")
    chat.after_reply(lambda call: Replace(f"{call.text}!") if call.user == "alice" else None)
    model.script("Hi", "Hi")
    turn = chat.send("alice", "hello")
    assert (turn.message, turn.reply, turn.parts[1].id, chat.send("bob", "hello").reply) == ("HELLO", "Hi!", "a", "Hi")
    with pytest.raises(ChatError, match=r"^No\.$"):
        chat.send("alice", "stop")
    with pytest.raises(ChatError, match="hook gave an answer that is not valid"):
        chat.send("alice", "hello", profile="creative")


def test_mistakes_in_registering_are_named(chat):
    async def later(): ...

    with pytest.raises(TypeError, match="not async"):
        chat.tool(later)
    with pytest.raises(ValueError, match="'admin'"):
        chat.tool(approval="admin", name="a")(print)
    chat.start()
    with pytest.raises(RuntimeError, match="before the first"):
        chat.before_turn(print)
    chat.close()
    chat.tool(name="untyped")(lambda order: None)
    with pytest.raises(TypeError, match="'order'"):
        chat.start()


def test_scripted_gives_a_test_its_own_database_and_model_and_then_undoes_that(chat, model):
    chat.configure({"profiles": {"default": {"title_model": "default"}}})
    model.script("Outside.")
    outside = chat.send("alice", "Hi")
    with scripted(chat, lambda messages: messages[-1]["content"][::-1]) as inside:
        turn = chat.send("alice", "abc")
        assert (turn.reply, turn.session_id, len(inside.requests)) == ("cba", outside.session_id, 1)
    assert chat.turns("alice", outside.session_id) == [outside]
