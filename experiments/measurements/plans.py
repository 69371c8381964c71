"""`swe17 plan` for some published models on GPUs, and for each flag file in launch/ on its TPU slice.

python -m experiments.measurements.plans experiments/results/plans.json [CONFIGS [CASE ...]]

It needs the extra [cuda-plan]. CONFIGS is a folder of config files named after their models; without it they
come from the hub. A case that the output already has is skipped, unless it is named.

Beside each compiled plan it gives what the programs are made of, and the formula's estimate of the trainer's
memory, which chooses the default mesh.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import huggingface_hub

from swe17_jax.commands.flags import parse
from swe17_jax.model.hf import hub
from swe17_jax.planning.config import PlanConfig
from swe17_jax.planning.plan import planned_workload
from swe17_jax.run.devices import abstract_mesh
from swe17_jax.run.footprint import training_memory
from tests.support.programs import contents

LAUNCH = Path(__file__).parents[2] / "launch"
GPU_CASES = [
    ("Qwen/Qwen3-8B", "train", "h100:8", 32768),
    ("Qwen/Qwen3-30B-A3B", "train", "h100:8", 32768),
    ("Qwen/Qwen3-8B", "train", "h100:8", 131072),
    ("Qwen/Qwen3-8B", "rollout", "h100:8", 32768),
    ("Qwen/Qwen3-30B-A3B", "rollout", "h100:8", 32768),
    ("moonshotai/Kimi-K2.7-Code", "train", "h200:168", 32768),
    ("moonshotai/Kimi-K2.7-Code", "train", "h200:128", 32768),
    ("Qwen/Qwen3.5-35B-A3B", "train", "h100:8", 32768),
    ("Qwen/Qwen3.5-35B-A3B", "train", "h100:8", 32768, "--lora.rank=16"),
    ("Qwen/Qwen3.5-35B-A3B", "rollout", "h100:8", 32768),
    ("Qwen/Qwen3.5-35B-A3B", "rollout", "h100:8", 32768, "--lora.rank=16"),
]


def cases() -> dict[str, list[str]]:
    found = {}
    for name in ("tpu_vm", "qwen3_8b", "qwen3_30b_a3b", "qwen3_5_35b_a3b", "kimi_k2_7"):
        files = [LAUNCH / f"{name}.flags"]
        for role in ("train", "rollout"):
            files += LAUNCH.glob(f"{name}_{role}.flags")
            topology = files[-1].read_text().split()[2]
            found[f"{name}.flags/{role}"] = [
                *(f"--flagfile={file}" for file in files),
                f"--role={role}",
                f"--topology={topology}",
            ]
    for model, role, topology, length, *more in GPU_CASES:
        flags = {"model": model, "role": role, "topology": topology, "seq_len": length}
        name = "/".join([Path(model).name, role, topology, str(length), *more])
        found[name] = [*(f"--{k}={v}" for k, v in flags.items()), *more]
    return found


def measure(flags: list[str], configs: str, folder: Path) -> dict:
    config = parse("", flags, PlanConfig())
    file = Path(configs, f"{Path(config.model).name}.json")
    name = file if configs else huggingface_hub.hf_hub_download(config.model, "config.json")
    settings = json.loads(Path(name).read_text())
    if config.seq_len > settings.get(
        "max_position_embeddings", config.seq_len
    ):  # as Qwen's model card does it
        yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
        settings |= {"rope_scaling": yarn, "max_position_embeddings": 131072}
    (folder / "config.json").write_text(json.dumps(settings))
    on_gpus = config.topology.startswith("h")
    command = [sys.executable, "-m", "swe17_jax", "plan", *flags, f"--model={folder}", "--json"]
    result = json.loads(subprocess.check_output(command + [f"--hlo={folder}"] * on_gpus))

    for path in folder.glob("*.hlo"):
        found = contents(path)
        result.setdefault("contents", {})[path.stem] = {
            "squares": sorted(x for x in found["shapes"] if sum(n == result["seq_len"] for n in x) > 1),
            "kernels": found["kernels"],
            "loops": sorted(filter(None, found["loops"])),
            "largest": {
                key: str(found[key]) for key in ("buffer", "copy", "collective", "generated", "sorted")
            },
        }
    if on_gpus and config.role == "train":
        model, sizes = hub.read_shape(str(folder)).with_lora(config.lora), dict(result["mesh"])
        count = sizes.pop("fsdp") * sizes["data"] * sizes["expert"] * sizes["context"] * sizes["tensor"]
        formula = training_memory(model, planned_workload(config, model), abstract_mesh(sizes, count))
        result["formula"] = {program: sum(spent.values()) for program, spent in formula.items()}
    return result


def main(out: str, configs: str = "", *named: str) -> None:
    results = json.loads(Path(out).read_text()) if Path(out).exists() else {}
    for name, flags in cases().items():
        if name in named if named else name not in results:
            with tempfile.TemporaryDirectory() as folder:
                results[name] = result = measure(flags, configs, Path(folder))
            print(
                name,
                result["mesh"],
                f"{result['bytes_per_chip'] / 2**30:.1f} GiB",
                result["fits"],
                flush=True,
            )
            Path(out).write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
