"""Lists the settings, commands and Python names that the installed chatsvc offers. As a script, it prints them.

It imports only what every release promises, so that it also runs in the environment of an old one.
"""

import inspect
import json
from collections.abc import Mapping

from chatsvc.app import Service
from chatsvc.cli import cli, main
from chatsvc.prompts import extraction
from chatsvc.settings import load_settings
from chatsvc.web.application import create_app


def setting_names(values, prefix=""):
    for name, value in values.items():
        if isinstance(value, Mapping) and value and name not in ("vars", "reply_schema"):
            yield from setting_names(value, f"{prefix}{name}.")
        else:
            yield prefix + name


def command_lines(command, path):
    yield path
    arguments = [it for it in command.params if it.param_type_name == "argument"]
    yield from (f"{path} argument {index}: {it.name}" for index, it in enumerate(arguments, 1))
    for option in (it for it in command.params if it not in arguments):
        for flag in option.opts:
            yield f"{path} {flag}" + ("" if option.is_flag else " VALUE")
            yield from (f"{path} {flag} {choice}" for choice in getattr(option.type, "choices", ()))
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from command_lines(subcommand, f"{path} {name}")


def python_names():
    own = [it for it in vars(extraction).values() if getattr(it, "__module__", "") == extraction.__name__]
    for item in (Service, load_settings, create_app, main, *(it for it in own if not it.__name__.startswith("_"))):
        yield item.__name__
        yield from (
            f"{item.__name__} parameter {n}: {it}" for n, it in enumerate(inspect.signature(item).parameters, 1)
        )
        if inspect.isclass(item):
            yield from (f"{item.__name__}.{name}" for name in vars(item) if not name.startswith("_"))


def describe():
    return {
        "settings": sorted(setting_names(load_settings(environ={}).model_dump())),
        "commands": sorted(command_lines(cli, "chatsvc")),
        "python": sorted(python_names()),
    }


if __name__ == "__main__":
    print(json.dumps(describe()))
