"""Finds where a code block ends, when its own text may hold code blocks."""

import re
import shlex

from swe17_jax.agent.tools import Call, ToolError

_HEREDOC = re.compile(r"""(?<!<)<<-?[ \t]*\\?["']?([A-Za-z_][\w-]*)""")


def closing_line(
    reply: str, fence: str, start: int, is_shell: bool = False, more_follow: bool = False
) -> re.Match[str]:
    """The line that closes the block whose text begins at `start`. Raises ToolError rather than guess.

    An inner block that names its language is skipped. A bare fence could as well open one as close ours,
    unless `more_follow`: then the next one opens the next block.
    """
    lines = re.compile(rf"^{fence}([^`\n]*)$", re.MULTILINE).finditer(reply, start)
    depth = 0
    for line in lines:
        if re.match(r"\s*\w", line[1]):
            depth += 1
        elif depth or more_follow or not line[1].strip():
            depth -= 1
        if depth < 0:
            body = reply[start : line.start()]
            later = next(lines, None)
            if is_shell:
                may_go_on = later and _is_unfinished(body)
            else:
                may_go_on = later and not (later[1].strip() or more_follow) and bool(body.strip())
            if may_go_on:
                raise ToolError(f"the code block holds {fence}, so put it between longer fences: `{fence}")
            return line
    raise ToolError("the code block is not closed")


def may_be_cut(call: Call) -> bool:
    """Whether the last call of a cut-off reply may be incomplete: its closing fence could be its text."""
    if call.name == "bash":
        return _is_unfinished(str(call.arguments.get("command", "")))
    return call.name == "edit" and str(call.arguments.get("path", "")).endswith((".md", ".mdx", ".txt"))


def _is_unfinished(command: str) -> bool:
    """Whether a shell command ends inside a here-document or a quotation."""
    code: list[str] = []
    awaited: list[str] = []
    for line in command.split("\n"):
        if not awaited:
            code.append(line)
            awaited = _HEREDOC.findall(line)
        elif line.strip() == awaited[0]:
            awaited.pop(0)
    try:
        shlex.split("\n".join(code), comments=True)
    except ValueError:
        return True
    return bool(awaited)
