"""Validates values against a JSON Schema: replies, and the arguments of tool calls."""

import json
import re
import time
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jsonschema
import pydantic_core
import referencing
import referencing.exceptions
import referencing.jsonschema
import regex

MAX_SCHEMA_CHARS = 20_000
# Checking a schema blocks the worker for about a third of a millisecond for each schema within it.
MAX_SUBSCHEMAS = 300
# A few nested references can make validation take exponential time, during which the worker serves nobody else.
MAX_SECONDS = 0.125
# Given an empty registry, jsonschema fetches no `$ref` from the network.
_NO_DOCUMENTS = referencing.Registry[Any]()
# In JSON Schema these match only ASCII. Matching all of Unicode would also make a counted repeat of one too large.
_ASCII_CLASSES = {r"\w": "[[:word:]]", r"\W": "[[:^word:]]", r"\d": "[[:digit:]]", r"\D": "[[:^digit:]]"}
_LOOK_AROUND = re.compile(r"(?<!\\)\(\?<?[=!]")
MAX_LOOK_AROUND_CHARS = 500
_PATTERNS = jsonschema.FormatChecker(())
_PATTERNS.checks("regex", raises=regex.error)(lambda it: not isinstance(it, str) or bool(regex.compile(it)))


class Mismatch(NamedTuple):
    """Why a value does not meet a schema."""

    rule: str  # quotes nothing from the value, so it may be logged
    detail: str


class _TooSlow(Exception):
    pass


class JsonSchema:
    """A checked schema. Raises ValueError, with words that follow the schema's name, if it cannot be used.

    One that comes `from_request` has its validation cut off if it is slow. One that `is_advisory` belongs to a server
    that checks its own input, so a value passes if it cannot be checked here.
    """

    def __init__(self, schema: Mapping[str, Any], *, from_request: bool = False, is_advisory: bool = False) -> None:
        self.source = schema
        self._is_advisory = is_advisory
        self._from_request = from_request
        self._kind = jsonschema.validators.validator_for(
            {"$schema": str(schema.get("$schema", ""))}, default=jsonschema.Draft202012Validator
        )
        try:
            # The format checker would compile each pattern with `re`, which knows less than JavaScript's engine.
            options: Any = {"format_checker": None if from_request or is_advisory else _PATTERNS}
            self._kind.check_schema(dict(schema), **options)
        except jsonschema.SchemaError as error:
            raise ValueError(f"is not a JSON Schema: {error.message[:200]}") from None
        # At `$schema`, jsonschema would switch back to its own validator.
        self._schema = _restricted(schema) if from_request else {k: it for k, it in schema.items() if k != "$schema"}

    @staticmethod
    def of_request(schema: Mapping[str, Any]) -> "JsonSchema":
        """A schema that a client sent. Clients send the same ones again and again, so they are cached."""
        if len(text := json.dumps(schema, ensure_ascii=False)) > MAX_SCHEMA_CHARS:
            raise ValueError(f"has {len(text)} characters as JSON; the limit is {MAX_SCHEMA_CHARS}")
        if (count := count_subschemas(schema)) > MAX_SUBSCHEMAS:
            raise ValueError(f"has {count} objects and booleans in it; the limit is {MAX_SUBSCHEMAS}")
        return _of_request(text)

    def check(self, value: Any) -> Mismatch | None:
        """The main way in which `value` misses the schema, or None if it meets it."""
        try:
            try:
                error = self._main_error(value)
            except _TooSlow:  # the time may have gone on something else, such as collecting garbage
                error = self._main_error(value)
        except Exception:  # it was too slow, or it is faulty in a way that its meta-schema does not catch
            if self._is_advisory:
                return None
            return Mismatch(
                "the schema is too complex or faulty to check it", "it could not be checked against the schema"
            )
        if not error:
            return None
        rule = f"it breaks the rule at {'.'.join(map(str, error.absolute_schema_path))}"
        return Mismatch(rule, f"at {error.json_path}, {error.message[:200]}")

    def _main_error(self, value: Any) -> Any:
        kind = _guarded(self._kind, time.monotonic() + MAX_SECONDS) if self._from_request else _own(self._kind)
        return jsonschema.exceptions.best_match(kind(self._schema, registry=_NO_DOCUMENTS).iter_errors(value))


def count_subschemas(schema: object) -> int:
    """At least as many as `schema` has. Any object or boolean in it could be one."""
    if isinstance(schema, Mapping):
        return 1 + sum(map(count_subschemas, schema.values()))
    return sum(map(count_subschemas, schema)) if isinstance(schema, list) else isinstance(schema, bool)


@lru_cache(maxsize=256)
def _of_request(text: str) -> JsonSchema:
    return JsonSchema(json.loads(text), from_request=True)


def _restricted(schema: Mapping[str, Any]) -> Any:
    """A copy of a client's schema that `_guarded` can guard. Raises ValueError if there is none."""
    root = referencing.jsonschema.DRAFT202012.create_resource(schema)

    def restrict(node: object) -> Any:
        if isinstance(node, list):
            return list(map(restrict, node))
        if not isinstance(node, dict):
            return node
        if node.get("patternProperties"):
            raise ValueError("uses patternProperties, which a request's schema may not")
        if isinstance(node.get("pattern"), str):
            _matcher(node["pattern"])
        if isinstance(reference := node.get("$ref"), str):
            try:
                target = _NO_DOCUMENTS.resolver_with_root(root).lookup(reference).contents
            except (referencing.exceptions.Unresolvable, ValueError, TypeError, AttributeError):
                raise ValueError(f"refers to {reference[:80]!r}, which is not within it") from None
            if not isinstance(target, dict | bool):
                raise ValueError(f"refers to {reference[:80]!r}, which is not a schema")
        # At `$schema`, jsonschema would switch back to its own, unguarded validator.
        return {name: restrict(it) for name, it in node.items() if not (name == "$schema" and isinstance(it, str))}

    return restrict(schema)


@lru_cache
def _own(kind: Any) -> Any:
    """The validator for the operator's own schemas, whose patterns may use such classes as `\\p{L}`."""
    return jsonschema.validators.extend(kind, {"pattern": partial(_check_pattern, lambda it: regex.compile(it).search)})  # type: ignore[no-untyped-call]


def _guarded(kind: Any, deadline: float) -> Any:
    def with_deadline(keyword: Callable[..., Any]) -> Callable[..., Any]:
        def check(*arguments: Any) -> Any:
            if time.monotonic() > deadline:
                raise _TooSlow
            return keyword(*arguments)

        return check

    keywords = kind.VALIDATORS | {"pattern": partial(_check_pattern, _matcher)}
    return jsonschema.validators.extend(kind, {name: with_deadline(it) for name, it in keywords.items()})  # type: ignore[no-untyped-call]


def _check_pattern(
    matcher: Callable[[str], Callable[[str], object]], _validator: Any, pattern: str, value: object, _schema: Any
) -> Iterator[jsonschema.ValidationError]:
    if isinstance(value, str) and not matcher(pattern)(value):
        yield jsonschema.ValidationError(f"{value[:80]!r} does not match {pattern!r}")


@lru_cache(maxsize=256)
def _matcher(pattern: str) -> Callable[[str], object]:
    """Pydantic's regular expressions never backtrack, as Python's can for hours.

    They have no look-around, which Zod's pattern for an e-mail address needs. Such a pattern runs under a time limit.
    """
    without_look_around = _LOOK_AROUND.sub("(?:", pattern)
    in_ascii = re.sub(r"\\.", lambda escape: _ASCII_CLASSES.get(escape[0], escape[0]), without_look_around)
    try:
        linear = pydantic_core.SchemaValidator(pydantic_core.core_schema.str_schema(pattern=in_ascii))
        if without_look_around == pattern:
            return linear.isinstance_python
        if len(pattern) > MAX_LOOK_AROUND_CHARS:
            raise regex.error(f"with look-around, it may have {MAX_LOOK_AROUND_CHARS} characters")
        return partial(regex.compile(pattern, regex.ASCII).search, timeout=MAX_SECONDS / 2)
    except (pydantic_core.SchemaError, regex.error, RecursionError) as error:
        cause = str(error).rpartition("error: ")[2].strip().splitlines()[-1][-120:].rstrip(".")
        raise ValueError(f"has the pattern {pattern[:80]!r}, which cannot be used: {cause}") from None
