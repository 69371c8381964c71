"""Tasks that outlast a context: two values from a log that is read once, a page at a time.

One is on the last page. The other is too far back to share a context with it, among others that look alike.
"""

import random
import string

from swe17_jax.records import Case, Task

ANSWER = "answer.py"
_TRAINING, _HELD_OUT = 3000, 200
_PER_PAGE = 2
_LEAST_DISTANCE = 3  # in pages


def answer_file(values: str) -> str:
    """The source of the file in which the agent leaves its answer."""
    return f"def values():\n    return {values!r}\n"


def _task(number: int) -> Task:
    rng = random.Random(number)
    pages = rng.choice((5, 7))
    keys = rng.sample(string.ascii_uppercase[:16], pages * _PER_PAGE)
    # Each key has values of its own, which a small model learns to look up far sooner than shared ones.
    entries = [f"{key}={key.lower()}{rng.randrange(10)};" for key in keys]
    asked = rng.choice(entries[: -_LEAST_DISTANCE * _PER_PAGE]), rng.choice(entries[-_PER_PAGE:])
    files = {f"log/{i}": "".join(entries[i * _PER_PAGE : (i + 1) * _PER_PAGE]) for i in range(pages)}
    values = "".join(asked)
    return Task(
        id=f"log {number}",
        prompt=f"Find {''.join(f'{entry[0]}=?;' for entry in asked)}",
        files=files | {ANSWER: answer_file("")},
        solution={ANSWER: answer_file(values)},
        cases=(Case("answer:values", (), values),),
    )


def log_tasks() -> tuple[list[Task], list[Task]]:
    """Returns (train, held_out)."""
    tasks = [_task(number) for number in range(_TRAINING + _HELD_OUT)]
    return tasks[:_TRAINING], tasks[_TRAINING:]
