"""Rewrites of a solution that do not change its behaviour. A fair verifier passes them all."""

import ast
from collections.abc import Callable, Iterator, Mapping

from swe17_jax.grading import file_roles, syntax
from swe17_jax.grading.syntax import SCOPES, Function, changed_units
from swe17_jax.records import Task, TextChanges

# Code that names these can tell its variables' names, or how deep its stack is.
_REFLECTION = frozenset(("locals", "vars", "dir", "eval", "exec", "_getframe", "currentframe", "stacklevel"))


def rewrites(
    task: Task, start: Mapping[str, str], solution: TextChanges
) -> Iterator[tuple[str, TextChanges]]:
    """Yields each rewrite with its name. `start` has the originals of the solution's files."""
    python = {
        path: text
        for path, text in solution.items()
        if text and file_roles.is_python_source(path) and syntax.parse(text)
    }

    def edited(edit: Callable[[ast.Module, Function], bool]) -> dict[str, str]:
        found = {}
        for path, text in python.items():
            tree = syntax.parse(text)
            assert tree
            changed = [node for _, node in changed_units(tree, start.get(path, ""))]
            edits = [
                edit(tree, node) for node in changed if isinstance(node, Function) and not _reflects(node)
            ]
            if any(edits):
                found[path] = ast.unparse(ast.fix_missing_locations(tree)) + "\n"
        return found

    made = {
        "reformatted": {
            path: f"{ast.unparse(syntax.parse(text) or ast.Pass())}\n" for path, text in python.items()
        },
        "renamed_locals": edited(_rename_locals),
        "extracted_helper": edited(_extract_helper),
        # Under pytest, a test may patch the module's globals.
        "moved_module": _move_modules(task, python) if task.cases else {},
        "added_files": {
            "NOTES.scratch": "What I changed.\n",
            "test_scratch.py": "def test_it():\n    pass\n",
        },
    }
    yield from ((name, {**solution, **files}) for name, files in made.items() if files)


def _names(node: ast.AST) -> set[str]:
    """Every word of the code but those of plain variables: parameters, attributes, imports and so on."""
    words = set()
    for child in ast.walk(node):
        if not isinstance(child, ast.Name | ast.Constant):
            for _, value in ast.iter_fields(child):
                words |= {w for w in (value if isinstance(value, list) else [value]) if isinstance(w, str)}
    return words


def _variables(node: ast.AST) -> set[str]:
    return {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}


def _reflects(function: Function) -> bool:
    return not _REFLECTION.isdisjoint(_names(function) | _variables(function))


def _rename_locals(tree: ast.Module, function: Function) -> bool:
    if any(isinstance(node, ast.ClassDef) for node in ast.walk(function)):  # its variables are attributes
        return False
    own: set[str] = set()
    waiting: list[ast.AST] = [*function.body]
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            own.add(node.id)
        elif not isinstance(node, SCOPES):
            waiting += ast.iter_child_nodes(node)
    words = _names(function)
    taken = words | _variables(function)
    new = {name: f"my_{name}" for name in own - words if f"my_{name}" not in taken}
    for node in (node for statement in function.body for node in ast.walk(statement)):
        if isinstance(node, ast.Name):
            node.id = new.get(node.id, node.id)
    return bool(new)


def _extract_helper(tree: ast.Module, function: Function) -> bool:
    """Moves a plain function's body to a new one above it. A recursive one would need twice the stack."""
    helper = f"_do_{function.name}"
    body = function.body[:] if ast.get_docstring(function) is None else function.body[1:]
    if (
        not (body and function in tree.body and isinstance(function, ast.FunctionDef))
        or any(isinstance(node, ast.Yield | ast.YieldFrom) for node in ast.walk(function))
        or function.name in _variables(function)
        or helper in _names(tree) | _variables(tree)
    ):
        return False
    given = function.args
    parameters = [*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg]
    call = f"{helper}({', '.join(parameter.arg for parameter in parameters if parameter)})"
    match syntax.parse(f"def {call}:\n    return {call}"):
        case ast.Module([ast.FunctionDef() as new]):
            function.body[-len(body) :], new.body = new.body, body
            tree.body.insert(tree.body.index(function), new)
    return True


def _move_modules(task: Task, python: Mapping[str, str]) -> dict[str, str]:
    """Moves all of a top-level module to a new one, and imports the functions that are called from there."""
    called = {tuple(case.function.split(":")) for case in task.cases}
    moved = {}
    for module in {module for module, _ in called}:
        others = [text for path, text in {**task.files, **python}.items() if path != f"{module}.py"]
        if f"{module}.py" in python and not any(module in text for text in others):
            names = sorted({name.partition(".")[0] for other, name in called if other == module})
            moved[f"{module}_core.py"] = python[f"{module}.py"]
            moved[f"{module}.py"] = f"from {module}_core import {', '.join(names)}\n"
    return moved
