"""Writes a grade's `detail` and `diff`: short texts that tell a person why a submission got its score."""

import re
from collections.abc import Mapping, Sequence

from swe17_jax.grading.predictions import diff_of
from swe17_jax.grading.trial import Trial
from swe17_jax.records import DETAIL_CHARACTERS, Node

_TESTS = 8  # how many failed tests are named
_ID_CHARACTERS, _ERROR_CHARACTERS = 200, 200
_DIFF_CHARACTERS = 8000
_DIFF_FILES = 20
_DIFF_LINES = 2000  # from a file's first change to its last; a diff takes time quadratic in this


def without_addresses(error: str) -> str:
    """Masks memory addresses, which differ from run to run."""
    return re.sub(r"\b0x[0-9a-f]{6,}", "0x...", error)


def describe_failure(remark: str, failed: Sequence[str], trial: Trial) -> str:
    """Lists the tests that did not pass, between the remark and the end of the tests' output."""
    # A test that never ran is explained by the file that could not be loaded, so those come first.
    tests = list(dict.fromkeys([*(test for test in trial.errors if "::" not in test), *failed]))
    lines = [remark]
    for test in tests[:_TESTS]:
        error = " ".join(trial.errors.get(test, "").split())
        error = error[:_ERROR_CHARACTERS] if "::" in test else error[-_ERROR_CHARACTERS:]
        status = "FAILED" if test in trial.results else "NOT RUN"
        line = f"{status} {test[:_ID_CHARACTERS]}"
        lines.append(f"{line}: {error}" if error else line)
    if len(tests) > _TESTS:
        lines.append(f"and {len(tests) - _TESTS} more")
    return _bounded("\n".join([*lines, trial.output]).strip(), DETAIL_CHARACTERS)


def describe_changes(before: Mapping[str, Node], changes: Mapping[str, Node | None]) -> str:
    """The submission as a diff, cut if it is long."""
    parts = []
    for path in sorted(changes)[:_DIFF_FILES]:
        old, new = before.get(path), changes[path]
        texts = [(node.text or "") if node else "" for node in (old, new)]
        if any(node and node.is_binary for node in (old, new)):
            parts.append(f"[{path}: a binary file]\n")
        elif _changed_lines(*texts) > _DIFF_LINES:
            parts.append(f"[{path}: too much has changed to show]\n")
        else:
            parts.append(diff_of(path, old, new))
    if len(changes) > _DIFF_FILES:
        parts.append(f"[and {len(changes) - _DIFF_FILES} more files]\n")
    return _bounded("".join(parts), _DIFF_CHARACTERS)


def _changed_lines(old: str, new: str) -> int:
    ours, theirs = old.split("\n"), new.split("\n")
    shortest = min(len(ours), len(theirs))
    head = next((i for i in range(shortest) if ours[i] != theirs[i]), shortest)
    tail = next((i for i in range(shortest - head) if ours[-1 - i] != theirs[-1 - i]), shortest - head)
    return max(len(ours), len(theirs)) - head - tail


def _bounded(text: str, limit: int) -> str:
    gap = "\n[cut]"
    if len(text) > limit:
        text = text[: limit - len(gap)] + gap
    return text.encode(errors="replace").decode()
