"""The task file format: JSON Lines, one task a line. docs/tasks.md describes the fields."""

import ast
import io
import json
import os
from collections.abc import Iterable, Sequence
from typing import Any

import xxhash

from swe17_jax.errors import InputError, require
from swe17_jax.jsonl import parse_jsonl, read_jsonl
from swe17_jax.records import Case, Task
from swe17_jax.sandbox import check_files

MAX_DEPTH = 50
_CASE_FIELDS = ("function", "args", "args_literal", "expect", "expect_literal")


def load_tasks(path: str | os.PathLike[str]) -> list[Task]:
    return _parse_rows(read_jsonl(path), os.fspath(path))


def parse_tasks(data: bytes, source: str) -> list[Task]:
    """The inverse of `dump_tasks`. Messages call the data `source`."""
    return _parse_rows(parse_jsonl(io.BytesIO(data), source), source)


def dump_tasks(tasks: Iterable[Task]) -> bytes:
    """A task file whose bytes depend only on the tasks, so that its hash identifies them."""
    rows = (
        {
            "id": task.id,
            "family": task.family,
            "prompt": task.prompt,
            "files": dict(sorted(task.files.items())),
            "solution": dict(sorted(task.solution.items())),
            "cases": [_dump_case(case) for case in task.cases],
        }
        for task in tasks
    )
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def hold_out(tasks: Sequence[Task], fraction: float = 0.2) -> tuple[list[Task], list[Task]]:
    """Training and held-out tasks. A family stays together, and keeps its side as the file grows."""
    require(0 < fraction < 1, f"the held-out fraction is {fraction}, not between 0 and 1")
    hashes = [xxhash.xxh3_64_intdigest((task.family or task.id).encode()) for task in tasks]
    require(
        len(set(hashes)) >= 2,
        "holding tasks out takes at least two tasks of different families; add some, or give --eval_tasks",
    )
    # Chance may leave a side of a small file empty; then the nearest family crosses over.
    cut = min(max(int(fraction * 2**64), min(hashes) + 1), max(hashes))
    pairs = list(zip(tasks, hashes, strict=True))
    return [task for task, h in pairs if h >= cut], [task for task, h in pairs if h < cut]


def parse_task(row: dict[str, Any]) -> Task:
    """Checks one row. A null field counts as absent, as in rows exported from a table."""
    task_id = _name(row.get("id"), "id")
    try:
        require(task_id.strip(), "'id' is blank")
        prompt = _text(row.get("prompt"), "prompt")
        require(prompt.strip(), "'prompt' is blank")
        for verifier in ("tests", "command"):
            require(not row.get(verifier), f"the {verifier!r} verifier is not supported; use 'cases'")
        require(row.get("files") is not None, "'files' is missing; give {} for an empty workspace")
        files, solution = _files(row, "files"), _files(row, "solution")
        check_files(files)
        check_files(files | solution)
        family = "" if row.get("family") is None else _name(row["family"], "family")
        return Task(task_id, prompt, files, solution, _cases(row.get("cases")), family)
    except InputError as error:
        raise InputError(f"task {task_id[:80]!r}: {error}") from None


def _parse_rows(rows: Iterable[tuple[int, dict[str, Any]]], source: str) -> list[Task]:
    tasks: list[Task] = []
    lines: dict[str, int] = {}
    for number, row in rows:
        try:
            task = parse_task(row)
            first = lines.setdefault(task.id, number)
            require(first == number, f"duplicate id {task.id[:80]!r}, first used on line {first}")
        except InputError as error:
            raise InputError(f"{source}, line {number}: {error}") from None
        tasks.append(task)
    return tasks


def _text(value: Any, field: str) -> str:
    require(value is not None, f"{field!r} is missing")
    require(isinstance(value, str), f"{field!r} must be text, not {type(value).__name__}")
    _check_plain(value, field)
    return value


def _name(value: Any, field: str) -> str:
    return str(value) if type(value) is int else _text(value, field)


def _files(row: dict[str, Any], field: str) -> dict[str, str]:
    files = {} if row.get(field) is None else row[field]
    require(isinstance(files, dict), f"{field!r} must map paths to text, not be {type(files).__name__}")
    return dict(sorted((_text(p, field), _text(text, f"{field}/{p[:80]}")) for p, text in files.items()))


def _cases(rows: Any) -> tuple[Case, ...]:
    require(rows is not None, "it has no verifier: 'cases' is missing")
    require(isinstance(rows, list), f"'cases' must be a list, not {type(rows).__name__}")
    require(rows, "'cases' is empty, so any answer would pass")
    cases = []
    for number, row in enumerate(rows, 1):
        try:
            cases.append(_case(row))
        except InputError as error:
            raise InputError(f"case {number}: {error}") from None
    return tuple(cases)


def _case(row: Any) -> Case:
    require(isinstance(row, dict), f"it must be an object, not {type(row).__name__}")
    for field in row:  # ignoring a field such as "kwargs" would grade another call than the one meant
        require(field in _CASE_FIELDS, f"unknown field {field[:80]!r}; there are: {', '.join(_CASE_FIELDS)}")
    function = _text(row.get("function"), "function")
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
        text = _text(row[other], other)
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


def _dump_case(case: Case) -> dict[str, Any]:
    args = list(case.args)
    return {
        "function": case.function,
        **({"args": args} if _is_json(args) else {"args_literal": _literal(args)}),
        **(
            {"expect": case.expect}
            if _is_json(case.expect) and not case.literal
            else {"expect_literal": _literal(case.expect)}
        ),
    }


def _is_json(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_json(item) for key, item in value.items())
    if isinstance(value, list):
        return all(map(_is_json, value))
    return value is None or isinstance(value, str | int | float)


def _literal(value: Any) -> str:
    """Like ascii(), but sets are sorted and infinities can be read back. A dict's order is part of it."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(_literal, value))) + "}" if value else "set()"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    if isinstance(value, tuple):
        return "(" + ", ".join(map(_literal, value)) + (",)" if len(value) == 1 else ")")
    if isinstance(value, complex):
        value += 0  # a literal cannot keep the sign of a zero part
    return repr(value).replace("inf", "1e999") if isinstance(value, float | complex) else ascii(value)
