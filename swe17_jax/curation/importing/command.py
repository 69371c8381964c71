"""Recognises each row's format, converts it, and writes the tasks."""

import contextlib
import fnmatch
import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from swe17_jax.curation import pipeline
from swe17_jax.curation.importing import commits, harbor, humaneval, mbpp, swebench
from swe17_jax.curation.importing.config import ImportConfig
from swe17_jax.curation.importing.rows import Row, Unsupported, read_rows, text
from swe17_jax.curation.pipeline import Verdict
from swe17_jax.errors import InputError, require
from swe17_jax.progress import bar, say
from swe17_jax.store.outputs import check_output
from swe17_jax.tasks.files import parse_task

# Returns a task file's row without its id. The row may hold a "remark" for the user, and a `Repo` as "repo".
Convert = Callable[[], Row]


def import_tasks(config: ImportConfig) -> None:
    """Converts the rows or Harbor folders of `--input` to a task file."""
    require(config.input, "--input is missing")
    check_output(config.out, config.input)
    verdicts: list[Verdict] = []
    seen: dict[str, str] = {}
    with bar("Importing", 0, unit="task", leave=False, delay=2) as progress:
        for where, task_id, convert in _entries(config):
            with _at(where):
                require(
                    task_id not in seen, f"duplicate id {task_id[:80]!r}, first used in {seen.get(task_id)}"
                )
                seen[task_id] = where
                if _is_chosen(task_id, config.ids):
                    verdicts.append(_verdict(task_id, convert))
            progress.update()
    require(seen, f"{config.input} is empty")
    require(verdicts, f"--ids={config.ids} matches no id; the first is {next(iter(seen))[:80]!r}")
    for choice in map(str.strip, config.ids.split(",")):
        if not any(_is_chosen(verdict.id, choice) for verdict in verdicts):
            say(f"{choice!r} in --ids matches no id")
    pipeline.conclude(verdicts, config.out)


def _entries(config: ImportConfig) -> Iterator[tuple[str, str, Convert]]:
    """Yields each entry's place in the input, its id, and a function that converts it."""
    path = Path(config.input).expanduser()
    if config.commits:
        yield from commits.entries(path, config)
        return
    if path.is_dir() or path.name == harbor.CONFIG:
        for folder in harbor.folders(path):
            yield str(folder), folder.name, functools.partial(harbor.convert, folder, config)
        return
    for where, row in read_rows(path):
        with _at(where):
            task_id, convert = _recognise(row, config)
        yield where, task_id, convert


def _recognise(row: Row, config: ImportConfig) -> tuple[str, Convert]:
    if "instance_id" in row:
        return text(row, "instance_id"), functools.partial(swebench.convert, row, config)
    require(
        row.keys() & {"test_list", "code", "canonical_solution", "entry_point"},
        f"no known format has the fields {sorted(row)!r:.200}. MBPP has 'test_list', HumanEval has "
        "'canonical_solution', and SWE-bench and SWE-smith have 'instance_id'",
    )
    require(
        not (config.image or config.workdir or config.command or config.report),
        "this is a function task, and --image, --workdir, --command and --report are for repository tasks",
    )
    if row.keys() & {"canonical_solution", "entry_point"}:
        return text(row, "task_id"), functools.partial(humaneval.convert, row)
    return mbpp.task_id(row), functools.partial(mbpp.convert, row)


def _verdict(task_id: str, convert: Convert) -> Verdict:
    try:
        row = convert()
    except Unsupported as error:
        return Verdict(task_id, reason=str(error))
    remark, repo = row.pop("remark", ""), row.pop("repo", None)
    task = parse_task({"id": task_id, "repo": repo and repo.name, **row}, {repo.name: repo} if repo else {})
    return Verdict(task_id, task, remark)


def _is_chosen(task_id: str, ids: str) -> bool:
    number = task_id[len(task_id.rstrip("0123456789")) :][:18]
    for choice in map(str.strip, ids.split(",")):
        span = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", choice)
        if span and number and int(span[1]) <= int(number) <= int(span[2] or span[1]):
            return True
        if choice == task_id or fnmatch.fnmatchcase(task_id, choice):
            return True
    return not ids


@contextlib.contextmanager
def _at(where: str) -> Iterator[None]:
    try:
        yield
    except (InputError, OSError) as error:
        raise InputError(f"{where}: {error}") from None
    except RecursionError:
        raise InputError(f"{where}: it is nested too deeply") from None
