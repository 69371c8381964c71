"""Guesses a function's preconditions: the properties that hold for all of its known cases.

A slot is a place in the arguments, such as the items of the first one. New values for a slot must be like its
known values.
"""

import ast
import collections
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from swe17_jax.tasks.values import literal

Args = tuple[Any, ...]
Slot = tuple[object, ...]

# An argument and an answer may grow to these, whatever the known ones are. A naive solution that counts its
# way to the answer still copes.
_SMALL_ARGUMENT, _SMALL_ANSWER = 50, 10**6
_SORTED = re.compile(r"sorted|order|creasing|scending", re.IGNORECASE)
_DISTINCT = re.compile(r"distinct|unique|permutation|missing", re.IGNORECASE)
_ROWS = list | tuple
SIZED = list | tuple | str


def _is_positive(number: float) -> bool:
    return number > 0


def is_binary(number: int) -> bool:
    """Whether its decimal digits are all 0 or 1."""
    return set(str(number)) <= set("01")


def is_sorted(items: Any) -> bool:
    """Whether the items are in ascending order."""
    return list(items) == sorted(items)


def is_descending(items: Any) -> bool:
    """Whether the items are in descending order."""
    return is_sorted(items[::-1])


def is_rectangular(rows: Any) -> bool:
    """Whether it is a matrix whose rows all have one length."""
    return all(isinstance(row, _ROWS) for row in rows) and len(set(map(len, rows))) == 1


def is_square(rows: Any) -> bool:
    """Whether it is a matrix with as many rows as columns."""
    return is_rectangular(rows) and len(rows) == len(rows[0])


def _is_distinct(items: Any) -> bool:
    return len(set(map(literal, items))) == len(items)


def _matches(pattern: str) -> Callable[[str], object]:
    return re.compile(pattern, re.DOTALL).fullmatch


_OF_NUMBERS = (_is_positive, lambda n: n >= 0, lambda n: n < 0, lambda n: n <= 0)
_OF_ROWS = (len, is_rectangular, is_square)
_OF_TEXT = (
    *(len, lambda s: len(s) == 1, lambda s: s == s.lower(), lambda s: s == s.upper()),
    *(lambda s: s == s.strip(), lambda s: "  " not in s, lambda s: not s.startswith("0")),
    *map(
        _matches, (r"[01]*", r"\d*", r"[A-Za-z]*", r"[A-Za-z ]*", r"\w*", r"[\w ]*", r"[^\W_].*[^\W_]|[^\W_]")
    ),
)
_PROPERTIES: dict[type, Sequence[Callable[[Any], object]]] = {
    int: (*_OF_NUMBERS, is_binary),
    float: _OF_NUMBERS,
    list: _OF_ROWS,
    tuple: _OF_ROWS,
    str: _OF_TEXT,
    dict: (len,),
    set: (len,),
}
# What a number may count in another argument.
_SIZES = (len, lambda rows: len(rows) - 1, lambda rows: len(rows[0]), lambda rows: len(rows[0]) - 1)
_RELATIONS: Sequence[Callable[[Any, Any], object]] = (
    *(lambda n, items, size=size: type(n) is int and n == size(items) for size in _SIZES),  # type: ignore[misc]
    *(lambda n, items: n <= len(items), lambda n, items: n < len(items), lambda a, b: a in b),
    *(lambda a, b: len(a) == len(b), lambda a, b: len(a) <= len(b), lambda a, b: len(a[0]) == len(b[0])),
    lambda a, b: a + 0 <= b,
)


@dataclasses.dataclass(frozen=True)
class Hints:
    """What a task says of a function's inputs, besides its cases."""

    prompt: str = ""
    numbers: tuple[int, ...] = ()  # those that the solution compares with, and their neighbours
    letters: str = ""  # those that it names
    base_cases: frozenset[int] = frozenset()  # the arguments that it tests with `== 0`, and so may be 0


def find_hints(prompt: str, trees: Iterable[ast.AST], function: str) -> Hints:
    """Collects hints about a function's inputs from the prompt and the solution's syntax trees."""
    numbers, letters, base_cases = [], "", set()
    for node in (node for tree in trees for node in ast.walk(tree)):
        match node:
            case ast.Compare():
                constants = [child.value for child in ast.walk(node) if isinstance(child, ast.Constant)]
                numbers += [n + i for n in constants if type(n) is int and n <= 10_000 for i in (-1, 0, 1)]
            case ast.Constant(str(text)) if len(text) <= 30 and not re.search(r"\w \w", text):
                letters += text
            case ast.FunctionDef(name, given) if name == function:
                tests = {ast.unparse(child) for child in ast.walk(node) if isinstance(child, ast.Compare)}
                base_cases |= {i for i, arg in enumerate(given.args) if f"{arg.arg} == 0" in tests}
    return Hints(prompt, tuple(numbers), letters, frozenset(base_cases))


def resembles(answer: Any, known: Sequence[Any]) -> bool:
    """Whether an answer is like the known ones in type and size, with no float so extreme as to be noise."""
    # A None or a -1 that no known answer shows is the solution's own way to say that there is none.
    numbers = [value for value in known if isinstance(value, int | float)]
    if isinstance(answer, int | float) and numbers:
        largest = max(_SMALL_ANSWER, *map(abs, numbers))
        smallest = -largest if min(numbers) < 0 else 0
        if not smallest <= answer <= largest:
            return False
    kinds = {float if isinstance(value, int) else type(value) for value in known}
    floats = [abs(value) for _, value in slots(answer, ()) if isinstance(value, float | complex)]
    return (
        (float if isinstance(answer, int) else type(answer)) in kinds
        and len(literal(answer)) <= 200 + 2 * max(len(literal(value)) for value in known)
        and all(value == 0 or 1e-9 < value < 1e15 for value in floats)
    )


def holds(test: Callable[..., object], *values: Any) -> bool:
    """Whether a property holds. It does not for values to which it cannot be applied."""
    try:
        return bool(test(*values))
    except (TypeError, ValueError, LookupError, OverflowError):
        return False


def slots(value: Any, slot: Slot) -> Iterator[tuple[Slot, Any]]:
    """Yields a value and everything inside it, each with its slot."""
    yield slot, value
    if isinstance(value, dict):
        for key, item in value.items():
            yield from slots(key, (*slot, "key"))
            yield from slots(item, (*slot, "item"))
    elif isinstance(value, set):
        for item in sorted(value, key=literal):
            yield from slots(item, (*slot, "item"))
    elif isinstance(value, _ROWS):
        for item in value:
            yield from slots(item, (*slot, "item"))


def _layout(value: Any) -> object:
    """The punctuation of a text, as in a date; the types of a row's items; the keys of a dict."""
    if isinstance(value, str):
        return re.sub(r"[^\W_]+", "a", value)
    return sorted(map(literal, value)) if isinstance(value, dict) else list(map(type, value))


class Domain:
    """The inputs that are like the known ones, which all have the same number of arguments."""

    def __init__(self, known: Sequence[Args], hints: Hints) -> None:
        self.hints = hints
        self.values: dict[Slot, list[Any]] = collections.defaultdict(list)
        for args in known:
            for i, arg in enumerate(args):
                for slot, value in slots(arg, (i,)):
                    self.values[slot].append(value)
        self.alike = collections.defaultdict(list)
        for slot, values in self.values.items():
            for value in values:
                self.alike[slot, type(value)].append(value)
        self.tests = {key: list(self._preconditions(*key)) for key in self.alike}
        pairs = list(itertools.permutations(range(len(known[0])), 2))

        def always(tests: Sequence[Callable[[Any, Any], object]]) -> list[tuple[Any, int, int]]:
            return [(t, i, j) for t in tests for i, j in pairs if all(holds(t, a[i], a[j]) for a in known)]

        self._relations = always(_RELATIONS)
        self.counts = [(_SIZES[_RELATIONS.index(t)], i, j) for t, i, j in always(_RELATIONS[: len(_SIZES)])]
        self.twins = always([lambda a, b: isinstance(a, SIZED) and len(a) == len(b)])

    def allows(self, args: Args) -> bool:
        """Whether the arguments have every property that all the known ones have."""
        counts = {i for _, i, _ in self.counts}
        return all(holds(test, args[i], args[j]) for test, i, j in self._relations) and all(
            (slot, type(value)) in self.tests and all(holds(t, value) for t in self.tests[slot, type(value)])
            for i, arg in enumerate(args)
            if i not in counts
            for slot, value in slots(arg, (i,))
        )

    def _preconditions(self, slot: Slot, kind: type) -> Iterator[Callable[[Any], object]]:
        values = self.alike[slot, kind]
        tests = list(_PROPERTIES.get(kind, ()))
        if kind in (list, tuple):
            # These often hold by chance, so they need some other sign, such as a word in the prompt.
            if _DISTINCT.search(self.hints.prompt):
                tests.append(_is_distinct)
            is_flat = all(isinstance(item, int | float) for value in values for item in value)
            if is_flat or _SORTED.search(self.hints.prompt):
                tests += [is_sorted, is_descending]
        if kind is int and len(slot) == 1 and 0 < max(values) < 10:
            tests.remove(is_binary)  # a lone 1 is no sign of binary digits
        if kind is int and len(slot) == 1 and slot[0] in self.hints.base_cases:
            tests.remove(_is_positive)
        yield from (test for test in tests if all(holds(test, value) for value in values))
        if kind in (int, float):
            low, high = self.bounds(slot, kind)
            yield lambda n: low <= n <= high or n in self.hints.numbers
        if kind in (list, tuple, str):
            longest = max(map(len, values))
            yield lambda items: len(items) <= longest + 4
        if kind in (list, tuple, str, dict) and len(values) > 1:
            layout = _layout(values[0])
            # Lists of one length are often so by chance. Pairs, rows and dates are not.
            if kind is str:
                is_fixed = layout != "a" and " " not in str(layout)
            else:
                is_fixed = kind is not list or len(slot) > 1
            if is_fixed and all(_layout(value) == layout for value in values):
                yield lambda value: _layout(value) == layout

    def bounds(self, slot: Slot, kind: type) -> tuple[Any, Any]:
        """The least and the greatest number that a slot may hold."""
        values = self.alike[slot, kind]
        high = max(*map(abs, values), _SMALL_ARGUMENT if len(slot) == 1 else 9)
        return (-high if min(values) < 0 else 0), high
