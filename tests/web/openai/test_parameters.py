"""A parameter reaches the model, or is refused by name."""

import pytest

from tests.support.api import ok, refusal
from tests.support.model import refuses, says
from tests.support.openai_api import ResendingClient, respond, said

SAMPLING = {"seed": 7, "stop": ["END"], "frequency_penalty": 0.5, "presence_penalty": -1, "reasoning_effort": "low"}


def test_sampling_values_are_passed_on_and_a_stop_string_is_enforced(lite, model):
    model.script(says("one E", "ND two"))
    answer = ResendingClient(lite.start(), options=SAMPLING).send(*said("x"))
    assert (answer["content"], {name: model.last[name] for name in SAMPLING}) == ("one", SAMPLING)


@pytest.mark.parametrize("name", SAMPLING)
def test_each_needs_sampling_to_be_allowed(lite, name):
    def status(**profile):
        client = ResendingClient(lite.start(profile=profile).signed_in("bob"), options={name: SAMPLING[name]})
        return client.try_sending(said("x"))

    assert "'sampling' in the setting profiles.default.allow" in refusal(status())[2]
    assert status(allow=["sampling"]).status_code == 200


def test_values_that_ask_for_nothing_need_no_permission(lite, model):
    unasked = {"presence_penalty": 0, "stop": [], "tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
    ResendingClient(lite.start().signed_in("bob"), options=unasked | {"store": False, "user": "u"}).say("x")
    assert model.last.keys().isdisjoint(unasked)


def test_one_that_the_models_server_refuses_is_named_and_never_dropped(lite, model):
    model.default = refuses(400, {"error": {"message": "Unsupported parameter: 'seed'", "param": "seed"}})
    response = ResendingClient(lite.start(), options={"seed": 1}).try_sending(said("x"))
    assert (refusal(response)[2].partition(":")[0], len(model.requests)) == ("seed", 1)


def test_a_model_behind_the_responses_api_gets_them_under_its_own_names(lite, model):
    api = lite.start(model={"api": "responses"})
    model.default = refuses(500)
    api.post("/v1/responses", input="x", reasoning={"effort": "high"}, text={"verbosity": "low"})
    assert (model.last["reasoning"], model.last["text"]) == ({"effort": "high"}, {"verbosity": "low"})
    assert refusal(api.post("/v1/responses", input="x", seed=1))[::2] == (
        400,
        "seed: the model of the profile 'default' does not take it.",
    )


def test_metadata_comes_back_now_and_later(api):
    metadata = {"订单": "SO-1"}
    response = respond(api, input="x", metadata=metadata)
    assert response["metadata"] == ok(api.get(f"/v1/responses/{response['id']}"))["metadata"] == metadata
    assert ok(ResendingClient(api, options={"metadata": metadata}).try_sending(said("x")))["metadata"] == metadata
    exported = api.admin.get("admin/export").content
    api.delete(f"sessions/{response['conversation']['id']}")
    ok(api.admin.request("POST", "admin/import", exported))
    assert ok(api.get(f"/v1/responses/{response['id']}")) == response


def test_json_mode_gives_an_object(lite, model):
    model.script(says("no"), says('```json\n{"a": 1}\n```'))
    client = ResendingClient(lite.start().signed_in("bob"), options={"response_format": {"type": "json_object"}})
    assert client.send(*said("x"))["content"] == '{"a": 1}'
