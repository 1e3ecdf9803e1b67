"""Compares what clients were told, what the model was sent and what the record holds."""

from collections import Counter, defaultdict
from datetime import datetime
from itertools import pairwise

from tests.faults.customers import QUEUED_AT_ONCE
from tests.faults.librarians import ARTICLES
from tests.faults.script import TAG, TURNS_IN_A_SESSION, USER_BUDGET, file_for, reply_to, staff_reply_to, tools_for
from tests.support.api import of_type, ok

LONGEST_BUSY_SECONDS = 15


def busy_seconds(storm, turn):
    """How long a turn was under way, without the time in which the database was out of reach."""
    began, ended = (_seconds(turn[it] or "9999-01-01T00:00:00Z") for it in ("created_at", "finished_at"))
    return ended - began - sum(max(0, min(ended, last) - max(began, first)) for first, last in storm.outages)


def violations(storm):
    """Each is a kind and a description."""
    storm.wait_for_events()
    record, recorded = {chat: [it for it in chat.turns() if not it["imported"]] for chat in storm.acknowledged}, {}
    for chat, told in storm.acknowledged.items():
        stored = [(it["number"], it["message"], it["reply"]) for it in record[chat] if it["status"] != "failed"]
        # A queued message that fails is sent again, and then comes after those that were behind it.
        if stored != (told if chat in storm.talkers else sorted(told)):
            yield "once and in order", f"{chat.id}: {sorted(set(stored) ^ set(told))[:4]}"
        for turn in record[chat]:
            if turn["status"] == "completed" and not turn["handed_over"] and turn["reply"] != reply_to(turn["message"]):
                yield "wrong reply", f"{chat.id}: turn {turn['number']}"
            # A turn with tools is carried on after each failure, so its time includes the client's retries.
            longest = LONGEST_BUSY_SECONDS * (1 if chat in storm.talkers else QUEUED_AT_ONCE)
            if not of_type(turn, "tool_call") and busy_seconds(storm, turn) > longest:
                yield "busy", f"{chat.id}: turn {turn['number']}"
            recorded |= {call["id"]: (chat.id, call["state"]) for call in of_type(turn, "tool_call")}
    for retrier in storm.retriers:
        turns = retrier.turns()
        recorded |= {it["id"]: (turn["session_id"], it["state"]) for turn in turns for it in of_type(turn, "tool_call")}
        yield from _retry_violations(retrier, turns)
    for claimant in storm.claimants:
        stored = {chat: chat.api.admin.all(f"admin/{chat.path}/turns") for chat in claimant.chats}
        for chat, turns in stored.items():
            recorded |= {it["id"]: (chat.id, it["state"]) for turn in turns for it in of_type(turn, "tool_call")}
        for claim in claimant.claims:
            yield from _claim_violations(storm, claim, stored[claim.chat])
    yield from _tool_violations(storm, recorded)
    yield from _event_violations(storm, record)
    yield from _removal_violations(storm)
    yield from storm.bad_prompts
    for customer in storm.customers:
        yield from _customer_violations(customer, record[customer.chat], storm.prompts)
    for librarian in storm.librarians:
        yield from _knowledge_violations(librarian)
    for spender in storm.spenders:
        yield from _budget_violations(storm, spender)
    yield from _overload_violations(storm)


def _retry_violations(retrier, turns):
    """With no tool, a repeat that is unmarked and late is a regeneration, which adds a version to the archive."""
    stored, current = Counter(it["message"] for it in turns), defaultdict(list)
    for turn in (it for it in turns if not it["superseded_by"]):
        current[turn["message"]].append((turn["status"], turn["reply"]))
    for message, reply in retrier.replies.items():
        is_marked = retrier.client == "openai" and message not in retrier.given_up
        if current[message] != [("completed", reply)] or (stored[message] > 1 and (is_marked or tools_for(message))):
            yield "retry stored twice", f"{message}: {current[message]}, of {stored[message]}"
        if reply != reply_to(message):
            yield "wrong reply", message


def _claim_violations(storm, claim, turns):
    """The last copy of the call has its outcome."""
    turn, call = [(turn, it) for turn in turns for it in of_type(turn, "tool_call") if it["id"] == claim.call["id"]][-1]
    is_decided = "decided_by" in call
    about = f"{claim.order}, in a race with {claim.race}: {call}, after {claim.answers[-4:]}"
    if any(it["id"] == call["id"] for it in storm.shop.calls) and not (claim.approves and is_decided):
        yield "ran unapproved", about
    if call["state"] == "denied" and (claim.approves or not is_decided):
        yield "denied by nobody", about
    was_open = claim.race in ("message", "hand-over", "expiry") and (claim.refused_at or 0) < _seconds(
        claim.call["expires_at"]
    )
    if (not is_decided and (was_open or not claim.refused_at)) or call["state"] == "approved":
        yield "approval lost", about
    if is_decided and turn["status"] == "completed" and not (turn["reply"] or turn["notice"]):
        yield "decided and not told", about


def _removal_violations(storm):
    for remover in storm.removers:
        yield from (("not recalled", secret) for secret, prompt in remover.before if secret not in prompt)
        yield from (("recalled after removal", secret) for secret, prompt in remover.after if secret in prompt)
        for _, prompt in (*remover.before, *remover.after):
            if {f"u{user}" for user, _ in TAG.findall(prompt)} - {remover.user}:
                yield "crossed users", prompt


def prompt_violations(request, talkers):
    """Those that one request to the model shows by itself."""
    # The IDs of calls are left out. They are random, and now and then look like a user's tag.
    said = [(it["content"], [call["function"] for call in it.get("tool_calls", ())]) for it in request["messages"]]
    if len({user for user, _ in TAG.findall(str(said))}) > 1:
        yield "crossed users", str(request["messages"])
    asked_for = [call["id"] for message in request["messages"] for call in message.get("tool_calls", ())]
    if asked_for != [message["tool_call_id"] for message in request["messages"] if message["role"] == "tool"]:
        yield "call without result", str(request["messages"])
    texts = [it["content"] for it in request["messages"] if it["role"] != "tool" and "tool_calls" not in it]
    asked = TAG.fullmatch(texts[-1].split()[-1])
    if asked and int(asked[1]) < talkers and int(asked[2]) % TURNS_IN_A_SESSION != 1:
        before = f"u{asked[1]}m{int(asked[2]) - 1}"
        if texts[-3:-1] != [before, reply_to(before)]:
            yield "previous turn", str(texts[-5:])


def _knowledge_violations(librarian):
    for synced, editions in librarian.answers:
        if len(editions) != ARTICLES or len(set(editions)) > 1:
            yield "part of a sync", str(editions)
        elif editions[0] < synced:
            yield "stale article", f"{editions} after {synced}"


def _budget_violations(storm, spender):
    """A spender's turns come one at a time, so none is running when the budget is reached."""
    reports = {(it["data"]["user"], it["timestamp"]) for it in storm.events if it["type"] == "budget.exceeded"}
    reported = Counter(user for user, _ in reports)
    for user, chat in spender.chats.items():
        answered = sum(it["status"] == "completed" for it in chat.turns())
        cost = ok(chat.api.admin.get("admin/usage", user=user))["total"]["cost"]
        if answered > USER_BUDGET:
            yield "budget passed", f"{user}: {answered} answers"
        elif cost < USER_BUDGET:
            yield "refused within budget", f"{user}: {cost}"
        elif reported[user] != 1:
            yield "event lost", f"{user}: {reported[user]} reports of the budget"


def _overload_violations(storm):
    if not storm.crowd:
        return
    user, stored = next(iter(storm.crowd)).partition("m")[0], defaultdict(list)
    for turn in storm.apis[0].admin.all("admin/turns", user=user, limit=200):
        stored[turn["message"]].append(turn["status"])
    for message, answer in storm.crowd.items():
        if answer == "overloaded" and stored[message]:
            yield "refused and stored", message
        if answer == "completed" and stored[message] != ["completed"]:
            yield "once and in order", f"{message}: {stored[message]}"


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


def _customer_violations(customer, turns, prompts):
    """`prompts` has the last texts of the model's requests, by the message that they end in."""
    yield from (
        ("queued and lost", it[1]) for it in set(customer.queued) - {(it["number"], it["message"]) for it in turns}
    )
    completed = [turn for turn in turns if turn["status"] == "completed"]
    if customer.queued != sorted(customer.queued):
        yield "once and in order", f"{customer.chat.id}: the queue"
    if 2 * len({(it["number"], it["message"]) for it in completed} & set(customer.queued)) < len(customer.queued):
        yield "queued and lost", f"{customer.chat.id}: most of its queued turns failed"
    for before, turn in pairwise(completed):
        if turn["handed_over"]:
            if before["message"] in customer.for_staff and turn["reply"] != staff_reply_to(before["message"]):
                yield "wrong reply", f"{customer.chat.id}: turn {turn['number']}"
        elif not any(before["reply"] in " ".join(it[:-1]) for it in prompts[turn["message"]]):
            yield "previous turn", turn["message"]
    yield from (("answered for a person", message) for message in customer.for_staff if prompts[message])
    attached = {turn["message"]: [it["file_id"] for it in of_type(turn, "file")] for turn in completed}
    for message, file_id in customer.files.items():
        is_kept = attached.get(message) == [file_id] and customer.chat.api.get(
            f"files/{file_id}/content"
        ).text == file_for(message)
        if not (is_kept and all(file_for(message) in it[-1] for it in prompts[message])):
            yield "file", message


def _event_violations(storm, record):
    """An event may arrive twice, and is then the same to its timestamp."""
    events = [it for it in storm.events if not it["type"].startswith("budget.")]
    distinct = {(it["data"]["session_id"], it["data"]["turn"], it["type"], it["timestamp"]) for it in events}
    counts, owners = Counter(it[:3] for it in distinct), {chat.id: chat.id.split("_")[0] for chat in record}
    due, possible = set(), set()
    for chat, turn in ((chat, turn) for chat, turns in record.items() for turn in turns):
        names = {call["name"] for call in of_type(turn, "tool_call")}
        own = {(chat.id, turn["number"], f"turn.{it}") for it in [turn["status"], *["waiting"] * ("pay" in names)]}
        due |= own
        # A turn with tools may have failed and been carried on, any number of times.
        possible |= own | ({(chat.id, turn["number"], "turn.failed")} if names else set())
    yield from (("event lost", str(event)) for event in due if not counts[event])
    for event, count in counts.items():
        is_doubled = count > 1 and event[2] == "turn.completed"
        if event[0] in owners and event[2].startswith("turn.") and (is_doubled or event not in possible):
            yield "event without cause", str(event)
    for about in (event["data"] for event in events):
        if owners.get(about["session_id"], about["user"]) != about["user"]:
            yield "crossed users", str(about)
    for customer in storm.customers:
        kinds = Counter(kind for session_id, _, kind, _ in distinct if session_id == customer.chat.id)
        if {kinds[f"handover.{it}"] for it in ("requested", "assigned", "ended")} != {len(customer.for_staff)}:
            yield "event lost", f"{customer.chat.id}: {kinds}"


def _seconds(moment):
    return datetime.fromisoformat(moment).timestamp()
