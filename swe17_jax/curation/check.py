"""`tasks check`: keeps the tasks whose reward can be trusted."""

import dataclasses
import functools
from collections.abc import Iterator

from swe17_jax.curation import pipeline
from swe17_jax.curation.pipeline import Verdict
from swe17_jax.errors import require
from swe17_jax.grading.syntax import squeeze
from swe17_jax.grading.verifier import Verifier
from swe17_jax.options import option, section
from swe17_jax.records import Task, TextChanges, as_text
from swe17_jax.sandbox import SandboxConfig, check_sandbox
from swe17_jax.sandbox.workspace import at_start, originals
from swe17_jax.store.outputs import check_output
from swe17_jax.tasks.files import load_tasks

_TELLING_CHARACTERS = 40  # a fix that is shorter may well occur elsewhere by chance


@dataclasses.dataclass(frozen=True)
class CheckConfig:
    """The flags of `swe17 tasks check`."""

    tasks: str = option("", "The task file to read.")
    out: str = option("", pipeline.OUT_HELP)
    repeats: int = option(2, "Runs of the start and of the solution, which must all agree.")
    sandbox: SandboxConfig = section(SandboxConfig)


def check(config: CheckConfig) -> None:
    """Writes the tasks whose start fails, whose solution passes, and whose solution the agent cannot see."""
    require(config.tasks, "--tasks is missing")
    require(config.repeats >= 1, "--repeats must be at least 1")
    check_output(config.out, config.tasks)
    tasks = load_tasks(config.tasks)
    check_sandbox(config.sandbox, tasks)
    journal = pipeline.open_journal(config.out, ("check", config.repeats, config.sandbox))
    judge = functools.partial(check_task, sandbox=config.sandbox, repeats=config.repeats)
    verdicts = pipeline.judge_all("Checking", tasks, judge, journal, config.sandbox.at_once)
    pipeline.conclude(verdicts, config.out, journal)


def check_task(task: Task, sandbox: SandboxConfig, repeats: int) -> Verdict:
    """Checks one task, and drops it at its first fault."""
    reason = next(_faults(task, sandbox, repeats), "")
    return Verdict(task.id, None if reason else task, reason)


def _faults(task: Task, sandbox: SandboxConfig, repeats: int) -> Iterator[str]:
    """Yields the reasons to drop a task, the cheapest to find first."""
    if not task.has_solution:
        yield "no_solution: nothing shows that it can be solved"
    verifier = Verifier(task, sandbox)
    if not task.in_place:  # whose solution is not a set of files, and whose history is its own
        yield from _leaks(task, as_text(verifier.solution()), sandbox)
    if (grade := verifier.grade_solution()).reward < 1:
        yield f"solution_fails: {grade.reason} {grade.detail}"
    for repeat in range(repeats):
        if verifier.grade({}).reward:
            yield "flaky: the start passes at times" if repeat else "start_passes: there is nothing to fix"
        if repeat and not verifier.submit_solution().reward:
            yield "flaky: the solution fails at times"


def _leaks(task: Task, solution: TextChanges, config: SandboxConfig) -> Iterator[str]:
    """Yields the ways in which the prompt or the workspace gives the solution away."""
    visible = dict(task.files)
    if task.image or task.files_patch:
        with at_start(config, task) as sandbox:
            visible |= originals(sandbox, sandbox.files())
    for path in visible:
        if ".git" in path.split("/") or path.endswith((".bundle", ".pack")):
            yield f"history_visible: {path} is in the workspace"
    prompt, contents = squeeze(task.prompt), {path: squeeze(text) for path, text in visible.items()}
    for path, text in solution.items():
        whole = squeeze(text or "")
        if whole in contents.get(path, ""):
            continue
        old = set(map(squeeze, visible.get(path, "").splitlines()))
        added = [line for line in map(squeeze, (text or "").splitlines()) if line not in old]
        is_telling = len("".join(added)) >= _TELLING_CHARACTERS
        if whole in prompt or (is_telling and all(line in prompt for line in added)):
            yield f"solution_visible: the prompt holds the new lines of {path}"
        for other, content in contents.items():
            # A copy, or a diff that adds the same lines.
            is_diff = other.endswith((".diff", ".patch")) and added and all(a in content for a in added)
            if other != path and (is_diff or whole in content):
                yield f"solution_visible: {other} holds the solution's {path}"
