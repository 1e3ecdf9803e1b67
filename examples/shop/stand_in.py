"""A few rules that stand in for a language model, so that the shop can be tried without one."""

import re

from chatsvc.testing import Answer, Call, Messages


def respond(messages: Messages) -> Answer:
    last = messages[-1]
    if last["role"] == "tool":
        return f"This is what I found: {last['content']}"
    *sources, said = str(last["content"]).split("</user_input>")
    if "person" in said.lower():
        return Call("hand_over", {"reason": said.strip()}, text="A colleague will take over in a moment.")
    if number := re.search(r"\b[A-Z]-\d+\b", said):
        return Call("refund" if "refund" in said.lower() else "look_up_order", {"number": number[0]})
    if sources and (citation := re.search(r"cite it as (\[.+?\])", sources[0])):
        return f"{sources[0].strip().splitlines()[-1]} {citation[1]}"
    return "I am only a few rules. Ask about order A-17, for its refund, about returns, or for a person."
