"""With default settings and a large model, nothing is cut while there is room, and whatever is cut is reported."""

import os

import pytest
from PIL import Image

from tests.support.api import ok, refusal
from tests.support.model import Held, calls, refuses, says
from tests.support.openai_api import said
from tests.support.uploads import image, images_in

CONTRACT = "The tenant shall keep the premises in good repair. " * 1200
PAGE = ("question", "answer " * 500)
NOTHING = {"turns": 0, "files": []}
ORDERS = [{"order": f"SO-{n}", "status": "shipped", "tracking": f"ZX{n:09}", "carrier": "post"} for n in range(30)]


def test_a_contract_stays_whole_through_forty_turns_of_code(lite, model):
    model.tell_window(131_072)
    chat = lite.start().session()
    chat.say(CONTRACT)
    model.default = says("def f(x):\n    return x\n" * 100)
    turns = [chat.say(f"Write part {number}.") for number in range(40)]
    assert (model.said[0], len(model.said), turns[-1]["omitted"]) == (CONTRACT, 81, NOTHING)
    assert model.summary_requests == []


@pytest.mark.parametrize(
    ("window", "least", "most"), [(4096, 1000, 3072), (2**17, 38_000, 55_000), (2**20, 38_000, 55_000)]
)
@pytest.mark.parametrize("summary", [True, False])
def test_the_size_of_a_trimmed_window_follows_the_budget_up_to_a_cap(lite, model, window, least, most, summary):
    model.tell_window(window)
    chat = lite.start(profile={"summary": summary}).session().add(*[PAGE] * 200)
    prompt = chat.prompt((turn := chat.say("Go on."))["number"])
    assert least < prompt["breakdown"]["window"] < most * (1 if summary else 1.1)
    assert turn["omitted"] == {"turns": 200 - len(prompt["window"]), "files": []}


def test_omitted_turns_and_files_are_the_same_with_or_without_redis_and_after_an_export(stack, model):
    chat = stack.start(profile={"max_turns": 2}).session()
    note = chat.api.upload("note.txt", b"Short.")
    assert chat.say("one", attachments=[note])["omitted"] == NOTHING
    model.script(refuses(500))
    chat.send("two")
    hot = [chat.say(text)["omitted"] for text in ("two", "three", "four")][-1]
    stack.flush_redis()
    assert chat.say("four", replaces=5)["omitted"] == hot == {"turns": 1, "files": [note]}
    stack.flush_redis()
    assert chat.say("five")["omitted"] == {"turns": 4 - len(chat.prompt(7)["window"]), "files": [note]}
    before, exported = chat.turns(), stack.run("archive", "export").stdout
    assert chat.api.admin.delete(f"admin/{chat.path}").is_success
    stack.run("archive", "import", "-", input=exported)
    assert chat.turns() == before


def test_the_other_protocols_report_it_too(lite):
    api = lite.start(profile={"max_turns": 2})
    chat, short = api.session().add(*[("q", "a")] * 9), ok(api.post("/v1/responses", input="Hi."))
    completion = api.post("/v1/chat/completions", {"X-Session-Id": chat.id}, model="default", messages=said("Hi."))
    response = api.post("/v1/responses", conversation=chat.id, input="And?")
    assert (ok(completion)["omitted"]["turns"] > 6, ok(response)["omitted"]["turns"] > 6) == (True, True)
    assert "omitted" not in short


@pytest.mark.parametrize(("window", "is_whole"), [(4096, False), (16_384, True)])
def test_a_table_is_read_whole_or_the_user_is_told(lite, model, window, is_whole):
    model.tell_window(window)
    chat = lite.start().session()
    table = chat.api.upload("rows.csv", "".join(f"{n},item {n},{n * 7}.50,2026-01-01\n" for n in range(200)).encode())
    turn = chat.say("How many rows are there?", attachments=[table])
    assert (model.said[0].count("2026-01-01") == 200, turn["omitted"]["files"]) == (
        is_whole,
        [] if is_whole else [table],
    )


def test_a_tools_result_stays_whole_while_there_is_room_and_then_goes_before_any_turn(lite, model, shop):
    shop.answers.append((200, "application/json", str(ORDERS).replace("'", '"').encode()))
    model.script(calls(("look_up", {"order": "all"})))
    chat = lite.start().session()
    chat.say("My orders?")
    chat.say("And the 28th's tracking number?")
    assert "ZX000000027" in str(model.said)
    sent = []
    while "Shortened" not in str(model.said):
        turn = chat.say("word " * 100)
        sent.append(model.last["messages"])
    assert (turn["omitted"], chat.prompt(turn["number"])["messages"]) == (NOTHING, sent[-1])
    lite.flush_redis()
    assert chat.preview("next")["messages"][: len(sent[-1])] == sent[-1]


def photos(api, count, size=(2000, 1500)):
    return [api.upload(f"{n}.png", image(size=(size[0] + n, size[1]))) for n in range(count)]


def test_two_photos_are_taken_if_there_is_room_and_else_refused_in_plain_words(lite, model):
    chat = lite.start().session()
    assert "send them one at a time" in refusal(chat.send("Look.", attachments=photos(chat.api, 2)))[2]
    model.tell_window(131_072)
    chat = lite.start().session()
    assert (chat.say("Look.", attachments=photos(chat.api, 2))["omitted"], len(images_in(model.last))) == (NOTHING, 2)


def shown_to_staff(chat, count):
    chat.say("My order is SO-7.")
    chat.hand_over()
    chat.say("It is broken.", attachments=(files := photos(chat.api, count)))
    ok(chat.staff_says("I see."))
    ok(chat.set_handler("bot"))
    return files


def test_old_images_leave_a_prompt_before_old_text(lite, model):
    files = shown_to_staff(chat := lite.start().session(), 2)
    assert chat.say("What now?")["omitted"] == {"turns": 0, "files": files}
    assert all(text in str(model.said) for text in ("SO-7", "It is broken.", "0.png"))
    assert chat.prompt(4)["messages"] == model.last["messages"]


def test_earlier_images_are_named_for_a_server_that_reads_none(lite, model):
    model.tell_window(131_072)
    no_images = refuses(400, {"error": {"message": "This model does not support image input."}})
    model.default = lambda wire: (no_images if images_in(wire.body) else says("ok"))(wire)
    files = shown_to_staff(chat := lite.start().session(), 1)
    assert [chat.say(text)["omitted"] for text in "ab"] == [{"turns": 0, "files": files}] * 2
    assert (len(model.requests), "0.png" in str(model.said)) == (4, True)
    assert "cannot read images" in refusal(chat.send("And this?", attachments=files))[2]


def test_the_images_in_a_request_have_a_limit_in_bytes(lite, model):
    model.tell_window(131_072)
    chat = lite.start(model={"image_bytes": 300_000}).session()
    files = []
    for number in range(8):
        Image.frombytes("RGB", (150, 150), os.urandom(67_500)).save(file := lite.base["data_dir"] / "noise.png")
        files.append(chat.api.upload("noise.png", file.read_bytes()))
        turn = chat.say(f"Photo {number}.", attachments=files[-1:])
        assert len(str(model.last)) < 310_000
    assert (turn["omitted"]["turns"], turn["omitted"]["files"][:1]) == (0, files[:1])
    assert "image_bytes" in refusal(chat.send("All.", attachments=files))[2]


def test_trimmed_turns_stay_until_the_summary_has_them(lite, model):
    model.tell_window(131_072)
    model.summaries_apart, writing = False, Held()
    model.default = lambda wire: (writing if wire.asks_for_summary else says(PAGE[1]))(wire)
    chat = lite.start(model={"parallel": True}).session().add(*[PAGE] * 90)
    while not writing.reached.wait(0.05):
        assert chat.say("More.")["omitted"] == NOTHING
    lite.flush_redis()
    assert chat.say("More.")["omitted"] == NOTHING
    writing.release()
    lite.settle()
    prompt = chat.prompt((turn := chat.say("More."))["number"])
    assert prompt["window"][0] - 1 == prompt["summary_through"] == turn["omitted"]["turns"] > 30


def test_turns_come_back_when_the_window_grows(lite, model):
    chat = lite.start().session().add(*[PAGE] * 20)
    assert chat.say("one")["omitted"]["turns"] > 10
    lite.settle()
    model.tell_window(131_072)
    chat = chat.through(lite.start())
    assert (chat.say("two")["omitted"], chat.prompt(22)["summary"]) == (NOTHING, None)
    assert chat.say("three")["omitted"] == NOTHING
