"""Plants bugs in real packages, and counts the tasks that `tasks check` keeps.

pip download --no-binary :all: --no-deps --dest FOLDER inflection schema toolz
python experiments/measurements/synth_packages.py FOLDER experiments/results/synth_packages.json [--count N]

The task files are left in FOLDER. A step whose output is there is not run again.
"""

import argparse
import collections
import json
import subprocess
import sys
import tarfile
import time
from pathlib import Path

from swe17_jax.tasks.files import load_tasks


def step(name: str, out: Path, *flags: str) -> dict[str, object]:
    record = out.with_suffix(".result")
    if not record.exists():
        started = time.monotonic()
        command = [sys.executable, "-m", "swe17_jax", "tasks", name, f"--out={out}", *flags]
        lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
        dropped = collections.Counter(line.split(": ")[1] for line in lines if line.startswith("dropped "))
        tasks = load_tasks(out)
        found = {
            "tasks": len(tasks),
            "families": len({task.family for task in tasks}),
            "expected_tests": len(tasks[0].expected),
            "dropped": dropped,
            "file_kb": out.stat().st_size >> 10,
            "seconds": round(time.monotonic() - started),
        }
        out.with_suffix(".log").write_text("\n".join(lines) + "\n")
        record.write_text(json.dumps(found))
    return json.loads(record.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="holds the source distributions")
    parser.add_argument("out", type=Path)
    parser.add_argument("--count", type=int, default=70, help="tasks to make of each package")
    args = parser.parse_args()
    archives = sorted(args.folder.glob("*.tar.gz"))
    if not archives:
        parser.error(f"{args.folder} holds no .tar.gz")
    results = {}
    for archive in archives:
        name = archive.name.removesuffix(".tar.gz")
        with tarfile.open(archive) as file:
            file.extractall(args.folder, filter="data")
        made, kept = (args.folder / f"{name}-{args.count}-{end}.jsonl" for end in ("made", "checked"))
        results[name] = {
            "synth": step("synth", made, f"--repo={args.folder / name}", f"--count={args.count}"),
            "check": step("check", kept, f"--tasks={made}"),
        }
        total = sum(result["check"]["tasks"] for result in results.values())
        args.out.write_text(json.dumps({"checked": total, "packages": results}, indent=1) + "\n")
    print(args.out.read_text(), end="")


if __name__ == "__main__":
    main()
