from itertools import pairwise

from tests.support.model import refuses, says

WINDOW_ALONE = {"summary": False, "recall": False}


def test_most_prompts_extend_the_one_before_byte_for_byte(lite, model):
    profile = {"reply_tokens": 100, "system": "Today is {{ date }}.", **WINDOW_ALONE}
    chat = lite.start(model={"template": "plain", "context_tokens": 660}, profile=profile).session()
    lite.clock.set("2026-12-25T01:00:00Z")
    model.default = says("word " * 40)
    for number in range(10, 50):
        chat.say(f"turn {number}")
        lite.clock.advance(minutes=7)
    prompts = [request["prompt"] for request in model.requests]
    windows = [prompt.count("User:") - 1 for prompt in prompts]
    assert (min(windows[10:]), max(windows)) == (6, 10)
    assert sum(later.startswith(earlier) for earlier, later in pairwise(prompts)) == 33


def test_max_turns_caps_the_window_and_the_newest_turn_is_always_in_it(lite):
    chat = lite.start(profile={"max_turns": 4}).session()
    windows = [chat.prompt(chat.say("hi")["number"])["window"] for _ in range(9)]
    assert windows[4:] == [[1, 2, 3, 4], [3, 4, 5], [3, 4, 5, 6], [5, 6, 7], [5, 6, 7, 8]]


def test_a_message_that_is_sent_again_after_a_failure_takes_its_room_once(stack, model):
    chat = stack.start(model={"context_tokens": 400}, profile={"reply_tokens": 100}).session()
    chat.add(*[("q", "word " * 30)] * 5)
    model.script(refuses(500))
    chat.send("word " * 200)
    assert chat.prompt(6)["window"] == [5]
    assert chat.prompt(chat.say("word " * 200)["number"])["window"] == [5]
    stack.settle()
    hot = chat.preview("short")
    stack.flush_redis()
    assert (chat.preview("short"), 6 in hot["window"]) == (hot, False)
