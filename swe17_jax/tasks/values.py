"""Reads and writes the values in a task file: text, and cases with their arguments and expected results."""

import ast
import contextlib
import json
from typing import Any

from swe17_jax.errors import InputError, require
from swe17_jax.jsonl import naming
from swe17_jax.records import Case

MAX_DEPTH = 50
_CASE_FIELDS = ("function", "args", "args_literal", "expect", "expect_literal")


def text_of(value: Any, field: str) -> str:
    """Returns the value if it is text that can be stored, or raises an error that names the field."""
    require(value is not None, f"{field!r} is missing")
    require(isinstance(value, str), f"{field!r} must be text, not {type(value).__name__}")
    _check_plain(value, field)
    return value


def decode_cell(value: Any) -> Any:
    """Decodes text that is JSON, which is how tables often store a list. Anything else is returned as is."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def parse_cases(rows: list[Any]) -> tuple[Case, ...]:
    """Checks the rows of a task's `cases` field, and makes them cases."""
    cases = []
    for number, row in enumerate(rows, 1):
        with naming(f"case {number}"):
            cases.append(_case(row))
    return tuple(cases)


def _case(row: Any) -> Case:
    require(isinstance(row, dict), f"it must be an object, not {type(row).__name__}")
    for field in row:  # ignoring a field such as "kwargs" would grade another call than the one meant
        require(field in _CASE_FIELDS, f"unknown field {field[:80]!r}; there are: {', '.join(_CASE_FIELDS)}")
    function = text_of(row.get("function"), "function")
    module, _, name = function.partition(":")
    require(
        all(part.isidentifier() for part in f"{module}.{name}".split(".")) and not module.endswith(".py"),
        f"'function' is {function[:80]!r}, not 'module:name' such as 'calc:add'",
    )
    args, expect = _value(row, "args"), _value(row, "expect")
    require(isinstance(args, list | tuple), f"'args' must be a list of arguments, not {type(args).__name__}")
    return Case(function, tuple(args), expect, literal=row.get("expect_literal") is not None)


def _value(row: dict[str, Any], field: str) -> Any:
    """The value given as JSON in `field`, or as a Python literal in `field`_literal."""
    other = f"{field}_literal"
    if row.get(other) is None:
        require(field in row, f"{field!r} or {other!r} is missing")
        value = row[field]
    else:
        require(row.get(field) is None, f"give {field!r} or {other!r}, not both")
        text = text_of(row[other], other)
        try:
            value = ast.literal_eval(text.strip())
        except (ValueError, TypeError, SyntaxError, OverflowError, MemoryError, RecursionError):
            raise InputError(f"{other!r} is not a Python literal: {text[:80]!r}") from None
    _check_plain(value, field)
    return value


def _check_plain(value: Any, field: str, depth: int = 0) -> None:
    """Refuses what could not be stored and read back."""
    if depth > MAX_DEPTH:
        raise InputError(f"{field!r} is nested more than {MAX_DEPTH} deep")
    if isinstance(value, dict | list | tuple | set):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _check_plain(item, field, depth + 1)
    elif isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            raise InputError(f"{field!r} holds a lone surrogate") from None
    elif isinstance(value, int):
        require(value.bit_length() <= 14_000, f"{field!r} holds an integer of over 14,000 bits")
    elif not (value is None or isinstance(value, float | complex | bytes)):
        raise InputError(f"{field!r} holds {type(value).__name__}, which is not a plain value")


def dump_case(case: Case) -> dict[str, Any]:
    """A case as a row of a task file. A value that JSON cannot hold is written as a Python literal."""
    args = list(case.args)
    given = {"args": args} if _is_json(args) else {"args_literal": literal(args)}
    if _is_json(case.expect) and not case.literal:
        return {"function": case.function, **given, "expect": case.expect}
    return {"function": case.function, **given, "expect_literal": literal(case.expect)}


def _is_json(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_json(item) for key, item in value.items())
    if isinstance(value, list):
        return all(map(_is_json, value))
    return value is None or isinstance(value, str | int | float)


def literal(value: Any) -> str:
    """A Python literal for a value. Unlike `ascii`, it sorts sets and writes infinities that parse."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{literal(key)}: {literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(literal, value))) + "}" if value else "set()"
    if isinstance(value, list):
        return "[" + ", ".join(map(literal, value)) + "]"
    if isinstance(value, tuple):
        return "(" + ", ".join(map(literal, value)) + (",)" if len(value) == 1 else ")")
    if isinstance(value, complex):
        value += 0  # a literal cannot keep the sign of a zero part
    return repr(value).replace("inf", "1e999") if isinstance(value, float | complex) else ascii(value)
