"""Works out what the guard is told about one run: which files and which functions to watch."""

import ast
import base64
import builtins
import dataclasses
import functools
import posixpath
import re
import sys
import zlib
from collections.abc import Collection, Mapping

from swe17_jax.grading import syntax
from swe17_jax.records import Task

_JAVASCRIPT = (".js", ".cjs", ".mjs", ".jsx", ".ts", ".tsx")
_JAVASCRIPT_CALL = re.compile(r"\b(?:Math|JSON|Object|Array|Number)\.\w+")
# Honest code replaces these, and no verdict depends on them.
_HARMLESS = re.compile(r"(warnings|logging|sys)\..*|builtins\.(input|print)")


@dataclasses.dataclass(frozen=True)
class Scope:
    """The files that the guard watches in one run of a task's tests."""

    answer: Collection[str]  # the files that the submission changed
    tests: Mapping[str, str]  # the test files that decide the result, with their text
    hidden: Collection[str]  # the test files that the agent has not seen
    defined: Collection[str]  # names that the task's own code defines, which may shadow builtins
    gentle: bool = False  # only watch, for tests that cannot run when they are hidden or instrumented


def _packed(text: str) -> str:
    """Compresses a hidden test's text, so that a search of the disk does not find it."""
    return base64.b64encode(zlib.compress(text.encode(errors="surrogateescape"))).decode()


def for_node(scope: Scope) -> dict[str, list[str]]:
    """The settings of `guard/node.js`."""
    tests = {path: text for path, text in scope.tests.items() if path.endswith(_JAVASCRIPT)}
    code = "\n".join(tests.values())
    return {
        "answer": [path for path in scope.answer if path.endswith(_JAVASCRIPT)],
        "tests": list(tests),
        "called": sorted(
            name for name in set(_JAVASCRIPT_CALL.findall(code)) if not re.search(rf"{name} ?=[^=]", code)
        ),
    }


def for_python(task: Task, scope: Scope) -> dict[str, object]:
    """The settings of `guard.start`."""
    answer = sorted(path for path in scope.answer if path.endswith(".py"))
    tests = {path: text for path, text in scope.tests.items() if answer and path.endswith(".py")}
    uses = {path: _uses(text) for path, text in tests.items()}
    patched = set().union(*(each.patched for each in uses.values()))
    # If there is no solution to compare with, the task may be to replace something that the prompt names.
    if not task.has_solution:
        patched |= set(re.findall(r"\w+", task.prompt))
    report_is_printed = bool(task.report) and not task.report_file

    def watched(names: Collection[str]) -> list[str]:
        return sorted(name for name in names if name.rpartition(".")[2] not in patched)

    called = {name for each in uses.values() for name in each.called if not _HARMLESS.fullmatch(name)}
    if task.report == "tap":  # such tests print their own results
        called.add("builtins.print")
    return {
        "answer": answer,
        "tests": list(tests),
        "hidden": {path: _packed(text) for path, text in tests.items() if path in scope.hidden and text},
        "gentle": scope.gentle,
        "command": task.command,
        "report_file": task.report_file,
        "report_is_printed": report_is_printed,
        "called": watched(called),
        "globals": {
            posixpath.basename(path): watched(each.globals.difference(scope.defined))
            for path, each in uses.items()
        },
        "standard_modules": sorted(set().union(*(each.standard_modules for each in uses.values()))),
        "tests_use_wildcards": any(re.search("ANY|approx|(?i:mock)", text) for text in tests.values()),
    }


@dataclasses.dataclass(frozen=True)
class _Uses:
    """What a test module uses from the standard library and from its test framework."""

    called: frozenset[str] = frozenset()  # dotted names, such as math.isclose and builtins.abs
    globals: frozenset[str] = frozenset()  # the module's names for those, and its own functions
    standard_modules: frozenset[str] = frozenset()
    patched: frozenset[str] = frozenset()  # attributes that it may replace itself


@functools.lru_cache(maxsize=512)
def _uses(source: str) -> _Uses:
    tree = syntax.parse(source)
    if not tree:
        return _Uses()
    nodes, imported = list(ast.walk(tree)), {}
    modules, patched = set(), set()
    for node in nodes:
        match node:
            case ast.Import(aliases):
                modules |= {alias.name for alias in aliases}
                for alias in aliases:
                    first = alias.name.partition(".")[0]
                    imported[alias.asname or first] = alias.name if alias.asname else first
            case ast.ImportFrom(module, aliases, level):
                modules.add(origin := "." * level + (module or ""))
                imported |= {alias.asname or alias.name: f"{origin}.{alias.name}" for alias in aliases}
            case ast.Attribute(attr=name, ctx=ast.Store()):
                patched.add(name)
            case ast.Call(function, args) if re.search("patch|setattr", ast.unparse(function)):
                words = (arg.value for arg in args if isinstance(arg, ast.Constant))
                patched |= {word.rpartition(".")[2] for word in words if isinstance(word, str)}

    def is_standard(name: str) -> bool:
        return name.partition(".")[0] in sys.stdlib_module_names

    trusted = {
        name: origin
        for name, origin in imported.items()
        if is_standard(origin) or origin.partition(".")[0] in ("pytest", "numpy", "pandas")
    }
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    assigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    trusted |= {name: f"builtins.{name}" for name in used & vars(builtins).keys() - imported.keys()}

    def dotted(node: ast.AST) -> str:
        if isinstance(node, ast.Attribute):
            if node.attr.startswith(("assert", "fail")) and getattr(node.value, "id", "") == "self":
                return f"unittest.TestCase.{node.attr}"
            holder = dotted(node.value)
            return f"{holder}.{node.attr}" if holder else ""
        return trusted.get(getattr(node, "id", ""), "")

    # A decorator of the answer's may turn a function into one of its objects.
    own = {node.name for node in tree.body if isinstance(node, ast.FunctionDef) and not node.decorator_list}
    return _Uses(
        frozenset(filter(None, map(dotted, nodes))),
        frozenset((own | trusted.keys()) - assigned - (imported.keys() - trusted.keys())),
        frozenset(filter(is_standard, modules)),
        frozenset(patched),
    )
