"""`tasks import --commits`, and `eval --oracle` on what it makes."""

# ruff: noqa: F811

import dataclasses
import json
import subprocess

import pytest

from swe17_jax.curation.check import check_task
from swe17_jax.errors import InputError
from swe17_jax.sandbox import SandboxConfig
from swe17_jax.tasks.files import dump_tasks
from tests.support.commands import call
from tests.support.importing import imported, write  # noqa: F401

ADD, HALF = "def add(a, b):\n    return a + b\n", "def half(a):\n    return a / 2\n"
TEST_ADD = "import calc\n\ndef test_add():\n    assert calc.add(1, 2) == 3\n"
TEST_HALF = (
    "import os, calc\n\ndef test_half():\n    assert calc.half(1) == 0.5 and not os.path.exists('old.py')\n"
)
COMMITS = [
    (
        "Begin",
        {
            "calc.py": ADD.replace("+", "-"),
            "old.py": "1\n",
            "README": "r\n" * 999,
            ".env": "KEY=1",
            "logo": b"\0",
        },
    ),
    (
        "Make add add\n\nIt subtracted.\n\nSigned-off-by: A <a@b>",
        {"calc.py": ADD, "tests/test_add.py": TEST_ADD},
    ),
    ("Only a note", {"NOTES": "n\n"}),
    ("Add half, and drop old.py", {"calc.py": ADD + HALF, "old.py": None, "tests/test_half.py": TEST_HALF}),
    ("Tidy", {"calc.py": f"{ADD}\n{HALF}", "tests/test_add.py": f"{TEST_ADD}\n"}),
]


@pytest.fixture
def repo(tmp_path):
    folder = tmp_path / "calc"
    subprocess.run(["git", "init", "-q", folder], check=True)
    git = ["git", "-C", folder, "-c", "user.name=a", "-c", "user.email=a@b"]
    for message, files in COMMITS:
        write(folder, files)
        for path in (path for path, text in files.items() if text is None):
            (folder / path).unlink()
        subprocess.run([*git, "add", "-A"], check=True)
        subprocess.run([*git, "commit", "-qm", message], check=True)
    write(folder, {"calc.py": "not committed"})
    return folder


def test_each_commit_that_changes_code_and_tests_is_a_task(imported, repo, tmp_path):
    fix, feature, tidy = tasks = imported(path=repo, commits="HEAD~4..HEAD")
    assert fix.prompt == "Make add add\n\nIt subtracted."
    assert sorted(fix.files) == ["README", "calc.py", "old.py"] and fix.solution == {"calc.py": ADD}
    assert "tests/test_half.py" not in feature.files and len(feature.tests) == 2
    assert (tmp_path / "out.jsonl").read_text().count("r\\n" * 999) == 1
    reasons = [check_task(task, SandboxConfig(), 1).reason for task in tasks]
    assert reasons == ["", "", "start_passes: there is nothing to fix"]
    assert imported(path=repo, commits="HEAD", ids=tidy.id) == [tidy]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"commits": "v9..HEAD"}, "bad revision"),
        ({"commits": "--output=x"}, "bad revision"),
        ({"commits": "HEAD~3..HEAD~2"}, "none of the 1 commits"),
        ({"commits": "HEAD", "image": "a"}, "takes no --image"),
    ],
)
def test_a_bad_range_is_named(imported, repo, flags, message):
    with pytest.raises(InputError, match=message):
        imported(path=repo, **flags)


def test_the_oracle_scores_solutions_and_tells_a_failure_from_an_error(imported, repo, tmp_path, capsys):
    right, other, _ = imported(path=repo, commits="HEAD")
    wrong = dataclasses.replace(other, solution_patch="", expected=("tests/test_half.py::test_half",))
    online = dataclasses.replace(right, id="online", network_for="verifier")
    (tmp_path / "tasks.jsonl").write_bytes(dump_tasks([right, wrong, online]))
    flags = "eval", "--oracle", f"--tasks={tmp_path}/tasks.jsonl"
    capsys.readouterr()

    status, out, err = call(capsys, *flags, "--json", f"--predictions={tmp_path}/patches.jsonl")
    result = json.loads(out)
    assert (status, result["pass@1"], list(result["failed"])) == (1, 0.5, [wrong.id])
    assert 0 < result["pass@1/low"] < 0.5
    assert "needs the network" in result["task_errors"]["online"] and "could not be graded" in err
    rows = [json.loads(line) for line in (tmp_path / "patches.jsonl").read_text().splitlines()]
    assert len(rows) == 2 and "+    return a + b" in rows[0]["model_patch"]

    status, out, _ = call(capsys, *flags, "--sandbox.network=verifier")
    assert status == 0 and "2 of 3 solutions pass" in out and f"failed {wrong.id}: " in out
    assert "takes no --model" in call(capsys, *flags, "--model=any")[2]
