import ast
import collections
import copy
import hashlib
import math

import pytest

from swe17_jax.presets.default import repair_tasks


@pytest.fixture(scope="module")
def split():
    return repair_tasks()


@pytest.fixture(scope="module")
def tasks(split):
    return split[0] + split[1]


@pytest.fixture(scope="module")
def families(tasks):
    """One task of each function."""
    return {task.family: task for task in tasks}


def load(files, name):
    namespace = {}
    exec(files["main.py"], namespace)
    return namespace[name]


def passes(function, case):
    try:
        result = function(*copy.deepcopy(case.args))
    except Exception:
        return False
    if {type(result), type(case.expect)} in ({float}, {float, int}):
        return math.isclose(result, case.expect, rel_tol=1e-9)
    return result == case.expect


def solves(function, task):
    return all(passes(function, case) for case in task.cases)


def test_counts(split, tasks):
    assert [len(side) for side in split] == [540, 180]
    assert len({task.id for task in tasks}) == 720
    assert len({task.files["main.py"] for task in tasks}) == 720
    assert list(collections.Counter(task.family for task in tasks).values()) == [3] * 240
    assert [task.id for task in tasks if not 4 <= len(task.cases) <= 6] == []


def test_whole_functions_are_held_out_by_hash(split):
    train, held_out = ({hashlib.sha256(task.family.encode()).hexdigest() for task in side} for side in split)
    assert train.isdisjoint(held_out)
    assert max(held_out) < min(train)


def test_every_solution_passes(tasks):
    assert [task.id for task in tasks if not solves(load(task.solution, task.family), task)] == []


def test_every_bug_fails(tasks):
    assert [task.id for task in tasks if solves(load(task.files, task.family), task)] == []


def test_no_constant_passes(families):
    assert [n for n, task in families.items() if solves(lambda *_, t=task: t.cases[0].expect, task)] == []


def test_no_two_bodies_are_the_same(families):
    names_by_body = collections.defaultdict(list)
    for name, task in families.items():
        (definition,) = ast.parse(task.solution["main.py"]).body
        (statement,) = definition.body
        renamed = {arg.arg: f"_{i}" for i, arg in enumerate(definition.args.args)}
        for node in ast.walk(statement):
            if isinstance(node, ast.Name):
                node.id = renamed.get(node.id, node.id)
        names_by_body[ast.unparse(statement)].append(name)
    assert [names for names in names_by_body.values() if len(names) > 1] == []


def test_no_function_solves_another(families):
    """In particular, a memorised training answer solves no held-out task."""
    references = {name: load(task.solution, name) for name, task in families.items()}
    assert [
        (other, name)
        for name, task in families.items()
        for other, reference in references.items()
        if other != name
        and reference.__code__.co_argcount == len(task.cases[0].args)
        and solves(reference, task)
    ] == []


def test_one_task_in_full(tasks):
    (task,) = (task for task in tasks if task.id == "is_even-0")
    assert task.prompt == "is_even should return True if n is even."
    assert task.files == {"main.py": "def is_even(n):\n    return n % 2 == 1\n"}
    assert task.solution == {"main.py": "def is_even(n):\n    return n % 2 == 0\n"}
    assert task.family == "is_even"
    assert {case.function for case in task.cases} == {"main:is_even"}


@pytest.mark.parametrize(
    ("name", "args", "expect", "literal"),
    [
        ("divide", (7, 2), 3.5, False),
        ("is_adult", (18,), True, False),
        ("split_lines", ("a\nb",), ["a", "b"], False),
        ("get_or_none", ({}, "x"), None, False),
        ("make_dict", (["a"], [1]), {"a": 1}, False),
        ("swap", (1, 2), (2, 1), True),
        ("list_pairs", ({"a": 1},), [("a", 1)], True),
        ("set_union", ({1, 2}, {2, 3}), {1, 2, 3}, True),
    ],
)
def test_expected_values(families, name, args, expect, literal):
    (case,) = (case for case in families[name].cases if case.args == args)
    assert (case.expect, type(case.expect), case.literal) == (expect, type(expect), literal)
