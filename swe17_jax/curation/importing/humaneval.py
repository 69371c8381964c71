"""HumanEval, where a function is to be written, and HumanEvalFix, where one has a bug."""

import ast
import json

from swe17_jax.curation.importing import humanevalpack
from swe17_jax.curation.importing.assertions import MODULE, TEST_FILE, as_cases, shows_all, statements
from swe17_jax.curation.importing.rows import Row, Unsupported, source, text
from swe17_jax.errors import require
from swe17_jax.tasks.values import decode_cell

_FILES = {"Python": MODULE, "JavaScript": "solution.js", "CPP": "solution.cpp"}
_CASES_SHOWN = "cases_shown: its examples are all of its cases; `tasks harden` can add more"
_PLUS_TIMEOUT_S = 60  # for about a thousand inputs, through the solution and the answer
_PLUS_TEST = """

def _close(got, wanted, tolerance):
    if isinstance(wanted, float) and isinstance(got, (int, float)):
        both_nan = got != got and wanted != wanted
        return both_nan or got == wanted or abs(got - wanted) <= tolerance + 1e-7 * abs(wanted)
    if isinstance(wanted, (list, tuple)) and type(got) is type(wanted) and len(got) == len(wanted):
        return all(_close(a, b, tolerance) for a, b in zip(got, wanted))
    return got == wanted


def test_more_inputs():
    import json

    inputs, reference = {inputs!r}, {{}}
    exec({solution!r}, reference)
    answers = [reference[{name!r}](*args) for args in json.loads(inputs)]
    reference.clear()
    from solution import {name} as candidate

    for args, wanted in zip(json.loads(inputs), answers):
        got = candidate(*args)
        assert {right}, str(args)[:200]
"""


def convert(row: Row) -> Row:
    """A row of HumanEval, HumanEval+ or HumanEvalFix as a task's row."""
    language, _, number = text(row, "task_id").rpartition("/")
    is_fix = "buggy_solution" in row or "declaration" in row
    if not is_fix:
        language = "Python"
    elif language not in _FILES:
        raise Unsupported(f"language: {language[:40] or 'this one'} is not one of {', '.join(_FILES)}")
    path, name, test = _FILES[language], text(row, "entry_point"), source(row, "test")
    require(name.isidentifier(), f"'entry_point' is {name[:80]!r}, not a name")

    if is_fix:
        head, body = source(row, "declaration").lstrip("\n"), source(row, "buggy_solution")
        name = humanevalpack.declared(head) if language == "JavaScript" else name
        prompt = f"Fix `{name}` in {path}. Its documentation says:\n{source(row, 'docstring').strip()}\n"
    else:
        head, body = source(row, "prompt").lstrip("\n"), "    pass"
        prompt = f"Complete `{name}` in {path}, so that it does what its docstring says."
    start, solution = (f"{head}{rest}".rstrip() + "\n" for rest in (body, source(row, "canonical_solution")))

    if language == "Python":
        statements(solution, "canonical_solution")
        verifier = _python(head, name, test, _plus_test(row, name, solution))
    else:
        verifier = (
            humanevalpack.javascript(head, test)
            if language == "JavaScript"
            else humanevalpack.cpp(head, test)
        )
    exposed = shows_all(prompt + start, verifier.get("cases", ()))
    return {
        "family": f"HumanEval/{number}",
        "prompt": prompt,
        "files": {path: start},
        "solution": {path: solution},
        "remark": _CASES_SHOWN if exposed else "",
        **verifier,
    }


def _python(head: str, name: str, test: str, plus_test: str) -> Row:
    """The verifier fields for Python tests: `cases` where they keep the meaning, or else a test file."""
    # HumanEvalFix calls check() at the top, which pytest would count as an error of collection.
    body = [node for node in statements(test, "test") if not ast.unparse(node).startswith("check(")]
    checks = [node for node in body if isinstance(node, ast.FunctionDef) and node.name == "check"]
    require(
        len(checks) == 1 and len(checks[0].args.args) == 1, "'test' does not define check(candidate) once"
    )
    require(
        any(isinstance(node, ast.Assert | ast.Call | ast.Raise) for node in ast.walk(checks[0])),
        "its check() tests nothing, so any answer would pass",
    )
    inert = all(node is checks[0] or ast.unparse(node).startswith("METADATA = ") for node in body)
    candidate = checks[0].args.args[0].arg
    if inert and not plus_test and (cases := as_cases(checks[0].body, {candidate: name, name: name})):
        return {"cases": cases}
    # The tests get their own copy of the helpers that they call, which an answer could otherwise rewrite.
    given = [node for node in statements(f"{head}    pass", "prompt") if getattr(node, "name", "") != name]
    run = f"def test_solution():\n    global {name}\n    from solution import {name}\n"
    run += f"    random.seed(0)\n    check({name})\n"
    text = "\n\n\n".join([*map(ast.unparse, given + body), "import random", run]) + plus_test
    return {"tests": {TEST_FILE: text}, "timeout_s": _PLUS_TIMEOUT_S if plus_test else None}


def _plus_test(row: Row, name: str, solution: str) -> str:
    """A test for the extra inputs of HumanEval+, whose answers come from the solution. Empty if none."""
    inputs: list[list] = []
    for field in ("base_input", "plus_input") if row.get("plus_input") else ():
        calls = decode_cell(row.get(field) or [])
        is_valid = isinstance(calls, list) and all(isinstance(args, list) for args in calls)
        require(is_valid, f"{field!r} is not a list of lists of arguments")
        inputs += calls
    tolerance = row.get("atol") or 1e-6
    require(isinstance(tolerance, int | float), "'atol' is not a number")
    # A polynomial may have several roots.
    right = "abs(poly(args[0], got)) <= {0!r}" if name == "find_zero" else "_close(got, wanted, {0!r})"
    if not inputs:
        return ""
    return _PLUS_TEST.format(
        name=name, solution=solution, inputs=json.dumps(inputs), right=right.format(tolerance)
    )
