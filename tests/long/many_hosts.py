"""The trainer's store requests as a run grows, with 1,000 simulated hosts on a folder store.

python -m tests.long.many_hosts experiments/results/many_hosts.json

tests/train/fleet.py says how the hosts behave and how requests are counted.
"""

import json
import sys
import tempfile
from pathlib import Path

from swe17_jax.store.folder import FolderStore
from tests.train.fleet import lengthen, restart, run_with_hosts

HOSTS, AT_ONCE = 1000, 500
STEPS, SPAN = 200, 50  # a span holds two checkpoints and a snapshot
SETTINGS = {"groups_per_step": 8, "poll_s": 0.03}  # the defaults, for a folder


def main(out: str) -> None:
    rows = []

    def report(**row: object) -> None:
        rows.append(json.dumps(row))
        print(rows[-1], flush=True)

    with tempfile.TemporaryDirectory() as folder:
        store = FolderStore(folder)
        tallies, uploaded = run_with_hosts(store, HOSTS, AT_ONCE, STEPS, SPAN, **SETTINGS)
        report(hosts=HOSTS, at_once=AT_ONCE, steps=STEPS, groups_uploaded=uploaded, **SETTINGS)
        for index, tally in enumerate(tallies):
            report(steps=[index * SPAN + 1, (index + 1) * SPAN], **tally.summary())
        report(restart_after=STEPS, run="real", **restart(store, STEPS, **SETTINGS).summary())
    with tempfile.TemporaryDirectory() as folder:
        store = FolderStore(folder)
        for steps in (100, 1000, 10_000):
            lengthen(store, steps)
            report(restart_after=steps, run="one step copied", **restart(store, steps).summary())
    Path(out).write_text("[\n" + ",\n".join(rows) + "\n]\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
