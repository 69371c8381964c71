"""Imports and checks the public sets of functions, and records the counts and every exception.

python experiments/measurements/public_sets.py DATA_FOLDER OUT.json [--sets NAME ...]

The saved result is from a busy two-core machine with Node.js 20 and a timeout of 20 s. Its exceptions are:

- JavaScript/162 needs the npm package js-md5, and CPP/22 and CPP/137 need Boost's headers.
- CPP/38 does not compile, because its `declaration` repeats the start of the body.
- The sanitised mbpp-123 is slow, and overran its limit once. It passed in the full set.

CPP/162 passes only where OpenSSL's headers and library are installed.
"""

import argparse
import concurrent.futures
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from swe17_jax.curation.check import check_task
from swe17_jax.curation.importing import ImportConfig, import_tasks
from swe17_jax.errors import Error, SandboxError
from swe17_jax.grading.verifier import grade
from swe17_jax.parallel import usable_cores
from swe17_jax.records import Task
from swe17_jax.sandbox import SandboxConfig
from swe17_jax.tasks.files import load_tasks

SETS = {
    "humaneval": "humaneval/HumanEval.jsonl.gz",
    "humanevalfix-python": "humanevalpack/python.jsonl",
    "mbpp": "mbpp/mbpp.jsonl",
    "mbpp-sanitised": "mbpp/sanitized-mbpp.json",
    "humanevalfix-javascript": "humanevalpack/js.jsonl",
    "humanevalfix-cpp": "humanevalpack/cpp.jsonl",
}


def measure(path: Path, sandbox: SandboxConfig, repeats: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        import_tasks(ImportConfig(str(path), f"{folder}/tasks.jsonl"))
        tasks = load_tasks(f"{folder}/tasks.jsonl")

    def judge(task: Task) -> tuple[bool, str]:
        """Whether the reference scores 1, and why `tasks check` drops the task."""
        try:
            verdict = check_task(task, sandbox, repeats)
            return bool(verdict.task or grade(task, task.solution, sandbox).reward), verdict.reason
        except SandboxError as error:
            return False, str(error)

    with concurrent.futures.ThreadPoolExecutor(usable_cores()) as pool:
        solved, reasons = zip(*pool.map(judge, tasks), strict=True)
    return {
        "imported": len(tasks),
        "with_cases": sum(bool(task.cases) for task in tasks),
        "references_pass": sum(solved),
        "pass_check": reasons.count(""),
        "repeats": repeats,
        "timeout_s": sandbox.timeout_s,
        "exceptions": {task.id: reason for task, reason in zip(tasks, reasons, strict=True) if reason},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=f"a folder that holds {', '.join(SETS.values())}")
    parser.add_argument("out", type=Path, help="the results of other sets in it are kept")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--timeout_s", type=float, default=20.0)
    args = parser.parse_args()
    args.out.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(args.out.read_text()) if args.out.exists() else {}
    for name in args.sets:
        results[name] = measure(args.data / SETS[name], SandboxConfig(timeout_s=args.timeout_s), args.repeats)
        print(name, json.dumps(results[name], indent=1), flush=True)
        args.out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    try:
        main()
    except (Error, OSError) as error:
        sys.exit(str(error))
