"""Parses untrusted Python without running it, and splits a module into its functions."""

import ast
import threading
import warnings
from collections.abc import Iterator

Function = ast.FunctionDef | ast.AsyncFunctionDef
SCOPES = Function | ast.Lambda | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp

MAX_SOURCE_MB = 2
# Neither the warnings' filters nor Python 3.11's parser may be used by two threads at once.
_LOCK = threading.Lock()


def squeeze(text: str) -> str:
    """Removes all white space, to compare code whatever its layout."""
    return "".join(text.split())


def parse(source: str) -> ast.Module | None:
    """The syntax tree, or None if the source does not parse. A coding line is obeyed, as Python obeys it."""
    try:
        with _LOCK, warnings.catch_warnings(action="ignore"):
            return ast.parse(source.encode(errors="surrogateescape"))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def units(tree: ast.Module | ast.ClassDef, prefix: str = "") -> Iterator[tuple[str, ast.stmt]]:
    """Yields each outermost function and method with its name, and other statements with no name."""
    for node in tree.body:
        if isinstance(node, ast.ClassDef):
            yield from units(node, f"{prefix}{node.name}.")
        else:
            yield prefix + node.name if isinstance(node, Function) else "", node


def changed_units(tree: ast.Module, before: str) -> list[tuple[str, ast.stmt]]:
    """The `units` that are new or different since `before`, an earlier version of the file."""
    old = parse(before)
    same = {(name, ast.dump(node)) for name, node in units(old)} if old else set()
    return [(name, node) for name, node in units(tree) if (name, ast.dump(node)) not in same]
