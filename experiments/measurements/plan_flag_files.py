"""`swe17 plan` for each flag file in launch/, on the topology that it names. Needs `jax[tpu]`.

python experiments/measurements/plan_flag_files.py OUT.json [CONFIGS] [--cpu]

CONFIGS is a folder of config files named after their models; without it they come from the hub. `--cpu` puts
as many simulated CPU devices, and the CPU's compiler, in the TPU's place. That compiler would make float32
copies of all weights and the whole cache, so it decodes in float32, and those programs' arrays count double.

docs/results.md therefore halves a host's arrays, but not its temporaries. The TPU compiler has been seen to
copy a whole cache while decoding, so the flag files leave room for that.
"""

import json
import math
import sys
from pathlib import Path

import jax

from swe17_jax.commands.flags import parse
from swe17_jax.commands.plan import PlanConfig, describe, plan
from swe17_jax.options import override

LAUNCH = Path(__file__).parents[2] / "launch"


def main(out: str, configs: str = "", cpu: bool = False) -> None:
    if cpu:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 1024)
    results = {}
    for name in ("tpu_vm", "qwen3_8b", "qwen3_30b_a3b", "kimi_k2_7"):
        files = [LAUNCH / f"{name}.flags"]
        for role in ("train", "rollout"):
            files += LAUNCH.glob(f"{name}_{role}.flags")
            topology = files[-1].read_text().split()[2]
            flags = [*(f"--flagfile={file}" for file in files), f"--role={role}", f"--topology={topology}"]
            config, devices = parse("", flags, PlanConfig()), None
            if configs:
                config = override(config, {"model": f"{configs}/{Path(config.model).name}.json"})
            if cpu:
                devices = jax.devices()[: math.prod(map(int, topology.split(":")[1].split("x")))]
                dtype = "bfloat16" if role == "train" else "float32"
                config = override(config, {"optimizer.remat": "on", "devices.dtype": dtype})
            result = plan(config, devices)
            lines = describe(result).splitlines()
            print(*(lines[:-1] if cpu else lines), sep="\n", flush=True)
            verdicts = ("fits", "bytes_per_chip") if cpu else ()  # which only the TPU's compiler can give
            results[f"{name} {role}"] = {key: value for key, value in result.items() if key not in verdicts}
    summary = {"compiler": "cpu" if cpu else "tpu", "jax": jax.__version__, "plans": results}
    Path(out).write_text(json.dumps(summary, indent=1) + "\n")


if __name__ == "__main__":
    main(*(word for word in sys.argv[1:] if word != "--cpu"), cpu="--cpu" in sys.argv)
