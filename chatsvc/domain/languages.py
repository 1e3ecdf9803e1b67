"""Language tags, and texts that the operator gives in several languages."""

from collections.abc import Collection, Iterable

LANGUAGE_TAG = r"[A-Za-z]{2,3}([-_][A-Za-z0-9]{1,8}){0,4}"
Localised = str | dict[str, str]  # one text for everyone, or one for each language tag


def primary(tag: str) -> str:
    """The language without its script or region: `zh` for `zh-CN`."""
    return _normalised(tag).partition("-")[0]


def best_match(wanted: Iterable[str], offered: Collection[str]) -> str | None:
    """The offered tag for the first wanted one whose language is offered, with the same region if possible."""
    for tag in wanted:
        if alike := [it for it in offered if primary(it) == primary(tag)]:
            return next((it for it in alike if _normalised(it) == _normalised(tag)), alike[0])
    return None


def in_language(text: Localised, wanted: Iterable[str] = ()) -> str:
    """The text in the first wanted language that it has, or else in its own first."""
    return text if isinstance(text, str) else text[best_match(wanted, text) or next(iter(text))]


def all_wordings(text: Localised) -> list[str]:
    """The text in each of its languages."""
    return [text] if isinstance(text, str) else list(text.values())


def _normalised(tag: str) -> str:
    return tag.lower().replace("_", "-")
