"""Each check is shown to fail when the thing that it checks is broken."""

import re

import pytest

from chatsvc.models.tokenizers import HubTokenizer
from tests.support.hub import chat_model, own_tokenizer
from tests.support.model import calls, refuses, says
from tests.support.servers import free_port

CHATML = {"template": "chatml", "tokenizer": own_tokenizer}


@pytest.fixture
def doctor(lite, model):
    """Returns the lines that failed, for a model that behaves except as told."""
    count = HubTokenizer(chat_model()).count
    lite.run("migrate")

    def run(wired=CHATML, reply="Biscuit.", finish="stop", extra_tokens=0, **settings):
        def behave(wire):
            usage = {"prompt_tokens": count(wire.body.get("prompt", "a" * 200)) + extra_tokens}
            says(reply, finish=finish, usage=usage)(wire)

        model.default = behave
        wired = {name: value() if callable(value) else value for name, value in wired.items()}
        result = lite.run("doctor", model=wired, **settings)
        failures = re.findall(r"^FAIL  (?:models.default )?(.+?): (.*)", result.stdout, re.MULTILINE)
        assert result.exit_code == bool(failures), result.output
        return dict(failures)

    return run


def test_a_sound_set_up_passes(doctor):
    assert doctor() == doctor({}) == {}


def test_the_stores(doctor, tmp_path):
    assert "chatsvc migrate" in doctor(data_dir=tmp_path / "new")["database"]
    down = doctor(
        database_url=f"postgresql://a:hunter2@127.0.0.1:{free_port()}/x", redis_url=f"redis://127.0.0.1:{free_port()}"
    )
    assert list(down) == ["database", "redis"]
    assert ("database_url" in down["database"], "hunter2" in down["database"]) == (True, False)


def test_a_system_text_that_leaves_no_room(doctor):
    assert "default" in doctor(profile={"system": "word " * 4000})["profiles"]


def test_markers_of_another_model_family(doctor, model):
    assert "<|eot_id|>" in doctor(CHATML | {"template": "llama3"})["markers"]
    model.documents["/tokenize"] = lambda body: {"tokens": list(body["content"])}
    assert "<|im_end|>" in doctor({"template": "chatml"})["markers"]


def test_stop_strings_that_miss_the_end_marker(doctor):
    assert "'<|im_end|>'" in doctor(templates={"chatml": {"stop": ["<|im_start|>"]}})["stop strings"]
    assert "'<|im_end|>'" in doctor(CHATML | {"template": "tagged"})["stop strings"]


def test_a_count_that_differs(doctor):
    assert (
        list(doctor(extra_tokens=1))
        == list(doctor(extra_tokens=-1))
        == list(doctor({}, extra_tokens=500))
        == ["token count"]
    )


@pytest.mark.parametrize(
    ("path", "document"),
    [
        ("/props", {"default_generation_settings": {"n_ctx": 2048}}),
        ("/tokenize", {"max_model_len": 2048}),
        (
            "/api/ps",
            {"models": [{"name": "x", "context_length": 9999}, {"name": "scripted:latest", "context_length": 2048}]},
        ),
        ("/api/v1/token_check", {"prompts": [{"contextLength": 2048}]}),
    ],
)
def test_a_window_smaller_than_the_setting(doctor, model, path, document):
    model.documents[path] = document
    assert "Set context_tokens = 2048" in doctor(CHATML | {"context_tokens": 4096})["window"]
    assert doctor(CHATML | {"context_tokens": 2048}) == doctor() == {}


def test_a_model_that_forgets(doctor):
    assert list(doctor(reply="I do not know.")) == ["reference"]


def test_a_model_that_plays_the_user_or_never_stops(doctor):
    assert "play the user" in doctor(reply="Biscuit.\nUser: and then?")["stopping"]
    assert "role tag" in doctor({}, reply="Biscuit.<|user|>and then?")["stopping"]
    assert "did not stop" in doctor(finish="length")["stopping"]


def test_a_request_that_only_one_profile_makes_is_tried_and_the_servers_reason_shown(lite, model):
    refuse = refuses(400, {"error": {"message": "Schemas are for paying customers, key-123."}})
    model.default = lambda wire: (refuse if "response_format" in wire.body else says("Biscuit."))(wire)
    output = lite.run("doctor", model={"api_key": "key-123"}).stdout
    assert re.search(r"FAIL  models.default profiles: .*'tasks'.*paying customers, \*", output)


def test_readyz_says_when_a_model_is_failing(lite, model):
    chat = lite.start().session()
    model.script(refuses(401))
    chat.send("one")
    assert chat.api.get("/readyz").json() == {"status": "degraded", "redis": "ok", "failing_models": ["default"]}
    chat.say("two")
    assert chat.api.get("/readyz").json() == {"status": "ok", "redis": "ok"}


@pytest.mark.parametrize(
    ("call", "reply", "failure"),
    [
        (calls(("look_up_order", {"order": "A-17"})), "It is delayed.", None),
        (says("It has shipped."), "", "called no tool"),
        (calls(("look_up_order", {"id": 17})), "", "'order' is a required property"),
        (calls(("look_up_order", {"order": "A-17"})), "No idea.", "it said 'No idea.'"),
        (refuses(500, {"error": {"message": "tools param requires --jinja flag"}}), "", "requires --jinja"),
    ],
)
def test_a_tool_round_trip(lite, shop, model, call, reply, failure):
    model.default = lambda wire: (call if "A-17?" in wire.last_message else says(reply))(wire)
    [line] = [line for line in lite.run("doctor").stdout.splitlines() if "default tool call:" in line]
    assert line.startswith("FAIL" if failure else "ok")
    assert ((failure or "from its result") in line, shop.calls) == (True, [])


@pytest.mark.long
def test_a_server_that_says_its_model_takes_no_tools_or_images_is_reported(lite, shop, model):
    model.documents["/props"] = {"chat_template_caps": {"supports_tool_calls": False}, "modalities": {"vision": False}}
    assert "FAIL  models.default images" in lite.run("doctor", model={"images": True}).stdout
    banner = lite.serve(model={"images": True}).banner
    assert "its template cannot call them" in banner
    assert "it cannot read them" in banner


@pytest.mark.long
def test_fastchat_drops_tools_without_a_word_so_that_is_said_at_start_up(lite, shop, model):
    model.documents["/api/v1/token_check"] = {"prompts": [{"contextLength": 8192}]}
    assert "its template cannot call them" in lite.serve().banner
