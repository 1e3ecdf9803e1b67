"""Loads models from the settings. Whatever takes long happens here, at start-up."""

import importlib.util
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from chatsvc.domain.errors import ModelError, SetupError
from chatsvc.domain.spending import Purpose, Spending
from chatsvc.domain.text import without_secrets
from chatsvc.domain.turns import Usage
from chatsvc.logs import log
from chatsvc.models.backend import Backend
from chatsvc.models.chat_format import ChatFormat
from chatsvc.models.embedding import EmbeddingModel
from chatsvc.models.hosted import HostedModel, find_hosted, maker_of
from chatsvc.models.limits import ModelLimits
from chatsvc.models.pricing import spending
from chatsvc.models.reasoning import ReasoningAllowance
from chatsvc.models.remote.backend import RemoteBackend
from chatsvc.models.remote.caching import CacheStyle
from chatsvc.models.remote.embeddings import RemoteEncoder
from chatsvc.models.remote.probes import only_model_name
from chatsvc.models.tokenizers import HubTokenizer, load_tokenizer
from chatsvc.settings import ModelSettings, Settings
from chatsvc.settings.servers import ServerSettings

EMBEDDED_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LOCAL_EMBEDDING_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
DEFAULT_TOKENIZER = "tiktoken:o200k_base"
FAILURES_BEFORE_SKIPPING = 3

_tokenizer = cache(load_tokenizer)


@dataclass
class ModelHealth:
    """How this worker's last requests to a model went."""

    skip_seconds: float
    is_failing: bool = False
    _failures: int = 0
    _skip_until: float = 0

    def note_success(self) -> None:
        """The model has answered."""
        self.is_failing, self._failures = False, 0

    def note_failure(self, *, counts: bool = True) -> None:
        """A request has failed. One that a user's input may have caused never `counts` towards skipping the model."""
        self.is_failing = True
        if counts:
            self._failures, self._skip_until = self._failures + 1, time.monotonic() + self.skip_seconds

    def take_chance(self) -> bool:
        """Whether to try the model before its fallbacks. One that keeps failing gets one try in each `skip_seconds`."""
        if self._failures < FAILURES_BEFORE_SKIPPING:
            return True
        if is_due := time.monotonic() >= self._skip_until:
            self._skip_until = time.monotonic() + self.skip_seconds
        return is_due


@dataclass(frozen=True)
class Model:
    """A model that is ready to use."""

    key: str  # its key under `[models]` in the settings
    name: str
    limits: ModelLimits
    settings: ModelSettings
    chat_format: ChatFormat
    backend: Backend
    reasoning: ReasoningAllowance
    max_reply_chars: int
    health: ModelHealth
    cache: CacheStyle
    known: ServerSettings

    @property
    def context_tokens(self) -> int:
        """The window, as far as it is known now."""
        return self.limits.window.tokens

    def spending(self, profile: str, purpose: Purpose, usage: Usage) -> Spending:
        """The ledger's entry for tokens that this model has just used."""
        return spending(self.settings, self.limits.hosted, profile, purpose, usage)

    @property
    def identity(self) -> str:
        """What must be the same for the model to be sent reasoning that was written earlier."""
        return f"{self.key} {self.name} {self.settings.api}"

    def image_tokens(self, width: int, height: int) -> int:
        """What an image of this size takes in a prompt. Most models spend about a token on each square of 28 pixels."""
        return self.settings.image_tokens or max(256, math.ceil(width / 28) * math.ceil(height / 28))

    @property
    def address(self) -> str:
        """Where the model runs, without any password or key."""
        return without_secrets(self.settings.base_url) if self.settings.base_url else "embedded"


def load_models(settings: Settings, profiles: Iterable[str] = ()) -> dict[str, Model]:
    """Load the models that the named profiles use, or that any profile does. Their unset settings are filled in."""
    chosen = [settings.profiles[name] for name in profiles or settings.profiles]
    used = (
        (it.model, *settings.models[it.model].fallback, it.summary_model if it.summary else None, it.title_model)
        for it in chosen
    )
    return {key: _load(key, settings) for key in dict.fromkeys(key for keys in used for key in keys if key)}


def load_embedding_models(settings: Settings) -> dict[str, EmbeddingModel]:
    """Load the embedding models that profiles use. A server is contacted only if it must be asked for its model."""
    used = (it.embedding_model for it in settings.profiles.values() if it.recall or it.knowledge)
    return {key: _load_embedding_model(key, settings) for key in dict.fromkeys(used) if key}


def load_chat_format(key: str, settings: Settings) -> ChatFormat:
    """A model's chat format alone. No model server is contacted, and no weights are loaded."""
    return _chat_format(_with_defaults(settings.models[key], settings), settings)


def _load(key: str, settings: Settings) -> Model:
    model = settings.models[key]
    if model.fallback and "retries" not in model.model_fields_set:
        model = model.model_copy(update={"retries": 0})
    if not model.base_url:
        _require_local_extra()
    elif not model.name:
        model = model.model_copy(update={"name": _ask_for_name(key, model)})
    model = _with_defaults(model, settings)
    assert model.name
    hosted = find_hosted(model, settings.servers)
    limits, cache = ModelLimits(key, model, hosted), model.cache or _cache_style(model, hosted, settings.servers)
    backend = (
        RemoteBackend(model, settings.servers, limits, cache) if model.base_url else _embedded(model.name, settings)
    )
    chat_format = _chat_format(model, settings)
    thinks = chat_format.reply_rules.starts_thinking
    return Model(
        key,
        model.name,
        limits,
        model,
        chat_format,
        backend,
        ReasoningAllowance(model.reasoning_tokens, limits, known_to_reason=thinks),
        settings.limits.reply_chars,
        ModelHealth(model.skip_seconds),
        cache,
        settings.servers,
    )


def _cache_style(model: ModelSettings, hosted: HostedModel | None, known: ServerSettings) -> CacheStyle:
    """Most servers cache by themselves, and some refuse what they do not know. Who charges for writes wants marks."""
    maker = maker_of(model, known)
    if not model.takes_messages:
        return "none"
    if model.api == "anthropic" or (maker == "anthropic" and model.api == "chat"):
        return "cache_control"
    listed = hosted.price if hosted and maker == "openai" else None
    if maker in ("openai", None) and any(price and price.cache_write for price in (model.price, listed)):
        return "breakpoints"
    is_openai = maker == "openai" or (hosted and hosted.provider.id in ("openai", "azure"))
    return "key" if is_openai else "none"


def _load_embedding_model(key: str, settings: Settings) -> EmbeddingModel:
    model = settings.models[key]
    if model.base_url:
        model = model.model_copy(update={"name": (name := model.name or _ask_for_name(key, model))})
        return EmbeddingModel(key, name, model, RemoteEncoder(model), find_hosted(model, settings.servers))
    if not _has_local_extra():
        raise SetupError(
            f'models.{key} has no base_url, so it needs the `local` extra: `pip install ".[local]"` in a checkout.'
        )
    from chatsvc.models.embedded.encoder import LocalEncoder  # it needs that extra

    name = model.name or LOCAL_EMBEDDING_MODEL
    model = model.model_copy(update={"name": name})
    return EmbeddingModel(key, name, model, LocalEncoder(name, HubTokenizer(name), settings.data_dir))


def _chat_format(model: ModelSettings, settings: Settings) -> ChatFormat:
    return ChatFormat.from_settings(model, _tokenizer(model.tokenizer, settings.data_dir), settings)


def _with_defaults(model: ModelSettings, settings: Settings) -> ModelSettings:
    defaults: dict[str, object]
    if model.base_url:
        defaults = {
            "tokenizer": model.tokenizer or _default_tokenizer(model, settings),
            "parallel": model.base_url.startswith("https:"),
        }
    else:
        name = model.name or EMBEDDED_MODEL
        own = f"hf:{name}"
        defaults = {"name": name, "tokenizer": own, "template": own}
    return model.model_copy(update={key: value for key, value in defaults.items() if getattr(model, key) is None})


def _default_tokenizer(model: ModelSettings, settings: Settings) -> str:
    if model.template and model.template.startswith("hf:"):
        return model.template
    try:
        return _tokenizer(DEFAULT_TOKENIZER, settings.data_dir).name
    except SetupError as error:
        log.warning("counting_by_estimate", cause=error.message)
        return "estimate"


def _ask_for_name(key: str, model: ModelSettings) -> str:
    try:
        return only_model_name(model)
    except ModelError as error:
        raise SetupError(f"models.{key} has no name, so its server was asked. {error} Set name or --model.") from None


def _has_local_extra() -> bool:
    return all(importlib.util.find_spec(module) for module in ("ctranslate2", "ml_dtypes", "safetensors"))


def _require_local_extra() -> None:
    if not _has_local_extra():
        raise SetupError(
            "There is no model to talk to. Name an OpenAI-compatible server, as in "
            "`chatsvc serve --model-url http://localhost:11434/v1 --model llama3.2`, or install chatsvc with its "
            '`local` extra for the embedded model: `pip install ".[local]"` in a checkout.'
        )


def _embedded(name: str, settings: Settings) -> Backend:
    # These need the `local` extra.
    from chatsvc.models.embedded.backend import EmbeddedBackend
    from chatsvc.models.embedded.conversion import converted_model

    tokenizer = _tokenizer(f"hf:{name}", settings.data_dir)
    assert isinstance(tokenizer, HubTokenizer)
    return EmbeddedBackend(converted_model(name, tokenizer, settings.data_dir), tokenizer)
