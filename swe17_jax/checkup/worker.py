"""Runs one check, and writes its result: `python -m swe17_jax.checkup.worker NAME SANDBOX OUT.json`."""

import json
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from swe17_jax.checkup import kernels, speed, step
from swe17_jax.run import preset, run


def check_device() -> dict[str, Any]:
    """Fails if the back end does not start."""
    return {
        "ok": True,
        "kind": jax.devices()[0].device_kind,
        "count": jax.device_count(),
        "jax": jax.__version__,
    }


def check_tiny(sandbox: str) -> dict[str, Any]:
    """The whole loop must learn."""
    with tempfile.TemporaryDirectory() as folder:
        rows = run(preset("tiny", run_dir=f"{folder}/run", **{"sandbox.kind": sandbox}))
    return {"ok": rows[-1]["eval/gain/low"] > 0, "pass@1": [rows[i]["eval/pass@1"] for i in (0, -1)]}


def main(name: str, sandbox: str, out: str) -> None:
    """An error becomes the check's result."""
    checks: dict[str, Callable[[], dict[str, Any]]] = {
        "device": check_device,
        "kernels": kernels.check_kernels,
        "step": step.check_step,
        "training_speed": speed.measure_training,
        "decoding_speed": speed.measure_decoding,
        "tiny": lambda: check_tiny(sandbox),
    }
    try:
        result = checks[name]()
    except Exception as error:
        traceback.print_exc()
        result = {"ok": False, "error": f"{type(error).__name__}: {error}"[:2000]}
    Path(out).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
