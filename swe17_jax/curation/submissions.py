"""`tasks grade`: grades files that were written elsewhere."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from swe17_jax.curation.journal import Journal
from swe17_jax.errors import SandboxError, require
from swe17_jax.grading.verifier import grade
from swe17_jax.jsonl import naming, read_jsonl
from swe17_jax.options import option, section
from swe17_jax.parallel import in_threads, usable_cores
from swe17_jax.progress import bar
from swe17_jax.records import Task, TextChanges
from swe17_jax.sandbox import SandboxConfig, check_sandbox
from swe17_jax.tasks.files import load_tasks


@dataclasses.dataclass(frozen=True)
class GradeConfig:
    """The flags of `swe17 tasks grade`."""

    tasks: str = option("", "The task file.")
    submissions: str = option(
        "", 'JSON Lines of {"id", "files"}: the files changed, with null to delete one.'
    )
    sandbox: SandboxConfig = section(SandboxConfig)


def grade_file(config: GradeConfig) -> None:
    """Prints a JSON row for each submission, in order. Its reward is null if the sandbox broke."""
    require(config.tasks and config.submissions, "give --tasks and --submissions")
    tasks = {task.id: task for task in load_tasks(config.tasks)}
    submissions = []
    for number, row in read_jsonl(config.submissions):
        with naming(f"{config.submissions}, line {number}"):
            submissions.append((row.get("id"), *_parse(row, tasks)))
    check_sandbox(config.sandbox, [task for _, task, _ in submissions])
    journal = Journal.in_cache(("grade", config))

    def judge(submission: tuple[Any, Task, TextChanges]) -> dict[str, Any]:
        name, task, changes = submission
        key = journal.key([journal.key(task), changes])
        if not (result := journal.get(key)):
            try:
                found = grade(task, changes, config.sandbox)
                result = {"reward": found.reward, "reason": found.reason, "detail": found.detail}
                journal.add(key, result)
            except SandboxError as error:
                result = {"reward": None, "reason": f"error: {error}", "detail": ""}
        return {"id": name, **result}

    errors = []
    with bar("Grading", len(submissions), unit="submission", leave=False) as progress:
        for result in in_threads(judge, submissions, usable_cores(), ahead=256):
            print(json.dumps(result), flush=True)
            if result["reward"] is None:
                errors.append(result["reason"])
            progress.update()
    journal.remove()
    if errors:
        raise SandboxError(f"{len(errors)} submissions have no reward; the first had an {errors[0]}")


def _parse(row: dict[str, Any], tasks: Mapping[str, Task]) -> tuple[Task, TextChanges]:
    name, files = row.get("id"), row.get("files")
    require(name is not None, "'id' is missing")
    require(str(name) in tasks, f"there is no task {str(name)[:80]!r}")
    require(
        isinstance(files, dict) and all(text is None or isinstance(text, str) for text in files.values()),
        "'files' must map paths to text, or to null",
    )
    return tasks[str(name)], row["files"]
