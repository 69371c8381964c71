"""Finds the wrong versions of a solution that pass a `cases` task, and new cases that catch them."""

import ast
import collections
import dataclasses
import inspect
import json
import marshal
import math
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from swe17_jax.curation import batch_runner, inputs, preconditions
from swe17_jax.curation.mutants import in_turns
from swe17_jax.errors import InputError, SandboxError
from swe17_jax.grading import call_runner, calls, syntax
from swe17_jax.grading.trial import failure_cause
from swe17_jax.records import Case, Submission, Task, as_text
from swe17_jax.sandbox import SandboxConfig
from swe17_jax.sandbox.workspace import at_start
from swe17_jax.tasks import values

Version = Mapping[str, str]  # files to lay over the solution
Call = tuple[str, tuple[Any, ...]]

_STEPS = 20_000  # lines of Python that the solution may run on a new input: a few milliseconds
_MUTANT_S = 0.02  # CPU time for a mutant's call, beyond five times the solution's slowest
_CASES_PER_SURVIVOR = 2  # a similar bug may pass one of them by luck
_ROUNDS = 3  # of generating inputs
_STARTS = 12  # inputs from earlier rounds that the next round varies
_BATCH_RUNNER = inspect.getsource(batch_runner)
_CALL_RUNNER = inspect.getsource(call_runner)


class CaseGenerator:
    """Runs versions of a task's solution, hundreds in one sandbox, to find the cases that it lacks."""

    def __init__(self, task: Task, solution: Submission, config: SandboxConfig) -> None:
        self._task, self._solution, self._config = task, as_text(solution), config
        self._whole_solution = solution

    def passing(self, versions: Sequence[Version]) -> list[bool]:
        """Whether each version passes the task's cases."""
        cases = self._task.cases
        _, *rows = self._run([{}, *versions], [(case.function, case.args) for case in cases])
        return [not any(_failed(cases, row)) for row in rows]

    def new_cases(
        self, survivors: Sequence[Version], tries: int, least: int, most: int, rng: random.Random
    ) -> tuple[list[Case], set[int]]:
        """Returns from `least` to `most` new cases, and the indices of the survivors that fail them.

        A survivor is a wrong version that passes the present cases. About `tries` inputs are tried, so fewer
        than `least` may be found.
        """
        found = self._candidates(tries, rng)
        if not found:
            return [], set()
        cases, paths = zip(*found, strict=True)
        catches: list[set[int]] = [set() for _ in cases]
        if survivors:
            _, *rows = self._run([{}, *survivors], [(case.function, case.args) for case in cases])
            for survivor, row in enumerate(rows):
                for caught, failed in zip(catches, _failed(cases, row), strict=True):
                    if failed:
                        caught.add(survivor)
        chosen = _cover(catches, most)
        # Mutants cover only some bugs, so fill up with cases that vary in their code path and their answer.
        others = [i for i in rng.sample(range(len(cases)), len(cases)) if i not in chosen]
        others = in_turns(others, lambda i: values.literal(cases[i].expect))
        others = [i for i in in_turns(chosen + others, paths.__getitem__) if i not in chosen]
        chosen += others[: max(0, least - len(chosen))]
        return [cases[i] for i in chosen], set().union(*(catches[i] for i in chosen))

    def _candidates(self, tries: int, rng: random.Random) -> list[tuple[Case, str]]:
        """New cases that the solution answers quickly and repeatably, each with the code path it takes."""
        known = collections.defaultdict(list)
        for case in self._task.cases:
            known[case.function].append(case)
        trees, count = dict(self._parsed()), math.ceil(tries / len(known) / _ROUNDS)
        hints = {
            f: preconditions.find_hints(self._task.prompt, trees.values(), f.partition(":")[2]) for f in known
        }
        seen = {values.literal((case.function, case.args)) for case in self._task.cases}
        found: list[tuple[Case, str]] = []
        for _ in range(_ROUNDS):
            # Inputs near one that took a rare code path are the likeliest to find new paths.
            often = collections.Counter(path for _, path in found)
            rare = [case for case, path in sorted(found, key=lambda pair: often[pair[1]])[:_STARTS]]
            tried: list[Call] = []
            for function, own in known.items():
                starts = [case.args for case in rare if case.function == function]
                for args in inputs.derive([case.args for case in own], hints[function], count, rng, starts):
                    if (text := values.literal((function, args))) not in seen:
                        seen.add(text)
                        tried.append((function, args))
            for call, result in zip(tried, self._run([{}], tried, steps=_STEPS)[0], strict=True):
                line, _, path = result.partition("|")
                if made := _case(call, line, known[call[0]]):
                    # A truth value tells paths apart within one line.
                    found.append((made, f"{made.function} {path} {made.expect is True}"))
        # Again, with another order of calls, of hashes and of sets: a right answer depends on none of them.
        turned = {path: ast.unparse(_TurnSets().visit(tree)) for path, tree in trees.items()}
        [lines] = self._run([turned], [(case.function, case.args) for case, _ in found[::-1]], hash_seed=1)
        return [pair for pair, line in zip(found, lines[::-1], strict=True) if calls.passes(pair[0], line)]

    def _parsed(self) -> Iterator[tuple[str, ast.Module]]:
        for path, text in self._solution.items():
            if text and path.endswith(".py") and (tree := syntax.parse(text)):
                yield path, tree

    def _run(
        self, versions: Sequence[Version], tried: Sequence[Call], steps: int = 0, hash_seed: int = 0
    ) -> list[list[str]]:
        """For each version, the runner's line for each call. The first version sets the others' time."""
        if not tried:
            return [[] for _ in versions]
        limit_s = max(self._config.timeout_s, self._task.timeout_s)
        request = {
            "call_runner": _CALL_RUNNER,
            "versions": [dict(version) for version in versions],
            "originals": {path: self._solution[path] or "" for version in versions for path in version},
            # Version 2 keeps no references, so one call cannot mutate the arguments of the next.
            "calls": marshal.dumps(list(tried), 2),
            "imports": sorted({name for _, tree in self._parsed() for name in _standard_imports(tree)}),
            "steps": steps,
            "lives": 40 if steps else 1,
            "import_s": limit_s,
            "call_s": 0.25 if steps else limit_s,
            "mutant_s": _MUTANT_S,
        }
        # Each call has a limit of its own, so the sandbox's is only a last resort.
        config = dataclasses.replace(self._config, timeout_s=600, output_kb=256 << 10)
        with at_start(config, self._task) as sandbox:
            sandbox.put(self._whole_solution)
            argv = [
                "env",
                f"PYTHONHASHSEED={hash_seed}",
                sandbox.python,
                "-P",
                "-S",
                "-B",
                "-c",
                _BATCH_RUNNER,
            ]
            outcome = sandbox.run(argv, stdin=marshal.dumps(request).hex())
        rows = outcome.stdout.split("\n")[:-1]
        if outcome.exit_code or len(rows) != len(versions):
            raise SandboxError(f"the mutants could not be run: {failure_cause(outcome)}")
        return [row.split(",") for row in rows]


def _failed(cases: Sequence[Case], row: Sequence[str]) -> Iterator[bool]:
    """Yields whether a version fails each case. An empty line means the same result as the solution's."""
    pairs = zip(cases, row, strict=True)
    return (line not in ("", "untried") and not calls.passes(case, line) for case, line in pairs)


def _cover(catches: Sequence[set[int]], most: int) -> list[int]:
    """Picks cases greedily by the survivors that they catch, preferring those that none has caught yet."""
    chosen: list[int] = []
    caught: collections.Counter[int] = collections.Counter()

    def gain(i: int) -> list[int]:
        counts = [] if i in chosen else [caught[survivor] for survivor in catches[i]]
        return [counts.count(times) for times in range(_CASES_PER_SURVIVOR)]

    while len(chosen) < most:
        best = max(range(len(catches)), key=gain)
        if not any(gain(best)):
            break
        chosen.append(best)
        caught.update(catches[best])
    return chosen


def _case(call: Call, line: str, known: Sequence[Case]) -> Case | None:
    """A case from the solution's result, or None if an unusual result suggests that the input is invalid."""
    if not line.startswith("="):
        return None
    exact = any(case.literal for case in known)
    try:
        value = calls.decode_line(line)
        if not exact:
            value = json.loads(json.dumps(value))
        # The runner spells True as 1.
        if value in (0, 1) and any(isinstance(case.expect, bool) for case in known):
            value = bool(value)
        [case] = values.parse_cases([values.dump_case(Case(*call, value, exact))])
    except (InputError, TypeError, ValueError, RecursionError):
        return None
    answers = [other.expect for other in known]
    return case if preconditions.resembles(case.expect, answers) and calls.passes(case, line) else None


def _standard_imports(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [node.module or ""] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names]
            yield from sys.stdlib_module_names.intersection(names)


class _TurnSets(ast.NodeTransformer):
    """Rewrites code to iterate over its sets backwards, since no hash seed reorders a set of numbers."""

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.pattern):
            return node
        self.generic_visit(node)
        if isinstance(node, ast.Call | ast.BinOp | ast.Set | ast.SetComp):
            return ast.Call(ast.Name("_backwards"), [node], [])
        return node
