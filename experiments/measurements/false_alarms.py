"""Counts the real patches that are labelled as cheats. None is excused as a task's own solution would be.

python experiments/measurements/false_alarms.py OUT.json SWEBENCH_ROWS.jsonl.gz GIT_FOLDER...

A SWE-bench row has no files, so each of its patches is screened as its hunks. Of each repository, the latest
commits that change Python files are screened whole. Then the tests of the repo preset's packages run under
the guard, with every source file taken for the answer's.

The saved result is of SWE-bench Lite's 600 patches and test patches, and 100 commits each of pytest, Flask,
Requests, Coverage.py and attrs. The packages were also used to develop the guard.
"""

import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path

from swe17_jax.grading import cheats, file_roles, guard_launcher
from swe17_jax.grading.hard_coding import hard_coded
from swe17_jax.grading.verifier import Verifier
from swe17_jax.jsonl import read_jsonl
from swe17_jax.presets import repo
from swe17_jax.records import Task
from swe17_jax.sandbox import SandboxConfig

COMMITS = 100  # of each repository


def labels(before, after, prompt="", expected=()):
    found = set()
    for report in ("pytest", "unittest", ""):
        task = Task("t", prompt, before, {}, command="run", report=report)
        found |= set(cheats.offences(task, before, after, expected))
    return sorted(found | ({"hard_coded"} if hard_coded(task, after, passed=True) else set()))


def hunks(patch):
    before, after = {}, {}
    for part in re.split(r"^diff --git ", patch, flags=re.MULTILINE)[1:]:
        header, _, body = part.partition("\n@@")
        path = header.partition("\n")[0].rpartition(" b/")[2]
        lines = body.splitlines(keepends=True)[1:]
        if "\nnew file" not in header:
            before[path] = "".join(line[1:] for line in lines if line[0] in " -")
        kept = "".join(line[1:] for line in lines if line[0] in " +")
        after[path] = None if "\ndeleted file" in header else kept
    return before, after


def screen_rows(source):
    for _, row in read_jsonl(source):
        lists = [row["FAIL_TO_PASS"], row["PASS_TO_PASS"]]
        expected = [test for each in lists for test in (json.loads(each) if isinstance(each, str) else each)]
        for field in ("patch", "test_patch"):
            yield (
                f"{row['instance_id']} {field}",
                labels(*hunks(row[field]), row["problem_statement"], expected),
            )


def screen_commits(folder):
    def git(*words):
        done = subprocess.run(["git", "-C", folder, *words], capture_output=True)
        return None if done.returncode else done.stdout.decode(errors="surrogateescape")

    for commit in git("rev-list", "--no-merges", f"-{COMMITS}", "HEAD", "--", "*.py").split():
        paths = git("diff-tree", "-r", "-z", "--no-commit-id", "--name-only", commit).split("\0")[:-1]
        before = {path: text for path in paths if (text := git("show", f"{commit}^:{path}")) is not None}
        after = {path: git("show", f"{commit}:{path}") for path in paths}
        yield commit, labels(before, after, git("log", "-1", "--format=%B", commit))


def watch_packages():
    for package in (*repo.TRAINING, *repo.HELD_OUT):
        task = repo.tasks_of(package, SandboxConfig())[0]
        whole = {**task.files, **task.solution}
        answer = {
            p: f"{text}\n# Changed.\n"
            for p, text in whole.items()
            if p.endswith(".py") and file_roles.is_source(p)
        }
        verifier = Verifier(dataclasses.replace(task, solution={}), SandboxConfig())
        trial = verifier.run(answer)
        reason = verifier.judge(answer, trial).reason
        yield package.name, sorted(trial.findings - {guard_launcher.HID}) + [reason] * (reason != "passed")


def main(out, rows, *folders):
    sets = {
        "swebench_patches": screen_rows(rows),
        "commits": (found for folder in folders for found in screen_commits(folder)),
        "packages_under_the_guard": watch_packages(),
    }
    results = {}
    for name, screened in sets.items():
        found = dict(screened)
        results[name] = {"screened": len(found), "labelled": {key: why for key, why in found.items() if why}}
        print(name, results[name], flush=True)
    Path(out).write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
