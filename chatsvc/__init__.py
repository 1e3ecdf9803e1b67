"""The conversation layer between a web frontend and any language model.

These names are its Python API. Each is imported when it is first used, because a server must be able to import this
package before gevent has patched the process.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from chatsvc.domain.errors import ChatError
    from chatsvc.domain.hooks import Allow, Block, Document, HookCall, Replace
    from chatsvc.domain.tools import ToolContext, ToolError
    from chatsvc.extension.core import ChatSvc
    from chatsvc.extension.mounting import User
    from chatsvc.extension.running import ReplyStream
    from chatsvc.web.native.schemas import Session, Turn

__all__ = [
    "Allow",
    "Block",
    "ChatError",
    "ChatSvc",
    "Document",
    "HookCall",
    "Replace",
    "ReplyStream",
    "Session",
    "ToolContext",
    "ToolError",
    "Turn",
    "User",
]
_MODULES = (
    "domain.errors",
    "domain.hooks",
    "domain.tools",
    "extension.mounting",
    "extension.core",
    "web.native.schemas",
    "extension.running",
)


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'chatsvc' has no attribute '{name}'")
    modules = (import_module(f"chatsvc.{module}") for module in _MODULES)
    return next(it for module in modules if (it := vars(module).get(name)) and it.__module__ == module.__name__)
