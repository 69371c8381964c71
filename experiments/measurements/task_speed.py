"""Times a `cases` grade, and reading task files of three sizes. Run nothing beside it.

python experiments/measurements/task_speed.py TASKS.jsonl experiments/results/task_speed.json
"""

import dataclasses
import itertools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from swe17_jax.grading.verifier import grade
from swe17_jax.sandbox import SandboxConfig
from swe17_jax.tasks.files import dump_tasks, load_tasks


def timed(function, *args):
    started = time.perf_counter()
    return function(*args), time.perf_counter() - started


def main(source, out):
    tasks = [task for task in load_tasks(source) if task.cases]
    grades, seconds = zip(*(timed(grade, t, t.solution, SandboxConfig()) for t in tasks[:200]), strict=True)
    assert all(each.reward for each in grades), "a solution failed, and may have ended early"
    deciles = [round(1000 * s) for s in statistics.quantiles(seconds, n=10)]
    results = {"grade_ms": {"median": deciles[4], "p90": deciles[8]}, "read": []}
    for count in (1_000, 10_000, 100_000):
        copies = zip(range(count), itertools.cycle(tasks), strict=False)
        with tempfile.NamedTemporaryFile() as file:
            size = Path(file.name).write_bytes(
                dump_tasks(dataclasses.replace(t, id=str(i)) for i, t in copies)
            )
            median = statistics.median(timed(load_tasks, file.name)[1] for _ in range(3))
        results["read"].append({"tasks": count, "mb": round(size / 1e6, 1), "seconds": round(median, 2)})
    Path(out).write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
