"""Writes the prompt for a planted bug: it shows the failing tests, but neither the bug's line nor its fix."""

import re
from collections.abc import Mapping, Sequence

from swe17_jax.curation.mutants import in_turns
from swe17_jax.grading.explanations import without_addresses
from swe17_jax.grading.syntax import squeeze
from swe17_jax.records import Task

_SHOWN_FAILURES = 3
_SHORT_MESSAGE = 80  # characters
_PLACE = re.compile(r"""\.py["']?(:|, line )\d+""")


def write(
    task: Task, failed: Sequence[str], errors: Mapping[str, str], name_function: bool
) -> tuple[str, list[str]]:
    """Returns the prompt, and the failed tests that were chosen for it. `errors` has each test's message."""
    # Different tests say more than one test with different parameters.
    shown = in_turns(failed, lambda test: test.partition("[")[0])[:_SHOWN_FAILURES]
    symptoms = [_symptom(task, test, errors.get(test, "")) for test in shown]
    prompt = _short_prompt(task, *symptoms[0]) if name_function else _prompt(task, len(failed), symptoms)
    return prompt.encode(errors="replace").decode(), shown


def _symptom(task: Task, test: str, error: str) -> tuple[str, list[str]]:
    """A test's name and the lines of its error, less whatever shows the place of the bug, or its fix."""
    [(path, fixed)] = task.solution.items()
    old, new = ({squeeze(line) for line in text.splitlines()} for text in (fixed, task.files[path]))

    def is_telling(line: str) -> bool:
        return bool(_PLACE.search(line)) or any(changed in squeeze(line) for changed in old ^ new if changed)

    lines = without_addresses(error).splitlines()
    name = test.partition("[")[0] if is_telling(test) else test[:200]
    return name, [line for line in lines if line.strip() and not is_telling(line)]


def _prompt(task: Task, failed: int, symptoms: Sequence[tuple[str, list[str]]]) -> str:
    lines = [
        "There is a bug in this repository. Find it and fix it in the source code.",
        "",
        f"It makes {failed} of the {len(task.expected)} tests fail, among them:",
    ]
    for test, error in symptoms:
        lines += ["", test, *(f"    {line}" for line in error)]
    return "\n".join(lines)


def _short_prompt(task: Task, test: str, error: Sequence[str]) -> str:
    function, test = task.family.rpartition(":")[2], test.partition("[")[0].rpartition("::")[2]
    cause = f": {error[0][:_SHORT_MESSAGE]}" if error else "."
    return f"Fix the bug in `{function}`. It makes {test} fail{cause}"
