import dataclasses
import json
import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swe17_jax.errors import InputError
from swe17_jax.records import Case, Task
from swe17_jax.tasks.files import dump_tasks, hold_out, load_tasks, make_repo, parse_task, parse_tasks

CASE = {"function": "calc:add", "args": [1, 2], "expect": 3}
ROW = {"id": "add", "prompt": "Fix.", "files": {"calc.py": "a"}, "cases": [CASE]}
TASK = Task("add", "Fix.", {"calc.py": "a"}, {}, (Case("calc:add", (1, 2), 3),))

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=4)
KEYS = SCALARS | st.binary(max_size=3) | st.complex_numbers(allow_nan=False) | st.tuples(st.integers())
VALUES = st.recursive(
    KEYS | st.sets(KEYS, max_size=3),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner),
    max_leaves=6,
)


def case(**fields):
    return {"cases": [CASE, {"function": "calc:add", **fields}]}


def test_load(tmp_path):
    (tmp_path / "t.jsonl").write_text(json.dumps(ROW | {"source": "mine", "solution": None, "blank": None}))
    assert load_tasks(tmp_path / "t.jsonl") == [dataclasses.replace(TASK, extra={"source": "mine"})]


def test_optional_forms():
    task = parse_task(ROW | {"id": 7, "family": 0, "files": {}, "solution": {"b.py": "b"}})
    assert task == Task("7", "Fix.", {}, {"b.py": "b"}, TASK.cases, "0")


def test_literals_and_null():
    assert parse_task(ROW | case(args=[], expect=None)).cases[1] == Case("calc:add", (), None)
    task = parse_task(ROW | case(args_literal="[(1,), {2: b'x'}]", expect_literal=" {1, 2}", expect=None))
    assert task.cases[1] == Case("calc:add", ((1,), {2: b"x"}), {1, 2}, literal=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"id": None}, "'id' is missing"),
        ({"id": True}, "'id' must be text"),
        ({"id": " "}, "'id' is blank"),
        ({"prompt": ["a"]}, "'prompt' must be text"),
        ({"prompt": ""}, "'prompt' is blank"),
        ({"prompt": "\ud800"}, "lone surrogate"),
        ({"files": None}, "'files' is missing"),
        ({"files": []}, "'files' must map paths to text"),
        ({"files": {"a.py": 1}}, "'files/a.py' must be text"),
        ({"files": {"../x": ""}}, "'../x' leaves the workspace"),
        ({"solution": {"/x": ""}}, "'/x' leaves the workspace"),
        ({"files": {"a": "", "a/b/c": ""}}, "'a' is both a file and a folder"),
        ({"solution": {"calc.py/x": ""}}, "'calc.py' is both a file and a folder"),
        ({"cases": None}, "no verifier"),
        ({"cases": []}, "'cases' is empty"),
        ({"cases": CASE}, "'cases' must be a list"),
        ({"cases": ["assert f()"]}, "case 1: it must be an object"),
        ({"command": "make test"}, "two verifiers"),
        ({"cases": None, "tests": {"../test_a.py": ""}}, "leaves the workspace"),
        ({"cases": None, "command": "t", "report": "mine"}, "'report' is 'mine', not one of"),
        ({"cases": None, "command": "t", "expected": ["a"]}, "'expected' needs 'report'"),
        ({"image": "python"}, "'image' needs 'command'"),
        ({"timeout_s": "5"}, "'timeout_s' is not a number"),
        ({"repo": "r"}, "no row holds the repo 'r'"),
        (case(function="add", args=[], expect=1), "case 2: .*not 'module:name'"),
        (case(function="calc.py:add", args=[], expect=1), "not 'module:name'"),
        (case(args=[]), "'expect' or 'expect_literal' is missing"),
        (case(args="ab", expect=1), "'args' must be a list"),
        (case(args=[], expect=1, kwargs={}), "unknown field 'kwargs'"),
        (case(args=[], expect=1, expect_literal="1"), "not both"),
        (case(args=[], expect_literal="print(1)"), "not a Python literal"),
        (case(args=[], expect_literal="{[]}"), "not a Python literal"),
        (case(args=[], expect_literal="..."), "not a plain value"),
        (case(args=[], expect_literal="0x" + "f" * 4000), "14,000 bits"),
        (case(args=[], expect_literal="[" * 60 + "]" * 60), "nested more than"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(InputError, match=message):
        parse_task(ROW | change)


def test_duplicate_id_names_both_lines():
    data = "\n".join(json.dumps(ROW | {"id": name}) for name in (7, "x", "7")).encode()
    with pytest.raises(InputError, match="here, line 3: duplicate id '7', first used on line 1"):
        parse_tasks(data, "here")


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(st.lists(VALUES, max_size=2), VALUES)
def test_round_trip(args, expect):
    cases = (Case("a.b:c", tuple(args), expect, literal=True), *TASK.cases)
    tasks = [dataclasses.replace(TASK, cases=cases, solution={"é.py": "\u2028\r\n"}, family="f")]
    data = dump_tasks(tasks)
    assert parse_tasks(data, "x") == tasks
    assert dump_tasks(parse_tasks(data, "x")) == data


def test_a_command_and_lists_as_tables_store_them():
    row = ROW | {
        "cases": None,
        "command": ["node", "a b.js"],
        "report": "tap",
        "expected": '["a"]',
        "timeout_s": 9,
    }
    task = parse_task(row)
    assert (task.command, task.expected, task.timeout_s) == ("node 'a b.js'", ("a",), 9)
    assert parse_tasks(dump_tasks([task]), "x") == [task]
    assert parse_task(ROW | {"cases": json.dumps([CASE])}) == TASK


def test_tasks_share_one_copy_of_a_repository_in_any_order():
    repo = make_repo("r", {"calc.py": "right", "big.py": "BIG"}, {"test_a.py": "HIDDEN"}, ["test_a.py::t"])
    rows = [ROW | {"id": n, "cases": None, "repo": repo.name} for n in range(3)]
    made = [parse_task(row, {repo.name: repo}) for row in rows]
    data = dump_tasks(made)
    assert data.count(b"BIG") == data.count(b"HIDDEN") == data.count(b"::t") == 1
    last, _, first = loaded = parse_tasks(b"".join(data.splitlines(True)[::-1]), "x")
    assert loaded == made[::-1] and first.files == {"calc.py": "a", "big.py": "BIG"}
    assert first.files["big.py"] is last.files["big.py"] and last.expected == ("test_a.py::t",)


def test_dump_does_not_depend_on_the_hash_seed():
    row = ROW | case(args_literal=f"[{set('abcdefgh')}]", expect_literal=f"{set('ijklmnop')}")
    code = f"from swe17_jax.tasks.files import *; print(dump_tasks([parse_task({row})]))"
    env = os.environ | {"PYTHONHASHSEED": "1"}
    other = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert other == f"{dump_tasks([parse_task(row)])}\n"


def tasks(count, families=0):
    return [
        dataclasses.replace(TASK, id=str(n), family=f"f{n % families}" if families else "")
        for n in range(count)
    ]


def test_hold_out_is_stable_as_the_file_grows():
    train, held = hold_out(tasks(1000))
    assert len(train) + len(held) == 1000 and 160 < len(held) < 240
    assert hold_out(tasks(100)[::-1])[1][::-1] == [task for task in held if int(task.id) < 100]


def test_hold_out_keeps_families_whole():
    train, held = hold_out(tasks(200, families=20))
    assert held and {task.family for task in train}.isdisjoint(task.family for task in held)


@pytest.mark.parametrize("fraction", [1e-9, 0.2, 1 - 1e-9])
def test_hold_out_leaves_neither_side_empty(fraction):
    assert [len(side) for side in hold_out(tasks(2), fraction)] == [1, 1]


@pytest.mark.parametrize("few", [tasks(1), tasks(5, families=1)])
def test_too_few_to_hold_out(few):
    with pytest.raises(InputError, match="--eval_tasks"):
        hold_out(few)
