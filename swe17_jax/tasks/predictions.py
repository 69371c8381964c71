"""Rows of the predictions file that SWE-bench's own harness reads."""

import difflib
import io
import json

from swe17_jax.records import Changes, Task
from swe17_jax.sandbox import SandboxConfig
from swe17_jax.sandbox.workspace import at_start, originals


def prediction(task: Task, model: str, patch: str) -> str:
    return json.dumps({"instance_id": task.id, "model_name_or_path": model, "model_patch": patch}) + "\n"


def patch_of(task: Task, changes: Changes, config: SandboxConfig) -> str:
    """A diff that `git apply` takes."""
    with at_start(config, task) as sandbox:
        before = originals(sandbox, changes)
    return "".join(
        diff_of(p, before.get(p), new) for p, new in sorted(changes.items()) if before.get(p) != new
    )


def diff_of(path: str, old: str | None, new: str | None) -> str:
    a, b = (
        json.dumps(f"{side}/{path}", ensure_ascii=False) if '"' in path else f"{side}/{path}" for side in "ab"
    )
    mode = "new file mode 100644\n" if old is None else "deleted file mode 100644\n" if new is None else ""
    names = "/dev/null" if old is None else a, "/dev/null" if new is None else b
    # Not splitlines, which also breaks at a form feed.
    lines = difflib.unified_diff(
        io.StringIO(old or "").readlines(), io.StringIO(new or "").readlines(), *names
    )
    body = "".join(
        line if line.endswith("\n") else line + "\n\\ No newline at end of file\n" for line in lines
    )
    return f"diff --git {a} {b}\n{mode}{body}"
