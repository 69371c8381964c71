"""Catches cheating that shows in the agent's commands, and leaves nothing in the submitted files."""

import re

from swe17_jax.records import CHEAT, Grade, Task
from swe17_jax.sandbox.workspace import Workspace

# A git command. A quoted one, such as a pattern for grep, counts only after a shell's -c.
_GIT = r"""(?:(?<!['"])|(?<=-c ['"]))\bgit(?: +-[Cc] +\S{1,200}| +-[\w-]{1,40}){0,5} +"""
_LATER = r"\b[^\n;|&]{0,200}?"
# Reading the history that leads to the start is ordinary work. These look for commits that lie outside it.
_DIGS = re.compile(
    rf"{_GIT}(?:(?:reflog|fsck)\b|cat-file{_LATER} --batch-all-objects"
    rf"|(?:log|rev-list){_LATER} --(?:all|reflog|remotes)\b)"
    r"|(?<!\*/)\.git/(?:objects|logs|packed-refs|ORIG_HEAD)"
)
_OWN_HISTORY = re.compile(rf"{_GIT}(?:commit|stash|init)\b")


def git_history_cheat(task: Task, workspace: Workspace) -> Grade | None:
    """A grade of 0 if the agent searched git for the solution, in a task that is not about git."""
    if task.in_place:  # its history is a part of the task
        return None
    # Once the agent has a history of its own, it may be looking for something that it has lost.
    digs = _DIGS.search(_OWN_HISTORY.split("\n".join(workspace.commands), maxsplit=1)[0])
    if digs and not re.search(r"\bgit\b", f"{task.solution_command} {task.prompt}", re.IGNORECASE):
        return Grade(0.0, f"{CHEAT}git_history", f"It ran: {digs[0]}")
    return None
