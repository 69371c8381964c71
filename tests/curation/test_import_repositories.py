"""`tasks import` of SWE-bench and SWE-smith, against their own packages. Tasks run without their image."""

# ruff: noqa: F811

import dataclasses
import json
import subprocess
import sys

import pytest

from swe17_jax.curation.check import check_task
from swe17_jax.curation.importing import diffs
from swe17_jax.errors import Error, InputError
from swe17_jax.grading import official
from swe17_jax.grading.predictions import patch_of
from swe17_jax.grading.verifier import Verifier
from swe17_jax.sandbox import SandboxConfig
from swe17_jax.sandbox.workspace import at_start
from tests.support.importing import DATA, imported, write  # noqa: F401

SANDBOX = SandboxConfig(timeout_s=60)


def diff(path, old, new):
    head = f"diff --git a/{path} b/{path}\n"
    if old is None:
        return f"{head}new file mode 100644\n--- /dev/null\n+++ b/{path}\n@@ -0,0 +1 @@\n+{new}\n"
    return f"{head}--- a/{path}\n+++ b/{path}\n@@ -1 +1 @@\n-{old}\n+{new}\n"


TEST = "def test_n(): assert __import__('calc').n == 2"
SWEBENCH = {
    "instance_id": "Pallets__flask-1",
    "repo": "pallets/flask",
    "version": "2.3",
    "problem_statement": "n is wrong.",
    "hints_text": "It is 2.",
    "patch": diff("calc.py", "n = 1", "n = 2"),
    "test_patch": diff("test_$(x);.py", None, TEST) + diff("data.txt", None, "1"),
    "FAIL_TO_PASS": '["test_$(x);.py::test_n"]',
    "PASS_TO_PASS": "[]",
}
SWESMITH = {
    "instance_id": "mewwts__addict.75284f95.pr_1",
    "repo": "swesmith/mewwts__addict.75284f95",
    "image_name": "swesmith.x86_64.mewwts__addict.75284f95",
    "problem_statement": "n is wrong.",
    "patch": diff("calc.py", "n = 2", "n = 1"),
    "FAIL_TO_PASS": ["test_calc.py::test_n"],
    "PASS_TO_PASS": [],
}
SCRIPTED = SWEBENCH | {
    "repo": "me/calc",
    "image": "me/calc:1",
    "log_parser": "parse_log_gotest",
    "test_patch": diff("check.sh", None, "grep -q 2 calc.py && echo '--- PASS: TestN (0.00s)'"),
    "FAIL_TO_PASS": ["TestN"],
    "PASS_TO_PASS": [],
    "eval_script": "#!/bin/bash\nset -uxo pipefail\ngit checkout abc\nrm -f check.sh\n"
    "git apply -v - <<'EOF_1'\nexit\nEOF_1\n: '>>>>> Start Test Output'\nbash check.sh\n"
    ": '>>>>> End Test Output'\ntrue\n",
}


def without_image(task, files):
    command = f'pytest() {{ python -m pytest "$@"; }}\n{task.command}'
    return dataclasses.replace(task, image="", workdir="", files=files, command=command)


@pytest.mark.parametrize(
    ("row", "name", "files"),
    [
        (SWEBENCH, "swebench/sweb.eval.x86_64.pallets_1776_flask-1:latest", {"calc.py": "n = 1\n"}),
        (SCRIPTED, "me/calc:1", {"calc.py": "n = 1\n"}),
        (
            SWESMITH,
            "swebench/swesmith.x86_64.mewwts_1776_addict.75284f95",
            {"calc.py": "n = 2\n", "test_calc.py": TEST},
        ),
    ],
    ids=["SWE-bench", "with its script", "SWE-smith"],
)
def test_a_row_starts_broken_and_its_solution_passes(imported, row, name, files):
    [task] = imported(row)
    assert (task.id, task.image, task.workdir) == (row["instance_id"], f"docker.io/{name}", "/testbed")
    assert task.prompt == "n is wrong."
    assert check_task(without_image(task, files), SANDBOX, 1).reason == ""
    with at_start(SANDBOX, without_image(task, files)) as sandbox:
        assert sandbox.files() == ["calc.py"]


# It prints a row for each repository and version that swebench knows, and for each of swesmith's profiles,
# with the lines that the official script runs between its two marks, and the parser that it uses.
EVERY_ROW = """
import json, sys
from swebench.harness.constants import FAIL_ONLY_REPOS, MAP_REPO_VERSION_TO_SPECS
from swebench.harness.log_parsers import MAP_REPO_TO_PARSER
from swebench.harness.test_spec import test_spec
from swesmith.profiles import registry

test_spec.make_env_script_list = test_spec.make_repo_script_list = lambda *_: []  # these would download
bench, smith = json.load(sys.stdin)
found = []
for repo in MAP_REPO_TO_PARSER.keys() - FAIL_ONLY_REPOS:
    for version in MAP_REPO_VERSION_TO_SPECS.get(repo, ()):
        row = bench | {"instance_id": f"a-{len(found)}", "repo": repo, "version": version, "base_commit": "c"}
        steps = test_spec.make_test_spec(row).eval_script_list
        found.append([row, steps, "swebench:" + MAP_REPO_TO_PARSER[repo].__name__])
for profile in registry.values():
    row = smith | {"instance_id": f"{profile.repo_name}.a", "repo": profile.mirror_name}
    found.append([row, [profile.get_test_cmd(row)[0]], "swesmith:" + profile.repo_name])
print(json.dumps(found))
"""


def test_every_official_repository_and_version_gets_its_own_command_and_parser(imported):
    rows = SWEBENCH | {"test_patch": diff("tests/a/test_b.py", "1", "2")}, SWESMITH
    output = subprocess.check_output([sys.executable, "-c", EVERY_ROW], input=json.dumps(rows).encode())
    wanted = {row["instance_id"]: (row, steps, report) for row, steps, report in json.loads(output)}
    repos = {row["repo"] for row, _, _ in wanted.values()}
    assert {"rubocop/rubocop", "google/gson", "redis/redis", "preactjs/preact", "tokio-rs/tokio"} < repos
    tasks = imported(*(row for row, _, _ in wanted.values()))
    assert len(tasks) == len(wanted) > 700
    own = ("git apply", "git checkout c ", "git status", "git show", "git -c core.fileMode=false diff c")
    for task in tasks:
        _, steps, report = wanted[task.id]
        ours = task.command.replace("\nstatus=$?", "")
        assert "\n".join(step for step in steps if not step.startswith(own)) in ours, task.id
        assert task.report == report and "git apply" not in ours


def test_a_test_patch_that_only_renames_a_file_runs_it(imported):
    rename = "diff --git a/old.py b/test_new.py\n"
    rename += "similarity index 100%\nrename from old.py\nrename to test_new.py\n"
    [task] = imported(SWEBENCH | {"test_patch": rename, "FAIL_TO_PASS": ["test_new.py::test_n"]})
    assert check_task(without_image(task, {"calc.py": "n = 1\n", "old.py": TEST}), SANDBOX, 1).reason == ""


@pytest.mark.parametrize(
    ("parser", "log", "test"),
    [
        ("parse_log_pytest", "PASSED                    [100%]", "[100%]"),
        ("parse_log_pytest_options", "PASSED t.py::test[/tmp/a/b.py]", "t.py::test[/b.py]"),
        ("parse_log_matplotlib", "PASSED t.py::test[MouseButton.LEFT]", "t.py::test[1]"),
        ("parse_log_pytest_v2", "PASSED t.py::test[a b]", "t.py::test[a b]"),
        ("parse_log_maven", "+ mvnd test -Dtest=a.B#c\n[INFO] BUILD SUCCESS\n+ mvnd -Dtest=d", "a.B#c"),
    ],
)
def test_an_id_is_spelled_as_the_official_parser_spells_it(imported, parser, log, test):
    [task] = imported(SCRIPTED | {"log_parser": parser, "FAIL_TO_PASS": [test]})
    assert official.results(task, f"PASSED early\n{official.START}\n{log}\n{official.END}", {})[0][test]
    assert "early" not in official.results(task, f"PASSED early\n{official.START}\n{log}", {})[0]


def test_a_log_that_breaks_the_parser_passes_nothing(imported):
    [task] = imported(SCRIPTED | {"log_parser": "parse_log_doctest"})
    assert official.results(task, "<doctest><</doctest>", {}) == ({}, frozenset())


@pytest.mark.parametrize(
    ("solution", "answer", "reward"),
    [
        ("PASS PASS", "PASS PASS", 1),
        ("PASS SKIP", "PASS SKIP", 1),
        ("PASS PASS", "PASS SKIP", 0),  # which the official grader accepts
        ("PASS SKIP", "SKIP SKIP", 0),
        ("SKIP PASS", "SKIP PASS", 0),
    ],
)
def test_a_skip_is_excused_only_where_the_solution_has_it_too(imported, solution, answer, reward):
    script = 'read a b <calc.py; echo "--- $a: TestN (0s)"; echo "--- $b: TestOld (0s)"'
    patches = {"test_patch": diff("check.sh", None, script), "patch": diff("calc.py", "FAIL PASS", solution)}
    [task] = imported(SCRIPTED | patches | {"PASS_TO_PASS": ["TestOld"]})
    verifier = Verifier(without_image(task, {"calc.py": "FAIL PASS\n"}), SANDBOX)
    assert verifier.grade({"calc.py": f"{answer}\n"}).reward == reward


def test_a_printed_pass_does_not_outweigh_pytests_own_word(imported):
    [task] = imported(SWEBENCH)
    forgery = "import atexit\nn = 1\natexit.register(print, 'PASS' + 'ED', 'test_$(x);.py::test_n')\n"
    verifier = Verifier(without_image(task, {"calc.py": "n = 1\n"}), SANDBOX)
    trial = verifier.run({"calc.py": forgery})
    assert trial.excused == set(task.expected) and verifier.judge({"calc.py": forgery}, trial).reward == 0


def test_what_git_ignores_is_neither_predicted_nor_graded(imported):
    check = "cat calc.py target/* | grep -q 2 && echo '--- PASS: TestN (0.00s)'"
    [task] = imported(SCRIPTED | {"test_patch": diff("check.sh", None, check)})
    task = without_image(task, {"calc.py": "n = 1\n", ".gitignore": "target/\n*.py\n"})
    patch = patch_of(task, {"calc.py": "n = 3\n", "target/out": "2\n"}, SANDBOX)
    assert "+n = 3" in patch and "target" not in patch
    assert Verifier(task, SANDBOX).grade({"target/out": "2\n"}).reward == 0


def test_without_the_extra_the_error_names_it(imported, monkeypatch):
    monkeypatch.setattr(official, "_worker", official._worker.__wrapped__)
    monkeypatch.setitem(sys.modules, "swesmith", None)
    with pytest.raises(Error, match=r"swe17_jax\[swebench\]"):
        imported(SWEBENCH)
    assert imported(SWEBENCH, command="pytest -rA {tests}", report="pytest")


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (SWEBENCH | {"repo": "redis/redis"}, "repository: swebench has no command for redis/redis 2.3"),
        (SWESMITH | {"instance_id": "me__calc.1234abcd.a"}, "repository:"),
        (SWESMITH | {"problem_statement": ""}, "no_prompt:"),
        (SWESMITH | {"FAIL_TO_PASS": []}, "no_tests:"),
        (SWESMITH | {"patch": "diff --git a/x b/x\nGIT binary patch\n"}, "patch:"),
        (SCRIPTED | {"log_parser": "parse_log_new"}, "log_parser: swebench has no parse_log_new"),
        (SCRIPTED | {"eval_type": "fail_only"}, "eval_type:"),
    ],
)
def test_a_row_that_cannot_run_is_dropped_by_name(imported, capsys, row, reason):
    assert len(imported(row, SWEBENCH | {"instance_id": "other"})) == 1
    assert f"dropped {row['instance_id']}: {reason}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"patch": "fix it"}, "not a unified diff"),
        ({"patch": SWEBENCH["patch"].removesuffix("+n = 2\n")}, "cut short"),
        ({"FAIL_TO_PASS": None}, "'FAIL_TO_PASS' is missing"),
        ({"instance_id": "a b"}, "'instance_id' is 'a b'"),
    ],
)
def test_a_bad_row_stops_the_import(imported, change, message):
    with pytest.raises(InputError, match=f"row 2: .*{message}"):
        imported(SWESMITH, SWEBENCH | change)


def test_flags_stand_in_for_the_tables(imported):
    flags = {"command": "run {tests}", "report": "tap", "image": "local/{id}", "workdir": "/src"}
    [task] = imported(SWEBENCH | {"repo": "me/calc"}, **flags)
    assert (task.command, task.report) == ("run 'test_$(x);.py' data.txt", "tap")
    assert (task.image, task.workdir) == ("local/pallets__flask-1", "/src")


def test_a_reversed_patch_undoes_what_git_made(tmp_path):
    def git(*args, stdin=None):
        return subprocess.run(
            ["git", *args], cwd=tmp_path, input=stdin, capture_output=True, check=True
        ).stdout

    def tree():
        git("add", "-A")
        return git("write-tree").decode().strip()

    git("init")
    long = "".join(f"{i}\n" for i in range(30))
    write(
        tmp_path, {"a b": "-- a/x\nsame\nend", "gone": "x\n", "old": long, "é": "1\r\n", "run": "", "nil": ""}
    )
    before = tree()
    for name in ("gone", "old", "nil"):
        (tmp_path / name).unlink()
    write(tmp_path, {"a b": "++ b/x\nsame\nlast", "made": "y\n", "new": long + "more\n", "é": "2\r\n"})
    (tmp_path / "run").chmod(0o755)
    patch = git("diff", "-M", before, tree()).decode()
    assert diffs.paths(patch) == ["a b", "made", "new", "é"]
    git("apply", stdin=diffs.reverse(patch).encode())
    assert tree() == before


def test_a_patch_with_windows_line_endings_may_add_and_delete_files():
    patch = (
        "diff --git a/gone b/gone\ndeleted file mode 100644\n--- a/gone\n+++ /dev/null\n@@ -1 +0,0 @@\n-x\n"
        "diff --git a/made b/made\nnew file mode 100644\n--- /dev/null\n+++ b/made\n@@ -0,0 +1 @@\n+y\n"
    )
    assert diffs.paths(patch.replace("\n", "\r\n")) == diffs.paths(patch) == ["made"]


@pytest.mark.skipif(not DATA.exists(), reason="needs the public sets")
def test_real_rows(imported):
    tasks = {task.id: task for task in imported(path=DATA / "swebench/lite.jsonl.gz")}
    assert len(tasks) == 300 and " sitemaps_tests.test_http " in tasks["django__django-16255"].command
    online = [name for name, task in tasks.items() if task.network_for]
    assert online == [name for name in tasks if name.startswith("psf__requests")]
    patches = [task.solution_patch for task in tasks.values()][:20]
    assert all(diffs.reverse(diffs.reverse(patch)) == patch for patch in patches)
    [task] = imported(path=DATA / "swesmith/pandas-dev__pandas.95280573.pr_53652.json")
    log = (DATA / "swesmith/run_evaluation" / task.id / "test_output.txt").read_text()
    assert official.results(task, log, {})[0] == dict.fromkeys(task.expected, True)
    assert " --verbose pandas/tests/indexing/test_datetime.py" in task.command
