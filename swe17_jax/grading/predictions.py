"""Writes a submission as a git diff, and as a row of the predictions file that SWE-bench's harness reads."""

import base64
import dataclasses
import difflib
import hashlib
import io
import json
import os
import re
import zlib

from swe17_jax.records import Kind, Node, Submission, Task
from swe17_jax.sandbox import SandboxConfig
from swe17_jax.sandbox.workspace import as_node, at_start, without_ignored

_LISTING_KB = 32 << 10


def prediction(task: Task, model: str, patch: str) -> str:
    """One line of a predictions file."""
    return json.dumps({"instance_id": task.id, "model_name_or_path": model, "model_patch": patch}) + "\n"


def patch_of(task: Task, changes: Submission, config: SandboxConfig) -> str:
    """The submission as a diff that `git apply` takes, without the files that the repository ignores."""
    with at_start(dataclasses.replace(config, output_kb=_LISTING_KB), task) as sandbox:
        changes = without_ignored(sandbox, changes)
        before = dict(sandbox.nodes(changes))
    return "".join(
        diff_of(p, before.get(p), as_node(new, before.get(p))) for p, new in sorted(changes.items())
    )


def diff_of(path: str, old: Node | None, new: Node | None) -> str:
    """The diff of one path, in git's format, which has no folders and only the executable bit of a mode."""
    old, new = (None if node and node.kind == Kind.FOLDER else node for node in (old, new))
    if old and new and old.kind != new.kind:
        return diff_of(path, old, None) + diff_of(path, None, new)
    old_mode, old_data = (_mode(old), old.data) if old else ("", b"")
    new_mode, new_data = (_mode(new), new.data) if new else ("", b"")
    if (old_mode, old_data) == (new_mode, new_data):
        return ""
    a, b = _quoted(f"a/{path}"), _quoted(f"b/{path}")
    header = f"diff --git {a} {b}\n"
    if not (old and new):
        header += f"new file mode {new_mode}\n" if new else f"deleted file mode {old_mode}\n"
    elif old_mode != new_mode:
        header += f"old mode {old_mode}\nnew mode {new_mode}\n"
    if old_data == new_data:
        return header
    try:
        # Not splitlines, which also breaks at a form feed.
        texts = [io.StringIO(data.decode()).readlines() for data in (old_data, new_data)]
    except UnicodeDecodeError:  # a prediction is JSON, which holds only Unicode
        texts = []
    if not texts or b"\0" in old_data + new_data:
        return f"{header}index {_blob(old)}..{_blob(new)}\nGIT binary patch\n{_literal(new_data)}\n"
    lines = difflib.unified_diff(texts[0], texts[1], a if old else "/dev/null", b if new else "/dev/null")
    unended = "\n\\ No newline at end of file\n"
    return header + "".join(line if line.endswith("\n") else line + unended for line in lines)


def _mode(node: Node) -> str:
    if node.kind == Kind.LINK:
        return "120000"
    return "100755" if node.mode & 0o100 else "100644"


def _quoted(path: str) -> str:
    if path.isprintable() and not re.search(r'["\\]', path):
        return path
    escaped = re.sub(rb"[^ !#-\[\]-~]", lambda byte: b"\\%03o" % byte[0][0], os.fsencode(path))
    return f'"{escaped.decode()}"'


def _blob(node: Node | None) -> str:
    return hashlib.sha1(b"blob %d\0%s" % (len(node.data), node.data)).hexdigest() if node else "0" * 40


def _literal(data: bytes) -> str:
    """The body of a binary patch: lines of up to 52 deflated bytes, each after a letter for its length."""
    packed, lines = zlib.compress(data), [f"literal {len(data)}\n"]
    for chunk in (packed[first : first + 52] for first in range(0, len(packed), 52)):
        letter = chr(len(chunk) + (ord("A") - 1 if len(chunk) <= 26 else ord("a") - 27))
        lines.append(f"{letter}{base64.b85encode(chunk, pad=True).decode()}\n")
    return "".join(lines)
