import pytest

FILLER = [
    (f"Tell me about topic {n}, thanks. 今天聊点别的。", f"Here is some text on topic {n}. 好的。") for n in range(60)
]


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


@pytest.mark.parametrize("message", ["thanks", "Thank you!", "好的，谢谢", "topic", "zebra", "?!", '" OR * NEAR('])
def test_a_message_with_nothing_distinctive_recalls_nothing(lite, message):
    chat = lite.start(profile={"max_turns": 4}).session().add(("Thanks! 谢谢", "Welcome."), *FILLER)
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
