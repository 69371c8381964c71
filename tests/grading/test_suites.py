import dataclasses

import pytest

from swe17_jax.errors import BrokenTask, SandboxError
from swe17_jax.grading.predictions import patch_of
from swe17_jax.grading.verifier import Verifier, grade
from swe17_jax.records import Case, Grade, Task, as_text
from swe17_jax.sandbox import SandboxConfig, open_sandbox
from swe17_jax.sandbox.workspace import apply_patch

CONFIG = SandboxConfig(timeout_s=60)
PASSED, FAILED = Grade(1.0, "passed"), Grade(0.0, "failed_tests")
RIGHT, WRONG = "def add(a, b):\n    return a + b\n", "def add(a, b):\n    return a - b\n"
SUITE = """import pytest
from calc import add

@pytest.mark.parametrize("name", ["a b", "c"])
def test_add(name, two):
    assert add(1, two) == 3

def test_that_the_solution_fails():
    assert False

@pytest.mark.skip
def test_skipped(): pass
"""
FIXTURE = "import pytest\n@pytest.fixture\ndef two(): return 2\n"
PYTEST = Task(
    "add",
    "Fix it.",
    {"src/calc.py": WRONG, "pytest.ini": "[pytest]\naddopts = -x --cov\n"},
    {"src/calc.py": RIGHT},
    tests={"tests/check_calc.py": SUITE, "tests/conftest.py": FIXTURE},
)
SHELL = Task(
    "sh", "Say yes.", {"say.sh": "echo no\n"}, {"say.sh": "echo yes\n"}, command='[ "$(sh say.sh)" = yes ]'
)


def test_whatever_passes_with_the_solution_must_pass():
    verifier = Verifier(PYTEST, CONFIG)
    assert verifier.expected() == ["tests/check_calc.py::test_add[a b]", "tests/check_calc.py::test_add[c]"]
    assert verifier.grade({"src/calc.py": "add = lambda a, b: b + a"}) == PASSED
    assert verifier.grade({}) == FAILED
    assert verifier.grade({"src/calc.py": None}) == FAILED
    assert verifier.grade({"src/calc.py": "def add("}) == Grade(0.0, "syntax_error")


def test_without_a_solution_every_test_must_pass_unless_some_are_named():
    task = dataclasses.replace(PYTEST, solution={})
    assert grade(task, PYTEST.solution, CONFIG) == FAILED
    named = dataclasses.replace(task, expected=("tests/check_calc.py::test_add[a b]",))
    assert grade(named, PYTEST.solution, SandboxConfig("unisolated", timeout_s=60)) == PASSED


def test_a_suite_with_no_test_is_no_score():
    with pytest.raises(BrokenTask, match="no test passes"):
        grade(dataclasses.replace(PYTEST, tests={"test_a.py": ""}), PYTEST.solution, CONFIG)


def test_a_suite_that_prints_its_summary_and_never_exits_times_out():
    task = dataclasses.replace(SHELL, command="sh say.sh; echo 'ok 1'; wait", report="tap", expected=("1",))
    hang = {"say.sh": "echo yes; sleep 999"}
    assert grade(task, hang, SandboxConfig(timeout_s=0.5)) == Grade(0.0, "timeout")


def test_a_solution_that_times_out_is_the_tasks_fault():
    with pytest.raises(BrokenTask, match="times out"):
        Verifier(dataclasses.replace(SHELL, command="sleep 999"), SandboxConfig(timeout_s=0.2)).reference()


def test_a_command_without_a_report_is_judged_by_its_status():
    assert [grade(SHELL, changes, CONFIG) for changes in (SHELL.solution, {})] == [PASSED, FAILED]


def test_a_report_file_must_be_written_by_this_run():
    xml = '<testsuite><testcase classname="say" name="yes"/></testsuite>'
    command = f"{SHELL.command} && echo '{xml}' > out/a.xml; true"
    files = {**SHELL.files, "out/a.xml": xml}
    task = dataclasses.replace(SHELL, files=files, command=command, report="junit", report_file="out/*.xml")
    assert [grade(task, changes, CONFIG) for changes in (SHELL.solution, {})] == [PASSED, FAILED]


@pytest.mark.parametrize(
    "fields",
    [
        {"command": "no-such-compiler say.sh"},
        {"command": "no-such-compiler say.sh", "solution": {}},
        {"command": "no-such-compiler say.sh || exit 2", "solution": {}},
        {"command": "no-such-compiler say.sh | cat", "report": "tap", "expected": ("1",)},
    ],
)
def test_a_missing_compiler_is_an_error(fields):
    with pytest.raises(SandboxError, match="no-such-compiler"):
        grade(dataclasses.replace(SHELL, **fields), SHELL.solution, CONFIG)


@pytest.mark.parametrize(
    "fields",
    [
        {"cases": (Case("calc:add", (1, 2), 3),)},
        {
            "tests": {"test_a.py": "def test(): pass", "test_b.py": "import calc\ndef test(): pass"},
            "expected": ("test_a.py::test", "test_b.py::test"),
        },
    ],
)
def test_a_missing_package_is_an_error_only_if_the_solution_needs_it(fields):
    needy = {"calc.py": f"import no_such_package\n{RIGHT}"}
    assert grade(Task("t", "", {}, {"calc.py": RIGHT}, **fields), needy, CONFIG).reward == 0
    with pytest.raises(SandboxError, match=r"sandbox.packages.*no_such_package"):
        grade(Task("t", "", {}, needy, **fields), needy, CONFIG)


@pytest.mark.parametrize(
    ("ending", "result"), [("ok b'", PASSED), ("not ok b'", FAILED), ("'; exit 1", FAILED)]
)
def test_where_no_test_is_named_a_command_must_run_to_its_end(ending, result):
    task = dataclasses.replace(SHELL, solution={}, command=f"echo 'ok 1 - a\n{ending}", report="tap")
    assert grade(task, {}, CONFIG) == result


def test_a_submission_cannot_pass_for_a_missing_compiler():
    task = dataclasses.replace(SHELL, command=". ./say.sh | grep yes; exit ${PIPESTATUS[0]}")
    assert grade(task, {"say.sh": "no-such-program"}, CONFIG) == FAILED


def diff(path, old, new):
    return f"--- a/{path}\n+++ b/{path}\n@@ -1 +1 @@\n-{old}\n+{new}\n"


def test_patches_and_scripts_make_the_start_the_solution_and_the_tests():
    task = Task(
        "p",
        "Say yes.",
        {"say.sh": "echo maybe\n", "run": "true\n"},
        {},
        command="sh run",
        files_patch=diff("say.sh", "echo maybe", "echo no"),
        solution_patch=diff("say.sh", "echo no", "echo yes"),
        tests_patch=diff("run", "true", SHELL.command),
    )
    scripted = dataclasses.replace(task, solution_patch="", solution_command="cat; sed -i s/no/yes/ say.sh")
    assert Verifier(task, CONFIG).solution() == Verifier(scripted, CONFIG).solution()
    assert as_text(Verifier(task, CONFIG).solution()) == SHELL.solution
    assert [grade(task, changes, CONFIG) for changes in (SHELL.solution, {"run": ":"})] == [PASSED, FAILED]


@pytest.fixture
def sandbox():
    opened = open_sandbox(CONFIG)
    yield opened
    opened.close()


def test_a_patch_with_one_bad_hunk_changes_nothing(sandbox):
    sandbox.write("a", "1\n")
    sandbox.write("b", "2\n")
    with pytest.raises(BrokenTask, match="does not apply"):
        apply_patch(sandbox, diff("a", "1", "one") + diff("b", "3", "three"))
    assert (sandbox.read("a"), sandbox.read("b")) == ("1\n", "2\n")


def test_git_applies_a_prediction(sandbox):
    files = {"a b.py": "1\n\f2\n3", "crlf": "1\r\n2\r\n", "gone": "x\n", "same": "s", 'é".txt': "1\n"}
    changes = {"a b.py": "1\n\f2\n4\n", "crlf": "1\r\n3\r\n", "gone": None, "same": "s", 'é".txt': ""}
    changes |= {"new/empty": "", "new/file": "-- no newline"}
    for path, text in files.items():
        sandbox.write(path, text)
    apply_patch(sandbox, patch_of(dataclasses.replace(SHELL, files=files), changes, CONFIG))
    assert {p: sandbox.read(p) for p in sandbox.files()} == {
        p: t for p, t in changes.items() if t is not None
    }
