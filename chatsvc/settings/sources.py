"""Merges the shipped defaults, the user's file, the environment and flags, in that order."""

import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from chatsvc.domain.errors import SetupError
from chatsvc.resources import packaged_folder
from chatsvc.settings.schema import Settings

PREFIX = "CHATSVC_"
_SHIPPED = ("default.toml", "profiles.toml", "templates.toml", "servers.toml")
# Kubernetes sets these for any Service called chatsvc; they are not meant for us.
_SERVICE_LINK = re.compile(r"CHATSVC_(\w+_)?(SERVICE_(HOST|PORT\w*)=|PORT_\d+_\w+=|PORT=tcp://)")


def load_settings(
    file: Path | None = None, overrides: Mapping[str, Any] | None = None, environ: Mapping[str, str] = os.environ
) -> Settings:
    """Read the settings from all sources. Raises SetupError, naming the key, for anything unknown or invalid."""
    return _validated([_own_file(file, environ), *_variables(environ), overrides or {}])


def load_candidate_settings(candidate: Path, file: Path | None, overrides: Mapping[str, Any]) -> Settings:
    """The settings with `candidate` in place of the user's file, which still gives the top-level keys that it lacks.

    Unlike that file it wins over the environment, or a variable could undo the very change that is to be tried.
    """
    new = _read(candidate)
    kept = {key: value for key, value in _own_file(file, os.environ).items() if key not in new}
    return _validated([kept, *_variables(os.environ), overrides, new])


def chosen_file(file: Path | None, environ: Mapping[str, str] = os.environ) -> Path | None:
    """The user's file: this one, or else the one that the environment names."""
    chosen = file or environ.get(f"{PREFIX}CONFIG")
    return Path(chosen) if chosen else None


def _own_file(file: Path | None, environ: Mapping[str, str]) -> dict[str, Any]:
    return _read(chosen) if (chosen := chosen_file(file, environ)) else {}


def _validated(own: Sequence[Mapping[str, Any]]) -> Settings:
    shipped = [_read(packaged_folder("config") / name) for name in _SHIPPED]
    named = [name for layer in own if isinstance(layer.get("profiles"), Mapping) for name in layer["profiles"]]
    try:
        return Settings.model_validate(reduce(merged, [*shipped, *own]), context={"own_profiles": named})
    except ValidationError as error:
        problems = "; ".join(_describe(problem["loc"], problem["type"], problem["msg"]) for problem in error.errors())
        raise SetupError(f"Invalid settings: {problems}") from None


def merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Merge two sets of settings. Tables merge key by key, and any other value in `over` replaces that in `base`."""
    result = dict(base)
    for key, value in over.items():
        both_tables = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        result[key] = merged(base[key], value) if both_tables else value
    return result


def _read(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise SetupError(f"Cannot read the settings file {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SetupError(f"The settings file {file} is not UTF-8; save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"The settings file {file} is not valid TOML: {error}") from None


def _variables(environ: Mapping[str, str]) -> list[dict[str, Any]]:
    layers = []
    for name, value in sorted(environ.items()):
        # An empty variable counts as unset, since Compose passes on the ones that have no value.
        if (
            name.startswith(PREFIX)
            and name != f"{PREFIX}CONFIG"
            and value
            and not _SERVICE_LINK.match(f"{name}={value}")
        ):
            layer: Any = value
            for key in reversed(name.removeprefix(PREFIX).lower().split("__")):
                layer = {key: layer}
            layers.append(layer)
    return layers


def _describe(place: tuple[int | str, ...], kind: str, message: str) -> str:
    key = ".".join(map(str, place))
    if kind == "extra_forbidden":
        return f"unknown key '{key}'"
    message = message.removeprefix("Value error, ")
    return f"{key}: {message}" if key else message
