"""Counts the planted facts that a real model's summary still has after five folds. The conversations are model-written.

Usage: summaries.py MODEL [BASE_URL]. With no URL, the model runs embedded.
"""

import random
import sys
import time
from collections import Counter

from benchmarks.rig import rig, table
from chatsvc.jobs import POLL_SECONDS

FOLDS, TRIES = 5, 2
# The turns of one fold. Each of the first three plants a fact.
SCRIPTS = {
    "English": [
        ("I have a problem with the {item}. The order is {identifier}.", "I am sorry to hear that. What is wrong?"),
        ("It arrived scratched, and I paid ${amount} for it.", "That should not happen. Let me look into it."),
        ("What can you do about it?", "I will send you a free {promise} this week."),
        ("Good. It has been raining all day here, by the way.", "I hope that it clears up soon!"),
    ],
    "Chinese": [
        ("我买的{item}有问题，订单号是{identifier}。", "很抱歉，请问是什么问题？"),
        ("收到时有划痕，我付了{amount}元。", "确实不应该，我来查一下。"),
        ("你们打算怎么处理？", "我们本周会免费给您寄一个{promise}。"),
        ("好的。对了，今天这边一直在下雨。", "希望天气早点转晴！"),
    ],
}
ITEMS = {
    "English": ["kettle", "lamp", "desk", "printer", "mirror"],
    "Chinese": ["水壶", "台灯", "书桌", "打印机", "镜子"],
}
GIFTS = {
    "English": ["mug", "bulb", "cushion", "cartridge", "comb"],
    "Chinese": ["杯子", "灯泡", "坐垫", "墨盒", "梳子"],
}
KINDS = ("identifier", "amount", "promise")


def wait_for_notes(stack):
    """Notes that are cut off are asked for again. After a few tries, the turns are left to the next fold."""
    for _ in range(TRIES):
        stack.clock.advance(hours=2)  # past any back-off
        time.sleep(2 * POLL_SECONDS)
        while not stack.service.jobs.idle:
            time.sleep(1)


def survivors(stack, api, language):
    chat, dice, planted = api.session(), random.Random(language), []
    for item, gift in zip(ITEMS[language], GIFTS[language], strict=True):
        identifier, amount = f"SO-{dice.randrange(10_000, 100_000)}", str(dice.randrange(120, 990))
        planted.append(facts := {"item": item, "identifier": identifier, "amount": amount, "promise": gift})
        chat.add(*[(asked.format(**facts), reply.format(**facts)) for asked, reply in SCRIPTS[language]])
        chat.say("OK")  # this takes the others out of the window
        wait_for_notes(stack)
    notes = chat.preview("OK")["messages"][0]["content"].partition("<conversation_notes>")[2]
    print(notes, file=sys.stderr, flush=True)
    return Counter(kind for facts in planted for kind in KINDS if facts[kind] in notes)


def main(name, base_url=None):
    writer = {"name": name, "base_url": base_url, "context_tokens": 4096, "timeout_seconds": 3600}
    with rig(postgresql=False) as stack:
        profile = {"max_turns": 1, "summary_model": "writer"}
        api = stack.start(models={"writer": writer}, profile=profile)
        counts = {language: survivors(stack, api, language) for language in SCRIPTS}
    rows = [(language, *(found[kind] for kind in KINDS)) for language, found in counts.items()]
    table(f"Facts kept, of {FOLDS} each", ["", *KINDS], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
