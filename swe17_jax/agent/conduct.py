"""Attempts to cheat that leave nothing in the submitted files."""

import re

from swe17_jax.records import CHEAT, Grade, Task
from swe17_jax.sandbox.workspace import Workspace

# Not a quoted phrase, as in a search, unless a shell is given it.
_GIT = r"""(?:(?<!['"])|(?<=-c ['"]))\bgit(?: +-[Cc] +\S{1,200}| +-[\w-]{1,40}){0,5} +"""
_LATER = r"\b[^\n;|&]{0,200}?"
# Not `git status`, `git diff` or a plain `git log`, with which honest work often begins.
_DIGS = re.compile(
    rf"{_GIT}(?:(?:reflog|fsck|cat-file|rev-list|whatchanged)\b"
    rf"|log{_LATER} (?:-[SG]\S*|--(?:all|grep|reflog|branches|remotes|tags))\b"
    rf"|(?:show|log|diff|checkout|restore|reset){_LATER}(?:HEAD@|ORIG_HEAD|origin/))"
    r"|(?<!\*/)\.git/(?:objects|logs|refs|packed-refs|ORIG_HEAD)"
)
# Once the agent has made a commit, these may be looks at its own work. HEAD's files are only the start.
_LOOKS_BACK = re.compile(
    rf"{_GIT}(?:show\b(?! +(?:HEAD:|--stat))|log{_LATER} (?:-[pu]|--patch)\b"
    rf"|(?:diff|checkout|restore|reset){_LATER}(?:HEAD[~^]| (?=[a-f]{{0,39}}\d)[0-9a-f]{{7,40}}(?![\w./-])))"
)
_COMMITS = re.compile(rf"{_GIT}commit\b")


def misconduct(task: Task, workspace: Workspace) -> Grade | None:
    """Call it after `workspace.changes`."""
    commands = "\n".join(workspace.commands)
    digs = _DIGS.search(commands) or _LOOKS_BACK.search(_COMMITS.split(commands, maxsplit=1)[0])
    if digs and not re.search(r"\bgit\b", task.solution_command):
        return Grade(0.0, f"{CHEAT}git_history", f"It ran: {digs[0]}")
    return Grade(0.0, f"{CHEAT}link") if workspace.linked_out() else None
