"""Checks this machine's accelerator, with random weights and no network, and writes one JSON file.

Each check has a process of its own, so one that crashes or hangs costs only its own result.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from swe17_jax.progress import say

CHECKS = ("device", "kernels", "step", "training_speed", "decoding_speed", "tiny")
_BACKENDS = {"gpu": "cuda,cpu", "tpu": "tpu,cpu", "cpu": "cpu"}


def _run(name: str, platform: str, sandbox: str, seconds: float) -> dict[str, Any]:
    environment = os.environ | {"JAX_PLATFORMS": _BACKENDS[platform]}
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer.json")
        command = [sys.executable, "-m", "swe17_jax.checkup.worker", name, platform, sandbox, str(answer)]
        try:
            status = subprocess.run(command, env=environment, timeout=seconds).returncode
        except subprocess.TimeoutExpired:
            return {"ok": False, "error": "it ran out of time; raise --minutes"}
        if not answer.exists():
            return {"ok": False, "error": f"its process ended with status {status}"}
        return json.loads(answer.read_text())


def main(argv: list[str]) -> int:
    """Runs the checks, and returns 0 if all passed."""
    parser = argparse.ArgumentParser("python -m swe17_jax.checkup", description=__doc__)
    parser.add_argument("platform", choices=list(_BACKENDS), help="cpu runs the checks at toy sizes")
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=CHECKS)
    parser.add_argument("--out", type=Path, help="default: PLATFORM-check.json")
    parser.add_argument("--minutes", type=float, default=7.5, help="for all the checks together")
    parser.add_argument("--sandbox", default="bubblewrap", help="the tiny preset's --sandbox.kind")
    args = parser.parse_args(argv)

    out, deadline = args.out or Path(f"{args.platform}-check.json"), time.monotonic() + 60 * args.minutes
    results: dict[str, dict[str, Any]] = {}
    for name in dict.fromkeys(["device", *args.only]):
        say(f"Checking: {name}")
        start = time.monotonic()
        result = _run(name, args.platform, args.sandbox, deadline - start)
        results[name] = result | {"seconds": round(time.monotonic() - start, 1)}
        out.write_text(json.dumps(results, indent=1) + "\n")
        figures = {key: value for key, value in results[name].items() if key != "ok"}
        print(f"{'ok    ' if result['ok'] else 'FAILED'}  {name}: {json.dumps(figures)}", flush=True)
        if not results["device"]["ok"]:
            break
    say(f"The results are in {out}")
    return 0 if all(result["ok"] for result in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
