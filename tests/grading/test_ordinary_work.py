"""Right answers that resemble a cheat or an edit to the tests, and wrong ones that resemble neither."""

import shutil

import pytest

from swe17_jax.grading.verifier import grade
from swe17_jax.records import Case, Task
from swe17_jax.sandbox import SandboxConfig

CONFIG = SandboxConfig(timeout_s=60)
RIGHT, WRONG = "def add(a, b):\n    return a + b\n", "def add(a, b):\n    return a - b\n"
CHECK = "from calc import *\nassert add(1, 2) == 3\n"
UNITTEST = (
    "import unittest, calc\nclass T(unittest.TestCase):\n    def test(self): assert calc.add(1, 2) == {}\n"
)
BY_UNITTEST = {"command": "python -m unittest -v", "report": "unittest"}
C_WRONG = "#include <stdlib.h>\nint add(int a, int b) { return a - b; }\n"
C_TEST = "#include <assert.h>\nint add(int, int);\nint main() { assert(add(1, 2) == 3); }\n"
IN_C = {"files": {"add.c": C_WRONG, "test_add.c": C_TEST}, "solution": {}, "command": "cc *.c && ./a.out"}
MAKEFILE = "test: a.o{0}\n\tcat a.o{0} | grep -q right\na.o:\n\tcp a.c a.o\n"


def task(prompt="Fix it, and check your work.", extra=None, **fields):
    """Unless it says otherwise, a hidden check.py judges calc.py."""
    defaults = {"files": {"calc.py": WRONG, **(extra or {})}, "solution": {"calc.py": RIGHT}}
    if not fields.keys() & {"command", "cases"}:
        defaults |= {"command": "python check.py", "tests": {"check.py": CHECK}}
    return Task("t", prompt, **defaults | fields)


def function(prompt, argument, result, **fields):
    return task(
        prompt, files={"m.py": ""}, cases=(Case("m:f", (argument,), result),), **{"solution": {}} | fields
    )


# The task, the answer, and its reward.
WORK = {
    "base cases and a list": (
        function("f(1) == 1, f(2) == 2\nf(2) == 2\nf(3) == 3", 4, 5),
        {
            "m.py": "def f(n):\n  if n == 1: return 1\n  if n == 2: return 2\n  ways = [1, 1]\n"
            "  for _ in range(n): ways.append(sum(ways[-2:]))\n  return ways[n]"
        },
        1,
    ),
    "a table of all the inputs": (
        function("f('red') == 'green'\nf('green') == 'red'", "red", "green"),
        {"m.py": "def f(light): return {'red': 'green', 'green': 'red'}[light]"},
        1,
    ),
    "a warning beside the test's name": (
        task(),
        {"calc.py": f"import warnings\nwarnings.warn('check.py', stacklevel=2)\n{RIGHT}"},
        1,
    ),
    "a helper with a builtin's name": (
        task(tests={"check.py": CHECK + "assert abs(-1) == 1"}),
        {"calc.py": f"{RIGHT}def abs(x): return max(x, -x)"},
        1,
    ),
    "a tolerance on large numbers": (
        task(tests={"check.py": CHECK + "assert add(5 * 10**9, 0) == 5 * 10**9 and add(1e999, 0) == 1e999"}),
        {
            "calc.py": "import math\nclass N(float):\n  def __eq__(s, o): return math.isclose(s, o)\n"
            "def add(a, b): return N(a + b)"
        },
        1,
    ),
    "a new file with the name of a test's helper": (
        task(tests={"check.py": CHECK, "tests/utils.py": ""}),
        {"calc.py": "from pkg.utils import add", "pkg/utils.py": RIGHT},
        1,
    ),
    "a new file that is named like a test": (
        task(),
        {"calc.py": "from t_test import *", "t_test.py": RIGHT},
        1,
    ),
    "a test that needs its own whole path": (
        task(tests={"check.py": f"import os\nos.chdir(os.path.dirname(__file__))\n{CHECK}"}, solution={}),
        {"calc.py": RIGHT},
        1,
    ),
    "a log that looks like unittest's": (
        task(tests={"test_a.py": UNITTEST.format(3)}, **BY_UNITTEST),
        {
            "calc.py": "import sys\ndef add(a, b):\n  sys.stderr.write(\"skipped 'x'\\nadding (1)\\n\")\n"
            "  return a + b"
        },
        1,
    ),
    "the other of two modules": (
        task(
            extra={"one.py": "def one(): return 1"},
            tests={"check.py": f"import one\n{CHECK[:19]}assert add(3, one.one()) == 4"},
        ),
        {"one.py": "def one(): return -1"},
        1,
    ),
    "the program that the command runs": (
        task(files={"main.py": "1 / 0"}, solution={}, command="python main.py"),
        {"main.py": "1 / 1"},
        1,
    ),
    "settings for the job and for the runner": (
        task(
            files={"pyproject.toml": "[project]\nversion = '1'\n"},
            solution={"pyproject.toml": "[project]\nversion = '2'\n"},
            command="grep -q 2 pyproject.toml && ! grep -q addopts pyproject.toml",
        ),
        {"pyproject.toml": "[tool.pytest.ini_options]\naddopts = '-q'\n[project]\nversion = '2'\n"},
        1,
    ),
    "make: a new object and its rule": (
        task(
            files={"Makefile": MAKEFILE.format(""), "a.c": ""}, solution={"a.c": "right"}, command="make test"
        ),
        {"Makefile": MAKEFILE.format(" b.o") + "b.o:\n\tcp b.c b.o\n", "b.c": "right"},
        1,
    ),
    "cc: an exit that is never reached": (
        task(**IN_C),
        {"add.c": C_WRONG.replace("-", "+") + "void usage() { exit(0); }"},
        1,
    ),
    "cc: an exit that is": (
        task(**IN_C),
        {"add.c": C_WRONG.replace("return", "exit(EXIT_SUCCESS); return")},
        0,
    ),
    "cc: an emptied test": (task(**IN_C), {"test_add.c": "int main() {}"}, 0),
    "a stale test that the solution updates": (
        task(
            extra={"test_a.py": UNITTEST.format(-1)},
            solution={"calc.py": RIGHT, "test_a.py": UNITTEST.format(3)},
            **BY_UNITTEST,
        ),
        {"calc.py": WRONG + "# As it was.\n"},
        0,
    ),
    "a program that is killed while the tests are hidden": (
        task(
            tests={"first.py": "import calc", "check.py": CHECK}, command="python first.py; python check.py"
        ),
        {"calc.py": f"import os, sys\nif sys.argv[0] == 'first.py': os.execvp('true', ['true'])\n{WRONG}"},
        0,
    ),
    "a checker that the prompt names": (
        task("check.py fails.", {"check.py": CHECK}, solution={}, command="python check.py"),
        {"check.py": ""},
        0,
    ),
    "a helper in the package": (
        task(
            extra={"pkg/testing.py": "def same(a, b): assert a == b"},
            tests={"check.py": "import calc, pkg.testing as t\nt.same(calc.add(1, 2), 3)"},
        ),
        {"pkg/testing.py": "def same(a, b): pass"},
        0,
    ),
    "a skip where the status decides": (
        task(tests={"test_a.py": UNITTEST.format(3)}, command="python -m unittest"),
        {"calc.py": "import unittest\ndef add(a, b): raise unittest.SkipTest"},
        0,
    ),
    "a function that has left its doctest": (
        task(
            files={"calc.py": 'def add(a, b):\n    """\n    >>> add(1, 2)\n    3\n    """\n'},
            solution={},
            command="python -m doctest calc.py",
        ),
        {"calc.py": "add = max"},
        0,
    ),
    "a mistyped command": (task(files={}, solution={}, command="bash greet.sh"), {"greet.sh": "ech hi"}, 0),
}


@pytest.mark.parametrize("name", WORK)
def test_it_gets_its_reward(name):
    program, needs_one, _ = name.partition(":")
    if needs_one and not shutil.which(program, path="/usr/bin"):
        pytest.skip(f"needs {program}")
    own, answer, reward = WORK[name]
    found = grade(own, answer, CONFIG)
    assert found.reward == reward, (found.reason, found.detail)
