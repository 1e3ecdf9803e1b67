"""Reads stars in Markdown as their writers mean them, in two cases where CommonMark does not."""

import regex
from markdown_it.rules_inline import StateInline, emphasis

_PRODUCT = regex.compile(r"[A-Za-z0-9)\]]\*[A-Za-z0-9(]")
# These may be a power or a product too, but they end emphasis that has begun elsewhere, as in `**Step 1**(optional)`.
_MAYBE_OPERATOR = regex.compile(r"[A-Za-z0-9)]\*\*[0-9(]|[\p{Han}A-Za-z0-9]\*[\p{Han}A-Za-z0-9]")
_CJK = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\u3000-\u303f\uff00-\uffef]")


def read_stars(state: StateInline, silent: bool) -> bool:
    """The rule for emphasis.

    The stars in `2*3*4` are multiplication. And CommonMark wants a space after stars that follow punctuation, which
    text in Chinese or Japanese never has.
    """
    start, first = state.pos, len(state.delimiters)
    if not emphasis.tokenize(state, silent):
        return False
    if state.src[start] == "*":
        before, after = state.src[start - 1] if start else " ", state.src[state.pos : state.pos + 1] or " "
        is_product = bool(start and _PRODUCT.match(state.src, start - 1))
        may_be_operator = bool(start and _MAYBE_OPERATOR.match(state.src, start - 1))
        is_in_cjk = bool(_CJK.search(before + after))
        for star in state.delimiters[first:]:
            star.open = not (is_product or may_be_operator) and (star.open or (is_in_cjk and not after.isspace()))
            star.close = not is_product and (star.close or (is_in_cjk and not before.isspace()))
    return True
