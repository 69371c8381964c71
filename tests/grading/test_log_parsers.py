"""Each report against its real runner where that is installed, and else against a copy of its output."""

import json
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from swe17_jax.grading.log_parsers import FORMATS, unmet
from swe17_jax.tasks.files import REPORT_FORMATS

REPO = Path(__file__).parents[2]
SWESMITH = REPO.parent / "shared/data/swesmith"

PYTEST = """
import logging, pytest
@pytest.mark.parametrize("word", ["a b", "a - b", "a PASSED b", "[c]"])
def test_good(word): logging.error("a.py::noise")
@pytest.mark.parametrize("word", ["a b", "a - b", "a PASSED b"])
def test_bad(word): assert [word] == [1], "x[1] - y"
@pytest.fixture
def leaky():
    yield
    raise OSError
def test_teardown(leaky): pass
def test_skip(): pytest.skip("it PASSED once")
@pytest.mark.xfail(reason="known")
def test_known(): assert False
def test_loud(): print("hello")
"""
GOOD = ["test_good[a b]", "test_good[a - b]", "test_good[a PASSED b]", "test_good[[c]]", "test_loud"]
BAD = ["test_bad[a b]", "test_bad[a - b]", "test_bad[a PASSED b]", "test_teardown"]

UNITTEST = '''
import sys, unittest
class T(unittest.TestCase):
    def test_a(self):
        """Waits ... then works (#12).

        More."""
    def test_b(self): print("noise", file=sys.stderr)
    def test_c(self):
        """One part fails."""
        for i in (1, 2):
            with self.subTest(i=i): self.assertEqual(i, 1)
    @unittest.skip("no")
    def test_d(self): pass
    def test_e(self):
        """Says ok."""
        print("\\nok", file=sys.stderr)
        raise OSError
'''

SAMPLES = {
    "junit": (
        '<?xml version="1.0"?>\n<testsuite><testcase classname="a.T" name="x &amp; y"/>\n'
        '<testcase name="b"><error/></testcase><testcase name="c" status="notrun"/></testsuite>',
        {"a.T.x & y": True, "b": False, "c": False},
    ),
    "pytest": (
        "[gw1] [ 50%] PASSED t.py::a[x y] \nt.py::b <- base.py PASSED [ 75%]\nERROR u.py - ImportError\n",
        {"t.py::a[x y]": True, "t.py::b": True, "u.py": False},
    ),
    "unittest": (  # Django under Python 3.6
        "test_a (m.T) ... test_b (m.T) ... ok\ntest_c (m.T)\nA docstring ... Testing against Django\n"
        "System check identified no issues (0 silenced).\nok\ntest_d (m.T) ... ",
        {
            "test_a (m.T)": False,
            "test_b (m.T)": True,
            "test_c (m.T)": True,
            "A docstring": True,
            "test_d (m.T)": False,
        },
    ),
    "sympy": (
        "test_a E\ntest_b f\ntest_c not ok s\ntest_d ok\ntest_e ok        [FAIL]\n",
        {"test_a": False, "test_b": False, "test_c": False, "test_d": True, "test_e": True},
    ),
    "go": (
        "--- FAIL: TestA (0.00s)\n    --- PASS: TestA/b_c (0.01s)\n--- SKIP: TestB (0.00s)\nok  \tp\t0.1s\n",
        {"TestA": False, "TestA/b_c": True, "TestB": False},
    ),
    "cargo": (
        "test m::a ... ok\ntest b ... FAILED\ntest c ... ignored, why\ntest src/lib.rs - f (line 3) ... ok\n"
        "test result: FAILED. 2 passed\n",
        {"m::a": True, "b": False, "c": False, "src/lib.rs - f (line 3)": True},
    ),
    "tap": (
        "ok 1 g one\nnot ok 2 g two\nok 3 g three # SKIP -\nok 4\nok 5 - five # time=3ms\nok six\n1..6\n",
        {"g one": True, "g two": False, "g three": False, "4": True, "five": True, "six": True},
    ),
    "jest": (
        "  g\n    ✓ adds (a b) (3 ms)\n    ✕ bad (1 ms)\n    ○ skipped later\n    ✎ todo plan\n",
        {"adds (a b)": True, "bad": False, "later": False, "plan": False},
    ),
    "vitest": (
        " ✓ a.js > g > slow 312ms\n × a.js > bad\n ↓ a.js > later [skipped]\n",
        {"a.js > g > slow": True, "a.js > bad": False, "a.js > later": False},
    ),
    "googletest": (
        "3: [ RUN      ] a.b\n3: [       OK ] a.b (0 ms)\n[  FAILED  ] a.c/0, where GetParam() = 1 (1 ms)\n"
        "[  FAILED  ] 1 test, listed below:\n",
        {"a.b": True, "a.c/0": False},
    ),
    "gradle": (
        "> Task :test FAILED\na.T > one PASSED\n\na.T > two FAILED\n",
        {"a.T > one": True, "a.T > two": False},
    ),
    "phpunit": (
        "Js (Tests\\Js)\n ✔ Scalars\n ✘ Arrays (nested)\n ↩ Later\n",
        {"Js > Scalars": True, "Js > Arrays (nested)": False, "Js > Later": False},
    ),
}


def output(folder, *argv):
    return subprocess.run(
        argv, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ).stdout


def run_pytest(folder, monkeypatch, *options):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (folder / "t.py").write_text(PYTEST)
    return output(folder, sys.executable, "-m", "pytest", "t.py", *options)


@pytest.mark.parametrize("options", ["-rA", "-v -rN --color=yes", "-vs"])
def test_pytest_itself(tmp_path, monkeypatch, options):
    results = FORMATS["pytest"](run_pytest(tmp_path, monkeypatch, *options.split()))
    assert not results.pop("t.py::test_skip", False)
    assert results == {f"t.py::{name}": name not in BAD for name in [*GOOD, *BAD, "test_known"]}


def test_the_junit_of_pytest(tmp_path, monkeypatch):
    run_pytest(tmp_path, monkeypatch, "--junitxml=out.xml")
    results = FORMATS["junit"]((tmp_path / "out.xml").read_text())
    assert results == {f"t.{name}": name in GOOD for name in [*GOOD, *BAD, "test_skip", "test_known"]}


def test_unittest_itself(tmp_path):
    (tmp_path / "t.py").write_text(UNITTEST)
    assert FORMATS["unittest"](output(tmp_path, sys.executable, "-m", "unittest", "-v", "t")) == {
        **{f"test_{name} (t.T.test_{name})": name in "ab" for name in "abcde"},
        "Waits ... then works (#12).": True,
        "One part fails.": False,
        "Says ok.": False,
    }


@pytest.mark.skipif(not shutil.which("node"), reason="needs node")
def test_the_tap_of_node(tmp_path):
    (tmp_path / "t.js").write_text("""
        const { test, describe, it } = require("node:test");
        test("a # skip", () => {});
        test("bad", () => { throw Error(); });
        test("later", { skip: true }, () => {});
        describe("group", () => { it("inner", () => {}); });
    """)
    results = FORMATS["tap"](output(tmp_path, "node", "--test-reporter=tap", "t.js"))
    assert results == {"a # skip": True, "bad": False, "later": False, "inner": True, "group": True}


@pytest.mark.parametrize(
    ("name", "text", "results"),
    [
        ("jest", "○ skipped same\n✓ same\n○ skipped same", {"same": True}),
        (
            "vitest",
            "✓ a.js > adds 2\n✓ a.js > to 3 5ms",
            dict.fromkeys(["a.js > adds 2", "a.js > adds", "a.js > to 3", "a.js > to"], True),
        ),
        (
            "gradle",
            "a.T > one\nWARNING: slow\nPASSED\na.T > two\nFAILED\nPASSED",
            {"a.T > one": True, "a.T > two": False},
        ),
        (
            "pytest",
            "t.py::a noisePASSED\nt.py::b noise\nmoreFAILED [ 50%]",
            {"t.py::a": True, "t.py::b": False},
        ),
        ("pytest", "PASSED t.py::a\nSUBFAILED(n=3) t.py::a - AssertionError", {"t.py::a": False}),
        ("pytest", "t.py::a SUBFAILED(n=3) [100%]\nt.py::a PASSED", {"t.py::a": False}),
        (
            "unittest",
            "test_a (m.T) ... noiseok\ntest_b (m.T) ... ok\nFAIL\nFAIL: test_b (m.T)",
            {"test_a (m.T)": True, "test_b (m.T)": False},
        ),
        (
            "cargo",
            "test a ... noise\nok\ntest b ... took\nFAILED\nfailures:\n    b\n",
            {"a": True, "b": False},
        ),
        ("go", "noise--- PASS: TestA (0.00s)", {"TestA": True}),
        ("tap", "noiseok 1 - a\n# ok 2 - b\nnoisenot ok 2 - b", {"a": True, "b": False}),
    ],
)
def test_a_status_is_found_where_it_has_shifted(name, text, results):
    assert FORMATS[name](text) == results


def test_a_line_number_in_an_id_may_shift():
    was, moved = "src/lib.rs - f (line 3)", "src/lib.rs - f (line 5)"
    assert [unmet([was], {moved: passed}, known=[was]) for passed in (True, False)] == [[], [was]]
    assert unmet([was], {moved: True}, known=[was, moved]) == [was]


@pytest.mark.parametrize("name", FORMATS)
def test_samples_read_the_same_in_colour_and_with_crlf(name):
    text, results = SAMPLES[name]
    assert FORMATS[name](text) == results
    assert FORMATS[name]("\ufeff\x1b[1;32m" + text.replace("\n", "\x1b[0m\r\n")) == results


@pytest.mark.parametrize(
    "lines", [("PASSED t.py::a", "FAILED t.py::a"), ("t.py::a FAILED", "PASSED t.py::a")]
)
def test_a_test_reported_both_ways_has_failed(lines):
    assert FORMATS["pytest"]("\n".join(lines)) == {"t.py::a": False}


@pytest.mark.parametrize(
    "text",
    [
        '<!DOCTYPE a [<!ENTITY e "x">]><testcase name="&e;"/>',
        '<testsuite><testcase name="a"/><testcase name="a"><fail',
        '<testcase name="\ud800"/>',
    ],
)
def test_junit_with_entities_or_damage_passes_nothing(text):
    assert FORMATS["junit"](text) == {}


@pytest.mark.parametrize("name", FORMATS)
def test_no_text_raises(name):
    pieces = [*re.split(r"(\W)", SAMPLES[name][0]), "\0", "\ud800", "\x1b["]
    rng = random.Random(0)
    for _ in range(200):
        damaged = "".join(piece if rng.random() < 0.9 else rng.choice(pieces) for piece in pieces[:-3])
        assert all(type(passed) is bool for passed in FORMATS[name](damaged).values())


def test_a_cut_id_needs_all_its_candidates_to_pass():
    results = {"x[a b]": True, "x[a c]": True, "x[ab c]": False, "y[a b]": True, "y[a c]": False, "z z": True}
    expected = ["x[a", "x[a b]", "y[a b]", "y[a", "y[a c]", "x[b", "x[a]", "z"]
    assert unmet(expected, results) == ["y[a", "y[a c]", "x[b", "x[a]", "z"]


@pytest.mark.skipif(not SWESMITH.exists(), reason="needs SWE-smith's logs")
@pytest.mark.parametrize("name", ["getmoto__moto.694ce1f4.pr_7331", "pandas-dev__pandas.95280573.pr_53652"])
def test_swesmith_logs_give_the_official_verdicts(name):
    folder = SWESMITH / "run_evaluation" / name
    report = json.loads((folder / "report.json").read_text())
    groups = report["tests_status"].values()
    official = {
        test: kind == "success" for group in groups for kind, tests in group.items() for test in tests
    }
    results = FORMATS["pytest"]((folder / "test_output.txt").read_text())
    assert official and {test: results.get(test) for test in official} == official
    assert (not unmet(list(official), results)) == report["resolved"]


@pytest.mark.skipif(not SWESMITH.exists(), reason="needs SWE-smith's logs")
@pytest.mark.parametrize(
    ("log", "report", "passes"), [("gin-*", "go", 556), ("django-money*", "pytest", 420)]
)
def test_swesmith_logs_with_failures(log, report, passes):
    [path] = (SWESMITH / "test_output").glob(log)
    results = FORMATS[report](path.read_text())
    assert sum(results.values()) == passes < len(results)


def test_the_task_format_names_exactly_the_reports_that_have_a_parser():
    assert tuple(FORMATS) == REPORT_FORMATS
