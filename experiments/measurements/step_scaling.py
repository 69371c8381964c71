"""Time and memory as a step grows, and as a run goes on.

python -m experiments.measurements.step_scaling tokens OUT.json    the benchmark's step, and ten times it
python -m experiments.measurements.step_scaling steps OUT.json     memory over 500 steps of the tiny preset
"""

import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from experiments.bench.parts import make_workload
from experiments.bench.workers import contest
from swe17_jax.store.folder import FolderStore
from swe17_jax.store.ledger import count_steps


def tokens() -> dict:
    with tempfile.NamedTemporaryFile("w") as workload:
        json.dump(dataclasses.asdict(make_workload()), workload)
        workload.flush()
        return contest({f"{n}x": f"ours step adamw {n}" for n in (1, 10)}, workload.name, repeats=1)


def steps() -> dict:
    """The median of each 50 steps, in MB. At the preset's rate all is soon solved, and a run ends."""
    samples: dict[int, list[int]] = {}
    with tempfile.TemporaryDirectory() as folder:
        flags = "--preset=tiny", "--steps=500", "--optimizer.learning_rate=1e-5", "--rollout.eval_every=50"
        with subprocess.Popen(
            [sys.executable, "-m", "swe17_jax", "run", *flags, f"--run_dir={folder}"]
        ) as run:
            while run.poll() is None:
                pages = int(Path(f"/proc/{run.pid}/statm").read_text().split()[1])
                if 0 < (step := count_steps(FolderStore(folder))) < 500:
                    samples.setdefault(step // 50, []).append(pages * os.sysconf("SC_PAGE_SIZE"))
                time.sleep(0.5)
    assert not run.returncode
    return {f"from step {50 * n}": round(statistics.median(own) / 1e6) for n, own in samples.items()}


if __name__ == "__main__":
    result, out = {"tokens": tokens, "steps": steps}[sys.argv[1]](), Path(sys.argv[2])
    earlier = json.loads(out.read_text()) if out.exists() else {}
    out.write_text(json.dumps(earlier | {sys.argv[1]: result}, indent=1) + "\n")
