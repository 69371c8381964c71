"""Fine-tunes a model into a folder, and resumes if it was interrupted. `sft` and warm starts share it."""

import contextlib
import dataclasses
import math
import shutil
import threading
from collections.abc import Sequence
from pathlib import Path

import xxhash
from flax.traverse_util import flatten_dict

from swe17_jax.config import OptimizerConfig
from swe17_jax.distributed.config import DeviceConfig
from swe17_jax.errors import require
from swe17_jax.model.config import LoraConfig
from swe17_jax.model.hf import hub
from swe17_jax.model.hf.export import write_model
from swe17_jax.model.transformer import Params, compute_dtype
from swe17_jax.options import flatten
from swe17_jax.run.devices import mesh_for
from swe17_jax.run.footprint import Workload
from swe17_jax.run.threads import SAVING, supervise
from swe17_jax.store.folder import FolderStore
from swe17_jax.train.checkpoints import list_checkpoints
from swe17_jax.train.packing import Example
from swe17_jax.train.sft import Progress, fine_tune

PROGRESS = "sft.progress"  # a folder in --out, until the model is whole


@dataclasses.dataclass(frozen=True)
class FineTune:
    """How to train."""

    batch_size: int
    seed: int
    optimizer: OptimizerConfig
    devices: DeviceConfig
    steps: int = 0  # one pass over the data
    checkpoint_minutes: float = 5.0
    lora: LoraConfig = dataclasses.field(default_factory=LoraConfig)


def fingerprint(
    config: FineTune, files: dict[str, bytes], params: Params, examples: Sequence[Example]
) -> str:
    """A hash of everything that decides the trained weights, rounding aside."""
    settings = {name: getattr(config, name) for name in ("steps", "batch_size", "seed")}
    settings |= flatten(dataclasses.replace(config.optimizer, microbatch_tokens=1, remat="auto"))
    settings |= flatten(config.lora) if config.lora.rank else {}
    digest = xxhash.xxh3_128(repr((settings, hub.digest(files, flatten_dict(params, sep="/")))).encode())
    for example in examples:
        digest.update(repr((example.tokens.tolist(), example.positions.tolist())).encode())
    return digest.hexdigest()


def train_into(
    out: Path, config: FineTune, files: dict[str, bytes], params: Params, examples: Sequence[Example]
) -> list[float]:
    """Writes the trained model there, and returns each step's loss. KeyboardInterrupt saves a checkpoint."""
    model, store, stop = (
        hub.config_of(files).with_lora(config.lora),
        FolderStore(out / PROGRESS),
        threading.Event(),
    )
    ours = fingerprint(config, files, params, examples).encode()
    require(
        store.get("fingerprint") == ours or not list_checkpoints(store),
        f"{out} holds an unfinished fine-tune of another model, data or settings; "
        "resume it with the same flags, or choose another --out",
    )
    store.put("fingerprint", ours)
    steps = config.steps or math.ceil(len(examples) / config.batch_size)
    dtype = compute_dtype(config.devices.dtype)
    workload = Workload(max(len(example.tokens) for example in examples), config.optimizer, dtype)
    losses: list[float] = []

    def train() -> None:
        with contextlib.closing(Progress(store, 60 * config.checkpoint_minutes, stop)) as kept:
            trained, losses[:] = fine_tune(
                params,
                model,
                examples,
                optimizer=config.optimizer,
                steps=steps,
                batch_size=min(config.batch_size, len(examples)),
                seed=config.seed,
                dtype=dtype,
                mesh=mesh_for(model, config.devices, workload=workload),
                kept=kept,
            )
        if not stop.is_set():
            write_model(out, files, model, trained)

    supervise([train], lambda: None, 0.25, stop, SAVING)
    shutil.rmtree((out / PROGRESS).rename(out / f"{PROGRESS}.done"))  # half of one could not be resumed from
    return losses
