"""Turns Python assertions into cases, where that keeps their meaning."""

import ast
from collections.abc import Mapping, Sequence

from swe17_jax.curation.importing.rows import Row
from swe17_jax.errors import InputError, require
from swe17_jax.grading import syntax
from swe17_jax.tasks.values import literal

MODULE, TEST_FILE = "solution.py", "test_solution.py"


def statements(code: str, field: str) -> list[ast.stmt]:
    """Parses the Python in a row's field, or raises an error that names the field."""
    require(len(code) <= syntax.MAX_SOURCE_MB << 20, f"{field!r} is over {syntax.MAX_SOURCE_MB} MB")
    tree = syntax.parse(code)
    if tree is None:
        raise InputError(f"{field!r} is not valid Python")
    return tree.body


def as_cases(checks: Sequence[ast.stmt], functions: Mapping[str, str]) -> list[Row]:
    """The assertions as cases, or an empty list if any cannot be one.

    `functions` maps the names that the assertions call to those in the solution.
    """
    cases = []
    for check in checks:
        match check:
            case ast.Assert(ast.Constant(True)) | ast.Expr(ast.Constant()) | ast.Pass():
                continue
            case (
                ast.Assert(ast.Compare(ast.Call(ast.Name(name), args, []), [ast.Eq()], [expect]))
                | ast.Assert(ast.Compare(expect, [ast.Eq()], [ast.Call(ast.Name(name), args, [])]))
                | ast.Assert(
                    ast.Compare(
                        ast.Call(ast.Name(name), args, []), [ast.Is()], [ast.Constant(None) as expect]
                    )
                )
            ) if name in functions:
                try:
                    values, result = [ast.literal_eval(arg) for arg in args], ast.literal_eval(expect)
                    spelled = {"args_literal": literal(values), "expect_literal": literal(result)}
                except (ValueError, TypeError, OverflowError):
                    return []
                cases.append({"function": f"solution:{functions[name]}", **spelled})
            case _:
                return []
    return cases


def shows_all(shown: str, cases: Sequence[Row]) -> bool:
    """Whether the arguments of every case appear in a call, spaces and quotes aside."""
    ignored = str.maketrans("", "", " \t\n'\"")
    shown = shown.translate(ignored)
    return bool(cases) and all(
        f"({case['args_literal'][1:-1]})".translate(ignored) in shown for case in cases
    )
