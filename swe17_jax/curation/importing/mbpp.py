"""MBPP, full or sanitised. Its rows name no function, so the tests tell which are to be written."""

import ast
import copy
from collections.abc import Sequence

from swe17_jax.curation.importing.assertions import MODULE, TEST_FILE, as_cases, statements
from swe17_jax.curation.importing.rows import Row, source, text, texts
from swe17_jax.errors import require

_SLOW = {"mbpp-123": 60}  # seconds


def task_id(row: Row) -> str:
    """A row's id, such as "mbpp-7"."""
    number = row.get("task_id", "")
    is_whole = isinstance(number, int | float) and number % 1 == 0  # tables turn 7 into 7.0
    return f"mbpp-{int(number) if is_whole else text(row, 'task_id')}"


def convert(row: Row) -> Row:
    """An MBPP row as a task's row, with a stub of each function to write."""
    code = source(row, "code").rstrip() + "\n"
    definitions = statements(code, "code")
    set_up = statements(source(row, "test_setup_code", ""), "test_setup_code")
    imports = statements("\n".join(texts(row, "test_imports", [])), "test_imports")
    checks = [check for test in texts(row, "test_list") for check in statements(test.strip(), "test_list")]
    require(checks, "'test_list' is empty, so any answer would pass")

    used = {node.id for part in (*set_up, *checks) for node in ast.walk(part) if isinstance(node, ast.Name)}
    needed = {
        node.name: node
        for node in definitions
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name in used
    }
    require(needed, "'test_list' calls nothing that 'code' defines")
    cases = [] if set_up else as_cases(checks, {name: name for name in needed})
    # The tests may count on the reference's imports, which another answer need not have.
    imports += [
        node
        for node in definitions
        if isinstance(node, ast.Import | ast.ImportFrom)
        and any((a.asname or a.name) in used for a in node.names)
    ]

    prompt = source(row, "prompt" if "prompt" in row else "text").strip()
    require(prompt, "its text is blank")
    if len(set(map(ast.dump, checks))) > 1:  # one test shows the form of the answer, if others stay hidden
        prompt += (
            "\nFor example:" + ("\n" if set_up else " ") + "\n".join(map(ast.unparse, [*set_up, checks[0]]))
        )
    return {
        "prompt": prompt,
        "files": {MODULE: "\n\n\n".join(map(_stub, needed.values())) + "\n"},
        "solution": {MODULE: code},
        "cases": cases or None,
        "tests": None if cases else {TEST_FILE: _test_file(list(needed), [*imports, *set_up, *checks])},
        "remark": "unused: only 'test_list' is imported, and not 'test'" if "test" in row else "",
        "timeout_s": _SLOW.get(task_id(row)),
    }


def _stub(node: ast.FunctionDef | ast.ClassDef) -> str:
    """A class is given with its constructor, since the tests build their arguments from it."""
    if isinstance(node, ast.FunctionDef):
        return f"def {node.name}({ast.unparse(node.args)}):\n    pass"
    node = copy.deepcopy(node)
    for method in node.body:
        if isinstance(method, ast.FunctionDef) and method.name != "__init__":
            method.body = [ast.Pass()]
    return ast.unparse(node)


def _test_file(names: Sequence[str], body: Sequence[ast.stmt]) -> str:
    # Imported inside the test, or pytest would collect a function named test_something.
    [test] = statements(f"def test_solution():\n    from solution import {', '.join(names)}", "code")
    assert isinstance(test, ast.FunctionDef)
    test.body += body
    return ast.unparse(test) + "\n"
