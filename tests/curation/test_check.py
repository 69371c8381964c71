"""`tasks check` and `tasks grade`, and what every step of the pipeline does."""

import json

import pytest

from swe17_jax.curation import check
from swe17_jax.grading.verifier import Verifier
from swe17_jax.store.outputs import check_output
from swe17_jax.tasks.files import load_tasks
from tests.support.commands import call

RIGHT, WRONG = "def add(a, b):\n    return a + b\n", "def add(a, b):\n    return a - b\n"
GOOD = {
    "id": "good",
    "prompt": "add() is wrong.",
    "files": {"calc.py": WRONG},
    "solution": {"calc.py": RIGHT},
    "cases": [{"function": "calc:add", "args": [1, 2], "expect": 3}],
}
FAULTS = {
    "no_solution": {"solution": None},
    "solution_fails": {"solution": {"calc.py": "def add(a, b): return 0"}},
    "start_passes": {"files": {"calc.py": "def add(a, b): return b + a"}},
    "solution_visible": {"files": {"calc.py": WRONG, "calc.py.orig": RIGHT}},
    "history_visible": {"files": {"calc.py": WRONG, ".git/HEAD": ""}},
    "broken": {"solution_patch": "--- a/x\n+++ b/x\n@@ -1 +1 @@\n-a\n+b\n"},
}


def write(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def run_check(capsys, folder, *rows, out="out.jsonl"):
    return call(
        capsys, "tasks", "check", f"--tasks={write(folder / 'in.jsonl', *rows)}", f"--out={folder / out}"
    )


def test_each_fault_is_named(capsys, tmp_path):
    told = GOOD | {"id": "told", "prompt": f"Make it\n{RIGHT}"}
    rows = [GOOD | fault | {"id": name} for name, fault in FAULTS.items()]
    status, out, _ = run_check(capsys, tmp_path, *rows, told, GOOD, out="out.jsonl.gz")
    assert status == 0 and [task.id for task in load_tasks(tmp_path / "out.jsonl.gz")] == ["good"]
    assert all(f"dropped {name}: {name}: " in out for name in FAULTS)
    assert "dropped told: solution_visible" in out and "Kept 1 of 8 tasks" in out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl.gz"]


def test_runs_that_disagree_drop_the_task(capsys, tmp_path, monkeypatch):
    real = Verifier.run  # which the solution's first run does not go through
    monkeypatch.setattr(Verifier, "run", lambda self, changes: real(self, {}))
    (tmp_path / "out.jsonl").write_text("earlier")
    status, out, err = run_check(capsys, tmp_path, GOOD)
    assert status == 1 and "dropped good: flaky" in out and "no task was kept" in err
    assert (tmp_path / "out.jsonl").read_text() == "earlier"


def test_an_error_is_no_verdict_and_only_it_is_tried_again(capsys, tmp_path, monkeypatch):
    judged, real = [], check.check_task
    monkeypatch.setattr(
        check, "check_task", lambda task, **rest: judged.append(task.id) or real(task, **rest)
    )
    rows = GOOD, GOOD | {"id": "c", "cases": None, "command": "no-such-compiler"}
    for _ in range(2):
        status, out, err = run_check(capsys, tmp_path, *rows)
        assert status == 1 and "left out c: error" in out and "no-such-compiler" in err
        with open(tmp_path / "out.jsonl.progress", "a") as journal:
            journal.write('\n["cut by a ki')
    assert sorted(judged) == ["c", "c", "good"]
    assert load_tasks(tmp_path / "out.jsonl") == load_tasks(tmp_path / "in.jsonl")[:1]
    run_check(capsys, tmp_path, GOOD | {"prompt": "Changed."})
    assert judged[3:] == ["good"]


@pytest.mark.parametrize(
    ("out", "cause"),
    [("in.jsonl", "also the input"), (".", "not a file"), ("in.jsonl/a", "cannot be written")],
)
def test_a_bad_output_is_refused(capsys, tmp_path, out, cause):
    status, _, err = run_check(capsys, tmp_path, GOOD, out=out)
    assert status == 1 and cause in err


@pytest.mark.parametrize(("out", "cause"), [("gs://bucket/a.jsonl", "an address"), ("new/", "not a file")])
def test_so_is_one_that_would_land_somewhere_else(out, cause):
    with pytest.raises(ValueError, match=cause):
        check_output(out)


def test_a_task_is_judged_again_if_its_repository_has_changed(capsys, tmp_path):
    unjudged = GOOD | {"id": "c", "cases": None, "command": "no-such-compiler"}
    for start, dropped in ((WRONG, False), ("add = int.__add__", True)):
        task = GOOD | {"files": {}, "repo": {"name": "r", "files": {"calc.py": start}}}
        assert ("start_passes" in run_check(capsys, tmp_path, task, unjudged)[1]) == dropped


def run_grade(capsys, folder, *submissions):
    tasks = write(folder / "t.jsonl", GOOD, GOOD | {"id": 7, "cases": None, "command": "no-such-compiler"})
    flags = f"--tasks={tasks}", f"--submissions={write(folder / 's.jsonl', *submissions)}"
    status, out, err = call(capsys, "tasks", "grade", *flags)
    return status, [tuple(json.loads(line).values()) for line in out.splitlines()], err


def test_grade_prints_a_row_for_each_submission_in_order(capsys, tmp_path):
    changes = {"calc.py": f"import time; time.sleep(0.2)\n{RIGHT}"}, {}, {"../x": ""}, {"calc.py": None}
    status, rows, _ = run_grade(capsys, tmp_path, *({"id": "good", "files": files} for files in changes))
    reasons = "passed", "wrong_answer", "bad_files", "exception"
    assert status == 0
    assert [row[:3] for row in rows] == [("good", float(reason == "passed"), reason) for reason in reasons]
    assert [row[3] for row in rows[:2]] == ["", "FAILED calc:add(1, 2) returned -1, not 3"]


def test_grade_gives_no_reward_for_an_error_and_names_a_bad_row(capsys, tmp_path):
    status, rows, err = run_grade(capsys, tmp_path, {"id": 7, "files": {}})
    assert (status, rows[0][:2]) == (1, (7, None)) and "no-such-compiler" in err
    status, rows, err = run_grade(capsys, tmp_path, {"id": "good", "files": {}}, {"id": "x", "files": {}})
    assert (status, rows) == (1, []) and "s.jsonl, line 2: there is no task 'x'" in err


@pytest.mark.parametrize("expected", [["a", "b"], ["b"], ["a", "typo"]])
def test_the_test_that_a_solution_fails_is_named(capsys, tmp_path, expected):
    tests = {"t.py": "import calc\ndef test_a(): assert calc.add(1, 1) == 2\ndef test_b(): assert False\n"}
    row = GOOD | {"cases": None, "tests": tests, "expected": [f"t.py::test_{name}" for name in expected]}
    out = run_check(capsys, tmp_path, row)[1]
    assert f"{'NOT RUN' if 'typo' in expected else 'FAILED'} t.py::test_{expected[-1]}" in out
