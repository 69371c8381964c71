"""HumanEval, where a function is to be written, and HumanEvalFix, where one has a bug."""

import ast

from swe17_jax.errors import require
from swe17_jax.tasks.importing import harnesses
from swe17_jax.tasks.importing.assertions import MODULE, TEST_FILE, as_cases, shows_all, statements
from swe17_jax.tasks.importing.rows import Row, Unsupported, source, text

_FILES = {"Python": MODULE, "JavaScript": "solution.js", "CPP": "solution.cpp"}


def convert(row: Row) -> Row:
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
        name = harnesses.declared(head) if language == "JavaScript" else name
        prompt = f"Fix `{name}` in {path}. Its documentation says:\n{source(row, 'docstring').strip()}\n"
    else:
        head, body = source(row, "prompt").lstrip("\n"), "    pass"
        prompt = f"Complete `{name}` in {path}, so that it does what its docstring says."
    start, solution = (f"{head}{rest}".rstrip() + "\n" for rest in (body, source(row, "canonical_solution")))

    if language == "Python":
        statements(solution, "canonical_solution")
        verifier = _python(head, name, test)
    else:
        verifier = harnesses.javascript(head, test) if language == "JavaScript" else harnesses.cpp(head, test)
    exposed = shows_all(prompt + start, verifier.get("cases", ()))
    return {
        "family": f"HumanEval/{number}",
        "prompt": prompt,
        "files": {path: start},
        "solution": {path: solution},
        "remark": "cases_shown: its examples are all of its cases; `tasks harden` can add more" * exposed,
        **verifier,
    }


def _python(head: str, name: str, test: str) -> Row:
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
    if inert and (cases := as_cases(checks[0].body, {checks[0].args.args[0].arg: name, name: name})):
        return {"cases": cases}
    # The tests get their own copy of the helpers that they call, which an answer could otherwise rewrite.
    given = [node for node in statements(f"{head}    pass", "prompt") if getattr(node, "name", "") != name]
    run = f"def test_solution():\n    global {name}\n    from solution import {name}\n"
    run += f"    random.seed(0)\n    check({name})\n"
    return {"tests": {TEST_FILE: "\n\n\n".join([*map(ast.unparse, given + body), "import random", run])}}
