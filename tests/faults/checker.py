"""Compares what clients were told, what the model was sent and what the record holds."""

from collections import Counter
from datetime import datetime

from tests.faults.storm import TAG, reply_to
from tests.support.api import of_type

LONGEST_BUSY_SECONDS = 15


def busy_seconds(turn):
    began, ended = (datetime.fromisoformat(turn[it] or "9999-01-01T00:00:00Z") for it in ("created_at", "finished_at"))
    return (ended - began).total_seconds()


def violations(storm):
    """Each is a kind and a description."""
    recorded = {}
    for chat, told in storm.acknowledged.items():
        turns = chat.turns()
        stored = [(it["number"], it["message"], it["reply"]) for it in turns if it["status"] != "failed"]
        if stored != told or any(reply != reply_to(message) for _, message, reply in stored):
            yield "once and in order", f"{chat.id}: {sorted(set(stored) ^ set(told))[:4]}"
        for turn in turns:
            # A turn with tools is carried on after each failure, so its time includes the client's retries.
            if not of_type(turn, "tool_call") and busy_seconds(turn) > LONGEST_BUSY_SECONDS:
                yield "busy", f"{chat.id}: turn {turn['number']}"
            recorded |= {call["id"]: (chat.id, call["state"]) for call in of_type(turn, "tool_call")}
    yield from _tool_violations(storm, recorded)
    for remover in storm.removers:
        yield from (("not recalled", secret) for secret, prompt in remover.before if secret not in prompt)
        yield from (("recalled after removal", secret) for secret, prompt in remover.after if secret in prompt)
        for _, prompt in (*remover.before, *remover.after):
            if {f"u{user}" for user, _ in TAG.findall(prompt)} - {remover.user}:
                yield "crossed users", prompt
    for request in storm.model.requests:
        # The IDs of calls are left out. They are random, and now and then look like a user's tag.
        said = [(it["content"], [call["function"] for call in it.get("tool_calls", ())]) for it in request["messages"]]
        if len({user for user, _ in TAG.findall(str(said))}) > 1:
            yield "crossed users", str(request["messages"])
        asked_for = [call["id"] for message in request["messages"] for call in message.get("tool_calls", ())]
        if asked_for != [message["tool_call_id"] for message in request["messages"] if message["role"] == "tool"]:
            yield "call without result", str(request["messages"])
        texts = [it["content"] for it in request["messages"] if it["role"] != "tool" and "tool_calls" not in it]
        if (asked := TAG.fullmatch(texts[-1].split()[-1])) and int(asked[2]) > 1:
            before = f"u{asked[1]}m{int(asked[2]) - 1}"
            if texts[-3:-1] != [before, reply_to(before)]:
                yield "previous turn", str(texts)


def _tool_violations(storm, recorded):
    """`recorded` has the session and the state of each stored call. Each order is named after its message."""
    runs = Counter((call["name"], call["arguments"]["order"]) for call in storm.shop.calls)
    yield from (("ran twice", str(run)) for run, count in runs.items() if count > 1 and run[0] != "look_up")
    yield from (("ran unapproved", order) for name, order in runs if name == "pay" and order in storm.denied)
    for call in storm.shop.calls:
        if recorded.get(call["id"], [None])[0] != call["session_id"]:
            yield "ran unrecorded", str(call)
    received = {call["id"] for call in storm.shop.calls}
    yield from (
        ("done and never ran", it) for it, (_, state) in recorded.items() if state == "done" and it not in received
    )
