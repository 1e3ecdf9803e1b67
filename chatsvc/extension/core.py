"""The class `ChatSvc`. Its docstrings become docs/reference/python.md.

An application imports this module before its server forks or patches it. So the service, with its database drivers
and threads, is imported and built only on first use.
"""

import atexit
import inspect
import os
import re
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from datetime import timedelta
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, overload
from wsgiref.types import StartResponse, WSGIEnvironment

from flask import Flask

from chatsvc.domain.hooks import Document, HookCall, HookName, PythonHook, Verdict
from chatsvc.domain.languages import Localised
from chatsvc.domain.parts import Approver
from chatsvc.domain.requests import IfBusy
from chatsvc.domain.tools import TOOL_NAME
from chatsvc.extension.mounting import User, mount
from chatsvc.settings import Settings, load_settings
from chatsvc.settings.sources import merged
from chatsvc.tools.python import PythonTool

if TYPE_CHECKING:
    from chatsvc.app import Service
    from chatsvc.extension.running import ReplyStream, Running
    from chatsvc.web.native.schemas import Session, Turn

F = TypeVar("F", bound=Callable[..., object])
H = TypeVar("H", bound=Callable[[HookCall], Verdict | None])
L = TypeVar("L", bound=Callable[[], User | str | None])


class ChatSvc:
    """chatsvc inside your own program.

    `config` is a TOML file of settings, and `settings` has more in the same shape, which win over the file and the
    environment. With `app`, it calls `init_app` at once. Methods raise `ChatError` where a route would answer one.
    """

    def __init__(
        self, app: Flask | None = None, *, config: str | Path | None = None, settings: Mapping[str, Any] | None = None
    ) -> None:
        self.config = Path(config) if config else None
        self.overrides = dict(settings or {})
        self.blueprint = mount(self.wsgi_app, lambda: self._load_user())
        self._tools: list[PythonTool] = []
        self._hooks: list[PythonHook] = []
        self._load_user: Callable[[], User | str | None] = lambda: None
        self._host: Flask | None = None
        # Both are by process ID. A forked process starts anew, and leaves its parent's connections alone.
        self._running: dict[int, Running] = {}
        self._starting: dict[int, threading.Lock] = {}
        if app:
            self.init_app(app)

    def init_app(self, app: Flask, url_prefix: str = "/chat") -> None:
        """Serve all the routes and pages under `url_prefix`, as the blueprint `chatsvc`.

        It checks the settings, and starts nothing. Tools and hooks then run in this application's context.
        """
        self.load_settings()
        self._host = app
        app.extensions["chatsvc"] = self
        app.register_blueprint(self.blueprint, url_prefix=url_prefix)

    @overload
    def tool(self, function: F, /) -> F: ...

    @overload
    def tool(
        self,
        /,
        *,
        name: str | None = None,
        approval: Approver | None = None,
        idempotent: bool = False,
        timeout_seconds: float = 30,
        title: Localised | None = None,
        private: bool = False,
        forward_claims: Sequence[str] = (),
    ) -> Callable[[F], F]: ...

    def tool(
        self,
        function: F | None = None,
        /,
        *,
        name: str | None = None,
        approval: Approver | None = None,
        idempotent: bool = False,
        timeout_seconds: float = 30,
        title: Localised | None = None,
        private: bool = False,
        forward_claims: Sequence[str] = (),
    ) -> F | Callable[[F], F]:
        """A decorator that makes a function a tool. A profile gets it by having its name in `tools`.

        The model is told the docstring, and a schema made from the parameters' types. The function returns any value
        that can be JSON, or a list of `Document`. The options are those of `[tools.NAME]`.
        """

        def register(function: F) -> F:
            if not re.fullmatch(TOOL_NAME, its_name := name or function.__name__):
                raise ValueError(f"A tool's name should be 1 to 64 ASCII letters, digits, _ or -, unlike {its_name!r}.")
            if approval not in ("user", "agent", None):
                raise ValueError(f"approval should be 'user', 'agent' or None, and not {approval!r}.")
            if isinstance(forward_claims, str):
                raise ValueError(f"forward_claims should be a list of names, such as [{forward_claims!r}].")
            options = approval, idempotent, timeout_seconds, title, private, forward_claims
            self._tools.append(PythonTool(its_name, self._in_host(function), *options))
            return function

        return register(function) if function else register

    @overload
    def before_turn(self, function: H, /) -> H: ...

    @overload
    def before_turn(self, /, *, profiles: Sequence[str]) -> Callable[[H], H]: ...

    def before_turn(self, function: H | None = None, /, *, profiles: Sequence[str] = ()) -> H | Callable[[H], H]:
        """A decorator for a hook that checks each message, under these profiles or else under all.

        The function takes a `HookCall`, and returns `Allow`, `Replace` or `Block`. None allows too.
        """
        register = partial(self._add_hook, "before_turn", profiles)
        return register(function) if function else register

    @overload
    def after_reply(self, function: H, /) -> H: ...

    @overload
    def after_reply(self, /, *, profiles: Sequence[str]) -> Callable[[H], H]: ...

    def after_reply(self, function: H | None = None, /, *, profiles: Sequence[str] = ()) -> H | Callable[[H], H]:
        """Like `before_turn`, for a hook that checks each reply before the user sees any of it."""
        register = partial(self._add_hook, "after_reply", profiles)
        return register(function) if function else register

    def user_loader(self, function: L) -> L:
        """A decorator for the function that says who is signed in to your application, so that they need no token.

        It runs in your application's request, and returns the user's name, a `User`, or None if there is nobody.
        """
        self._load_user = function
        return function

    def create_session(
        self,
        user: str,
        profile: str = "default",
        *,
        title: str | None = None,
        metadata: dict[str, Any] | None = None,
        backend_metadata: dict[str, Any] | None = None,
    ) -> "Session":
        """Create a session for a user."""
        fields = {"profile": profile, "title": title, "metadata": metadata, "backend_metadata": backend_metadata}
        return self._started().create_session(user, fields)

    def send(
        self,
        user: str,
        message: str,
        *,
        session_id: str | None = None,
        profile: str = "default",
        context: Sequence[Document] = (),
        if_busy: IfBusy = "reject",
        idempotency_key: str | None = None,
    ) -> "Turn":
        """Take a turn as this user, and return it once it has ended or is waiting. Raises ChatError if it fails.

        With no `session_id`, the turn begins a new session under `profile`.
        """
        fields = {"message": message, "context": list(map(asdict, context)), "if_busy": if_busy}
        return self._started().send(user, session_id, profile, idempotency_key, fields)

    def stream(
        self,
        user: str,
        message: str,
        *,
        session_id: str | None = None,
        profile: str = "default",
        context: Sequence[Document] = (),
        if_busy: IfBusy = "reject",
        idempotency_key: str | None = None,
    ) -> "ReplyStream":
        """Like `send`, but it returns as soon as the message is stored."""
        fields = {"message": message, "context": list(map(asdict, context)), "if_busy": if_busy}
        return self._started().stream(user, session_id, profile, idempotency_key, fields)

    def decide(
        self, user: str, turn: "Turn", *, approved: bool, reason: str | None = None, staff_member: str | None = None
    ) -> "Turn":
        """Approve or deny the calls of a user's turn that await that user, or with `staff_member`, that await staff.

        It returns the turn as `send` does.
        """
        approver = "agent" if staff_member else "user"
        calls = [it for it in turn.parts if it.type == "tool_call" and it.state == "awaiting_approval"]
        approvals = [{"id": it.id, "approved": approved, "reason": reason} for it in calls if it.approver == approver]
        return self._started().decide(user, turn, approvals, staff_member)

    def turns(self, user: str, session_id: str) -> "list[Turn]":
        """The turns of one of a user's sessions that are not superseded, oldest first."""
        return self._started().turns(user, session_id)

    def token(self, user: str, scopes: Collection[str] = (), hours: float = 24) -> str:
        """A token with which this user can call the routes."""
        return self._started().service.tokens.issue(user, scopes, timedelta(hours=hours))

    def sync_knowledge(self, name: str, folder: str | Path, *, url_prefix: str | None = None) -> dict[str, str]:
        """Do what `chatsvc knowledge sync` does, and return the cause for each file that could not be read."""
        return self._started().service.knowledge.sync_in_process(name, Path(folder), url_prefix)

    def wsgi_app(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        """All the routes and pages as a WSGI application, for a host that is not Flask. It calls no `user_loader`."""
        return self._started().application(environ, start_response)

    def start(self, *, migrate: bool = True) -> "Service":
        """Migrate the database and start this process's background work. Otherwise its first use does so."""
        return self._started(migrate=migrate).service

    def close(self) -> None:
        """Give the running turns `grace_seconds` to finish, and release everything. It is called when Python exits."""
        if running := self._running.pop(os.getpid(), None):
            atexit.unregister(self.close)
            running.service.worker.drain(running.service.settings.grace_seconds)
            running.service.close()

    def configure(self, settings: Mapping[str, Any]) -> None:
        """Add settings over those given so far. If it has started, it is closed first."""
        self.close()
        self.overrides = merged(self.overrides, settings)

    def load_settings(self) -> Settings:
        """Read the settings from all their sources."""
        return load_settings(self.config, self.overrides)

    @property
    def python_tools(self) -> Sequence[PythonTool]:
        """The functions that have been made tools."""
        return self._tools

    @property
    def python_hooks(self) -> Sequence[PythonHook]:
        """The functions that have been made hooks."""
        return self._hooks

    def new_service(self, *, own_jobs_only: bool = False) -> "Service":
        """A separate `chatsvc.app.Service` with these settings, tools and hooks. Close it yourself."""
        from chatsvc.app import Service

        return Service(self.load_settings(), own_jobs_only=own_jobs_only, tools=self._tools, hooks=self._hooks)

    def _started(self, *, migrate: bool = True) -> "Running":
        if running := self._running.get(process := os.getpid()):
            return running
        with self._starting.setdefault(process, threading.Lock()):
            if process not in self._running:
                from chatsvc.extension.running import Running

                service = self.new_service()
                try:
                    if migrate:
                        service.migrate()
                    self._running[process] = Running(service)
                except BaseException:
                    service.close()
                    raise
                atexit.register(self.close)
            return self._running[process]

    def _add_hook(self, name: HookName, profiles: Sequence[str], function: H) -> H:
        self._hooks.append(PythonHook(name, self._in_host(function), profiles))
        return function

    def _in_host(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A tool or a hook that runs in the host's application context, as its database sessions need."""
        if os.getpid() in self._running:
            raise RuntimeError("Register tools and hooks before the first request or turn.")
        if inspect.iscoroutinefunction(function):
            raise TypeError(f"{function.__name__} should be an ordinary function, and not async.")

        @wraps(function)
        def run(*arguments: object, **named: object) -> Any:
            with self._host.app_context() if self._host else nullcontext():
                return function(*arguments, **named)

        return run
