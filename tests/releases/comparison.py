"""Compares an answer of today's code with a release's. Today's may have more fields, and no other difference."""


def differences(released, current, place=""):
    if isinstance(released, dict) and isinstance(current, dict):
        pairs = [(f"{place}.{name}", value, current.get(name, "(missing)")) for name, value in released.items()]
    elif isinstance(released, list) and isinstance(current, list) and len(released) == len(current):
        pairs = [(f"{place}[{index}]", *pair) for index, pair in enumerate(zip(released, current, strict=True))]
    else:
        return [] if released == current else [f"{place} was {released!r}, and is {current!r}"]
    return [found for where, old, new in pairs for found in differences(old, new, where)]
