"""Lists the settings, commands and Python names that the installed chatsvc offers. As a script, it prints them.

The Python names are those that the user docs show.
"""

import inspect
import json
from collections.abc import Mapping
from contextlib import suppress

import chatsvc
from chatsvc import testing
from chatsvc.cli import cli
from chatsvc.prompts import extraction
from chatsvc.settings import load_settings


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


def documented_objects():
    yield from (getattr(chatsvc, name) for name in chatsvc.__all__)
    yield from (testing.Call, testing.Failure, testing.ScriptedModel, testing.scripted)
    yield from (extraction.ReplyRules, extraction.extract_reply, extraction.extract_from_transcript)


def parameters(name, function):
    """A parameter that can be passed by position must also keep its place."""
    with suppress(ValueError):  # a plain exception has no signature
        for place, it in enumerate(inspect.signature(function).parameters.values(), 1):
            yield (
                f"{name} parameter {it.name}" if it.kind == it.KEYWORD_ONLY else f"{name} parameter {place}: {it.name}"
            )


def python_names():
    for item in documented_objects():
        yield item.__name__
        yield from parameters(item.__name__, item)
        members = vars(item).items() if inspect.isclass(item) else ()
        for name, member in ((f"{item.__name__}.{it}", member) for it, member in members if not it.startswith("_")):
            yield name
            yield from parameters(name, member) if inspect.isfunction(member) else ()


def describe():
    return {
        "settings": sorted(setting_names(load_settings(environ={}).model_dump())),
        "commands": sorted(command_lines(cli, "chatsvc")),
        "python": sorted(python_names()),
    }


if __name__ == "__main__":
    print(json.dumps(describe()))
