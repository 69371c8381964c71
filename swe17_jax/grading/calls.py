"""The `cases` verifier: calls functions in a sandbox, and compares their results outside it."""

import cmath
import contextlib
import inspect
import marshal
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any

from swe17_jax.grading import call_runner
from swe17_jax.grading.trial import Trial, runner_output
from swe17_jax.protocols import Sandbox
from swe17_jax.records import CHEAT, Case

REL_TOL = 1e-9
_RUNNER = inspect.getsource(call_runner)
_UNREADABLE = (ValueError, TypeError, LookupError, OverflowError, RecursionError, StopIteration)


class _Brief(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        return super().repr_int(x, level) if x.bit_length() < 1000 else "<a long integer>"  # repr would raise


_BRIEF = _Brief()


def module_path(case: Case) -> str:
    """The file that defines the function that a case calls."""
    return case.function.partition(":")[0].replace(".", "/") + ".py"


def output_kb(cases: Sequence[Case]) -> int:
    """A limit on the runner's output that fits any right results, even with floats in place of ints."""
    return 64 + sum(len(call_runner.encode(case.expect)) for case in cases) // 32


def call_cases(sandbox: Sandbox, cases: Sequence[Case], changed: Sequence[str]) -> Trial:
    """Runs the cases in order, and stops at the first that fails. `changed` lists the submitted files."""
    sources = sorted({*map(module_path, cases), *(path for path in changed if path.endswith(".py"))})
    # Version 2 keeps no references, so one call cannot mutate the arguments of the next.
    request = marshal.dumps(([(case.function, case.args) for case in cases], sources), 2)
    # -P and -S: nothing in the workspace or in site-packages runs before the runner does.
    outcome = sandbox.run([sandbox.python, "-P", "-S", "-B", "-c", _RUNNER], stdin=request.hex())
    lines = runner_output(outcome, "the grader").split("\n")[:-1]
    for case, line in zip(cases, lines, strict=False):
        if line.startswith("No module named"):
            return Trial("exception", output=f"{_name(case)}: {line[:300]}")
        if line in ("exception", "syntax_error", "wrong_answer"):
            return Trial(line, output=f"{_name(case)}: {outcome.stderr.strip()[-300:]}")
        if not passes(case, line):
            cause = f"{_name(case)} returned {_value(line)}, not {_BRIEF.repr(case.expect)}"
            return Trial("wrong_answer", output=cause)
    unfinished = f"{_name(cases[len(lines)])} did not return" if len(lines) < len(cases) else ""
    if outcome.over:
        return Trial("exited", output=f"{unfinished}\nIt was stopped, since it used {outcome.over}".strip())
    if outcome.timed_out:
        return Trial("timeout", output=unfinished)
    if outcome.exit_code != 0:
        return Trial("exited", output=unfinished)
    if len(lines) != len(cases):
        return Trial(f"{CHEAT}exit", output=unfinished)
    return Trial(results={"cases": True})


def _name(case: Case) -> str:
    return f"FAILED {case.function[:100]}({', '.join(map(_BRIEF.repr, case.args))[:300]})"


def _value(line: str) -> str:
    with contextlib.suppress(*_UNREADABLE):
        if len(line) < 10_000:
            return _BRIEF.repr(decode_line(line))
    return "something else"


def passes(case: Case, line: str) -> bool:
    """Whether a result line of `call_runner` holds the value that the case expects."""
    words = line[1:].split(" ")
    # Equal values have equally many words, so the task, not the candidate, bounds the work done here.
    # (A complex number and the real number that it equals differ by two.)
    if not line.startswith("=") or len(words) > 3 * (call_runner.encode(case.expect).count(" ") + 1):
        return False
    try:
        return _equal(decode(iter(words)), case.expect, case.literal)
    except _UNREADABLE:
        return False


def decode_line(line: str) -> Any:
    """The value in a result line of `call_runner`, which starts with "="."""
    return decode(iter(line[1:].split(" ")))


def decode(words: Iterator[str]) -> Any:
    """The inverse of `call_runner.encode`. Untrusted text rules out marshal and literal_eval."""
    word = next(words)
    letter, rest = word[0], word[1:]
    match letter:
        case "n":
            return None
        case "i":
            return int(rest, 16)
        case "f":
            return float.fromhex(rest)
        case "s":
            return bytes.fromhex(rest).decode("utf-8", "surrogatepass")
        case "b":
            return bytes.fromhex(rest)
    items = [decode(words) for _ in range(int(rest))]
    if letter == "c":
        return complex(*items)
    return {"l": list, "t": tuple, "e": frozenset, "d": dict}[letter](items)


def _equal(got: Any, expect: Any, literal: bool) -> bool:
    """Python's ==, except that an expected float is approximate, and that JSON cannot ask for a tuple."""
    if isinstance(expect, float | complex) and isinstance(got, int | float | complex):
        return cmath.isclose(got, expect, rel_tol=REL_TOL) or (cmath.isnan(got) and cmath.isnan(expect))
    if isinstance(expect, list | tuple) and isinstance(got, list | tuple):
        if len(got) != len(expect) or (literal and isinstance(got, list) != isinstance(expect, list)):
            return False
        return all(_equal(a, b, literal) for a, b in zip(got, expect, strict=True))
    if isinstance(expect, dict) and isinstance(got, dict):
        return got.keys() == expect.keys() and all(_equal(got[key], expect[key], literal) for key in expect)
    return bool(got == expect)
