"""The prompt of a one-turn episode, which shows the task's files, and how its reply is read as edits."""

import contextlib
import dataclasses
import re
from collections.abc import Mapping
from pathlib import PurePosixPath

from swe17_jax.agent.fences import closing_line
from swe17_jax.agent.tools import ToolError
from swe17_jax.errors import require
from swe17_jax.records import Task
from swe17_jax.tokenizer.text import Tokenizer


@dataclasses.dataclass(frozen=True)
class OneTurnPrompt:
    """A task as a model without tools sees it."""

    request: str
    prefix: str  # with one file to write, the reply is started for the model with this opening fence
    fence: str  # longer than any run of backticks in the files, so that a file cannot close it
    paths: tuple[str, ...]  # the files that a reply may replace

    def edits(self, reply: str) -> dict[str, str]:
        """The new text of each file that the reply, which follows `prefix`, writes in a closed block."""
        if self.prefix:
            code, closed, _ = reply.partition(self.fence)
            return {self.paths[0]: code} if closed else {}
        edits, position = {}, 0
        opening = re.compile(rf"^(.*)\n+{self.fence}.*\n", re.MULTILINE)
        with contextlib.suppress(ToolError):  # a block that is not closed writes nothing
            while start := opening.search(reply, position):
                end = closing_line(reply, self.fence, start.end(), more_follow=True)
                path = start[1].strip().strip("#*`: ")
                edits[path] = reply[start.end() : end.start()]
                position = end.end()
        return {path: code for path, code in edits.items() if path in self.paths}

    def answer(self, files: Mapping[str, str]) -> str:
        """The reply, following `prefix`, that writes these files."""
        if self.prefix:
            return _block(self.paths[0], files.get(self.paths[0], ""), self.fence).removeprefix(self.prefix)
        return _listing(files, self.fence)


def _open_block(path: str, fence: str) -> str:
    return f"{fence}{'python' if PurePosixPath(path).suffix == '.py' else ''}\n"


def _block(path: str, text: str, fence: str) -> str:
    return _open_block(path, fence) + text.removesuffix("\n") + f"\n{fence}"


def _listing(files: Mapping[str, str], fence: str) -> str:
    return "\n\n".join(f"{path}\n{_block(path, text, fence)}" for path, text in sorted(files.items()))


def one_turn_prompt(task: Task) -> OneTurnPrompt:
    """Builds a task's prompt. Raises InputError if the task has no files to show."""
    files = dict(task.files)
    for module in {case.function.partition(":")[0].replace(".", "/") for case in task.cases}:
        # The module under test may be the agent's to create.
        if not any(f"/{path}".endswith((f"/{module}.py", f"/{module}/__init__.py")) for path in files):
            files[f"{module}.py"] = ""
    if not task.cases:  # nothing else says what the tests import
        files = dict.fromkeys(task.solution, "") | files
    require(
        files and not (task.image or task.files_patch),
        f"task {task.id!r} has no files to show, so it needs tools; give --agent.max_turns above 1",
    )
    paths = tuple(sorted(files))
    runs = [len(run) for text in (*files.values(), *task.solution.values()) for run in re.findall("`+", text)]
    fence = "`" * max(3, max(runs, default=0) + 1)
    if len(paths) > 1:
        ask = (
            "Reply with each file that you change: its path on a line, then all of its text in a code block."
        )
        return OneTurnPrompt(f"{_listing(files, fence)}\n\n{task.prompt}\n\n{ask}", "", fence, paths)
    code = files[paths[0]]
    if not code.strip():
        request = f"{task.prompt} Write the code."
    else:
        # The reply replaces the file, so asking for a function would lose whatever else is in it.
        lone_function = re.findall(r"^\S+", code, re.MULTILINE) == ["def"]
        ask = "Write the correct function." if lone_function else "Write the whole corrected file."
        request = f"{_block(paths[0], code, fence)}\nThis is wrong. {task.prompt} {ask}"
    return OneTurnPrompt(request, _open_block(paths[0], fence), fence, paths)


def answer_ids(tokenizer: Tokenizer, task: Task) -> list[int]:
    """The ids of the reply that writes a task's solution."""
    return tokenizer.reply(one_turn_prompt(task).answer(task.solution))


def demonstration(tokenizer: Tokenizer, task: Task) -> tuple[list[int], list[int]]:
    """The ids of a task's prompt, and of the reply that writes its solution."""
    words = one_turn_prompt(task)
    require(task.solution, f"task {task.id!r} has no solution to learn from")
    new = sorted(task.solution.keys() - set(words.paths))
    require(not new, f"task {task.id!r}: its solution adds {new[:1]}, which a reply cannot; list it in files")
    prompt = tokenizer.prompt([{"role": "user", "content": words.request}], words.prefix)
    return prompt, answer_ids(tokenizer, task)
