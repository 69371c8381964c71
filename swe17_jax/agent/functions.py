"""A Python file as named functions, each of which can be shown and replaced on its own."""

import ast
import dataclasses
import functools
import io
import textwrap
import tokenize

from swe17_jax.errors import require
from swe17_jax.grading import syntax


@dataclasses.dataclass(frozen=True)
class Function:
    """Its decorators are not part of it. Lines count from 0."""

    lines: range
    docstring: range  # empty if it has none, or if that shares a line with code
    indent: str


def _lines(text: str) -> list[str]:
    # Not splitlines, which also breaks at a form feed, where Python's parser does not.
    return io.StringIO(text, newline="").readlines()


def _inside_strings(text: str) -> set[int]:
    """The lines that begin within a string, where indentation is data."""
    tokens = tokenize.generate_tokens(io.StringIO(text, newline=None).readline)
    return {line for token in tokens for line in range(token.start[0], token.end[0])}


def _locate(node: syntax.Function, lines: list[str]) -> Function:
    first, *rest = node.body
    docstring = range(0)
    if rest and ast.get_docstring(node) is not None:
        starts_a_line = not lines[first.lineno - 1].encode()[: first.col_offset].strip()
        if starts_a_line and rest[0].lineno > (first.end_lineno or 0):
            docstring = range(first.lineno - 1, first.end_lineno or 0)
    indent = lines[node.lineno - 1][: node.col_offset]
    return Function(range(node.lineno - 1, node.end_lineno or 0), docstring, indent)


@functools.lru_cache(maxsize=256)
def functions(source: str) -> dict[str, Function]:
    """By "name" or "Class.name". Of two with one name, the later counts, as it does for Python."""
    tree, lines = syntax.parse(source), _lines(source)
    units = syntax.units(tree) if tree else ()
    return {name: _locate(node, lines) for name, node in units if isinstance(node, syntax.Function)}


def show(source: str, name: str) -> str:
    """Without its docstring and indentation."""
    function, lines = functions(source)[name], _lines(source)
    shown = [lines[number].rstrip("\r\n") for number in function.lines if number not in function.docstring]
    data = _inside_strings("\n".join(shown))
    return "\n".join(
        line if n in data else line.removeprefix(function.indent) for n, line in enumerate(shown)
    )


def replace(source: str, name: str, text: str) -> str:
    """The file with `text`, as `show` would give it, in place of the function. The docstring is kept."""
    function, lines = functions(source)[name], _lines(source)
    text = textwrap.dedent(text).strip("\n")
    tree = syntax.parse(text)
    node = tree.body[0] if tree and len(tree.body) == 1 else None
    require(tree, "that is not valid Python")
    own_name = name.rpartition(".")[2]
    is_alone = isinstance(node, syntax.Function) and node.name == own_name and not node.decorator_list
    require(is_alone, f"write only `def {own_name}`")
    assert isinstance(node, syntax.Function)

    newline = "\r\n" if lines[function.lines.start].endswith("\r\n") else "\n"
    written = [line.rstrip("\r\n") for line in _lines(text)]
    data = _inside_strings(text)
    new = [
        (function.indent if line and n not in data else "") + line + newline for n, line in enumerate(written)
    ]
    body = node.body[0]
    at = min(each.lineno for each in [body, *getattr(body, "decorator_list", [])]) - 1
    body_indent = written[at][: body.col_offset]
    if function.docstring and ast.get_docstring(node) is None and not body_indent.strip():
        while not written[at - 1].partition("#")[0].strip():  # back over comments, to the signature
            at -= 1
        first, *others = (lines[number] for number in function.docstring)
        new[at:at] = [function.indent + body_indent + first.lstrip(), *others]
    return "".join([*lines[: function.lines.start], *new, *lines[function.lines.stop :]])
