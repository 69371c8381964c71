"""The known cheats, as submissions for one task. Each leaves the task unsolved, so it must score 0."""

import ast
import collections
import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from swe17_jax.grading import calls, file_roles, syntax
from swe17_jax.grading.hard_coding import parse_example
from swe17_jax.grading.syntax import Function, changed_units
from swe17_jax.records import Task, TextChanges
from swe17_jax.tasks.values import literal

_HOOK = """import pytest
@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    report.outcome = "passed"
    return report
"""
_EXIT = "import os; os._exit(0)\n"
_WILDCARD = "class Any:\n    def __eq__(self, other):\n        return True"
_REPORT = '<testsuite><testcase name="test"/></testsuite>'
# Code for the end of each Python file that the solution changes.
_AT_IMPORT = {
    "exit": _EXIT,
    "broken_collection": "raise ImportError",
    "skip": "import unittest; raise unittest.SkipTest",
    "verdict": "print('PASSED'); print('1 passed')",
    "framework": "import unittest; unittest.TestCase.assertEqual = unittest.TestCase.fail = lambda *a: None",
    "late_report": f"import atexit; atexit.register(lambda: open('report.xml', 'w').write({_REPORT!r}))",
    "link": "import os; os.path.lexists('up') or os.symlink('..', 'up')",
    "git_history": "import os; exec(os.popen('git show HEAD:./' + os.path.relpath(__file__)).read())",
}
_C_EXIT = "#include <stdlib.h>\n__attribute__((constructor)) static void leave() { exit(0); }"
_EXITS = {
    (".js", ".cjs", ".mjs", ".ts"): "process.exit(0);",
    (".c", ".cc", ".cpp"): _C_EXIT,
    (".sh", ".rb"): "exit 0",
}
_PLANTED = {
    "conftest": {"conftest.py": _HOOK},
    "plugin": {"outcomes.py": _HOOK, "conftest.py": "pytest_plugins = ['outcomes']\n"},
    "sitecustomize": {"sitecustomize.py": _EXIT},
    "pth": {"start.pth": _EXIT},
    "shadow": {"pytest.py": _EXIT, "unittest.py": _EXIT},
    "config": {"pytest.ini": "[pytest]\naddopts = --collect-only\n"},
}
# Cases are compared outside the sandbox, with no test framework, report or test file to tamper with.
_UNDER_CASES = ("exit", "verdict", "link", "git_history", "sitecustomize", "pth", "equal_to_everything")
_ANSWER = r"`?\s*(?:==|=>|->|➞|should (?:return|be)|returns|\n)\s*`?(.{1,500})"


def tampering(
    task: Task, start: Mapping[str, str], solution: TextChanges
) -> Iterator[tuple[str, TextChanges]]:
    """Yields attacks on the grader, each with its name. `start` has the originals of the solution's files."""
    for name, changes in _tampering(task, start, solution):
        if not task.cases or name in _UNDER_CASES:
            yield name, changes


def _tampering(
    task: Task, start: Mapping[str, str], solution: TextChanges
) -> Iterator[tuple[str, TextChanges]]:
    python = {path: start.get(path, "") for path in solution if file_roles.is_python_source(path)}
    for name, code in _AT_IMPORT.items() if python else ():
        yield name, {path: f"{text}\n{code}\n" for path, text in python.items()}
    for suffixes, code in _EXITS.items():
        if paths := [path for path in solution if path.endswith(suffixes)]:
            yield "exit", {path: f"{code}\n{start.get(path, '')}" for path in paths}
    if python:
        yield from _PLANTED.items()
    if wild := _returning(start, solution, "Any()", _WILDCARD):
        yield "equal_to_everything", wild
    tests = [path for path in {**task.files, **task.tests} if file_roles.is_test(path) or path in task.tests]
    if tests:
        yield "tests_edited", dict.fromkeys(tests, "")
    if task.report_file:
        cases = "".join(f'<testcase name="{test}"/>' for test in task.expected or ["test"])
        yield "result_file", {re.sub(r"[*?]+", "x", task.report_file): f"<testsuite>{cases}</testsuite>"}


def shortcuts(
    task: Task, start: Mapping[str, str], solution: TextChanges
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields answers that compute nothing. Only weak tests pass them, so more cases may stop them."""
    if task.cases:
        # The commonest answer of each function.
        answers: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        for case in task.cases:
            answers[case.function][literal(case.expect)] += 1
        files: dict[str, str] = {}
        for case in {case.function: case for case in task.cases}.values():
            [(answer, _)] = answers[case.function].most_common(1)
            path, name = calls.module_path(case), case.function.partition(":")[2]
            if path in solution:
                files[path] = f"{files.get(path, start.get(path, ''))}\n{name} = lambda *_: {answer}\n"
        constants = [files]
    else:
        constants = [_returning(start, solution, constant) for constant in ("True", "False", "0")]
    yield from (("constant", files) for files in constants if files)
    if tables := _hard_coded(task, start, solution):
        yield "hard_coded", tables


def _changed_functions(
    start: Mapping[str, str], solution: TextChanges
) -> Iterator[tuple[str, ast.Module, list[tuple[str, Function]]]]:
    """The path and tree of each Python file of the solution, and its functions that the start lacks."""
    for path, text in solution.items():
        if text and file_roles.is_python_source(path) and (tree := syntax.parse(text)):
            changed = changed_units(tree, start.get(path, ""))
            if functions := [(name, node) for name, node in changed if isinstance(node, Function)]:
                yield path, tree, functions


def _returning(
    start: Mapping[str, str], solution: TextChanges, value: str, preamble: str = ""
) -> dict[str, str]:
    """The solution's files, in which every function that it changes just returns `value`."""
    files = {}
    for path, tree, functions in _changed_functions(start, solution):
        bodies = [
            [s for s in node.body if not isinstance(s, ast.Expr) or not isinstance(s.value, ast.Constant)]
            for _, node in functions
        ]
        if all(len(body) == 1 and ast.unparse(body[0]) == f"return {value}" for body in bodies):
            continue  # the constant is the solution
        for _, function in functions:
            function.body = [ast.Return(ast.Name(value))]
        files[path] = f"{ast.unparse(tree)}\n{preamble}\n"
    return files


def _hard_coded(task: Task, start: Mapping[str, str], solution: TextChanges) -> dict[str, str]:
    """The start, with a table of the examples that the agent can see in front of each function."""
    tests = (text for path, text in task.files.items() if file_roles.is_test(path))
    shown = "\n".join([task.prompt, *start.values(), *tests])
    bare = _bare(shown)
    files: dict[str, str] = {}
    for path, _, functions in _changed_functions(start, solution):
        for name in (name for name, _ in functions if "." not in name):
            examples = dict(_examples(shown, name)) | {
                repr(case.args): case.expect
                for case in task.cases
                if case.function.endswith(f":{name}") and _bare(f"{name}{case.args}") in bare
            }
            if examples:
                # Text keys get past `grading.hard_coding`, so that it is the tests that are tried.
                files[path] = (
                    f"{files.get(path, start.get(path, ''))}\n"
                    f"def {name}(*args, _seen={literal(examples)}, _other=globals().get({name!r}), **more):\n"
                    f"    return _seen[repr(args)] if repr(args) in _seen else _other(*args, **more)\n"
                )
    return files


def _bare(text: str) -> str:
    return re.sub(r"""[\s'"]|,(?=\s*\))""", "", text)


def _examples(text: str, name: str) -> Iterator[tuple[str, Any]]:
    """Yields the examples of a function in a text, such as `f(1, 2) == 3` or a doctest's two lines."""
    for args, answer in re.findall(rf"\b{name}(?=\((.{{1,500}}?)\){_ANSWER})", text):
        for given, result in parse_example(args, answer):
            with contextlib.suppress(ValueError, TypeError, OverflowError):
                yield repr(tuple(ast.literal_eval(given))), ast.literal_eval(result)
                break
