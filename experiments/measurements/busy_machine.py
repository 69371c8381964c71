"""Grades 200 right answers on an idle machine, and beside eight busy loops. Run nothing else beside it.

python experiments/measurements/busy_machine.py TASKS.jsonl experiments/results/busy_machine.json

Every twentieth answer first works for three of its five seconds, which on the clock it could not beside them.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

from swe17_jax.grading.verifier import grade
from swe17_jax.parallel import in_threads, usable_cores
from swe17_jax.sandbox import SandboxConfig
from swe17_jax.tasks.files import load_tasks

SLOW = "import time\nwhile time.process_time() < 3: pass\n"


def main(source, out):
    tasks = [task for task in load_tasks(source) if task.cases][:200]

    def reward(index):
        start = "" if index % 20 else SLOW
        answer = {path: start + text for path, text in tasks[index].solution.items()}
        return grade(tasks[index], answer, SandboxConfig()).reward

    results = []
    for count in (0, 8):
        loops = [
            subprocess.Popen(["sh", "-c", "while :; do :; done"], start_new_session=True)
            for _ in range(count)
        ]
        try:
            started = time.monotonic()
            passed = sum(in_threads(reward, range(len(tasks)), usable_cores(), ahead=len(tasks)))
        finally:
            for loop in loops:
                loop.kill()
        seconds = round(time.monotonic() - started)
        results.append(
            {"busy_loops": count, "answers": len(tasks), "passed": int(passed), "seconds": seconds}
        )
        print(results[-1], flush=True)
    Path(out).write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
