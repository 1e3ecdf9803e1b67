"""Every setting, with its default and the description that docs/reference/settings.md is made from."""

import base64
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

import platformdirs
from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, SecretStr, model_validator

from chatsvc.domain.errors import SetupError
from chatsvc.domain.knowledge import CollectionName
from chatsvc.domain.memories import REMEMBER
from chatsvc.domain.notices import NoticeCode
from chatsvc.domain.sessions import HAND_OVER
from chatsvc.domain.tools import TOOL_NAME
from chatsvc.domain.turns import Usage
from chatsvc.domain.validation import Language
from chatsvc.settings.branding import BrandingSettings
from chatsvc.settings.desk import Budget, BudgetSettings, HandoverSettings
from chatsvc.settings.section import (
    ByLanguage,
    Headers,
    HttpUrl,
    LocalisedText,
    Section,
    Strings,
    Table,
    parse_json_text,
    parse_table_text,
)
from chatsvc.settings.servers import ServerSettings
from chatsvc.settings.tools import McpSettings, ToolSettings
from chatsvc.settings.webhooks import WebhookSettings


def _header_value(value: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[!-~]+", key := value.get_secret_value().strip()):
        raise ValueError("should be ASCII, with no spaces or line breaks")
    return SecretStr(key)


def _signing_secret(value: SecretStr) -> SecretStr:
    with suppress(ValueError):
        if len(base64.b64decode(value.get_secret_value().removeprefix("whsec_"), validate=True)) >= 24:
            return value
    raise ValueError("should be whsec_ and 24 bytes or more in base64, such as `openssl rand -base64 32` prints")


def _slot(text: str) -> str:
    if text.count("{content}") != 1:
        raise ValueError("should hold {content} exactly once")
    return text


Slot = Annotated[str, AfterValidator(_slot)]
Name = Annotated[str, Field(pattern=r"^[\w.-]{1,64}$")]
ClaimValue = str | bool | int
Allowed = Literal["sampling", "instructions", "history", "tools", "context", "unstored"]


class SessionSettings(Section):
    """The `[sessions]` table."""

    hot_ttl_seconds: int = Field(1800, ge=1)
    """How long Redis keeps a session's window after its last use."""
    archive_after_days: float = Field(7, gt=0, le=36500)
    """Idle time after which a session counts as archived."""
    delete_after_days: float = Field(0, ge=0, le=36500)
    """Idle time after which the service erases a session. 0 keeps it for ever."""
    keep_deleted: bool = False
    """Keep the sessions that users delete, for the admin routes alone."""
    lease_seconds: float = Field(10, ge=1)
    """How long a running turn outlives its worker. Leases are renewed five times in this span."""
    unused_file_hours: float = Field(24, gt=0, le=87600)
    """How long an upload is kept if no message attaches it."""


class LimitSettings(Section):
    """The `[limits]` table."""

    message_chars: int = Field(100_000, ge=1)
    """The longest message, in characters."""
    reply_chars: int = Field(200_000, ge=1)
    """The longest reply, in characters. A model that ignores its cap is cut off here."""
    request_bytes: int = Field(16 * 2**20, ge=1024)
    """The largest request body."""
    request_seconds: float = Field(20, gt=0)
    """The time that a request's body has to arrive. Each 10 KB that does arrive adds a second."""
    costly_requests: int = Field(2, ge=0)
    """Forks, imports and searches that one user may run at once on a worker. 0 switches the limit off."""
    turns_per_minute: int = Field(60, ge=0)
    """Turns that one user may start in a minute. 0 switches the limit off."""
    tokens_per_day: int = Field(0, ge=0)
    """Prompt and reply tokens that one user may use in a day, summaries included. 0 switches the quota off."""
    running_turns: int = Field(2000, ge=1)
    """Turns that one worker runs at once. Past it, a new turn is answered with `overloaded`."""
    listeners: int = Field(10_000, ge=2)
    """Open streams of sessions' events on one worker. One user may hold half of them."""
    queued_turns: int = Field(10, ge=1)
    """Messages that may wait in one session's queue."""
    tool_result_chars: int = Field(100_000, ge=100)
    """The longest result of a tool call. A longer one is shortened, or refused if a client sends it."""
    file_bytes: int = Field(10 * 2**20, ge=1)
    """The largest upload."""
    user_file_bytes: int = Field(200 * 2**20, ge=0)
    """What all of one user's files may take together. 0 switches uploads off."""
    image_pixels: int = Field(52_000_000, ge=1)
    """The most pixels that an uploaded image may have."""
    document_chars: int = Field(2_000_000, ge=1)
    """The most text that an uploaded document may have, in characters."""
    recall_cache_bytes: int = Field(256 * 2**20, ge=2**16)
    """The memory that a worker gives to recall's indexes. A search covers the newest turns that fit a quarter of it."""


class GuestSettings(Section):
    """The `[guests]` table."""

    enabled: bool = False
    """Whether `POST /guests` gives out tokens."""
    profiles: Strings | None = None
    """The only profiles that guests may use. Unset: those that your own settings or Python hooks name, or else
    `default`."""
    per_address_per_hour: int = Field(10, ge=0)
    """New guests from one IPv4 address or IPv6 /64 in an hour. 0 switches the limit off."""
    token_hours: float = Field(720, gt=0, le=87600)
    """How long a guest's token lasts unless it is renewed."""


class Price(Section):
    """A model's `price`: what a million tokens cost, in whichever currency you use for all the models."""

    prompt: float = Field(0, ge=0)
    """Prompt tokens, and those of an embedding model."""
    cached: float | None = Field(None, ge=0)
    """Prompt tokens that the server had cached. Unset: the same as `prompt`."""
    cache_write: float | None = Field(None, ge=0)
    """Prompt tokens that the server added to its cache. Unset: the same as `prompt`."""
    reply: float = Field(0, ge=0)
    """Reply tokens, reasoning included."""

    def cost(self, usage: Usage) -> float:
        """What these tokens cost."""
        rates = (self.prompt if rate is None else rate for rate in (self.prompt, self.cached, self.cache_write))
        for_prompt = sum(tokens * rate for tokens, rate in zip(usage.prompt_shares, rates, strict=True))
        return (for_prompt + usage.reply_tokens * self.reply) / 1e6


class ModelSettings(Section):
    """A `[models.NAME]` table."""

    base_url: HttpUrl | None = None
    """The model's server, usually ending in `/v1`. Unset: the embedded model."""
    name: str | None = None
    """The model's name on the server; unset, a server with just one model is asked for it. For the embedded back end,
    a hub repository or a folder."""
    api_key: Annotated[SecretStr, AfterValidator(_header_value)] | None = None
    """Sent as a bearer token, or as `x-api-key` to the Messages API."""
    headers: Headers = {}
    """Sent with each request, such as `{ api-key = "…" }`. They replace any of the same name."""
    api: Literal["chat", "responses", "anthropic"] = "chat"
    """Whether messages go to OpenAI's `/chat/completions` or `/responses`, or to Anthropic's `/messages`."""
    cache: Literal["none", "key", "breakpoints", "cache_control"] | None = None
    """How the server is asked to cache prompts: not at all, by `prompt_cache_key`, by that and OpenAI's breakpoints, or
    by Anthropic's marks. Unset: as the model's maker wants it."""
    tools: bool | None = None
    """The model can call tools. Unset: true for a server, unless there is a `template`."""
    images: bool | None = None
    """The model can read images. Unset: true for a server, unless there is a `template`."""
    image_tokens: int | None = Field(None, ge=1)
    """What one image takes of the window. Unset: a token for each square of 28 pixels, and at least 256."""
    context_tokens: int | None = Field(None, ge=16)
    """The model's window, prompt and reply together. Unset: what the server says, else what the table of hosted
    models does, else 4096. For the embedded model it is 1280."""
    image_bytes: int = Field(16 * 2**20, ge=2**16)
    """What the images in one request may take together, in base64."""
    tokenizer: str | None = Field(None, pattern=r"^(estimate|tiktoken:.+|hf:.+)$")
    """`tiktoken:ENCODING`, `hf:REPO_OR_FOLDER` or `estimate`. Unset: that of an `hf:` template or the embedded model;
    otherwise `tiktoken:o200k_base` if it loads in time, or else `estimate`."""
    template: str | None = None
    """A template's name, or `hf:REPO_OR_FOLDER`. Set, prompts go to `/completions` as text."""
    fold_system: bool = False
    """Put the system text in the first user message, for a chat server whose model has no system role. A known
    template without one is folded anyway."""
    stop: Strings | None = None
    """Strings that end a reply. They replace chat mode's defaults and add to a template's."""
    echo: bool = False
    """The server repeats the prompt before the reply."""
    starts_thinking: bool = False
    """Output starts inside the reasoning, so only its closing tag is seen. If none comes, it is all reply."""
    reasoning_tokens: int | None = Field(None, ge=0)
    """Tokens for reasoning, on top of each reply and summary. Prompts leave room for them. Unset: none until the model
    is seen to reason, and then half of `context_tokens`, from 1024 to 8192, with no room left for them."""
    reply_cap: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    """The name of the parameter that limits the reply's tokens. If the server refuses it, the other is tried."""
    omit: Strings = []
    """Request parameters never to send, such as `temperature`."""
    extra_body: Table = {}
    """Merged into each request."""
    timeout_seconds: float = Field(300, gt=0, le=86400)
    """For each step of a turn, retries and continuations included."""
    retries: int = Field(2, ge=0, le=10)
    """Further attempts after a temporary failure, as long as no text has come. With a `fallback`, the default is 0."""
    fallback: Strings = []
    """Keys of the models that answer, in this order, if this one fails before its first output."""
    skip_seconds: float = Field(30, ge=0)
    """After three failures in a row, a worker passes this model over for so long, if another can answer."""
    price: Annotated[Price | None, BeforeValidator(parse_json_text)] = None
    """What a million tokens cost, such as `{ prompt = 0.15, cached = 0.075, reply = 0.6 }`. Unset: from the
    table of hosted models, in US dollars."""
    parallel: bool | None = None
    """The server answers several requests at once, so summaries need not wait for users. Unset: true for `https`."""
    query_prefix: str = ""
    """For an embedding model that was trained with one, what goes before a query, such as `"query: "`."""
    passage_prefix: str = ""
    """The same, for a passage."""
    proxy: HttpUrl | None = None
    """An `http://` proxy through which the server is reached. It may hold `user:password@`, as may `base_url`.
    Unset: the variables `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY` decide."""

    @property
    def takes_messages(self) -> bool:
        """Whether prompts go to a server as messages. Only those can carry tools and images."""
        return bool(self.base_url) and not self.template

    @property
    def takes_tools(self) -> bool:
        """`tools`, or its default."""
        return self.takes_messages if self.tools is None else self.tools

    @property
    def takes_images(self) -> bool:
        """`images`, or its default."""
        return self.takes_messages if self.images is None else self.images

    @model_validator(mode="after")
    def _check_connection(self) -> Self:
        if self.api_key and not self.base_url:
            raise ValueError("has an api_key but no base_url; say which server the key is for")
        if not self.takes_messages and (self.tools or self.images or self.api != "chat"):
            raise ValueError(
                "needs a base_url and no template for tools, images, the Responses API or the Messages API"
            )
        if self.proxy and not self.proxy.startswith("http:"):
            raise ValueError("has a proxy that is not http://; an https base_url is tunnelled through such a one")
        return self


class ProfileSettings(Section):
    """A `[profiles.NAME]` table."""

    description: str = ""
    """Shown to users who pick a profile."""
    offered: bool = True
    """False withdraws the profile from end users; `developer` tokens keep it."""
    formerly: Strings = []
    """Profiles that were removed, whose sessions and requests this one takes over."""
    requires: Annotated[dict[str, ClaimValue | list[ClaimValue]], BeforeValidator(parse_json_text)] = {}
    """Claims that a token must have, such as `{ role = "employee" }`. Of a list, one value is enough."""
    model: str = "default"
    """A key of `[models]`."""
    system: str = "You are a helpful assistant. Today is {{ date }}."
    """The system text, as a Jinja template over `date`, `claims` and `vars`."""
    claims: Strings = []
    """Claims of the verified JWT that `system` may use, as `{{ claims.plan }}`."""
    vars: Table = {}
    """Values that `system` may use, as `{{ vars.scope }}`."""
    greeting: LocalisedText | None = None
    """What the frontend shows first: a text, or a table by language. The model is told that it said this."""
    task: str | None = None
    """An instruction put before a session's first message, which is then fenced off as its input."""
    reply_schema: Table | None = None
    """A JSON Schema that replies must meet. A reply that fails is asked for once more."""
    tools: Strings = []
    """The tools that the model may call: keys of `[tools]` and `[mcp]`, the names of Python tools, and the built-in
    `remember`, `forget`, `search_history`, `search_knowledge` and `hand_over`."""
    handover: bool | None = None
    """Frontends should offer the user a person. Unset: true if `tools` has `hand_over`."""
    budget_per_day: Budget | None = None
    """What all its users may spend together, in the currency of the models' prices."""
    knowledge: Annotated[list[CollectionName], BeforeValidator(parse_json_text)] = []
    """The collections whose documents are searched for each message. Any of its users can read them."""
    max_steps: int = Field(8, ge=2, le=100)
    """The most times that the model is asked in one turn. The last time, it may call no tool."""
    allow: Annotated[list[Allowed], BeforeValidator(parse_json_text)] = []
    """What a request may supply without the `developer` scope: `sampling`, `instructions`, `history`, `tools`,
    `context`, or `unstored` for a response that is not stored."""
    show_reasoning: bool = False
    """Show the model's reasoning to plain users, unless there is an `after_reply` hook. Developers and the
    archive always see it."""
    before_turn: HttpUrl | None = None
    """A hook that checks each message before it is stored, and can supply documents for its prompt."""
    after_reply: HttpUrl | None = None
    """A hook that checks each reply before the user sees it. Replies then come whole, and not word by word."""
    hook_timeout_seconds: float = Field(5, gt=0, le=300)
    """How long each hook may take."""
    if_hook_fails: Literal["refuse", "allow"] = "refuse"
    """With `allow`, the text passes unchecked if a hook fails or takes too long."""
    title_model: str | None = None
    """The key of a model that writes a title after a session's first turn. Unset: the title is the message's start."""
    temperature: float = Field(0.3, ge=0, le=2)
    """The sampling temperature. The Messages API has none."""
    reply_tokens: int | None = Field(None, ge=1)
    """The longest reply. Unset: an eighth of the window, from 1024 to 16,384 and within the model's own limit, or a
    quarter of a window smaller than 2048."""
    continuations: int = Field(0, ge=0, le=10)
    """Follow-up requests when a reply is cut off by length."""
    max_turns: int = Field(0, ge=0)
    """The most turns in the window. 0 lets the budget decide."""
    summary: bool = True
    """Fold the turns that leave the window into a rolling summary."""
    summary_model: str | None = None
    """The key of the model that writes summaries. Unset: the profile's own."""
    summary_tokens: int | None = Field(None, ge=16)
    """The longest summary. It never takes more than a fifth of the budget. Unset: from 400 to 2000, by the budget."""
    summary_after_turns: int = Field(8, ge=0)
    """With summaries on, the window is trimmed once it exceeds both this and `summary_after_tokens`."""
    summary_after_tokens: int | None = Field(None, ge=0)
    """See `summary_after_turns`. Unset: the budget less a quarter or less 16,000, and at most 100,000."""
    digest_tokens: int | None = Field(None, ge=0)
    """The most that the user's own words from outside the window may take, and never more than half of the budget. 0
    switches the digest off. Unset: half of the budget past 4000, and at most 16,000."""
    recall: bool = True
    """Quote passages from outside the window that match the new message."""
    recall_tokens: int | None = Field(None, ge=0)
    """The most that recalled passages may take. Unset: from 2000 to 4000 by the budget, and up to 6000 for a direct
    question."""
    recall_scope: Literal["session", "user"] = "session"
    """With `user`, the digest, recall and `search_history` also cover the user's other sessions."""
    embedding_model: str | None = None
    """The key of a model with which recall and `knowledge` match meanings too. Unset: only words are matched."""
    embedding_wait_seconds: float = Field(1, gt=0, le=60)
    """How long a turn waits for its message's vector before it goes on with words alone."""
    saved_memories: bool | None = None
    """Put the user's saved memories into every prompt. Unset: true if `tools` has `remember` or `recall_scope` is
    `user`."""
    memory_tokens: int | None = Field(None, ge=0)
    """The most that saved memories may take, and never more than a fifth of the budget. The newest are kept. Unset:
    from 600 to 3200, by the budget."""
    refusal_patterns: Annotated[list[re.Pattern[str]], BeforeValidator(parse_json_text)] = []
    """Regular expressions. A clause of a reply that matches one is left out of later prompts, but not the record."""

    @property
    def offers_handover(self) -> bool:
        """`handover`, or its default."""
        return HAND_OVER in self.tools if self.handover is None else self.handover

    @property
    def uses_saved_memories(self) -> bool:
        """`saved_memories`, or its default."""
        is_implied = REMEMBER in self.tools or self.recall_scope == "user"
        return is_implied if self.saved_memories is None else self.saved_memories


class TemplateSettings(Section):
    """A `[templates.NAME]` table."""

    start: str = ""
    """Opens the prompt."""
    system: Slot | None = None
    """The system block. Unset: the system text is folded into the first user message."""
    heading: str = ""
    """Goes between the system block and the messages."""
    user: Slot
    """A user message, with `{content}` for its text."""
    assistant: Slot
    """A reply, with `{content}` for its text."""
    separator: str = ""
    """Goes between two messages."""
    generation: str = ""
    """Ends the prompt, just before the reply."""
    stop: Strings = Field(min_length=1)
    """Strings that end a reply."""
    markers: Strings = []
    """Further strings to escape in users' text. Stop strings and the tags above are always escaped."""


class Settings(Section):
    """All the settings."""

    host: str = "127.0.0.1"
    """The address that `serve` listens on."""
    port: int = Field(8000, ge=1, le=65535)
    """The port that `serve` listens on."""
    workers: int = Field(1, ge=1)
    """Worker processes. More than one needs `redis_url`."""
    grace_seconds: float = Field(30, ge=0)
    """How long running replies may go on after SIGTERM."""
    keepalive_seconds: int = Field(75, ge=1)
    """How long an idle connection is kept open. Keep it above the idle timeout of any load balancer in front."""
    worker_timeout_seconds: int = Field(30, ge=2)
    """A worker that is stuck for this long is replaced. It does not limit replies."""
    data_dir: Annotated[Path, AfterValidator(Path.expanduser)] = Field(
        default_factory=lambda: platformdirs.user_data_path("chatsvc")
    )
    """Holds the SQLite file, the generated secret and converted models. Unset: the platform's user data folder."""
    database_url: SecretStr | None = None
    """`postgresql://…` or `sqlite:///…`. Unset: SQLite in `data_dir`."""
    database_pool_size: int = Field(10, ge=1)
    """SQL connections per worker. A streaming reply holds none."""
    redis_url: SecretStr | None = None
    """`redis://…`, `rediss://…` or `unix://…`. Unset: an in-process store."""
    redis_cluster: bool = False
    """`redis_url` names a node of a Redis Cluster."""
    secret: SecretStr | None = Field(None, min_length=1)
    """Signs and verifies HS256 tokens; use 32 characters or more. Unset: generated in `data_dir`."""
    previous_secrets: Annotated[list[Annotated[SecretStr, Field(min_length=1)]], BeforeValidator(parse_json_text)] = []
    """Former secrets that still verify."""
    signing_secret: Annotated[SecretStr, AfterValidator(_signing_secret)] | None = None
    """Signs the requests to `[tools]`, hooks and webhooks, as Standard Webhooks specifies. Unset: none is signed."""
    previous_signing_secrets: Annotated[
        list[Annotated[SecretStr, AfterValidator(_signing_secret)]], BeforeValidator(parse_json_text)
    ] = []
    """Former ones that sign too, so that receivers can change over at their own time."""
    jwks_url: HttpUrl | None = None
    """Where an identity provider publishes its keys. Needs `issuer` and `audience`."""
    issuer: str | None = None
    """The `iss` that the provider's tokens must have."""
    audience: str | None = None
    """The value that the provider's tokens must have in `audience_claim`."""
    audience_claim: str = Field("aud", min_length=1)
    """Where the provider's tokens say whom they are for, such as `client_id` or `azp`."""
    scope_claim: str | None = Field(None, min_length=1)
    """Where the provider's tokens have their scopes: a claim, a path such as `realm_access.roles`, or several of
    those with spaces between. Unset: they have none."""
    scope_prefix: str = ""
    """Only the provider's scopes that start with this count, and it is removed from them."""
    timezone: ZoneInfo = ZoneInfo("UTC")
    """Decides the date in session IDs, prompts, quotas, budgets, office hours and filters."""
    language: Language = "en"
    """The language of notices and greetings, where the user's own is not known or has no text."""
    notices: Annotated[
        dict[NoticeCode, Annotated[ByLanguage, BeforeValidator(parse_table_text)]], BeforeValidator(parse_json_text)
    ] = {}
    """Your own wording of the service's notices, by language, such as `handed_over = { de = "Einen Moment." }`."""
    cors_origins: Strings = []
    """Origins whose pages may call the API and show the widget, such as `https://a.example`. `*` lets any call it."""
    trusted_proxies: int = Field(0, ge=0)
    """How many proxies are in front of the service. A guest's address is read that far back in `X-Forwarded-For`."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The lowest level that is logged."""
    sessions: SessionSettings = SessionSettings()
    limits: LimitSettings = LimitSettings()
    guests: GuestSettings = GuestSettings()
    branding: BrandingSettings = BrandingSettings()
    handover: HandoverSettings = HandoverSettings()
    budgets: BudgetSettings = BudgetSettings()
    models: dict[Name, ModelSettings]
    profiles: dict[Name, ProfileSettings]
    tools: dict[Annotated[str, Field(pattern=f"^{TOOL_NAME}$")], ToolSettings] = {}
    mcp: dict[Name, McpSettings] = {}
    webhooks: Annotated[list[WebhookSettings], BeforeValidator(parse_json_text)] = []
    templates: dict[Name, TemplateSettings]
    servers: ServerSettings
    _own_profiles: Sequence[str] = PrivateAttr(())

    def model_post_init(self, context: Any) -> None:
        """`load_settings` says which profiles the operator has named, since the merged settings do not show that."""
        self._own_profiles = context["own_profiles"] if context else ()

    @property
    def own_profiles(self) -> Sequence[str]:
        """The profiles that the operator's own file, variables or flags name."""
        return self._own_profiles

    @property
    def signing_secrets(self) -> list[SecretStr]:
        """All that sign."""
        return [*filter(None, [self.signing_secret]), *self.previous_signing_secrets]

    def profile_name(self, name: str) -> str:
        """The name of the profile that has taken over from this one, or else this name."""
        if name in self.profiles:
            return name
        return next((key for key, it in self.profiles.items() if name in it.formerly), name)

    def profile_names(self, name: str) -> list[str]:
        """This name, with those that its profile had formerly."""
        return [name, *(self.profiles[name].formerly if name in self.profiles else ())]

    def private_data_dir(self) -> Path:
        """Return `data_dir`, creating it if needed so that only its owner can read it."""
        try:
            self.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise SetupError(f"Cannot use {self.data_dir} as data_dir: {error.strerror}.") from None
        return self.data_dir

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        if self.jwks_url and not (self.issuer and self.audience):
            raise ValueError("jwks_url needs issuer and audience")
        for name, profile in self.profiles.items():
            for key in (profile.model, profile.summary_model, profile.embedding_model, profile.title_model):
                if key and key not in self.models:
                    raise ValueError(f"profiles.{name} names the model '{key}'; there are: {', '.join(self.models)}")
            self._check_tools(name, profile)
        names = [*self.profiles, *(name for it in self.profiles.values() for name in dict.fromkeys(it.formerly))]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"formerly names '{twice[0]}', which is still a profile, or which two profiles take over")
        if unknown := [name for name in self.guests.profiles or () if name not in self.profiles]:
            raise ValueError(f"guests.profiles names '{unknown[0]}'; there are: {', '.join(self.profiles)}")
        if both := self.tools.keys() & self.mcp.keys():
            raise ValueError(f"'{min(both)}' is a key of both tools and mcp")
        if taken := {REMEMBER, HAND_OVER} & (self.tools.keys() | self.mcp.keys()):
            raise ValueError(f"'{min(taken)}' is the name of a built-in tool; give yours another")
        if len({receiver.key for receiver in self.webhooks}) < len(self.webhooks):
            raise ValueError("webhooks: two have the same url, apart from its query; list their events in one")
        for name, model in self.models.items():
            if unknown := [key for key in model.fallback if key not in self.models or key == name]:
                raise ValueError(f"models.{name}.fallback names '{unknown[0]}', which is not another key of models")
            if model.template and not model.template.startswith("hf:") and model.template not in self.templates:
                known = ", ".join([*self.templates, "hf:REPO_OR_FOLDER"])
                raise ValueError(f"models.{name} names the template '{model.template}'; there are: {known}")
        return self

    def _check_tools(self, name: str, profile: ProfileSettings) -> None:
        if profile.tools and not self.models[profile.model].takes_tools:
            raise ValueError(
                f"profiles.{name} has tools, which models.{profile.model} cannot call. That needs a model with a "
                "base_url, no template, and not `tools = false`"
            )
