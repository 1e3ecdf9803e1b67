"""What is said in the fault test. Each message is a tag that names its user, so any text shows whose it is."""

import re
import time
from contextlib import suppress

import httpx

TAG = re.compile(r"u(\d+)m(\d+)")
PATIENCE_SECONDS = 120
# A 500 does not end the run. It fails it afterwards, as one of the crashes, with its stack.
WORTH_RETRYING = (409, 500, 502, 503)
# A message that ends in one of these tools' names, some words in brackets and a tag has the model call that tool.
CALL_ARGUMENTS = {"search_history": "query", "forget": "text", "waive": "order"}
ASKED_CALL = re.compile(rf"({'|'.join(CALL_ARGUMENTS)})\((.*)\) u\d+m\d+$")
APPROVAL_SECONDS = 2
TURNS_IN_A_SESSION = 48
# Each request to the model `priced` costs 1, and the default one is free.
PRICED_USAGE, USER_BUDGET = {"prompt_tokens": 10, "completion_tokens": 1000}, 5


def with_everything(shop, model):
    """All that the clients use. The default profile has only tools; `waive` needs approval by staff."""
    tools = shop.tools | {"waive": shop.tools["refund"] | {"approval": "agent"}}
    priced = {"base_url": model.url, "name": "priced", "tokenizer": "estimate", "context_tokens": 128_000}
    return {
        "tools": tools,
        "models": {
            "default": {"price": {"prompt": 0, "reply": 0}},
            "priced": priced | {"price": {"prompt": 0, "reply": 1000}},
        },
        "profiles": {
            "default": {"tools": list(tools)},
            "remembering": {"tools": ["search_history", "forget"], "recall_scope": "user"},
            "library": {"knowledge": ["help"]},
            "priced": {"model": "priced"},
        },
        "handover": {"approval_hours": APPROVAL_SECONDS / 3600},
        "budgets": {"user_per_day": USER_BUDGET},
    }


def acknowledged(send, apis, dice):
    """Repeats a request, through any node, until it is answered."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            response = send(dice.choice(apis))
            assert response.is_success or response.status_code in WORTH_RETRYING, response.text
            if response.is_success and dice.random() > 0.05:  # otherwise the answer is lost on its way
                return response.json()
        time.sleep(0.1)
    raise TimeoutError("a request was never acknowledged")


def tools_for(message):
    """Every third message has the model call tools: one that is idempotent, one that is not, and one to approve."""
    return {0: ["look_up", "refund"], 3: ["refund", "pay"]}.get(int(TAG.fullmatch(message)[2]) % 6, [])


def reply_to(message):
    return f"You said {message} to me."


def file_for(message):
    return f"This file came with {message} and no other."


def staff_reply_to(message):
    return f"A person has read {message} now."
