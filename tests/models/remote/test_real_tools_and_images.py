"""Each test needs a llama-server of its own. CONTRIBUTING.md says how to start them."""

import io
import os

import pytest
from PIL import Image, ImageDraw, ImageFont

from tests.support.api import of_type, ok, states
from tests.support.model import calls, says


def server(variable):
    if not (url := os.environ.get(variable)):
        pytest.skip(f"{variable} names no server")
    return {"base_url": url, "name": None}


def test_a_real_model_calls_a_tool_that_the_user_approves(lite, shop, model):
    real = server("LLAMA_TOOLS_URL")
    profile = {"tools": ["look_up"], "temperature": 0, "reply_tokens": 80}
    # A model this small calls a tool only after it has seen that done, so two turns are scripted first.
    chat = lite.start(profile=profile).session()
    for order, status in [("B-52", "shipped"), ("C-09", "delivered")]:
        shop.answers.append((200, "text/plain", status.encode()))
        model.script(calls(("look_up", {"order": order})), says(f"Order {order} is {status}."))
        chat.say(f"Where is order {order}?")
    chat = chat.through(lite.start(model=real, profile=profile, tools={"look_up": {"approval": "user"}}))
    shop.answers.append((200, "text/plain", b"delayed"))
    waiting = chat.say("Where is order A-17?")
    assert [call["arguments"] for call in of_type(waiting, "tool_call")] == [{"order": "A-17"}]
    turn = ok(chat.decide(waiting))
    assert (states(turn), "delayed" in turn["reply"]) == (["done"], True), turn
    prompt = chat.prompt(3)
    for ours, step in zip([prompt, *prompt["follow_ups"]], turn["steps"], strict=True):
        assert ours["tokens"] >= step["usage"]["prompt_tokens"]


def test_the_doctor_finds_that_a_real_model_calls_tools(lite):
    assert (
        "ok    models.default tool call" in lite.run("doctor", model=server("LLAMA_TOOLS_URL") | {"tools": True}).output
    )


def test_a_real_model_reads_a_photo_that_was_taken_upside_down(lite):
    chat = lite.start(model=server("LLAMA_VISION_URL"), profile={"temperature": 0, "reply_tokens": 40}).session()
    photo, exif = Image.new("RGB", (512, 256), "white"), Image.Exif()
    ImageDraw.Draw(photo).text((40, 90), "ORDER 4711", "black", ImageFont.load_default(72))
    exif[0x0112] = 3  # the orientation: upside down
    photo.rotate(180).save(saved := io.BytesIO(), "JPEG", exif=exif)
    turn = chat.say("What text is in this image?", attachments=[chat.api.upload("photo.jpg", saved.getvalue())])
    assert "4711" in turn["reply"]
