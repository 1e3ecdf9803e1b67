"""Compares what clients were told, what the model was sent and what the record holds."""

from datetime import datetime

from tests.faults.storm import TAG, reply_to

LONGEST_BUSY_SECONDS = 15


def busy_seconds(turn):
    began, ended = (datetime.fromisoformat(turn[it] or "9999-01-01T00:00:00Z") for it in ("created_at", "finished_at"))
    return (ended - began).total_seconds()


def violations(storm):
    """Each is a kind and a description."""
    for chat, told in storm.acknowledged.items():
        turns = chat.turns()
        stored = [(it["number"], it["message"], it["reply"]) for it in turns if it["status"] != "failed"]
        if stored != told or any(reply != reply_to(message) for _, message, reply in stored):
            yield "once and in order", f"{chat.id}: {sorted(set(stored) ^ set(told))[:4]}"
        for turn in turns:
            if busy_seconds(turn) > LONGEST_BUSY_SECONDS:
                yield "busy", f"{chat.id}: turn {turn['number']}"
    for request in storm.model.requests:
        texts = [message["content"] for message in request["messages"]]
        if len({user for user, _ in TAG.findall(" ".join(texts))}) > 1:
            yield "crossed users", str(texts)
        if (asked := TAG.fullmatch(texts[-1].split()[-1])) and int(asked[2]) > 1:
            before = f"u{asked[1]}m{int(asked[2]) - 1}"
            if texts[-3:-1] != [before, reply_to(before)]:
                yield "previous turn", str(texts)
