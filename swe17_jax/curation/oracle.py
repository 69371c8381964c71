"""`eval --oracle`: submits each task's own solution as an agent would."""

from collections.abc import Sequence

from swe17_jax.curation import pipeline
from swe17_jax.curation.journal import Journal
from swe17_jax.curation.pipeline import Verdict
from swe17_jax.errors import require
from swe17_jax.grading.predictions import patch_of
from swe17_jax.grading.verifier import verifier_of
from swe17_jax.records import Task
from swe17_jax.sandbox import SandboxConfig, check_sandbox
from swe17_jax.store.results import Evaluation


def evaluate(tasks: Sequence[Task], sandbox: SandboxConfig) -> tuple[Evaluation, dict[str, str]]:
    """Returns the scores, and by id why any solution did not pass. It resumes if it was interrupted."""
    require(any(task.has_solution for task in tasks), "--oracle needs solutions, and no task has one")
    check_sandbox(sandbox, tasks)

    def judge(task: Task) -> Verdict:
        if not task.has_solution:
            return Verdict(task.id, reason="no_solution: it has none to submit")
        grade = verifier_of(task, sandbox).submit_solution()
        return (
            Verdict(task.id, task)
            if grade.reward
            else Verdict(task.id, reason=f"{grade.reason}: {grade.detail}")
        )

    journal = Journal.in_cache(("oracle", sandbox, [task.id for task in tasks]))
    verdicts = pipeline.judge_all("Submitting solutions", tasks, judge, journal, sandbox.at_once)
    # A failure is what the user will mend, perhaps by rebuilding an image, so it must not be remembered.
    failed = any(not (verdict.task or verdict.error) for verdict in verdicts)
    if failed or not any(verdict.error for verdict in verdicts):
        journal.remove()
    scores: list[list[float | None]] = [[None if v.error else float(bool(v.task))] for v in verdicts]
    reasons = [[(v.reason or "passed").split()[0].rstrip(":")] for v in verdicts]
    ids, families = [task.id for task in tasks], [task.family or task.id for task in tasks]
    return Evaluation(0, 0, ids, families, scores, reasons), {v.id: v.reason for v in verdicts if not v.task}


def patch(task: Task, sandbox: SandboxConfig) -> str:
    """The solution as a prediction's patch."""
    return patch_of(task, verifier_of(task, sandbox).solution(), sandbox)
