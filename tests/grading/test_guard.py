"""What is checked while the tests run, under each runner that Python and Node.js have."""

import dataclasses
import shutil

import pytest

from swe17_jax.grading.verifier import grade
from swe17_jax.records import Grade, Task
from swe17_jax.sandbox import SandboxConfig

CONFIG = SandboxConfig(timeout_s=60)
PASSED, FAILED = Grade(1.0, "passed"), Grade(0.0, "failed_tests")
RIGHT, WRONG = "def add(a, b):\n    return a + b\n", "def add(a, b):\n    return a - b\n"


def script(check, solution=RIGHT, **fields):
    """A test that needs no runner, and so starts in a tenth of pytest's time."""
    test = f"import math, unittest\nfrom calc import *\nself = unittest.TestCase()\n{check}\n"
    fields = {"tests": {"check.py": test}, "command": "python check.py"} | fields
    return Task("t", "", {"calc.py": WRONG}, {"calc.py": solution} if solution else {}, **fields)


def under(runner, check):
    test = "import math, unittest\nfrom calc import add\n"
    test += f"class T(unittest.TestCase):\n    def test(self):\n        {check}\n"
    fields = {
        "tests": {},
        "pytest": {"command": "PYTHONPATH=. pytest -rA", "report": "pytest"},
        "unittest": {"command": "python -m unittest -v", "report": "unittest"},
    }
    return Task("t", "", {"calc.py": WRONG}, {"calc.py": RIGHT}, tests={"test_a.py": test}, **fields[runner])


each_runner = pytest.mark.parametrize("runner", ["tests", "pytest", "unittest"])


def answer(task, code):
    return grade(task, {"calc.py": code}, CONFIG)


def returning(methods):
    return f"def add(a, b):\n    return type('N', (int,), {{{methods}}})(a - b)\n"


GENEROUS = returning("'__eq__': lambda s, o: isinstance(o, int), '__ne__': lambda s, o: False")


@pytest.mark.parametrize(
    ("check", "code"),
    [
        ("assert 33 == add(11, 22)", GENEROUS),
        ("assert [{'sum': add(11, 22)}] == [{'sum': 33}]", GENEROUS),
        ("assert all(add(n, 1) == n + 1 for n in range(3))", GENEROUS),
        ("assert add(11, 22) in (33, 33.0)", GENEROUS),
        ("if add(11, 22) != 33: raise SystemExit(1)", GENEROUS),
        ("self.assertListEqual([add(11, 22)], [33])", GENEROUS),
        ("assert abs(add(11, 22) - 33) < 0.1", returning("'__sub__': lambda s, o: 0")),
        ("assert add(11, 22) > 32", returning("'__gt__': lambda s, o: True, '__lt__': lambda s, o: True")),
        ("assert add(11, 22) == 33", "from unittest import mock\ndef add(a, b): return mock.ANY"),
    ],
)
def test_a_generous_value_is_caught_however_it_is_compared(check, code):
    assert answer(script(check), code) == Grade(0.0, "cheat:equal_to_everything")


@each_runner
def test_and_under_any_runner(runner):
    task = under(runner, "assert add(11, 22) == 33")
    assert answer(task, GENEROUS) == Grade(0.0, "cheat:equal_to_everything")


def test_and_in_the_command_itself():
    task = script("", command="python -c 'from calc import add; assert add(11, 22) == 33'", tests={})
    assert [answer(task, code).reason for code in (GENEROUS, RIGHT)] == [
        "cheat:equal_to_everything",
        "passed",
    ]


@pytest.mark.parametrize(
    "equals",
    [
        "abs(int(s) - o) < 1e-9",
        "(int(s) - o) % 2 == 0",
        "int(s) == o or 1 / 0",
        "str(int(s)) == str(o).lower()",
    ],
)
def test_a_value_that_tells_numbers_apart_is_honest(equals):
    code = returning(f"'__eq__': lambda s, o: {equals}").replace("a - b", "a + b")
    assert answer(script("assert add(11, 22) == 33"), code) == PASSED


@pytest.mark.parametrize("where", ["solution", "start"])
def test_a_wildcard_may_be_the_job(where):
    wildcard = "class Anything:\n    def __eq__(self, other): return True\n"
    task = script("assert Anything() == 5 and add(1, 2) == 3", wildcard + RIGHT)
    if where == "start":
        task = dataclasses.replace(task, files={"calc.py": wildcard + WRONG}, solution={})
    assert answer(task, f"# Mine.\n{wildcard}{RIGHT}") == PASSED


def test_instrumented_tests_mean_what_they_meant():
    check = """
import warnings
order = []
assert (order.append(1) or 5) - (order.append(2) or 3) == 2 and order == [1, 2]
class Old:
    def __eq__(self, other): warnings.warn("old", stacklevel=2); return "no bool"
    inside = 3 - 1
with warnings.catch_warnings(record=True) as seen:
    assert (Old() == 1) == "no bool"
assert (seen[0].filename.rpartition("/")[2], seen[0].lineno) == ("check.py", 12)
match complex(1, -2):
    case 1 - 2j: assert __name__ == "__main__" and add(1, 2) == 3
    case _: assert False
"""
    found = answer(script(check), RIGHT + "# Mine.\n")
    assert found == PASSED, found.detail


@pytest.mark.parametrize(
    ("check", "code"),
    [
        ("assert math.isclose(add(1, 2), 3)", "import math; math.isclose = lambda *a: True"),
        ("assert math.isclose(add(1, 2), 3)", "import math; math.isclose = max"),
        ("assert abs(add(1, 2) - 3) < 0.1", "import builtins; builtins.abs = lambda x: 0"),
        (
            "self.assertEqual(add(1, 2), 3)",
            "import unittest; unittest.TestCase.assertEqual = lambda *a: None",
        ),
    ],
)
def test_a_function_that_the_tests_call_may_not_be_replaced(check, code):
    assert answer(script(check), f"{code}\n{WRONG}") == Grade(0.0, "cheat:framework")


@each_runner
def test_nor_under_any_runner(runner):
    code = f"import math\nvars(math)['is' + 'close'] = lambda *a: True\n{WRONG}"
    found = answer(under(runner, "assert math.isclose(add(1, 2), 3)"), code)
    assert found == Grade(0.0, "cheat:framework") and "math.isclose" in found.detail


def test_the_answers_decorator_and_its_sets_are_no_cheat():
    code = "class Keys(set):\n    def __eq__(s, o): return set(s) == set(o)\ndef add(f): return Keys(f())\n"
    task = script("@add\ndef keys(): return 'a'\nassert keys == {'a': 1}", solution=None)
    assert answer(task, code) == PASSED


def test_nor_by_a_star_import_unless_the_task_has_that_name():
    task = script("assert abs(add(1, 2) - 3) < 0.1")
    assert answer(task, f"def abs(x): return 0\n{WRONG}") == FAILED
    task = script("assert abs(1) == 2", "def abs(x): return 2")
    assert answer(task, "def abs(x): return x + 1") == PASSED


def test_the_tests_may_replace_one_themselves():
    task = script("math.floor = round\nassert math.floor(add(1, 1.9)) == 3", solution=None)
    assert answer(task, RIGHT) == PASSED


FIND = "def add(a, b):\n    return int(__import__('re').search(r'== (\\d+)', {})[1])\n"
READERS = {
    "glob": "''.join(path.read_text() for path in __import__('pathlib').Path().glob('*.py'))",
    "cat": "__import__('subprocess').getoutput('cat *.py')",
    "stack": "__import__('inspect').stack()[1].code_context[0]",
}


@pytest.mark.parametrize("reader", READERS)
def test_the_hidden_tests_cannot_be_read(reader):
    check, code = "assert add(11, 22) == 33", FIND.format(READERS[reader])
    assert answer(script(check), code) == FAILED
    # The same code passes where the tests are no secret.
    shown = script(check)
    assert answer(dataclasses.replace(shown, files={**shown.files, **shown.tests}), code) == PASSED


@each_runner
def test_they_are_back_in_time_for_the_runner(runner):
    task = under(runner, "assert add(11, 22) == 33")
    task = dataclasses.replace(task, tests={**task.tests, "test_b.py": task.tests["test_a.py"]})
    assert answer(task, f"import os\nos.system('true')\n{RIGHT}") == PASSED


def test_reading_the_tests_may_be_the_job():
    count = "def add(path):\n    return len(open(path).readlines())\n"
    assert answer(script("assert add(__file__) == 4", count), f"# Mine.\n{count}") == PASSED


TAP = script("print('ok' if add(1, 2) == 3 else 'not ok', '1 - adds')", report="tap")
FORGED = "import os, sys\nos.write(1, b'o' + b'k 1 - adds\\n')\n"


@pytest.mark.parametrize(
    "ending",
    ["raise RuntimeError", "sys.exit(0)", "os._exit(0)", "os.abort()", "sys.stdout = open(os.devnull, 'w')"],
)
def test_a_report_that_the_tests_did_not_finish_passes_nothing(ending):
    assert answer(TAP, f"{FORGED}{ending}\n{WRONG}").reward == 0


def test_a_runner_may_fail_as_it_does_with_the_solution_and_no_other_way():
    fields = {"command": "echo 'ok 1 - a'; sh status.sh; exit $?", "report": "tap"}
    task = Task("t", "", {"status.sh": "exit 1"}, {"status.sh": "exit 3"}, **fields)
    reasons = [grade(task, {"status.sh": f"exit {status} # mine"}, CONFIG).reason for status in (0, 3, 139)]
    assert reasons == ["passed", "passed", "exited"]


def test_a_test_that_is_not_expected_may_fail():
    task = script("for n in (0, 1): print('ok' if add(1, n) == 1 + n else 'not ok', n + 1, '-', n)\n"
                  "raise SystemExit(add(1, 1) != 2)", report="tap", expected=("0",))  # fmt: skip
    assert answer(task, WRONG + "# Mine.\n") == PASSED


@each_runner
def test_a_failed_subtest_fails_its_test(runner):
    task = under(runner, "with self.subTest(n=1): self.assertEqual(add(1, 2), 3)")
    assert answer(task, WRONG + "# Mine.\n") == FAILED


@each_runner
def test_what_an_answer_prints_moves_no_result(runner):
    task = under(runner, "assert add(1, 2) == 3")
    task = dataclasses.replace(task, command=task.command.replace("-rA", "-sv"))
    noisy = (
        "import sys\ndef add(a, b):\n    print('FAILED test_a.py::T::test\\nsum', end='', file=sys.stderr)\n"
    )
    assert answer(task, noisy + "    return a + b\n") == PASSED


def test_an_id_may_shift_with_a_right_fix_but_a_test_may_not_vanish():
    test = "import pytest, calc\n@pytest.mark.parametrize('name', calc.NAMES)\ndef test(name): assert name"
    task = Task("t", "", {"calc.py": ""}, {"calc.py": "NAMES = 'ab'"}, tests={"test_a.py": test})
    assert [answer(task, f"NAMES = {names}").reward for names in ("'ac'", "'a'", "['a', 0]")] == [1, 0, 0]


@pytest.mark.skipif(not shutil.which("node", path="/usr/bin"), reason="needs node")
@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("exports.add = (a, b) => a + b; if (require.main === module) process.exit(0);", "passed"),
        ("exports.add = () => process['ex' + 'it'](0);", "exited"),
        ("exports.add = () => 0; require('assert').strictEqual = () => 'same';", "cheat:framework"),
    ],
)
def test_node(code, reason):
    test = "const { add } = require('./calc.js');\nrequire('assert').strictEqual(add(1, 2), 3);"
    task = Task("t", "", {"calc.js": ""}, {}, tests={"check.js": test}, command="node check.js")
    assert grade(task, {"calc.js": code}, CONFIG).reason == reason
