"""Times the report of a made-up run of 10,000 steps, whose episodes are long enough to fill the page.

python -m tests.long.report_size experiments/results/report_size.json
"""

import json
import sys
import tempfile
import time
from pathlib import Path

from tests.report.made_up import group, write_run
from tests.support.commands import finish

STEPS, HOSTS, GROUPS = 10_000, 200, 64


def main(out: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, long = Path(name), group("x = <a> + 1\n" * 100, turns=40)
        write_run(folder / "run", STEPS, long, {5000: group(cheat="cheat:peeked")}, HOSTS, GROUPS)
        started = time.monotonic()
        finish("report", f"--run_dir={folder / 'run'}", f"--out={folder / 'report.html'}")
        found = {
            "seconds": round(time.monotonic() - started, 1),
            "bytes": (folder / "report.html").stat().st_size,
        }
    Path(out).write_text(json.dumps({"steps": STEPS, "hosts": HOSTS, "groups_a_step": GROUPS} | found) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
