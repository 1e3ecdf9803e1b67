"""Asks a server what OpenAI's protocol has no place for. Each kind of server has its own routes, beside `/v1`."""

from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

from chatsvc.errors import ModelError, ModelTimeout
from chatsvc.models.hub import read_json, tokenizer_folder
from chatsvc.models.transport import Transport
from chatsvc.settings import ModelSettings


def context_tokens(model: ModelSettings) -> int | None:
    """The model's real window, if it can be found out."""
    if not model.base_url:
        return read_json(tokenizer_folder(model.name or "") / "config.json").get("max_position_embeddings")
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
        or _ask(
            model,
            "/api/v1/token_check",
            {"prompts": [sample | {"max_tokens": 1}]},
            lambda fastchat: fastchat["prompts"][0]["contextLength"],
        )
    )


def token_count(model: ModelSettings, text: str) -> int | None:
    """How many tokens the server makes of `text`, if it says. llama.cpp reads `content`, and vLLM `prompt`."""
    body = {"model": model.name, "content": text, "prompt": text, "add_special_tokens": False}
    return _ask(model, "/tokenize", body, lambda answer: len(answer["tokens"])) if model.base_url else None


def _ask(model: ModelSettings, path: str, body: Mapping[str, Any] | None, pick: Callable[[Any], Any]) -> int | None:
    with closing(Transport(model)) as transport:
        try:
            return int(pick(transport.fetch(transport.base_path.removesuffix("/v1") + path, body)))
        except (ModelError, ModelTimeout, LookupError, TypeError, ValueError):
            return None
