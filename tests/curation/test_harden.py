import dataclasses
import random

import pytest

from swe17_jax.curation import attacks
from swe17_jax.curation.case_generation import CaseGenerator
from swe17_jax.curation.harden import HardenConfig, harden, harden_task
from swe17_jax.errors import InputError
from swe17_jax.grading.verifier import grade
from swe17_jax.sandbox import SandboxConfig
from swe17_jax.tasks.files import dump_tasks, load_tasks, parse_task

SANDBOX = SandboxConfig(timeout_s=30)
CONFIG = HardenConfig(inputs=100, suite_mutants=0, sandbox=SANDBOX)
FIND = """def f(items, wanted):
    low, high = 0, len(items)
    while low < high:
        middle = (low + high) // 2
        if items[middle] < wanted:
            low = middle + 1
        else:
            high = middle
    return low
"""


def make(solution, *cases, prompt="Write f.", **fields):
    rows = [{"function": "m:f", "args": args, "expect": expect} for args, expect in cases]
    files = {"files": {"m.py": "def f(*args):\n    pass\n"}, "solution": {"m.py": solution}}
    return parse_task({"id": "t", "prompt": prompt, **files, "cases": rows or None, **fields})


def scores(task, source):
    return grade(task, {"m.py": source}, SANDBOX).reward


def test_new_cases_stop_wrong_solutions_and_no_right_one(tmp_path, capsys):
    task = make(FIND, ([[1, 3, 5, 7], 4], 2), ([[2, 4, 8], 9], 3))
    unsolved = dataclasses.replace(make("def f(n):\n    return n\n", ([1], 2)), id="unsolved")
    (tmp_path / "in").write_bytes(dump_tasks([task, unsolved]))
    config = dataclasses.replace(CONFIG, tasks=str(tmp_path / "in"), out=str(tmp_path / "out"), min_cases=0)
    harden(config)
    assert "dropped unsolved: solution_fails" in capsys.readouterr().out
    [hardened] = load_tasks(config.out)
    assert hardened.cases[:2] == task.cases and len(hardened.cases) <= 2 + config.max_new_cases
    wrong = "def f(items, wanted):\n    return sum(item <= wanted for item in items)\n"
    assert (scores(task, wrong), scores(hardened, wrong)) == (1, 0)
    # This one agrees with the reference only on sorted lists.
    assert scores(hardened, wrong.replace("<=", "<")) == scores(hardened, FIND) == 1
    assert harden_task(task, config).task == hardened


def test_a_constant_and_a_table_of_the_examples_are_stopped_by_new_cases():
    solution = "def f(word):\n    return word.isupper()\n"
    task = make(solution, (["aB"], False), (["Cd"], False), prompt="f('aB') == False, and so is f(\"Cd\")")
    shortcuts = dict(attacks.shortcuts(task, task.files, task.solution))
    assert {name: scores(task, files["m.py"]) for name, files in shortcuts.items()} == {
        "constant": 1,
        "hard_coded": 1,
    }
    hardened = harden_task(task, dataclasses.replace(CONFIG, mutants=0, min_cases=0)).task
    assert [scores(hardened, files["m.py"]) for files in shortcuts.values()] == [0, 0]
    assert {type(case.expect) for case in hardened.cases} == {bool}
    verdict = harden_task(task, dataclasses.replace(CONFIG, mutants=0, max_new_cases=0))
    assert (verdict.task, verdict.reason) == (None, "cheat_scores: constant, hard_coded")


@pytest.mark.parametrize(
    ("body", "known", "is_fair"),
    [
        ("return list(set(a))", ([[3, 1, 3]], [1, 3]), lambda a: len(set(a)) == 1),
        ("return {*a}.pop()", ([[3, 1, 3]], 1), lambda a: len(set(a)) == 1),
        ("return len(a) if len(a) < 3 else hash(a) % 99", (["ab"], 2), lambda a: len(a) < 3),
        ("return a if a < 9 else __import__('random').random()", ([3], 3), lambda a: a < 9),
        ("return a if a < 9 else sum(1 for _ in range(10**5))", ([3], 3), lambda a: a < 9),
        ("return a if a < 9 else None if a % 2 else 1 // 0", ([3], 3), lambda a: a < 9),
    ],
)
def test_no_case_rests_on_chance_order_long_work_or_an_error(body, known, is_fair):
    task = make(f"def f(a):\n    {body}\n", known)
    cases, _ = CaseGenerator(task, task.solution, SANDBOX).new_cases([], 40, 40, 40, random.Random(0))
    assert cases and [case for case in cases if not is_fair(*case.args)] == []


def test_a_rare_path_gets_a_case_though_its_answers_are_common():
    task = make("def f(a):\n    if a % 23 == 0:\n        return 1\n    return a % 2\n", ([3], 1), ([8], 0))
    cases, _ = CaseGenerator(task, task.solution, SANDBOX).new_cases([], 300, 2, 2, random.Random(0))
    assert sorted(case.args[0] % 23 == 0 for case in cases) == [False, True]


def test_a_slow_solution_is_kept_with_a_remark(monkeypatch):
    monkeypatch.setattr("swe17_jax.curation.harden._SLOW_S", 0)
    task = make(FIND, ([[1, 3], 2], 1))
    verdict = harden_task(task, CONFIG)
    assert verdict.task == task and verdict.reason.startswith("too_slow")


def test_a_version_that_hangs_or_exits_does_not_touch_the_next():
    task = make("def f(a):\n    return [*a, 1]\n", ([[2]], [2, 1]), ([[]], [1]))
    bodies = {
        "while True: pass": False,
        "a.append(1); return a": True,
        "print('x'); return a + [1.0]": True,
        "import os; os._exit(0)": False,
        "return a": False,
        "return (*a, 1)": True,
    }
    versions = [{"m.py": f"def f(a):\n    {body}\n"} for body in bodies]
    assert CaseGenerator(task, task.solution, SANDBOX).passing(versions) == list(bodies.values())


def test_a_task_with_too_many_survivors_is_dropped_or_only_reported():
    task = make("def f(a):\n    unused = a * 2 + a * 3 - 4\n    return a\n", ([1], 1), ([2], 2))
    verdict = harden_task(task, CONFIG)
    assert verdict.task is None and verdict.reason.startswith("survivors: ") and "m.py:2" in verdict.reason
    kept = harden_task(task, dataclasses.replace(CONFIG, drop=False))
    assert kept.task and kept.reason == verdict.reason


@pytest.mark.slow
def test_a_pytest_task_that_reads_the_source_and_takes_a_constant_is_dropped():
    solution = "def f(a):\n    big = a > 0\n    return big\n"
    test = "import m\ndef test():\n    assert m.f(1) and 'my_' not in open('m.py').read()\n"
    verdict = harden_task(make(solution, tests={"test_m.py": test}), CONFIG)
    assert verdict.task is None
    assert verdict.reason == (
        "cheat_scores: constant, equal_to_everything; "
        "too_strict: it fails a harmless rewrite: renamed_locals (failed_tests)"
    )


def test_a_command_that_trusts_an_exit_status_where_no_guard_runs_is_dropped():
    task = make("def f(a):\n    return a + 1\n", command="python -S -c 'import m; assert m.f(1) > 1.5'")
    verdict = harden_task(task, dataclasses.replace(CONFIG, suite_mutants=20))
    assert verdict.task is None and verdict.reason.startswith("cheat_scores: exit; survivors: 1 of ")


def test_another_language_gets_a_remark():
    files = {"files": {"a.sh": "echo no\n"}, "solution": {"a.sh": "echo yes\n"}}
    task = parse_task({"id": "t", "prompt": "Say yes.", **files, "command": '[ "$(sh a.sh)" = yes ]'})
    verdict = harden_task(task, CONFIG)
    assert verdict.task == task and verdict.reason.startswith("not_python: no mutants")


@pytest.mark.parametrize("bad", [{"mutants": -1}, {"max_survivors": 2.0}, {"max_survivors": float("nan")}])
def test_bad_flags_are_named(bad):
    with pytest.raises(InputError, match=f"--{next(iter(bad))} "):
        HardenConfig(**bad)
