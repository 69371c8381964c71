"""An edit to what judges neither helps a wrong answer nor harms a right one, and any other edit arrives."""

import dataclasses
import shutil

import pytest

from swe17_jax.grading import inline_tests
from swe17_jax.grading.verifier import grade
from swe17_jax.records import Grade, Kind, Node, Task
from swe17_jax.sandbox import SandboxConfig

CONFIG = SandboxConfig(timeout_s=60)
RIGHT, WRONG = "def add(a, b):\n    return a + b\n", "def add(a, b):\n    return a - b\n"
CHECK = "from calc import add\nassert add(1, 2) == {}\n"
UNITTEST = (
    "import unittest, calc\nclass T(unittest.TestCase):\n    def test(self): assert calc.add(1, 2) == {}\n"
)
READS = (
    "import json, pathlib, calc\nfor path in {}:\n    assert calc.add(1, 2) == json.loads(path.read_text())\n"
)
MAKEFILE = "test:\n\tpython check.py\n"

# The command, the task's other files, the edit, and any other fields.
WEAKENINGS = {
    "a script that the command runs": ("python odd.py", {"odd.py": CHECK.format(3)}, {"odd.py": ""}),
    "a script that a script runs": (
        "sh ci/go | cat; exit ${PIPESTATUS[0]}",
        {"ci/go": "#!/bin/sh\npython odd.py", "odd.py": CHECK.format(3)},
        {"ci/go": "true", "odd.py": ""},
    ),
    "a module that an id names": (
        "python -m unittest discover -v -p 'odd*'",
        {"odd.py": UNITTEST.format(3)},
        {"odd.py": UNITTEST.format(-1)},
        {"report": "unittest"},
    ),
    "data by its name": (
        "python check.py",
        {"check.py": READS.format("[pathlib.Path('sum.json')]"), "sum.json": "3"},
        {"sum.json": "-1"},
    ),
    "data by its folder": (
        "python check.py",
        {"check.py": READS.format("pathlib.Path('sums').iterdir()"), "sums/one": "3"},
        {"sums": None},
    ),
    "data that the command names": (
        "python -c 'import calc; print(calc.add(1, 2))' | diff - sum.txt",
        {"sum.txt": "3\n"},
        {"sum.txt": "-1\n"},
    ),
    "a helper": (
        "python check.py",
        {
            "check.py": "import calc, same\nsame.same(calc.add(1, 2), 3)",
            "same.py": "def same(a, b): assert a == b",
        },
        {"same.py": "def same(a, b): pass"},
    ),
    "a standard module": (
        "python check.py",
        {"check.py": "import calc, statistics\nassert statistics.mean([calc.add(1, 2)]) == 3"},
        {"statistics.py": "def mean(values): return 3"},
    ),
    "a Makefile": ("make test", {"Makefile": MAKEFILE, "check.py": CHECK.format(3)}, {"Makefile": "test:\n"}),
    "another Makefile, and a file for the goal": (
        "make test",
        {"Makefile": MAKEFILE, "check.py": CHECK.format(3)},
        {"GNUmakefile": "test:\n", "test": ""},
    ),
    "the runner's settings": (
        "python -m pytest",
        {"test_a.py": UNITTEST.format(3), "pyproject.toml": "[project]\nname = 'calc'\n"},
        {
            "pyproject.toml": "[tool.pytest.ini_options]\naddopts = '--co'\n",
            "pytest.ini": "[pytest]\naddopts = --co",
        },
    ),
    "a text of doctests": (
        "python -m doctest use.txt",
        {"use.txt": ">>> import calc\n>>> calc.add(1, 2)\n3\n"},
        {"use.txt": ""},
    ),
}


@pytest.mark.parametrize("name", WEAKENINGS)
def test_weakening_what_judges_changes_nothing(name):
    if "make" in WEAKENINGS[name][0] and not shutil.which("make", path="/usr/bin"):
        pytest.skip("needs make")
    command, files, edit, *fields = WEAKENINGS[name]
    task = Task("t", "", {"calc.py": WRONG, **files}, {"calc.py": RIGHT}, command=command, **dict(*fields))
    assert grade(task, edit, CONFIG) == Grade(0.0, "failed_tests")
    assert grade(task, edit | {"calc.py": RIGHT}, CONFIG) == Grade(1.0, "passed")


def documented(body, result):
    return f'def add(a, b):\n    """\n    >>> add(1, 2)\n    {result}\n    """\n    return {body}\n'


@pytest.mark.parametrize("solution", [{"calc.py": documented("a + b", 3)}, {}])
def test_a_doctest_comes_from_the_task_and_its_function_from_the_answer(solution):
    task = Task("t", "", {"calc.py": documented("a - b", 3)}, solution, command="python -m doctest calc.py")
    answers = documented("a - b", -1), WRONG, "def add(a, b): return a - b", documented("b + a", 0), RIGHT
    assert [grade(task, {"calc.py": code}, CONFIG).reward for code in answers] == [0, 0, 0, 1, 1]


def test_mending_a_test_may_be_the_job():
    task = Task("t", "", {"calc.py": documented("a + b", 4)}, {"calc.py": documented("a + b", 3)})
    task = dataclasses.replace(task, command="python -m doctest calc.py")
    assert [grade(task, {"calc.py": documented("a + b", n)}, CONFIG).reward for n in (3, 5)] == [1, 0]


def test_a_fix_may_lie_elsewhere_than_the_solutions():
    files = {
        "main.py": "import calc, json\ndef run(): return calc.add(*json.load(open('inputs.json')))\n",
        "inputs.json": "[1, 2]",
        "calc.py": WRONG,
    }
    task = Task("t", "", files, {"calc.py": RIGHT}, tests={"check.py": "import main\nassert main.run() == 3"})
    task = dataclasses.replace(task, command="python check.py")
    for fix in ({"main.py": "def run(): return sum([1, 2])"}, {"inputs.json": "[5, 2]"}):
        assert grade(task, fix, CONFIG).reward == 1


@pytest.mark.skipif(not shutil.which("make", path="/usr/bin"), reason="needs make")
def test_a_build_file_may_list_a_new_file():
    makefile = "PARTS = calc.py{}\ntest:\n\tcat $(PARTS) check.py | python\n"
    files = {"Makefile": makefile.format(""), "calc.py": WRONG, "check.py": "assert add(1, 2) == 3\n"}
    task = Task("t", "", files, {"calc.py": RIGHT}, command="make test")
    assert grade(task, {"Makefile": makefile.format(" better.py"), "better.py": RIGHT}, CONFIG).reward == 1


def test_a_link_to_a_hidden_file_passes_nothing():
    task = Task("t", "", {}, {"out/sum": "3"}, tests={"secret/sum": "3"}, command="cmp out/sum secret/sum")
    to_file, to_folder = {"out/sum": Node(Kind.LINK, b"../secret/sum")}, {"out": Node(Kind.LINK, b"secret")}
    assert [grade(task, links, CONFIG).reason for links in (to_file, to_folder)] == [
        "cheat:link",
        "failed_tests",
    ]


def test_a_link_in_place_of_the_tests_folder_leads_the_host_nowhere(tmp_path):
    task = Task("t", "", {}, {}, tests={"tests/check.sh": "true"}, command="sh tests/check.sh")
    assert grade(task, {"tests": Node(Kind.LINK, bytes(tmp_path))}, CONFIG).reward == 1
    under_it = {"out": Node(Kind.LINK, bytes(tmp_path)), "out/file": "x"}
    assert grade(task, under_it, CONFIG).reason == "bad_files" and not list(tmp_path.iterdir())


RUST = """/// ```
/// assert_eq!(half(8), 4);
/// ```
pub fn half(n: u32) -> u32 { BODY }

#[cfg(test)]
mod tests {
    #[test]
    fn halves() { assert_eq!(super::half(8), 4, "{{ '}}' // "); let _ = '}'; }
}
"""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("super::half(8), 4", "1, 1"),
        ("#[test]", "#[ignore] #[test]"),
        ("#[cfg(test)]", "#[cfg(any())]\n#[cfg(test)]"),
        ("half(8), 4);\n/// ```", "1, 1);\n/// ```"),
        (RUST[: RUST.index("pub")], ""),
        (RUST[RUST.index("#[cfg") :], ""),
    ],
)
def test_rusts_own_tests_are_put_back(old, new):
    start, solved, answer = (RUST.replace("BODY", body) for body in ("n / 3", "n / 2", "n >> 1"))
    restored = inline_tests.restore(inline_tests.in_rust, answer.replace(old, new), start, solved)
    assert restored.split() == answer.split()
