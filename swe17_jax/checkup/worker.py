"""Runs one check, and writes its result: `python -m swe17_jax.checkup.worker NAME PLATFORM SANDBOX OUT`."""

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


def check_device(platform: str) -> dict[str, Any]:
    """Fails if the back end does not start. On a machine with no GPU, JAX would take the CPU in silence."""
    if jax.default_backend() != platform:
        return {"ok": False, "error": f"JAX finds no {platform.upper()} on this machine"}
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


def main(name: str, platform: str, sandbox: str, out: str) -> None:
    """An error becomes the check's result."""
    checks: dict[str, Callable[[], dict[str, Any]]] = {
        "device": lambda: check_device(platform),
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
