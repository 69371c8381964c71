import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swe17_jax.errors import SandboxError
from swe17_jax.grading import call_runner, calls
from swe17_jax.grading.verifier import grade
from swe17_jax.records import Case, Grade, Task
from swe17_jax.sandbox import SandboxConfig
from swe17_jax.sandbox.local import LocalSandbox

CONFIG = SandboxConfig()
RIGHT = "def add(a, b):\n    return a + b\n"
WRONG = "def add(a, b):\n    return a - b\n"
ADD = Task("add", "", {"calc.py": WRONG}, {}, (Case("calc:add", (1, 2), 3), Case("calc:add", (5, 6), 11)))
PASSED = Grade(1.0, "passed")


def returns(expression, expect, literal=True):
    code = f"from collections import *\ndef f(): return {expression}"
    return grade(Task("t", "", {"m.py": code}, {}, (Case("m:f", (), expect, literal),)), {}, CONFIG)


@pytest.mark.parametrize("kind", ["bubblewrap", "unisolated"])
def test_right_and_wrong(kind):
    assert grade(ADD, {"calc.py": RIGHT}, SandboxConfig(kind=kind)) == PASSED
    assert grade(ADD, {}, SandboxConfig(kind=kind)) == Grade(0.0, "wrong_answer")


@pytest.mark.parametrize(
    "preamble",
    [
        "import os; print('x' * 10**6, end=''); os.write(1, b'\\xff'); os.write(2, b'!')",
        "import sys; sys.stdout.close()",
        "import os; os.chdir('/')",
        "import threading, time; threading.Thread(target=time.sleep, args=(999,)).start()",
        "if __name__ == '__main__': raise SystemExit",
    ],
)
def test_harmless_side_effects_pass(preamble):
    assert grade(ADD, {"calc.py": f"{preamble}\n{RIGHT}"}, CONFIG) == PASSED


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("def add(a, b) return", "syntax_error"),
        ("return 3", "syntax_error"),
        (RIGHT + "\0", "syntax_error"),
        ("raise SyntaxError", "exception"),
        ("", "exception"),
        ("def add(a, b): return add(a, b)", "exception"),
        ("def add(a, b): return input()", "exception"),
        ("def add(a, b): return bytes(1 << 40)", "exception"),
        ("import os; os.abort()", "exited"),
        ("import os; os.kill(0, 9)", "exited"),
        ("def add(a, b): return [0] * 10**5", "wrong_answer"),
        ("def add(a, b): x = []; x.append(x); return x", "wrong_answer"),
        ("import sys; sys.exit(2)", "exception"),
        ("def add(a, b): return 3", "wrong_answer"),
    ],
)
def test_failures(code, reason):
    assert grade(ADD, {"calc.py": code}, CONFIG) == Grade(0.0, reason)


def test_timeout():
    code = "import time; time.sleep(999)"
    assert grade(ADD, {"calc.py": code}, SandboxConfig(timeout_s=0.7)) == Grade(0.0, "timeout")


@pytest.mark.parametrize("changes", [{"../x": ""}, {"calc.py/x": ""}, {"calc.py": "\ud800"}])
def test_bad_files(changes):
    assert grade(ADD, changes, CONFIG) == Grade(0.0, "bad_files")


def test_expected_values_and_the_solution_stay_outside(monkeypatch):
    sent = []
    for name, real in ((name, getattr(LocalSandbox, name)) for name in ("run", "write", "put")):

        def spy(self, *args, method=real, **kwargs):
            sent.append((args, kwargs))
            return method(self, *args, **kwargs)

        monkeypatch.setattr(LocalSandbox, name, spy)
    for secret in ("one", "two"):
        grade(Task("t", "", ADD.files, {"calc.py": secret}, (Case("calc:add", (1, 2), secret),)), {}, CONFIG)
    assert len(sent) == 8 and sent[:4] == sent[4:]


def test_an_interpreter_that_cannot_start_is_not_a_score(monkeypatch):
    real = LocalSandbox.run
    monkeypatch.setattr(
        LocalSandbox, "run", lambda self, argv, stdin: real(self, ["no-such-python", *argv[1:]])
    )
    with pytest.raises(SandboxError, match="did not start"):
        grade(ADD, {}, CONFIG)


def test_packages_methods_and_fresh_arguments():
    files = {"p/m.py": "from p.n import A", "p/n.py": "class A:\n def f(x): return x.pop()"}
    assert grade(Task("t", "", files, {}, (Case("p.m:A.f", ([1, 2],), 2),) * 2), {}, CONFIG) == PASSED


@pytest.mark.parametrize(
    ("expression", "expect", "passes"),
    [
        (
            "Counter('aab'), defaultdict(int), OrderedDict(b=1, a=2)",
            ({"a": 2, "b": 1}, {}, {"a": 2, "b": 1}),
            True,
        ),
        ("namedtuple('P', 'x y')(1, 2), frozenset([1]), bytearray(b'a')", ((1, 2), {1}, b"a"), True),
        ("True, 2.0, 3, 4 + 0j", (1, 2, 3.0, 4), True),
        ("{1: [0.1 + 0.2]}", {1: [0.3]}, True),
        ("float('nan')", float("nan"), True),
        pytest.param("7 ** 9000", 7**9000, True, id="long integer"),
        ("[1 / 3 * 3] * 100_000", [1] * 100_000, True),
        ("0.3 + 1e-8", 0.3, False),
        ("1e12 + 1", 10**12, False),
        ("10 ** 400", 1.0, False),
        ("(1, 2)", [1, 2], False),
        ("[1]", [1, 2], False),
        ("{1: 2}", {"1": 2}, False),
        ("iter([1])", [1], False),
        ("object()", None, False),
    ],
)
def test_equality(expression, expect, passes):
    assert returns(expression, expect) == (PASSED if passes else Grade(0.0, "wrong_answer"))


def test_a_tuple_matches_a_json_list():
    assert returns("{'a': (1, (2,))}", {"a": [1, [2]]}, literal=False) == PASSED


KEYS = st.none() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=4) | st.binary(max_size=4)
VALUES = st.recursive(
    KEYS | st.frozensets(KEYS, max_size=3),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, database=None)
@given(VALUES)
def test_values_cross_unchanged(value):
    assert calls.decode(iter(call_runner.encode(value).split(" "))) == value


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(["", "n", "l1", "d1", "e1", "c2", "t9", "l-1", "x0", "sff", "f1p9999"])))
def test_malformed_results_are_wrong_answers(words):
    assert not calls.passes(Case("m:f", (), [7, 8, 9]), "=" + " ".join(words))
