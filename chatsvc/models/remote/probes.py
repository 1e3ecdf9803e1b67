"""Asks a server about its model. OpenAI's protocol covers little of this, so each kind of server has its own routes."""

from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

from chatsvc.domain.errors import ModelError
from chatsvc.models.remote.server import ModelServer
from chatsvc.settings import ModelSettings


def context_tokens(model: ModelSettings) -> int | None:
    """The size of the model's window, if the server tells it."""
    names, sample = (model.name, f"{model.name}:latest"), {"model": model.name, "prompt": "a"}
    return (
        _ask(model, "/props", None, lambda llama_cpp: llama_cpp["default_generation_settings"]["n_ctx"])
        or _ask(model, "/tokenize", sample, lambda vllm: vllm["max_model_len"])
        or _ask(
            model,
            "/api/ps",
            None,
            lambda ollama: min(m["context_length"] for m in ollama["models"] if m["name"] in names),
        )
        or _fastchat_window(model)
    )


def token_count(model: ModelSettings, text: str) -> int | None:
    """How many tokens the server makes of `text`, if it tells. llama.cpp reads `content`, and vLLM reads `prompt`."""
    body = {"model": model.name, "content": text, "prompt": text, "add_special_tokens": False}
    return _ask(model, "/tokenize", body, lambda answer: len(answer["tokens"]))


def calls_tools(model: ModelSettings) -> bool | None:
    """Whether the model's template has a place for tool calls, if the server tells. FastChat silently drops tools."""
    found = _capability(model, lambda llama_cpp: llama_cpp["chat_template_caps"]["supports_tool_calls"], "tools")
    return False if found is None and _fastchat_window(model) else found


def reads_images(model: ModelSettings) -> bool | None:
    """Whether the model can read images, if the server tells."""
    return _capability(model, lambda llama_cpp: llama_cpp["modalities"]["vision"], "vision")


def only_model_name(settings: ModelSettings) -> str:
    """Ask the server which model it has. Raises ModelError unless there is exactly one."""
    with closing(ModelServer(settings)) as server:
        listing = server.fetch_json(f"{server.base_path}/models")
    try:
        names = [str(model["id"]) for model in listing["data"]]
    except (TypeError, KeyError):
        raise ModelError("The model server's list of models is not in OpenAI's shape.") from None
    if len(names) != 1:
        raise ModelError(f"The model server offers {len(names)} models: {', '.join(names[:10]) or 'none'}.")
    return names[0]


def _fastchat_window(model: ModelSettings) -> int | None:
    body = {"prompts": [{"model": model.name, "prompt": "a", "max_tokens": 1}]}
    return _ask(model, "/api/v1/token_check", body, lambda fastchat: fastchat["prompts"][0]["contextLength"])


def _capability(model: ModelSettings, from_llama_cpp: Callable[[Any], Any], in_ollama: str) -> bool | None:
    found = _ask(model, "/props", None, from_llama_cpp)
    if found is None:
        found = _ask(model, "/api/show", {"model": model.name}, lambda ollama: in_ollama in ollama["capabilities"])
    return None if found is None else bool(found)


def _ask(model: ModelSettings, path: str, body: Mapping[str, Any] | None, pick: Callable[[Any], Any]) -> int | None:
    with closing(ModelServer(model)) as server:
        try:
            return int(pick(server.fetch_json(server.base_path.removesuffix("/v1") + path, body)))
        except (ModelError, LookupError, TypeError, ValueError):
            return None
