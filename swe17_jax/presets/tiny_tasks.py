"""Repairs at the level of a model with a few hundred thousand parameters: one wrong operation."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

from swe17_jax.records import Case, Task
from swe17_jax.tasks.files import hold_out

# Words, code and meaning.
_OPERATIONS: tuple[tuple[str, str, Callable[[int, int], int]], ...] = (
    ("{} plus {}", "{} + {}", lambda x, y: x + y),
    ("{} minus {}", "{} - {}", lambda x, y: x - y),
    ("{} times {}", "{} * {}", lambda x, y: x * y),
    ("{} modulo {}", "{} % {}", lambda x, y: x % y),
    ("the larger of {} and {}", "max({}, {})", max),
    ("the smaller of {} and {}", "min({}, {})", min),
)
_CALLS = ((23, 13, 1), (1, 31, 17), (19, 1, 47), (59, 37, 11), (29, 61, 43))


def _file(code: str, x: str, y: str) -> dict[str, str]:
    return {"main.py": f"def f(a, b, c):\n    return {code.format(x, y)}\n"}


def arithmetic_tasks() -> tuple[list[Task], list[Task]]:
    """Returns (train, held_out). Each function has a task for each wrong operation, all on one side."""
    tasks = []
    for (words, code, meaning), x, y in itertools.product(_OPERATIONS, "abc", "abc23456789"):
        if x == y:
            continue
        values = [dict(zip("abc", call, strict=True)) for call in _CALLS]
        cases = tuple(
            Case("main:f", tuple(v.values()), meaning(v[x], v[y] if y in v else int(y))) for v in values
        )
        family = words.format(x, y)
        bugs = [bug for _, bug, _ in _OPERATIONS if bug != code]
        tasks += [
            Task(
                f"{family} {i}",
                f"f should return {family}.",
                _file(bug, x, y),
                _file(code, x, y),
                cases,
                family,
            )
            for i, bug in enumerate(bugs)
        ]
    return hold_out(tasks)


def careless_demonstrations(tasks: Sequence[Task]) -> Iterator[Task]:
    """Three answers to each task, as its `solution`: one is right, and two leave the bug in.

    A warm start on these has the format and the skill, but mostly copies, as small pretrained models do.
    """
    for task in tasks:
        yield task
        yield from [dataclasses.replace(task, solution=task.files)] * 2
