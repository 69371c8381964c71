"""The long form of the soak test.

python -m tests.long.soak FOLDER_FOR_THE_LOGS SEED experiments/results/soak.json

The tiny preset runs for 80 steps on the emulator, with a trainer and three hosts, under 60 seeded faults.
There are ten bursts each of 429s, 503s, cut bodies and lost replies; six kills of the trainer, six of a host
and two of every process; two SIGTERMs; and four rival trainers. It takes about 13 minutes.
"""

import collections
import json
import os
import sys
import time
from pathlib import Path

from tests.support.bucket import Bucket
from tests.support.soak import LINK_FAULTS, PROCESS_FAULTS, Soak

FAULTS = [*LINK_FAULTS] * 10 + [*PROCESS_FAULTS] * 2 + ["kill trainer", "kill host"] * 4
STEPS = 80


def main(folder: str, seed: str, out: str) -> None:
    started = time.monotonic()
    with Bucket(Path(folder) / "bucket") as bucket:
        os.environ.update(bucket.environment)
        soak = Soak(bucket, Path(folder), int(seed))
        print(f"Running; the logs are in {folder}/logs", file=sys.stderr)
        soak.run(FAULTS, STEPS, "--optimizer.learning_rate=2e-4")  # or it solves every task before the end
        replay = soak.check(STEPS)
        rows = soak.cluster.ask("report")
    result = {
        "seed": int(seed),
        "steps": STEPS,
        "faults": collections.Counter(soak.fired.values()),
        "spoiled_requests": bucket.proxy.fired,
        "replay": replay,
        "pass@1": {row["step"]: round(row["eval/pass@1"], 3) for row in rows if "eval/pass@1" in row},
        "seconds": round(time.monotonic() - started),
    }
    Path(out).write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
