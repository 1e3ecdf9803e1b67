"""Asks a server about its model. OpenAI's protocol covers little of this, so each kind of server has its own routes."""

from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import quote

from chatsvc.domain.errors import ModelError
from chatsvc.models.remote.errors import RetryableModelError
from chatsvc.models.remote.server import ModelServer
from chatsvc.settings import ModelSettings

# Where an entry of `/models` has the limits: at vLLM, SGLang and llama.cpp, and at providers and gateways.
_OWN_WINDOWS = ("max_model_len", "meta.n_ctx")
_HOSTED_WINDOWS = (
    "max_input_tokens",
    "top_provider.context_length",
    "context_length",
    "context_window",
    "max_context_length",
)
_MAX_REPLIES = ("top_provider.max_completion_tokens", "max_completion_tokens", "max_output_tokens")
_MISREADINGS = (LookupError, TypeError, ValueError, OverflowError)


@dataclass(frozen=True)
class ToldLimits:
    """What a server says of its model's limits."""

    window: int | None = None
    max_reply: int | None = None
    is_self_hosted: bool = False  # it answers as the programs do that people run themselves


def limits(model: ModelSettings, *, may_be_own: bool) -> ToldLimits:
    """Raises RetryableModelError if the server is down, or cannot tell until it has loaded the model."""
    entry = _listed(model)
    if window := _first_size(entry, _OWN_WINDOWS):
        return ToldLimits(window, is_self_hosted=True)
    reply_names = (*_MAX_REPLIES, "max_tokens") if "max_input_tokens" in entry else _MAX_REPLIES
    told = ToldLimits(_first_size(entry, _HOSTED_WINDOWS), _first_size(entry, reply_names))
    if may_be_own and not told.window and (window := _window_of_own_server(model)):
        return replace(told, window=window, is_self_hosted=True)
    return told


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


def _listed(model: ModelSettings) -> dict[str, Any]:
    """The model's entry in the server's list. Anthropic's list has pages and lacks aliases, so it is asked by name."""
    by_name = [f"/models/{quote(model.name or '', safe='')}"] if model.api == "anthropic" else []
    with closing(ModelServer(model)) as server:
        for path in (*by_name, "/models"):
            try:
                answer = server.fetch_json(server.base_path + path)
                if "data" not in answer:
                    return dict(answer)
                # llama.cpp serves its one model under any name.
                entries = [it for it in answer["data"] if it["id"] == model.name] or answer["data"]
                is_ours = entries[0]["id"] == model.name or (len(entries) == 1 and "meta" in entries[0])
                return dict(entries[0]) if is_ours else {}
            except RetryableModelError:
                raise
            except (ModelError, *_MISREADINGS):
                continue
    return {}


def _first_size(entry: Mapping[str, Any], paths: tuple[str, ...]) -> int | None:
    for path in paths:
        outer, _, name = path.rpartition(".")
        with suppress(*_MISREADINGS):
            if 0 < (size := int((entry[outer] if outer else entry)[name])) < 2**31:
                return size
    return None


def _window_of_own_server(model: ModelSettings) -> int | None:
    sample = {"model": model.name, "prompt": "a"}

    def in_lm_studio(answer: Any) -> Any:
        loaded = ((it["key"], instance) for it in answer["models"] for instance in it["loaded_instances"])
        return min(it["config"]["context_length"] for key, it in loaded if model.name in (key, it.get("id")))

    def unloaded(answer: Any) -> bool:
        return any(it["key"] == model.name for it in answer["models"])

    window = (
        _ask(model, "/props", None, lambda llama_cpp: llama_cpp["default_generation_settings"]["n_ctx"])
        or _ask(model, "/tokenize", sample, lambda vllm: vllm["max_model_len"])
        or _ollama_window(model)
        or _ask(model, "/api/v1/models", None, in_lm_studio)
        or _fastchat_window(model)
    )
    if not window and _ask(model, "/api/v1/models", None, unloaded):
        raise RetryableModelError("The model is not loaded yet.")
    return window


def _ollama_window(model: ModelSettings) -> int | None:
    """Only a loaded model has a window. The size that it was trained with can be ten times as large."""
    names = (model.name, f"{model.name}:latest")

    def of_loaded(answer: Any) -> int:
        return min((it["context_length"] for it in answer["models"] if it["name"] in names), default=0)

    if (window := _ask(model, "/api/ps", None, of_loaded)) == 0:
        _ask(model, "/api/generate", {"model": model.name, "stream": False}, bool)  # with no prompt, it only loads
        if not (window := _ask(model, "/api/ps", None, of_loaded)):
            raise RetryableModelError("The model is not loaded yet.")
    return window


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
        except (ModelError, *_MISREADINGS):
            return None
