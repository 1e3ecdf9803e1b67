"""Runs every check, each whether or not the ones before it passed."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

from chatsvc.chat.profiles import Profile, Profiles
from chatsvc.doctor import live, wiring
from chatsvc.doctor.finding import Finding
from chatsvc.errors import ChatError
from chatsvc.models.catalog import load_models
from chatsvc.settings import Settings
from chatsvc.storage.database import Database
from chatsvc.storage.migration import require_migrated
from chatsvc.storage.redis_link import RedisLink

# The window comes last: Ollama tells it only for a model that is loaded.
_MODEL_CHECKS = {
    "markers": wiring.markers,
    "stop strings": wiring.stop_strings,
    "token count": live.token_count,
    "reference": live.reference,
    "stopping": live.stopping,
    "window": wiring.window,
}


def examine(settings: Settings) -> Iterator[tuple[str, Finding]]:
    yield "database", _run(partial(_database, settings))
    yield "redis", _run(partial(_redis, settings))
    models = load_models(settings)
    yield "profiles", _run(lambda: _room(list(Profiles(settings, models))))
    for key, model in models.items():
        with closing(model.backend):
            for name, check in _MODEL_CHECKS.items():
                yield f"models.{key} {name}", _run(partial(check, model))


def _run(check: Callable[[], Finding]) -> Finding:
    try:
        return check()
    except ChatError as error:
        return Finding("FAIL", error.for_operator)


def _database(settings: Settings) -> Finding:
    with closing(Database(settings)) as database:
        require_migrated(database)
        return Finding("ok", f"{database.address} answers and is up to date.")


def _redis(settings: Settings) -> Finding:
    with closing(RedisLink(settings)) as link:
        if link.call(lambda redis: redis.set("chatsvc:doctor", "", ex=1)):
            return Finding("ok", f"{link.address} takes writes.")
        return Finding("FAIL", f"{link.address} takes no writes. Start it, or mend redis_url and redis_cluster.")


def _room(profiles: list[Profile]) -> Finding:
    if cramped := ", ".join(profile.name for profile in profiles if not profile.has_room):
        advice = "Shorten it, lower reply_tokens or raise context_tokens."
        return Finding("FAIL", f"The system text alone fills the budget of: {cramped}. {advice}")
    return Finding("ok", f"All {len(profiles)} leave room for a message.")
