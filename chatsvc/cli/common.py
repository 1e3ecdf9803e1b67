"""What several commands need."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from chatsvc import logs
from chatsvc.auth.tokens import LONGEST_USER, is_user
from chatsvc.errors import SetupError
from chatsvc.settings import Settings, load_settings

F = TypeVar("F", bound=Callable[..., Any])

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def config_file() -> Path | None:
    file: Path | None = click.get_current_context().find_root().params["config"]
    return file


def settings_in_force(overrides: dict[str, Any] | None = None) -> Settings:
    """Also sets logging up. A command's output is its own, so only warnings and audit lines are logged."""
    settings = load_settings(config_file(), overrides)
    logs.configure("warning")
    return settings


def model_options(command: F) -> F:
    url = click.option("--model-url", metavar="URL", help="An OpenAI-compatible server, for the default model.")
    name = click.option("--model", metavar="NAME", help="The default model's name.")
    return url(name(command))


def model_overrides(model_url: str | None, model: str | None) -> dict[str, Any]:
    return {"models": {"default": given(base_url=model_url, name=model)}}


def given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def require_profile(settings: Settings, name: str) -> None:
    if name not in settings.profiles:
        raise SetupError(f"There is no profile called '{name}'; there are: {', '.join(settings.profiles)}.")


def user_name(text: str) -> str:
    if not is_user(text):
        raise ValueError(f"it should be 1 to {LONGEST_USER} characters of text")
    return text


def printable(text: str) -> str:
    """Conversations can hold escape sequences, which a terminal would obey."""
    return _CONTROL.sub("\ufffd", text.replace("\r\n", "\n"))
