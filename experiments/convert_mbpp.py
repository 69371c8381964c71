"""Converts MBPP (github.com/google-research/google-research/tree/master/mbpp) to a task file.

python experiments/convert_mbpp.py mbpp.jsonl out.jsonl [--limit N]
"""

import argparse
import ast
import collections
import sys
import warnings
from pathlib import Path
from typing import Any

from swe17_jax.errors import Error, InputError, require
from swe17_jax.jsonl import read_jsonl
from swe17_jax.records import Task
from swe17_jax.tasks.files import dump_tasks, parse_task


def convert(row: dict[str, Any]) -> Task:
    """The task for one row. An InputError says why there is none."""
    require(not row.get("test_setup_code"), "the tests need set-up code")
    code = row["code"].replace("\r\n", "\n").rstrip() + "\n"
    functions = {node.name: node for node in _parse(code) if isinstance(node, ast.FunctionDef)}
    cases, names = [], set()
    for test in row["test_list"]:
        match _parse(test):
            case [ast.Assert(ast.Compare(ast.Call(ast.Name(name), args, []), [ast.Eq()], [expect]))] if (
                name in functions
            ):
                names.add(name)
                cases.append(
                    {
                        "function": f"solution:{name}",
                        "args_literal": _literal(ast.List(args, ast.Load())),
                        "expect_literal": _literal(expect),
                    }
                )
            case _:
                raise InputError("a test is not `assert function(arguments) == value`")
    require(len(names) == 1, "the tests do not call exactly one function")
    function = functions[names.pop()]
    return parse_task(
        {
            "id": f"mbpp-{row['task_id']}",
            "prompt": f"{row['text'].strip()}\nFor example: {row['test_list'][0].strip()}",
            "files": {"solution.py": f"def {function.name}({ast.unparse(function.args)}):\n    pass\n"},
            "solution": {"solution.py": code},
            "cases": cases,
        }
    )


def _parse(source: str) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings(action="ignore"):  # MBPP has patterns such as "\d" outside raw strings
            return ast.parse(source).body
    except SyntaxError:
        raise InputError("the code or a test does not compile") from None


def _literal(node: ast.expr) -> str:
    try:
        ast.literal_eval(node)
    except (ValueError, TypeError):
        raise InputError("an argument or an expected value is not a literal") from None
    return ast.unparse(node)


def main() -> None:
    parser = argparse.ArgumentParser(description="Converts MBPP to a task file.")
    parser.add_argument("input", type=Path, help="mbpp.jsonl")
    parser.add_argument("out", type=Path)
    parser.add_argument("--limit", type=int, help="stop after this many tasks")
    args = parser.parse_args()
    if args.limit is not None and args.limit < 1:
        parser.error("--limit must be at least 1")

    tasks: list[Task] = []
    skipped: collections.Counter[str] = collections.Counter()
    for number, row in read_jsonl(args.input):
        for field in ("task_id", "text", "code", "test_list"):
            require(field in row, f"{args.input}, line {number}: {field!r} is missing, so this is not MBPP")
        try:
            tasks.append(convert(row))
        except InputError as error:
            skipped[str(error)] += 1
        if len(tasks) == args.limit:
            break
    args.out.write_bytes(dump_tasks(tasks))
    print(f"wrote {len(tasks)} tasks to {args.out}; skipped {skipped.total()} rows")
    for reason, count in skipped.most_common():
        print(f"{count:6}  {reason}")


if __name__ == "__main__":
    try:
        main()
    except (Error, OSError) as error:
        sys.exit(str(error))
