"""Small bugs in Python source. Each replaces one stretch of text, and leaves comments and layout alone."""

import ast
import bisect
import collections
import dataclasses
import itertools
import random
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from swe17_jax.grading import file_roles, syntax
from swe17_jax.grading.syntax import SCOPES, Function, changed_units
from swe17_jax.records import TextChanges

T = TypeVar("T")
_Edit = tuple[str, int, int, str]  # the operator, a stretch of bytes, and what replaces it

OPERATORS = (
    *("arithmetic", "bound", "comparison", "constant", "deletion", "logic"),
    *("omission", "opposite", "order", "string", "variable"),
)
_SYMBOLS = {
    **{"<": ("<=", ">"), "<=": ("<", ">="), ">": (">=", "<"), ">=": (">", "<=")},
    **{"==": ("!=", "<=", ">="), "!=": ("==", "<", ">"), "and": ("or",), "or": ("and",)},
    **{"in": ("not in",), "not in": ("in",), "is": ("is not",), "is not": ("is",)},
    **{"+": ("-", "*"), "-": ("+",), "*": ("+", "//"), "/": ("//", "*"), "//": ("/", "%"), "%": ("//",)},
    **{"**": ("*",), "<<": (">>",), ">>": ("<<",), "&": ("|",), "|": ("&", "^"), "^": ("|", "&")},
    **{"+=": ("-=", "="), "-=": ("+=", "="), "*=": ("+=", "="), "/=": ("*=",), "//=": ("%=",)},
    **{"|=": ("&=", "="), "&=": ("|=",), "^=": ("|=",), "<<=": (">>=",), ">>=": ("<<=",), "%=": ("//=",)},
}
_PAIRS = (
    *("min max", "any all", "lower upper", "startswith endswith", "lstrip rstrip", "find rfind"),
    *("floor ceil", "keys values", "append extend", "match search", "split rsplit", "break continue"),
)
_OPPOSITES = {a: b for pair in _PAIRS for a, b in itertools.permutations(pair.split())}
_BETWEEN_OPERANDS = re.compile(rb"(?:[\s()\\]|#[^\r\n]*)*(not in|is not|[a-z]+|[^\s()\\#]+)")


@dataclasses.dataclass(frozen=True)
class Mutant:
    """One small bug: a stretch of a file, and the text that replaces it."""

    source: str = dataclasses.field(repr=False)  # the file without the bug
    function: str  # "name" or "Class.name"; empty outside functions
    line: int
    operator: str
    start: int  # in UTF-8 bytes, as the parser counts
    end: int
    replacement: str

    @property
    def text(self) -> str:
        """The whole file with the bug in it."""
        data = self.source.encode()
        return (data[: self.start] + self.replacement.encode() + data[self.end :]).decode(errors="replace")


# Takes a file's text and its earlier version, as `mutants` does.
Mutate = Callable[[str, str], list[Mutant]]


def mutants(source: str, before: str = "") -> list[Mutant]:
    """Every mutant of the code that differs from `before`. A few may not parse, and `draw` skips those."""
    tree = syntax.parse(source)
    try:
        return _mutants(source, tree, before) if tree else []
    except RecursionError:  # generated code, such as a sum of a thousand terms
        return []


def _mutants(source: str, tree: ast.Module, before: str) -> list[Mutant]:
    editor, found = _Editor(source), {}
    for name, unit in changed_units(tree, before):
        variables = list(_variables(unit, unit)) if name else []
        for node in _code(unit):
            names = [each for each, lines in variables if getattr(node, "lineno", 0) in lines]
            for operator, start, end, new in editor.edits(node, names):
                if new != editor.between(start, end):
                    found[start, end, new] = Mutant(
                        source, name, editor.line(start), operator, start, end, new
                    )
    return list(found.values())


def draw(found: Iterable[Mutant], rng: random.Random) -> Iterator[Mutant]:
    """Yields distinct mutants that parse, in a random order that is spread over functions and operators."""
    by_operator = in_turns(sorted(found, key=lambda _: rng.random()), lambda m: (m.function, m.operator))
    seen = set()
    for mutant in in_turns(by_operator, lambda m: m.function):
        text = mutant.text
        if hash(text) not in seen and syntax.parse(text):
            seen.add(hash(text))
            yield mutant


def solution_mutants(
    start: Mapping[str, str], solution: TextChanges, mutate: Mutate, rng: random.Random
) -> Iterator[tuple[str, Mutant]]:
    """Yields mutants of what a solution changes, each with its path, from each file in turn."""
    streams = [
        zip(itertools.repeat(path), draw(mutate(text, start.get(path, "")), rng))
        for path, text in solution.items()
        if text and file_roles.is_python_source(path)
    ]
    return (bug for turn in itertools.zip_longest(*streams) for bug in turn if bug)


def in_turns(items: Iterable[T], key: Callable[[T], Hashable]) -> list[T]:
    """Interleaves items by key: the first item of each key, then the second of each, and so on."""
    turns: dict[Hashable, Iterator[int]] = collections.defaultdict(itertools.count)
    return sorted(items, key=lambda item: next(turns[key(item)]))


def _variables(node: ast.AST, scope: Any) -> Iterator[tuple[str, range]]:
    """Each variable, and the lines on which it has a value: a NameError would make a dull bug."""
    scope = node if isinstance(node, SCOPES) else scope
    match node:
        case ast.arg(name) | ast.Name(name, ast.Store()) if name not in ("self", "cls", "_"):
            is_assigned = isinstance(node, ast.Name) and isinstance(scope, Function)
            yield name, range(node.lineno + 1 if is_assigned else scope.lineno, scope.end_lineno + 1)
    for child in ast.iter_child_nodes(node):
        yield from _variables(child, scope)


def _code(unit: ast.AST) -> Iterator[ast.AST]:
    """The nodes that decide what the code does: no docstring, annotation, message or script's main block."""
    waiting = [unit]
    while waiting:
        match node := waiting.pop():
            case ast.Expr(ast.Constant()) | ast.Raise() | ast.Assert() | ast.arg() | ast.pattern():
                continue
            case ast.If(ast.Compare(ast.Name("__name__")) | ast.Name("TYPE_CHECKING")):
                continue
            case ast.Assign([ast.Name(name)]) if name.startswith("__"):
                continue
            case ast.JoinedStr():  # Python 3.11 does not know where its parts are
                continue
        yield node
        skipped = getattr(node, "annotation", None), getattr(node, "returns", None)
        waiting += [child for child in ast.iter_child_nodes(node) if child not in skipped]


class _Editor:
    """Lists the edits that can be made to each node of one file."""

    def __init__(self, source: str) -> None:
        self._data = source.encode()
        self._starts = [0, *itertools.accumulate(map(len, self._data.splitlines(keepends=True)))]
        self._starts[0] = (
            3 if source.startswith("\ufeff") else 0
        )  # the parser does not count a byte order mark

    def edits(self, node: ast.AST, variables: list[str]) -> Iterator[_Edit]:
        yield from self._symbols(node)
        yield from self._deletions(node)
        for operator, target, new in self._replacements(node, variables):
            if target.lineno == target.end_lineno:  # a longer one may hold comments
                yield operator, *self._span(target), new

    def between(self, start: int, end: int) -> str:
        return self._data[start:end].decode(errors="replace")

    def line(self, offset: int) -> int:
        return bisect.bisect_right(self._starts, offset)

    def _span(self, node: Any) -> tuple[int, int]:
        return (
            self._starts[node.lineno - 1] + node.col_offset,
            self._starts[node.end_lineno - 1] + node.end_col_offset,
        )

    def _text(self, node: ast.AST) -> str:
        return self.between(*self._span(node))

    def _symbols(self, node: ast.AST) -> Iterator[_Edit]:
        match node:
            case ast.Compare(left, _, others):
                operator, operands = "comparison", [left, *others]
            case ast.BinOp(left, _, right) | ast.AugAssign(left, _, right):
                operator, operands = "arithmetic", [left, right]
            case ast.BoolOp(_, operands):
                operator = "logic"
            case _:
                return
        for left, right in itertools.pairwise(operands):
            if symbol := _BETWEEN_OPERANDS.match(self._data, self._span(left)[1], self._span(right)[0]):
                for new in _SYMBOLS.get(symbol[1].decode(errors="replace"), ()):
                    yield operator, *symbol.span(1), new

    def _deletions(self, node: ast.AST) -> Iterator[_Edit]:
        for block in (getattr(node, field, None) for field in ("body", "orelse")):
            for statement in block if isinstance(block, list) and len(block) > 1 else ():
                match statement:
                    case ast.Expr(ast.Call()) | ast.Assign() | ast.AugAssign() | ast.Delete() | ast.Break():
                        pass
                    case ast.If(_, [_], []):  # a guard
                        pass
                    case _:
                        continue
                start, end = self._starts[statement.lineno - 1], self._starts[statement.end_lineno or 0]
                lines = self.between(start, end)
                if lines.strip() == self._text(statement) and "#" not in lines:
                    yield "deletion", start, end, ""

    def _replacements(self, node: ast.AST, variables: list[str]) -> Iterator[tuple[str, Any, str]]:
        text = self._text
        match node:
            case ast.Constant(bool(value)):
                yield "constant", node, str(not value)
            case ast.Constant(int(value) | float(value)):
                yield from (("constant", node, repr(round(value + step, 12))) for step in (1, -1))
            case ast.Constant(str()):
                yield from (("string", node, new) for new in _misspelled(text(node)))
            case ast.Name(name, ast.Load()) if name in variables:
                yield from (("variable", node, other) for other in variables)
            case ast.Name(name, ast.Load()) | ast.Attribute(_, name, ast.Load()) if name in _OPPOSITES:
                yield "opposite", node, text(node).removesuffix(name) + _OPPOSITES[name]
            case ast.Break() | ast.Continue():
                yield "opposite", node, _OPPOSITES.get(text(node), "")
            case ast.UnaryOp(_, operand):
                yield "omission", node, text(operand)
            case ast.BoolOp(_, operands):
                yield from (("omission", node, text(operand)) for operand in operands)
            case ast.BinOp(left, _, right):
                yield from (("omission", node, text(operand)) for operand in (left, right))
            case ast.If(test) | ast.IfExp(test) if isinstance(test, ast.Name | ast.Attribute | ast.Call):
                yield "logic", test, f"not {text(test)}"
            case ast.For(_, items) | ast.comprehension(_, items):
                if isinstance(items, ast.Name | ast.Attribute):
                    yield from (("bound", items, f"{text(items)}[{part}]") for part in ("1:", ":-1"))
            case ast.Call(ast.Attribute(owner), [], []):
                yield "omission", node, text(owner)
            case ast.Call(_, [argument], []) if not isinstance(argument, ast.Starred | ast.GeneratorExp):
                yield "omission", node, text(argument)
            case ast.Call(_, [first, second, *_]):
                (start, end), (a, b), (c, d) = map(self._span, (node, first, second))
                pieces = (start, a), (c, d), (b, c), (a, b), (d, end)
                yield "order", node, "".join(self.between(*piece) for piece in pieces)
        match node:
            case ast.Call(ast.Name("range"), bounds):
                pass
            case ast.Subscript(_, ast.Slice(lower, upper)):
                bounds = [bound for bound in (lower, upper) if bound]
            case _:
                return
        for bound in bounds:
            if isinstance(bound, ast.Name | ast.Call | ast.Attribute):
                yield from (("bound", bound, f"{text(bound)} {sign} 1") for sign in "+-")


def _misspelled(literal: str) -> Iterator[str]:
    """A short string without one character, such as a class of letters or a pattern. Prose is left alone."""
    found = re.fullmatch(r"""(\w*(['"]))([^'"]{1,40})\2""", literal)
    if found and not re.search(r"\w \w", found[3]):
        for piece in re.finditer(r"\\.|[^()\[\]{}]", found[3]):
            yield f"{found[1]}{found[3][: piece.start()]}{found[3][piece.end() :]}{found[2]}"
