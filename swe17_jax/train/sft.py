"""Supervised training, through the same packer and step as RL."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import optax
from flax.traverse_util import unflatten_dict
from jax.sharding import Mesh
from jax.typing import DTypeLike

from swe17_jax.errors import Error
from swe17_jax.model.config import ModelConfig
from swe17_jax.model.transformer import Params
from swe17_jax.progress import bar
from swe17_jax.train.learner import Learner, OptimizerConfig
from swe17_jax.train.packing import Example
from swe17_jax.train.step import sft_loss


def _shuffled(examples: Sequence[Example], seed: int) -> Iterator[Example]:
    rng = np.random.default_rng(seed)
    while True:
        yield from (examples[i] for i in rng.permutation(len(examples)))


def fine_tune(
    params: Params,
    model: ModelConfig,
    examples: Sequence[Example],
    *,
    optimizer: OptimizerConfig,
    steps: int,
    batch_size: int,
    seed: int,
    dtype: DTypeLike,
    mesh: Mesh,
) -> tuple[Params, list[float]]:
    """Returns the bfloat16 weights and each step's loss.

    The rate warms up for a twentieth of the steps, then decays to a tenth along a cosine.
    """
    peak, warmup = optimizer.learning_rate, steps // 20
    schedule = optax.warmup_cosine_decay_schedule(peak / (warmup + 1), peak, warmup, steps, peak / 10)
    context = max(len(example.tokens) for example in examples)
    learner = Learner(optimizer, model, sft_loss, context, dtype, mesh, schedule)
    learner.start(params)
    stream, losses = _shuffled(examples, seed), []
    with bar("SFT", steps, unit="step") as progress:
        for step in range(1, steps + 1):
            chosen = list(itertools.islice(stream, batch_size))
            loss = learner.step(learner.pack(chosen, sum(len(example.positions) for example in chosen)))[
                "loss"
            ]
            if not math.isfinite(loss):
                raise Error(f"the loss is not finite at step {step}; try a lower --optimizer.learning_rate")
            progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
            progress.update()
            losses.append(loss)
    return unflatten_dict(learner.weights(), sep="/"), losses
