import pytest

from tests.support.small_talk import FILLER
from tests.support.statements import recorded_statements, start_without_background_work


@pytest.fixture
def api(stack):
    return stack.start(profile={"max_turns": 4})


@pytest.mark.parametrize(
    ("told", "asked"),
    [
        ("My order number is SO-2026-0042.", "What was my order number?"),
        ("订单SO-2026-0042要送到上海", "so-2026-0042 呢？"),
        ("我的收货地址是北京市海淀区中关村大街1号", "你还记得我的地址吗"),
        ("We were hiking near Lake Tahoe.", "Where did I hike?"),
        ("The problem is a cracked lid.", "What was the problem?"),
        ("我的猫叫豆豆", "猫叫什么？"),
    ],
)
def test_what_left_the_window_is_quoted_with_its_date(stack, chat, model, told, asked):
    stack.clock.set("2026-03-04T10:00:00Z")
    chat.add(FILLER[0], (told, "Noted."), *FILLER)
    stack.clock.advance(days=100)
    number = chat.say(asked)["number"]
    assert f"- user: {told}" in model.said[-1].partition("[2026-03-04]")[2]
    assert model.said[-1].endswith(f"\n\n{asked}")
    assert 2 in chat.prompt(number)["recalled"]
    assert chat.prompt(number)["messages"] == model.last["messages"]
    chat.say("ok")
    assert model.said[-3] == asked


@pytest.mark.parametrize(
    "message", ["thanks", "Thank you!", "好的，谢谢", "收到", "ありがとう", "topic", "zebra", "?!", '" OR * NEAR(']
)
def test_a_message_with_nothing_distinctive_recalls_nothing(lite, message):
    chat = lite.start(profile={"max_turns": 4}).session().add(("Thanks! 谢谢 收到 ありがとう", "Welcome."), *FILLER)
    assert chat.preview(message)["messages"][-1]["content"] == message


def test_a_long_turn_gives_its_matching_passage(chat):
    padding = "This sentence says nothing at all. " * 1000
    chat.add(("Read this.", f"{padding}The locker code is 8841. {padding}"), *FILLER)
    quoted = chat.preview("What is the locker code?")["messages"][-1]["content"]
    assert "The locker code is 8841." in quoted
    assert len(quoted) < 5000


def test_passages_stand_in_the_order_they_were_said(chat):
    chat.add(
        ("The meeting is on Monday.", "Ok."),
        *FILLER[:20],
        ("The meeting, that meeting, moved to Friday.", "Ok."),
        *FILLER,
    )
    quoted = chat.preview("When is the meeting?")["messages"][-1]["content"]
    assert quoted.index("Monday") < quoted.index("Friday")


def test_recall_stays_inside_its_session_and_outside_the_window(api):
    for owner in (api, api.signed_in("bob", "developer")):
        owner.session().add(("The password is swordfish.", "Ok."), *FILLER)
    chat = api.session().add(*FILLER, ("I forgot my password.", "Sorry."))
    assert chat.preview("What is the password?")["recalled"] == []


def test_a_turn_is_recalled_as_soon_as_it_has_left_the_window(chat):
    for message in ("My badge is B-77.", "a", "b", "c", "d"):
        chat.say(message)
    prompt = chat.preview("Which badge?")
    assert (prompt["window"][0], prompt["recalled"][0]) == (3, 1)


def test_a_long_text_is_found_by_the_same_words_as_a_short_one(lite):
    api, words = lite.start(), "Ｃafe\u0301s SO-2026-0042 订单号"
    chats = [
        api.session(title="t").add((padding + words, "ok")) for padding in ("", "\u0f73" * 36_000 + " word" * 399 + " ")
    ]
    for text in ("café", "so-2026-0042", "订单"):
        assert {session["id"] for session in api.all("sessions", q=text)} == {chat.id for chat in chats}


@pytest.mark.parametrize(
    ("told", "asked", "follow_up"),
    [
        ("The warehouses are in Leeds and Porto.", "Name the first warehouse.", "And the second one?"),
        ("我们的仓库在苏州和成都", "第一个仓库在哪里？", "那第二个呢？"),
    ],
)
def test_a_short_follow_up_borrows_its_subject(lite, told, asked, follow_up):
    chat = lite.start(profile={"max_turns": 4}).session().add((told, "Ok."), *FILLER)
    assert 1 not in chat.preview(follow_up)["recalled"]
    chat.add((asked, "Done."))
    assert 1 in chat.preview(follow_up)["recalled"]
    assert chat.preview("That's it, thanks!")["recalled"] == []


def test_long_replies_that_repeat_the_users_words_do_not_crowd_them_out(lite):
    advice = " ".join(f"Tip {n}: review the garden budget, and keep the garden within budget." for n in range(60))
    turns = [(f"Any advice, part {n}?", f"{n}. {advice}") for n in range(20)]
    told = "After a long talk with my sister last night, my garden budget is 900 euros for this spring."
    chat = lite.start().session().add(*turns[:5], (told, "Ok."), *turns[5:])
    prompt = chat.preview("What is my garden budget?")
    assert told in prompt["messages"][-1]["content"]
    assert (prompt["tokens"] <= prompt["budget"], prompt["window"][-1]) == (True, 21)


def test_once_a_worker_has_a_sessions_index_the_work_does_not_grow_with_the_session(stack, monkeypatch):
    api, counts = start_without_background_work(stack, monkeypatch, profile={"max_turns": 4, "summary": False}), []
    for length in (100, 1000):
        chat = api.session().add(*[(f"Parcel P{n} is late.", "Sorry.") for n in range(length)])
        chat.say("Where is P50?")
        with recorded_statements(stack) as statements:
            assert 71 in chat.preview("Where is P70?")["recalled"]
        counts.append(len(statements))
    assert counts[0] == counts[1]


def test_the_closest_match_is_quoted_even_from_a_long_reply(lite):
    padding = " ".join(f"Remark {n} is of no interest." for n in range(900))
    talk = [(f"My showcase has videos of trip {n}, with sailing and hiking.", "Nice.") for n in range(150)]
    chat = lite.start().session().add(("Go on.", f"{padding} Showcase videos need captions. {padding}"), *talk, *FILLER)
    assert "Showcase videos need captions." in chat.preview("Do videos need captions?")["messages"][-1]["content"]


def test_what_a_follow_up_borrows_does_not_drown_its_own_words(lite):
    trip = "sailing hiking camping rowing fishing cycling skiing diving surfing climbing riding baking".split()  # noqa: SIM905
    talk = [(f"Day {n}: {' '.join(trip[n : n + 4])}.", "Nice.") for n in range(9)]
    api = lite.start(profile={"max_turns": 4, "recall_tokens": 70})
    chat = api.session().add(("My locker code is 8841.", "Ok."), *FILLER, *talk, *FILLER, (" ".join(trip), "Fine."))
    assert 1 in chat.preview("And that locker code?")["recalled"]
