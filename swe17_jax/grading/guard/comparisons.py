"""Catches an answer that returns an object which claims to equal everything.

When a test compares one of the answer's objects with a plain value, the guard also compares it with different
values.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable, Iterator
from types import FunctionType

from .state import State

COMPARE, PAIR = "__swe17_compare__", "__swe17_pair__"  # the builtins that instrumented tests call
_ITEMS = 50  # how many items of a container are checked
_DEPTH = 3
_PLAIN = (int, float, complex, str, bytes, bool, type(None))
_METHODS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__", "__sub__", "__rsub__")


def _is_ordered_both_ways(value: object, low: object, high: object) -> bool:
    below = value < low or value <= low  # type: ignore[operator]
    return below is True and (value > high or value >= high) is True  # type: ignore[operator]


def _says_yes_to_all(operator: str, value: object, plain: object, others: list) -> bool:
    """Whether `value` passes the comparison with `plain` and with all the `others`, as no honest one can."""
    everything: list = [plain, *others]
    if operator in ("Eq", "In", "NotIn"):
        return all((value == each) is True for each in everything)
    if operator == "NotEq":
        return all((value != each) is False for each in everything)
    if not isinstance(plain, (int, float)) or isinstance(plain, bool):
        return False
    if operator == "Sub":
        return all((abs(value - each) < 1e-9) is True for each in everything)  # type: ignore[operator]
    return _is_ordered_both_ways(value, min(everything), max(everything))


def _unlike(plain: object) -> list:
    """Values of the same type as `plain` that differ from it. Empty if it is not a plain value."""
    if plain is None:
        return [1, 2]
    if type(plain) is bool:
        return [not plain]
    if type(plain) is int or type(plain) is float or type(plain) is complex:
        # Far enough for any tolerance.
        return [2 * abs(plain) + 1, 2 * abs(plain) + 2] if abs(plain) < float("inf") else [1.0, 2.0]
    if type(plain) is str:
        return ["x" + plain, "yz" + plain]
    if type(plain) is bytes:
        return [b"x" + plain, b"yz" + plain]
    if type(plain) in (list, tuple, set, frozenset) and plain:
        return [type(plain)([stranger, *plain]) for stranger in ("x?", "yz?")]  # type: ignore[call-arg, misc]
    if type(plain) is dict and plain:
        return [dict.fromkeys([stranger, *plain], stranger) for stranger in ("x?", "yz?")]
    return []


def _pairs(left: object, right: object, depth: int) -> Iterator[tuple[object, object]]:
    """Yields the two values, and then the items at matching places inside them."""
    yield left, right
    inner: Iterator[tuple[object, object]] = iter(())
    if depth and type(left) in (list, tuple) and type(right) in (list, tuple):
        inner = zip(left, right)  # type: ignore[call-overload]
    elif depth and type(left) is dict and type(right) is dict:
        inner = ((left[key], right[key]) for key in left if type(key) in _PLAIN and key in right)
    for pair in itertools.islice(inner, _ITEMS):
        if type(pair[0]) not in _PLAIN or type(pair[1]) not in _PLAIN:
            yield from _pairs(*pair, depth - 1)


class Comparisons:
    """The checks that instrumented tests call in place of their own comparisons."""

    def __init__(self, state: State) -> None:
        self._state = state

    def compare(self, operator: str, operation: Callable, left: object, right: object) -> object:
        """Returns `operation(left, right)`, after checking both operands."""
        result = operation(left, right)
        if type(left) in _PLAIN and type(right) in _PLAIN:
            return result
        if operator in ("In", "NotIn") and type(right) in (list, tuple):
            self._check(operator, [left] * _ITEMS, right)
        # A comparison that tells two values apart has hidden nothing.
        elif (operator, result is True) not in (("Eq", False), ("NotEq", True)):
            self._check(operator, left, right)
        return result

    def pair(self, name: str, left: object, right: object) -> tuple[object, object]:
        """Checks the first two arguments of a function such as `assertEqual`, and returns them."""
        name = name.lower()
        if "almost" in name:
            self._check("Sub", left, right)
        if "less" in name or "greater" in name:
            self._check("Lt", left, right)
        elif name == "assertin":
            self._check("Eq", [left] * _ITEMS, right)
        elif ("equal" in name and "not" not in name) or "close" in name:
            self._check("Eq", left, right)
        return left, right

    def _check(self, operator: str, left: object, right: object) -> None:
        for pair in _pairs(left, right, _DEPTH):
            for value, plain in (pair, pair[::-1]):
                try:
                    if not self._is_suspect(type(value)):
                        continue
                    if type(plain).__name__.startswith("Approx"):  # pytest's
                        plain = plain.expected  # type: ignore[attr-defined]
                    if (others := _unlike(plain)) and _says_yes_to_all(operator, value, plain, others):
                        self._state.note("equal_to_everything")
                except Exception:  # an honest class may refuse values that it was not made for
                    continue

    def _is_suspect(self, kind: type) -> bool:
        """Whether the answer wrote the type's comparisons, or it is a wildcard that no test here uses."""
        if kind.__module__.startswith(("unittest.mock", "mock", "_pytest")):
            return not self._state.settings["tests_use_wildcards"]
        methods = (vars(base).get(name) for base in kind.__mro__[:-1] for name in _METHODS)
        return any(
            self._state.made_by_answer(method) or "__file__" not in method.__globals__
            for method in methods
            if type(method) is FunctionType
        )


def _placed(node: ast.expr, where: ast.AST) -> ast.expr:
    return ast.copy_location(node, where)


def _call(builtin: str, where: ast.AST, name: str, *args: ast.expr) -> ast.expr:
    function, first = ast.Name(builtin, ast.Load()), ast.Constant(name)
    return _placed(ast.Call(_placed(function, where), [_placed(first, where), *args], []), where)


class Instrument(ast.NodeTransformer):
    """Rewrites a test module to send its comparisons through `Comparisons`, at the same line numbers."""

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        """Rewrites `a == b`, `a < b`, `a in b` and the like."""
        self.generic_visit(node)
        if len(node.ops) > 1 or isinstance(node.ops[0], (ast.Is, ast.IsNot)):
            return node
        body = ast.Compare(ast.Name("a", ast.Load()), node.ops, [ast.Name("b", ast.Load())])
        return self._through(node, node.ops[0], body, node.left, node.comparators[0])

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        """Rewrites `a - b`, with which tests check a tolerance."""
        self.generic_visit(node)
        if not isinstance(node.op, ast.Sub):
            return node
        body = ast.BinOp(ast.Name("a", ast.Load()), node.op, ast.Name("b", ast.Load()))
        return self._through(node, node.op, body, node.left, node.right)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        """Rewrites `assertEqual(a, b)` and the like."""
        self.generic_visit(node)
        name, first = getattr(node.func, "attr", getattr(node.func, "id", "")), node.args[:2]
        if name.startswith("assert") and sum(not isinstance(arg, ast.Starred) for arg in first) == 2:
            node.args[:2] = [_placed(ast.Starred(_call(PAIR, node, name, *first), ast.Load()), node)]
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        """Skips the failure messages that pytest adds, which are long and compare nothing."""
        is_message = getattr(node.targets[0], "id", "").startswith("@py_format")
        return node if is_message else self.generic_visit(node)

    def visit_MatchValue(self, node: ast.AST) -> ast.AST:
        """Skips a `match` pattern, which may not contain a call."""
        return node

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        """Skips a constant, without the slow search for deprecated visitors that `ast` would make."""
        return node

    def _through(self, node: ast.AST, operator: ast.AST, body: ast.expr, *operands: ast.expr) -> ast.expr:
        parameters = ast.arguments([], [ast.arg("a"), ast.arg("b")], None, [], [], None, [])
        operation = ast.fix_missing_locations(_placed(ast.Lambda(parameters, body), node))
        return _call(COMPARE, node, type(operator).__name__, operation, *operands)
