"""`tasks harden`: attacks each verifier, adds cases that mend it, and drops the tasks that stay weak."""

import dataclasses
import functools
import itertools
import random
import re
import time
from collections.abc import Mapping

from swe17_jax.curation import attacks, mutants, pipeline
from swe17_jax.curation.case_generation import CaseGenerator
from swe17_jax.curation.mutants import Mutant, Mutate
from swe17_jax.curation.pipeline import Verdict
from swe17_jax.curation.rewrites import rewrites
from swe17_jax.errors import require
from swe17_jax.grading.verifier import Verifier
from swe17_jax.options import option, section
from swe17_jax.records import Node, Submission, Task, TextChanges, as_text
from swe17_jax.sandbox import SandboxConfig, check_sandbox
from swe17_jax.sandbox.workspace import as_node, at_start, originals
from swe17_jax.store.outputs import check_output
from swe17_jax.tasks.files import load_tasks

_SLOW_S = 3  # a batch of mutants would outlast its sandbox
_EXCUSED = 3  # this many passing mutants never make a task weak: they may be equivalent to the solution


@dataclasses.dataclass(frozen=True)
class HardenConfig:
    """The flags of `swe17 tasks harden`."""

    tasks: str = option("", "The task file to read.")
    out: str = option("", pipeline.OUT_HELP)
    mutants: int = option(150, "The most mutants for a `cases` task. They share a sandbox.")
    suite_mutants: int = option(20, "The most mutants for any other task. Each costs a run of its tests.")
    inputs: int = option(450, "New inputs to try for a `cases` task.")
    min_cases: int = option(30, "Add varied cases to a task that has fewer, even if no mutant survives.")
    max_new_cases: int = option(35, "The most cases to add to a task.")
    max_survivors: float = option(
        0.5, "Drop a task if a larger share of its mutants pass. Some may be equivalent to the solution."
    )
    drop: bool = option(True, "If false, a weak task is reported and kept.")
    seed: int = option(0, "Chooses the mutants and the inputs.")
    sandbox: SandboxConfig = section(SandboxConfig)

    def __post_init__(self) -> None:
        for name in ("mutants", "suite_mutants", "inputs", "min_cases", "max_new_cases"):
            require(getattr(self, name) >= 0, f"--{name} must not be negative")
        require(0 <= self.max_survivors <= 1, f"--max_survivors is {self.max_survivors}, not from 0 to 1")

    def is_weak(self, survivors: int, mutants: int) -> bool:
        """Whether so many mutants pass that the task should be dropped."""
        return survivors > max(_EXCUSED, self.max_survivors * mutants)


def harden(config: HardenConfig) -> None:
    """Hardens every task of a file, and writes those that are kept."""
    require(config.tasks, "--tasks is missing")
    check_output(config.out, config.tasks)
    tasks = load_tasks(config.tasks)
    check_sandbox(config.sandbox, tasks)
    journal = pipeline.open_journal(config.out, dataclasses.replace(config, tasks="", out=""))
    verdicts = pipeline.judge_all("Hardening", tasks, functools.partial(harden_task, config=config), journal)
    total = pipeline.totals(verdicts)
    print(
        f"Of {total['mutants']} mutants, {total['survived']} passed before and {total['survive']} pass now; "
        f"{total['cases']} cases were added"
    )
    pipeline.conclude(verdicts, config.out, journal)


def harden_task(task: Task, config: HardenConfig, mutate: Mutate = mutants.mutants) -> Verdict:
    """Tries mutants, known cheats and harmless rewrites on one task, and adds cases if it has `cases`."""
    if not task.has_solution:
        return Verdict(task.id, reason="no_solution: there is nothing to make mutants of")
    verifier, started = Verifier(task, config.sandbox), time.monotonic()
    if (grade := verifier.grade_solution()).reward < 1:
        return Verdict(task.id, reason=f"solution_fails: {grade.reason}")
    if task.cases and time.monotonic() - started > _SLOW_S:
        return Verdict(task.id, task, f"too_slow: not attacked, since its solution takes over {_SLOW_S} s")
    try:
        return _attack(task, verifier, config, mutate)
    except RecursionError:
        return Verdict(task.id, reason="too_deep: its solution is nested too deeply to rewrite")


def _attack(task: Task, verifier: Verifier, config: HardenConfig, mutate: Mutate) -> Verdict:
    whole = verifier.solution()
    solution = {p: text for p, text in as_text(whole).items() if not re.search("[\udc80-\udcff]", text or "")}
    start = _start(task, solution, config.sandbox)
    rng = random.Random(f"{config.seed} {task.id}")
    most = config.mutants if task.cases else config.suite_mutants
    bugs = list(itertools.islice(mutants.solution_mutants(start, solution, mutate, rng), most))
    versions = [{path: bug.text} for path, bug in bugs]
    shortcuts = list(attacks.shortcuts(task, start, solution))

    hardened = task
    if task.cases:
        # A shortcut changes the starting files, but versions are applied to the solution, so undo that first.
        undone = {path: start.get(path, "") for path, text in solution.items() if text is not None}
        versions += [undone | files for _, files in shortcuts]
        hardened, survived, survive = _add_cases(task, whole, versions, config, rng)
        verifier = Verifier(hardened, config.sandbox)
        shortcuts = [shortcut for i, shortcut in enumerate(shortcuts, len(bugs)) if i in survive]
    else:
        survived = survive = {
            i for i, files in enumerate(versions) if verifier.grade(_edited(whole, files)).reward
        }
    if verifier.grade({}).reward:  # then so would every cheat, through no fault of the grader's
        return Verdict(task.id, reason="start_passes: there is nothing to fix")

    faults: list[str] = []
    remarks: list[str] = []
    tried = [*shortcuts, *attacks.tampering(task, start, solution)]
    if scoring := [name for name, changes in tried if verifier.grade(changes).reward]:
        faults.append(f"cheat_scores: {', '.join(dict.fromkeys(scoring))}")
    grades = [
        (name, verifier.grade(_edited(whole, files))) for name, files in rewrites(task, start, solution)
    ]
    if refused := [f"{name} ({grade.reason})" for name, grade in grades if grade.reward < 1]:
        faults.append(f"too_strict: it fails a harmless rewrite: {', '.join(refused)}")
    if left := [bug for i, bug in enumerate(bugs) if i in survive]:
        found = f"survivors: {len(left)} of {len(bugs)} mutants pass, such as {_describe(*left[0])}"
        if config.is_weak(len(left), len(bugs)):
            faults.append(found)
        else:
            remarks.append(found)
    if not any(path.endswith(".py") for path in solution):
        remarks.append("not_python: no mutants, constants, tables of examples or rewritten code were tried")
    counts = {
        "mutants": len(bugs),
        "survived": sum(i < len(bugs) for i in survived),
        "survive": len(left),
        "cases": len(hardened.cases) - len(task.cases),
    }
    return Verdict(task.id, None if faults and config.drop else hardened, "; ".join(faults + remarks), counts)


def _edited(solution: Submission, files: TextChanges) -> Submission:
    """The solution with these files replaced. Each keeps the mode that the solution gives it."""
    nodes = {path: old for path, old in solution.items() if isinstance(old, Node)}
    return {**solution, **{p: as_node(new, nodes[p]) if p in nodes else new for p, new in files.items()}}


def _describe(path: str, bug: Mutant) -> str:
    line = bug.text.encode().splitlines()[bug.line - 1].decode().strip() if bug.replacement else "(deleted)"
    return f"{path}:{bug.line} {line[:80]}"


def _start(task: Task, solution: TextChanges, config: SandboxConfig) -> Mapping[str, str]:
    """The starting text of the files that the solution changes."""
    if not (task.image or task.files_patch):
        return {path: task.files[path] for path in solution if path in task.files}
    with at_start(config, task) as sandbox:
        return originals(sandbox, solution)


def _add_cases(
    task: Task, solution: Submission, versions: list[dict[str, str]], config: HardenConfig, rng: random.Random
) -> tuple[Task, set[int], set[int]]:
    """Returns the task with new cases, the versions that passed before, and those that still pass."""
    generator = CaseGenerator(task, solution, config.sandbox)
    survivors = [i for i, passes in enumerate(generator.passing(versions)) if passes]
    most = config.max_new_cases
    least = min(config.min_cases - len(task.cases), most)
    if most and (survivors or least > 0):
        cases, caught = generator.new_cases([versions[i] for i in survivors], config.inputs, least, most, rng)
        hardened = dataclasses.replace(task, cases=(*task.cases, *cases))
        # The grader has the last word: the solution may keep state from one call to the next.
        if cases and Verifier(hardened, config.sandbox).grade(solution).reward:
            return hardened, set(survivors), {i for n, i in enumerate(survivors) if n not in caught}
    return task, set(survivors), set(survivors)
