"""Runs the checks of `chatsvc doctor`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import partial

from chatsvc.auth.provider import ProviderKeys
from chatsvc.concurrency import Cancellation, DeadlineExceeded
from chatsvc.doctor import conversation, tools, wiring
from chatsvc.doctor.result import CheckResult
from chatsvc.domain.errors import ChatError
from chatsvc.models.catalog import Model, load_embedding_models, load_models
from chatsvc.models.embedding import EmbeddingModel
from chatsvc.profiles import Profile, Profiles
from chatsvc.settings import Settings
from chatsvc.storage.archive.statistics import sessions_by_profile
from chatsvc.storage.readiness import ReadinessCheck
from chatsvc.storage.redis.client import RedisClient
from chatsvc.storage.sql.database import Database
from chatsvc.storage.sql.migration import require_migrated
from chatsvc.tools.catalog import ToolCatalog
from chatsvc.tools.mcp_server import McpServer

# The window is checked last, because Ollama tells it only for a model that has been loaded.
_MODEL_CHECKS = {
    "markers": wiring.markers,
    "stop strings": wiring.stop_strings,
    "token count": conversation.token_count,
    "reference": conversation.reference,
    "stopping": conversation.stopping,
    "images": tools.images,
    "window": wiring.window,
    "price": wiring.price,
}


def run_checks(settings: Settings) -> Iterator[tuple[str, CheckResult]]:
    """Yield the subject and result of each check. A failure does not stop the later ones."""
    yield "database", _run(partial(_database, settings))
    yield "sessions", _run(partial(_sessions, settings))
    yield "redis", _run(partial(_redis, settings))
    if settings.guests.enabled and settings.guests.per_address_per_hour and not settings.trusted_proxies:
        limit = settings.guests.per_address_per_hour
        advice = f"Behind a proxy, set trusted_proxies, or all visitors together get {limit} new guests an hour."
        yield "guests", CheckResult("skip", advice)
    if settings.jwks_url:
        yield "identity provider", _run(partial(_provider, settings.jwks_url))
    if settings.tools:
        yield "tools", _run(partial(_tools, settings))
    for key, server_settings in settings.mcp.items():
        with closing(McpServer(key, server_settings)) as server:
            yield f"mcp.{key}", _run(partial(tools.mcp_server, server))
    models = load_models(settings)
    yield "profiles", _run(lambda: _profiles(list(Profiles(settings, models))))
    for key, model in models.items():
        with closing(model.backend):
            yield f"models.{key} profiles", _run(partial(_each_profile, settings, models, model))
            yield f"models.{key} tool call", _run(partial(_tool_call, settings, model))
            for name, check in _MODEL_CHECKS.items():
                yield f"models.{key} {name}", _run(partial(check, model))
    for key, embedding_model in load_embedding_models(settings).items():
        with closing(embedding_model.encoder):
            yield f"models.{key} embeddings", _run(partial(_embeddings, embedding_model))


def _run(check: Callable[[], CheckResult]) -> CheckResult:
    try:
        return check()
    except ChatError as error:
        return CheckResult("FAIL", error.for_operator)


def _database(settings: Settings) -> CheckResult:
    with closing(Database(settings)) as database:
        require_migrated(database)
        ReadinessCheck(database).run()
        return CheckResult("ok", f"{database.address} takes writes and is up to date.")


def _sessions(settings: Settings) -> CheckResult:
    with closing(Database(settings)) as database:
        try:
            require_migrated(database)
        except ChatError:
            return CheckResult("skip", "The database cannot be read.")
        counts = sessions_by_profile(database)
    if lost := [f"{name} ({n})" for name, n in counts.items() if settings.profile_name(name) not in settings.profiles]:
        advice = "Add each name to another profile's `formerly`."
        return CheckResult(
            "FAIL", f"These profiles have sessions, and are not in the settings: {', '.join(lost)}. {advice}"
        )
    return CheckResult("ok", "Each has a profile that is in the settings.")


def _redis(settings: Settings) -> CheckResult:
    with closing(RedisClient(settings)) as client:
        if client.call(lambda redis: redis.set("chatsvc:doctor", "", ex=1)):
            return CheckResult("ok", f"{client.address} takes writes.")
        return CheckResult("FAIL", f"{client.address} takes no writes. Start it, or fix redis_url and redis_cluster.")


def _provider(url: str) -> CheckResult:
    if count := ProviderKeys(url).count_keys():
        return CheckResult("ok", f"It publishes {count} keys for signing.")
    return CheckResult("FAIL", "No signing key could be fetched. Check jwks_url.")


def _tools(settings: Settings) -> CheckResult:
    names = ToolCatalog(settings).toolset(list(settings.tools))
    return CheckResult("ok", f"The schemas of {', '.join(names)} are valid. None of them was called.")


def _tool_call(settings: Settings, model: Model) -> CheckResult:
    users = (profile for profile in settings.profiles.values() if profile.model == model.key)
    if model.settings.tools or any(it.tools or ("tools" in it.allow and model.settings.takes_tools) for it in users):
        return tools.round_trip(model)
    return CheckResult("skip", "No profile gives it tools. Set its tools = true to have this checked anyway.")


def _embeddings(model: EmbeddingModel) -> CheckResult:
    passages = ["The parcel was delivered on Monday.", "My cat sleeps all day."]
    try:
        cancellation = Cancellation(model.settings.timeout_seconds)
        query = model.embed_query("When did the package arrive?", cancellation).vectors[0]
        related, unrelated = model.embed_passages(passages, cancellation).vectors @ query
    except DeadlineExceeded:
        return CheckResult("FAIL", "It did not answer within its timeout_seconds.")
    if related <= unrelated:
        return CheckResult("FAIL", "It takes an unrelated sentence for the closer one. Is it an embedding model?")
    return CheckResult("ok", f"Its vectors have {len(query)} dimensions, and tell related sentences from others.")


def _each_profile(settings: Settings, models: Mapping[str, Model], model: Model) -> CheckResult:
    return conversation.profiles([it for it in Profiles(settings, models) if it.model is model and it.has_room])


def _profiles(profiles: list[Profile]) -> CheckResult:
    if too_full := ", ".join(profile.name for profile in profiles if not profile.has_room):
        advice = "Shorten it, lower reply_tokens or raise context_tokens."
        return CheckResult("FAIL", f"The system text alone fills the budget of: {too_full}. {advice}")
    return CheckResult("ok", f"All {len(profiles)} leave room for a message.")
