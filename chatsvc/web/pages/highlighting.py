"""Marks the keywords, strings, numbers and comments in a block of code."""

import re
from collections.abc import Callable
from functools import cache
from html import escape
from itertools import groupby

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Token

# One step of a lexer can be neither paused nor stopped. So the code is limited, and so is the choice of lexers.
MAX_CHARS, MAX_STRETCH_CHARS = 20_000, 500
_STRETCHES = (re.compile(r".+"), re.compile(r"\W+"))  # a line, and what stands between two words
LANGUAGES = {
    **dict.fromkeys(("bash", "sh", "shell", "zsh"), "bash"),
    **dict.fromkeys(("javascript", "js", "jsx"), "javascript"),
    **dict.fromkeys(("typescript", "ts", "tsx"), "typescript"),
    **dict.fromkeys(("python", "py"), "python"),
    **dict.fromkeys(("yaml", "yml"), "yaml"),
    **dict.fromkeys(("cpp", "c++", "c"), "cpp"),
    **dict.fromkeys(("csharp", "c#", "cs"), "csharp"),
    **{name: name for name in "css diff go html java json kotlin php ruby rust sql swift toml xml".split()},  # noqa: SIM905
}
_CLASSES = {
    Token.Comment: "comment",
    Token.Keyword: "keyword",
    Token.Operator.Word: "keyword",
    Token.Name.Tag: "keyword",
    Token.Generic.Deleted: "keyword",
    Token.String: "string",
    Token.Generic.Inserted: "string",
    Token.Number: "number",
    Token.Name.Function: "name",
    Token.Name.Class: "name",
    Token.Name.Builtin: "name",
}


def load_lexer(language: str) -> Lexer | None:
    """The lexer for a language that is highlighted. The first call for each is slow."""
    return _lexer(name) if (name := LANGUAGES.get(language.lower())) else None


@cache
def _lexer(name: str) -> Lexer:
    return get_lexer_by_name(name, startinline=True)


def highlight(code: str, language: str, has_time_left: Callable[[], bool]) -> str:
    """The code as HTML with classes such as `code-string`, or "" if it is to stay plain."""
    lexer = load_lexer(language)
    if not lexer or len(code) > MAX_CHARS:
        return ""
    if any(len(stretch) > MAX_STRETCH_CHARS for pattern in _STRETCHES for stretch in pattern.findall(code)):
        return ""
    pieces = []
    for _, kind, text in lexer.get_tokens_unprocessed(code):
        if not has_time_left():
            return ""
        pieces.append((next((_CLASSES[it] for it in reversed(kind.split()) if it in _CLASSES), None), text))
    runs = ((kind, escape("".join(text for _, text in run))) for kind, run in groupby(pieces, lambda it: it[0]))
    return "".join(f'<span class="code-{kind}">{text}</span>' if kind else text for kind, text in runs)
