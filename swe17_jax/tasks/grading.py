"""Grades a submission: its functions run in a sandbox, and their results are compared out here."""

import cmath
import contextlib
import dataclasses
import functools
import inspect
import marshal
from collections.abc import Iterator, Mapping
from typing import Any

from swe17_jax.errors import InputError, SandboxError
from swe17_jax.records import Case, Grade, Task
from swe17_jax.sandbox import SandboxConfig, check_files, open_sandbox
from swe17_jax.tasks import runner

REL_TOL = 1e-9


def grade(task: Task, changes: Mapping[str, str | None], config: SandboxConfig) -> Grade:
    """Reward 1 if all cases pass with `changes` laid over the task's files. None deletes one.

    A broken sandbox raises.
    """
    files = {path: text for path, text in {**task.files, **changes}.items() if text is not None}
    try:
        check_files(files)
    except InputError:
        return Grade(0.0, "bad_files")
    modules = [case.function.partition(":")[0].replace(".", "/") + ".py" for case in task.cases]
    sources = sorted({*modules, *(path for path in changes if path.endswith(".py"))})
    # Version 2 keeps no references, so one call cannot mutate the arguments of the next.
    request = marshal.dumps(([(case.function, case.args) for case in task.cases], sources), 2)
    # The runner's stdout holds only results. This fits any right ones, even with floats in place of ints.
    output_kb = 64 + sum(len(runner.encode(case.expect)) for case in task.cases) // 32
    with contextlib.closing(open_sandbox(dataclasses.replace(config, output_kb=output_kb))) as sandbox:
        for path, text in files.items():
            sandbox.write(path, text)
        # -P and -S: nothing in the workspace or in site-packages runs before the runner does.
        outcome = sandbox.run([sandbox.python, "-P", "-S", "-B", "-c", _runner()], stdin=request.hex())
    if not outcome.stdout.startswith("ready\n"):
        cause = "timed out" if outcome.timed_out else outcome.stderr[-300:] or f"status {outcome.exit_code}"
        raise SandboxError(f"the grader did not start in the sandbox: {cause}")

    lines = outcome.stdout.split("\n")[1:-1]
    for case, line in zip(task.cases, lines, strict=False):
        if line in ("exception", "syntax_error"):
            return Grade(0.0, line)
        if not _passes(case, line):
            return Grade(0.0, "wrong_answer")
    if outcome.timed_out:
        return Grade(0.0, "timeout")
    if outcome.exit_code != 0 or len(lines) != len(task.cases):
        return Grade(0.0, "exited")
    return Grade(1.0, "passed")


@functools.cache
def _runner() -> str:
    return inspect.getsource(runner)


def _passes(case: Case, line: str) -> bool:
    words = line[1:].split(" ")
    # Equal values have equally many words, so the task, not the candidate, bounds the work done here.
    # (A complex number and the real number that it equals differ by two.)
    if not line.startswith("=") or len(words) > 3 * (runner.encode(case.expect).count(" ") + 1):
        return False
    try:
        return _equal(_decode(iter(words)), case.expect, case.literal)
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError, StopIteration):
        return False


def _decode(words: Iterator[str]) -> Any:
    """The inverse of `runner.encode`. The text is untrusted, which rules out marshal and literal_eval."""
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
    items = [_decode(words) for _ in range(int(rest))]
    return (
        complex(*items)
        if letter == "c"
        else {"l": list, "t": tuple, "e": frozenset, "d": dict}[letter](items)
    )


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
