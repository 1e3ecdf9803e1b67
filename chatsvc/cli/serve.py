"""`chatsvc serve`."""

import ipaddress
import json
import os
import resource
import socket
import sys
from collections.abc import Iterator
from contextlib import closing, suppress

import click

from chatsvc import tracing
from chatsvc.app import Service
from chatsvc.auth.tokens import MIN_SECRET_BYTES
from chatsvc.cli.common import (
    app_option,
    load_app,
    model_options,
    model_overrides,
    printable,
    show_indexing,
    without_none,
)
from chatsvc.domain.callers import Scope
from chatsvc.domain.errors import SetupError
from chatsvc.models.catalog import Model
from chatsvc.models.pricing import describe_price
from chatsvc.models.remote import probes
from chatsvc.server.options import Launch, gunicorn_options
from chatsvc.settings import Settings
from chatsvc.settings.sources import chosen_file

BACKLOG = 4096
OPEN_FILES = 65536


@click.command()
@click.option("--host", help="The address to listen on.  [default: 127.0.0.1]")
@click.option("--port", type=int, help="The port to listen on.  [default: 8000]")
@click.option("--workers", type=int, help="Worker processes; more than one needs Redis.  [default: 1]")
@click.option("--site", metavar="ORIGIN", help="Let this website show the widget, and let its visitors in as guests.")
@app_option
@model_options
def serve(
    host: str | None,
    port: int | None,
    workers: int | None,
    site: str | None,
    app: str | None,
    model_url: str | None,
    model: str | None,
) -> None:
    """Migrate the database and serve."""
    overrides = without_none(host=host, port=port, workers=workers) | model_overrides(model_url, model)
    if site:
        overrides |= {"cors_origins": [site], "guests": {"enabled": True}}
    chat = load_app(app, overrides)
    settings = chat.load_settings()
    if settings.workers > 1 and not settings.redis_url:
        raise SetupError("More than one worker needs redis_url, as the in-process store is not shared.")
    listener = _listen(settings)
    is_local = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    with closing(chat.new_service(own_jobs_only=True)) as service:
        if not is_local:
            service.tokens.require_strong_secrets()
        service.migrate(show_indexing)
        click.echo("\n".join([*_describe_setup(service), "", *_first_steps(service, is_local), ""]))
        # The workers get these results, so that they all agree and none needs the model server to start.
        found = {key: {"name": it.name, "tokenizer": it.settings.tokenizer} for key, it in service.models.items()}
    file, options = chosen_file(chat.config), gunicorn_options(settings, listener.fileno())
    _exec_server(listener, Launch(app, str(file) if file else None, overrides, options, {"models": found}, is_local))


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=BACKLOG)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise SetupError(f"Cannot listen on {settings.host}:{settings.port}: {cause}.") from None
    # gunicorn sets this too, but too late for the connections that queue during start-up.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _describe_setup(service: Service) -> Iterator[str]:
    for key, model in service.models.items():
        chat_format, budgets = model.chat_format, {it.budget for it in service.profiles if it.model is model}
        tokenizer = chat_format.tokenizer.name
        yield f"model      {key}: {model.name}, {model.address}"
        yield f"template   {chat_format.template.name if chat_format.template else 'none (chat mode)'}"
        yield f"tokenizer  {tokenizer}{' (errs high)' if tokenizer == 'estimate' else ''}"
        yield f"budget     {' or '.join(map(str, sorted(budgets))) or 'all'} of {model.context_tokens} tokens"
        yield from _describe_limits(model)
    yield f"database   {service.stores.database.address}"
    yield f"redis      {service.stores.redis.address}{'' if service.stores.redis.ping() else ' (not answering)'}"
    if too_full := [profile.name for profile in service.profiles if not profile.has_room]:
        yield f"warning    the system text alone fills the budget of: {', '.join(too_full)}"
    if service.settings.guests.enabled:
        yield f"guests     may use: {', '.join(service.profiles.for_guests)}"
    yield from _describe_tools(service)
    yield from (f"webhook    {receiver.address}" for receiver in service.settings.webhooks)
    if service.settings.webhooks and not service.settings.signing_secret:
        yield "warning    webhooks are not signed, since there is no signing_secret"
    if tracing.is_export_wanted() and not tracing.can_export():
        yield "warning    an OTLP endpoint is set, but spans are sent only with the `tracing` extra installed"
    if service.tokens.secret_is_weak:
        yield f"warning    the secret is shorter than {MIN_SECRET_BYTES} characters"


def _describe_limits(model: Model) -> Iterator[str]:
    limits = model.limits
    most = f"; replies of up to {limits.max_reply}, from the server" if limits.max_reply else ""
    yield f"window     {limits.window.tokens} tokens, from {limits.window.source}{most}"
    if model.settings.base_url:
        yield f"price      {describe_price(model.settings, limits.hosted)}"
    if limits.is_provisional:
        yield f"warning    the server of models.{model.key} has not told its window yet, and will be asked again"
    if limits.window.source == "the default" and model.settings.base_url:
        yield f"warning    {limits.advice}"


def _describe_tools(service: Service) -> Iterator[str]:
    for key, server in service.tools.servers.items():
        try:
            tools, problems = server.list_now()
            yield f"mcp        {key}: {', '.join(tool.definition.name for tool in tools)}"
            yield from (f"warning    mcp.{key}: {printable(it)}" for it in problems)
        except SetupError as error:
            yield f"warning    {printable(error.message)}"
    for key, model in service.models.items():
        has_tools = any(profile.settings.tools for profile in service.profiles if profile.model is model)
        if has_tools and probes.calls_tools(model.settings) is False:
            yield f"warning    models.{key} is given tools, but its server says that its template cannot call them"
        if model.settings.images and probes.reads_images(model.settings) is False:
            yield f"warning    models.{key} has images = true, but its server says that it cannot read them"


def _first_steps(service: Service, is_local: bool) -> Iterator[str]:
    host = service.settings.host
    url = f"http://{f'[{host}]' if ':' in host else host}:{service.settings.port}"
    if not is_local:
        yield f"Serving on {url}. `chatsvc token USER` prints a token to sign in with."
        return
    token = service.tokens.issue("me", [Scope.DEVELOPER])
    body = json.dumps({"profile": "default", "message": "Hello!", "stream": True})
    yield f"Open the chat page, signed in:\n  {url}/#token={token}\n"
    if service.settings.cors_origins and service.settings.guests.enabled:
        yield f'Or put the widget on your site:\n  <script src="{url}/static/widget.js" defer></script>\n'
    yield f"Or call the API, which {url}/docs describes:"
    headers = f"-H 'Content-Type: application/json' -H 'Authorization: Bearer {token}'"
    yield f"  curl -N {url}/api/v1/expansions -d '{body}' {headers}"


def _exec_server(listener: socket.socket, launch: Launch) -> None:
    # Each stream takes two descriptors, and the usual limit is 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        most = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))
    listener.set_inheritable(True)
    arguments = ["-P", "-m", "chatsvc.server", json.dumps(launch)]
    os.execv(sys.executable, [sys.executable, *arguments])
