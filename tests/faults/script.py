"""What is said in the fault test. Each message is a tag that names its user, so any text shows whose it is."""

import re

TAG = re.compile(r"u(\d+)m(\d+)")
PATIENCE_SECONDS = 120
# A message that ends in a built-in tool's name, some words in brackets and a tag has the model call that tool.
BUILT_IN_CALL = re.compile(r"(search_history|forget)\((.*)\) u\d+m\d+$")
WITH_EVERYTHING = {"tools": ["look_up", "refund", "pay", "search_history", "forget"], "recall_scope": "user"}


def tools_for(message):
    """Every third message has the model call tools: one that is idempotent, one that is not, and one to approve."""
    return {0: ["look_up", "refund"], 3: ["refund", "pay"]}.get(int(TAG.fullmatch(message)[2]) % 6, [])


def reply_to(message):
    return f"You said {message} to me."


def file_for(message):
    return f"This file came with {message} and no other."


def staff_reply_to(message):
    return f"A person has read {message} now."
