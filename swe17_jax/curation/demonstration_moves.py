"""What a demonstration does: the calls that lead from a task's files to its solution."""

import dataclasses
import difflib
import io
import random
import shlex
from collections.abc import Iterator, Mapping

from swe17_jax.agent import Environment, Task, functions
from swe17_jax.agent.function_tools import PASSED, FunctionTools, failing_tests
from swe17_jax.agent.tools import Call
from swe17_jax.curation import mutants
from swe17_jax.errors import require
from swe17_jax.grading import file_roles
from swe17_jax.records import TextChanges

_LINES_AROUND = 5  # of a change, that are read


@dataclasses.dataclass(frozen=True)
class Move:
    """One call of a demonstration."""

    call: Call
    summary: str  # what the script would write, if its context were full just before this move
    recall: Call | None = None  # and what it would then call first, to see again what the move needs
    is_mistake: bool = False  # played so that the recovery can be learned, and not trained on
    ending: str = ""  # that its result must have


@dataclasses.dataclass(frozen=True)
class Fix:
    """A task's files before and after its solution."""

    task: Task
    before: Mapping[str, str]  # the text of each file that the solution changes, if it had any
    after: TextChanges


def script(environment: type[Environment], fix: Fix, mistake_rate: float, rng: random.Random) -> list[Move]:
    """The moves that make a fix with this environment's tools. Raises InputError if they cannot."""
    has_tests = any(path.endswith(".py") and file_roles.is_test(path) for path in fix.task.files)
    if issubclass(environment, FunctionTools):
        moves = list(_rewrite_functions(fix, has_tests and rng.random() < mistake_rate, rng))
        test, passed = Call("test", {}), PASSED
    else:
        moves = list(_edit_files(fix))
        test = _bash("env", "PYTHONPATH=.:src", "python", "-m", "pytest", "-xq", *failing_tests(fix.task))
        passed = "[exit status 0]" if failing_tests(fix.task) else ""  # other visible tests may be stale
    if has_tests:
        moves.append(Move(test, "I made the fix. Next: test it.", ending=passed))
    moves.append(Move(Call("submit", {}), "I made the fix. Next: submit."))
    for move in moves:
        require(move.call.name in environment.tools, f"the script needs the tool {move.call.name}")
    return moves


def _rewrite_functions(fix: Fix, errs: bool, rng: random.Random) -> Iterator[Move]:
    for path, new in fix.after.items():
        old = fix.before.get(path)
        require(old and new and path.endswith(".py"), f"the function tools cannot write {path}")
        assert old and new
        names = [name for name in functions.functions(old) if name in functions.functions(new)]
        changed = [name for name in names if functions.show(old, name) != functions.show(new, name)]
        require(changed, f"the solution changes no function of {path}")
        for name in changed:
            read, right = Call("read", {"path": path, "name": name}), functions.show(new, name)
            place = f"The bug is in {path} {name}."
            yield Move(Call("search", {"name": name}), f"Next: find {name}.")
            yield Move(read, f"{place} Next: read it.")
            if errs:
                broken = functions.show(old, name)
                wrong = _wrong_fix(broken, right, rng)
                yield Move(Call("edit", {"code": wrong}), f"{place} Next: fix it.", read, is_mistake=True)
                if wrong != broken:
                    yield Move(Call("test", {}), "I made the fix. Next: test it.")
            yield Move(Call("edit", {"code": right}), f"{place} Next: fix it.", read)


def _wrong_fix(broken: str, right: str, rng: random.Random) -> str:
    """As small models err: the broken function as it is, or with one more small change."""
    changed = (mutant.text for mutant in mutants.draw(mutants.mutants(broken), rng) if mutant.text != right)
    return rng.choice([broken, next(changed, broken)])


def _bash(*words: str) -> Call:
    return Call("bash", {"command": shlex.join(words)})


def _edit_files(fix: Fix) -> Iterator[Move]:
    if fix.task.solution_command:
        yield Move(Call("bash", {"command": fix.task.solution_command}), "Next: do the task.")
    for path, new in fix.after.items():
        old, summary = fix.before.get(path, ""), f"Next: change {path}."
        if new is None:
            yield Move(_bash("rm", "--", path), summary)
        elif not old.strip():
            yield Move(Call("edit", {"path": path, "text": new}), summary)
        else:
            yield from _edit_file(path, old, new, summary)


def _edit_file(path: str, old: str, new: str, summary: str) -> Iterator[Move]:
    """From the last change to the first, so that the lines above each keep their numbers."""
    lines, wanted = io.StringIO(old).readlines(), io.StringIO(new).readlines()
    changes = [op for op in difflib.SequenceMatcher(None, lines, wanted).get_opcodes() if op[0] != "equal"]
    holders = functions.functions(old) if path.endswith(".py") else {}
    for _, start, end, new_start, new_end in reversed(changes):
        if name := next((name for name, function in holders.items() if start in function.lines), None):
            yield Move(
                _bash("grep", "-rnw", "--include=*.py", f"def {name.rpartition('.')[2]}", "."), summary
            )
        read = _bash("sed", "-n", f"{max(start - _LINES_AROUND, 0) + 1},{end + _LINES_AROUND}p", f"./{path}")
        yield Move(read, summary)
        text, first, last = "".join(lines), start, end
        # An edit names its place by text that occurs once. `count` would miss occurrences that overlap.
        while text.find(replaced := "".join(lines[first:last])) != text.rfind(replaced):
            first, last = max(first - 1, 0), min(last + 1, len(lines))
        replacement = "".join(lines[first:start] + wanted[new_start:new_end] + lines[end:last])
        yield Move(Call("edit", {"path": path, "text": replacement, "old": replaced}), summary, read)
        lines[start:end] = wanted[new_start:new_end]
