"""Finds the `ChatSvc` that a command's `--app` names."""

import sys
from importlib import import_module
from pathlib import Path

from chatsvc.domain.errors import SetupError
from chatsvc.extension.core import ChatSvc


def import_app(name: str | None) -> ChatSvc:
    """The object at `module:attribute`, which may be in the working directory; or with no name, a plain one."""
    if not name:
        return ChatSvc()
    module_name, _, attribute = name.partition(":")
    if not (module_name and attribute) or module_name.startswith("."):
        raise SetupError("--app should be a module and a name in it, such as shop:chat.")
    sys.path.insert(0, str(Path.cwd()))
    try:
        found = getattr(import_module(module_name), attribute, None)
    except ModuleNotFoundError as error:
        raise SetupError(f"--app: there is no module called '{error.name}'.") from None
    if not isinstance(found, ChatSvc):
        raise SetupError(f"--app: {module_name} has no ChatSvc called '{attribute}'.")
    return found
