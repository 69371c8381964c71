"""Reads and reverses git's unified diffs."""

import re
from collections.abc import Iterator

from swe17_jax.curation.importing.rows import Unsupported
from swe17_jax.errors import require

_HUNK = re.compile(r"@@ -(\d+(?:,(\d{1,9}))?) \+(\d+(?:,(\d{1,9}))?) @@(.*)")
_OPPOSITES = (("new file mode", "deleted file mode"), ("old mode", "new mode"), ("rename from", "rename to"))


def paths(diff: str) -> list[str]:
    """The files whose text it adds or changes."""
    headers = (line for line, in_hunk in _lines(diff) if not in_hunk and line.startswith("+++ "))
    names = (_unquote(line[4:].partition("\t")[0].rstrip("\r")) for line in headers)
    return list(dict.fromkeys(name[2:] for name in names if name.startswith("b/")))


def reverse(diff: str) -> str:
    lines: list[str] = []
    for line, in_hunk in _lines(diff):
        if in_hunk:
            line = {"+": "-", "-": "+"}.get(line[:1], line[:1]) + line[1:]
        elif hunk := _HUNK.match(line):
            line = f"@@ -{hunk[3]} +{hunk[1]} @@{hunk[5]}"
        elif line.startswith("+++ ") and lines and lines[-1].startswith("--- "):
            lines[-1], line = f"--- {_on_side('a', line[4:])}", f"+++ {_on_side('b', lines[-1][4:])}"
        elif line.startswith("diff --git a/"):
            old, _, new = line.removeprefix("diff --git a/").rpartition(" b/")
            line = f"diff --git a/{new} b/{old}"
        elif line.startswith("index "):
            line = re.sub(r"^index (\w+)\.\.(\w+)", r"index \2..\1", line)
        elif line.startswith(("GIT binary patch", "Binary files ", "copy from ")):
            raise Unsupported("patch: it copies a file or changes a binary one, which cannot be undone")
        else:
            swaps = (
                b + line[len(a) :] for pair in _OPPOSITES for a, b in (pair, pair[::-1]) if line.startswith(a)
            )
            line = next(swaps, line)
        lines.append(line)
    return "\n".join(lines) + "\n"


def _unquote(name: str) -> str:
    """git spells an unusual name as C would spell its bytes."""
    if not name.startswith('"'):
        return name
    escaped = name[1:-1].encode().decode("unicode_escape", "replace")
    return escaped.encode("latin-1", "replace").decode(errors="replace")


def _on_side(side: str, path: str) -> str:
    return re.sub(r'^("?)[ab]/', rf"\1{side}/", path)


def _lines(diff: str) -> Iterator[tuple[str, bool]]:
    """Each line, and whether it is in a hunk: there, only the counts tell it from a header."""
    old = new = 0
    for line in diff.removesuffix("\n").split("\n"):
        in_hunk = old > 0 or new > 0
        if in_hunk:
            require(line[:1] in " +-\\", f"a hunk of its patch is cut short, before {line[:40]!r}")
            old -= line[:1] in ("", " ", "-")
            new -= line[:1] in ("", " ", "+")
        elif hunk := _HUNK.match(line):
            old, new = int(hunk[2] or 1), int(hunk[4] or 1)
        yield line, in_hunk
    require(old <= 0 and new <= 0, "the last hunk of its patch is cut short")
