"""Puts the pure step on a mesh: the optimizer, the shardings, and the state between steps."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import numpy as np
import optax
from flax.traverse_util import flatten_dict
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike

from swe17_jax.errors import require
from swe17_jax.model.config import ModelConfig
from swe17_jax.model.transformer import Params, Transformer, muon_matrices, param_shapes, param_shardings
from swe17_jax.options import option
from swe17_jax.recipe.orthogonal import muon
from swe17_jax.sharding import sharding
from swe17_jax.sync.chunks import PUBLISHED, Weights, to_host
from swe17_jax.train.packing import Batch, Example, Rows, pack
from swe17_jax.train.step import Loss, TrainState, train_step

_MIN_ROW = 256  # shorter rows would repeat a group's prompt too often


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    name: str = option("muon", "Muon for the matrices, or AdamW for everything.", choices=("muon", "adamw"))
    learning_rate: float = option(8e-5, "Muon's update is scaled so that AdamW's rates carry over.")
    momentum: float = option(0.95, "Muon's Nesterov momentum.")
    weight_decay: float = option(0.0, "Decoupled weight decay.")
    max_grad_norm: float = option(1.0, "The gradient is scaled down to at most this norm.")
    microbatch_tokens: int = option(512, "Tokens per device in one pass; gradients accumulate over passes.")
    remat: bool = option(False, "Recompute each layer in the backward pass: less memory, a third more work.")

    def __post_init__(self) -> None:
        for name in ("learning_rate", "weight_decay"):
            require(0 <= getattr(self, name) < math.inf, f"optimizer.{name} must be 0 or more, and finite")
        require(0 <= self.momentum < 1, "optimizer.momentum must be at least 0 and below 1")
        require(self.max_grad_norm > 0, "optimizer.max_grad_norm must be above 0")
        require(self.microbatch_tokens >= 1, "optimizer.microbatch_tokens must be at least 1")


def make_optimizer(
    config: OptimizerConfig, model: ModelConfig, schedule: optax.Schedule | None = None
) -> optax.GradientTransformation:
    matrices = jax.tree.map(lambda matrix: matrix and config.name == "muon", muon_matrices(model))
    return optax.chain(
        optax.clip_by_global_norm(config.max_grad_norm),
        muon(
            schedule or config.learning_rate,
            momentum=config.momentum,
            weight_decay=config.weight_decay,
            matrices=matrices,
        ),
    )


def _master(weights: ArrayLike, rng: np.random.Generator) -> np.ndarray:
    """Float32 weights with the same bfloat16 rounding, spread evenly over the values that round to it.

    From the centre of its cell, a master changes nothing until its updates add up to half a bfloat16 step,
    and then they all land at once, many steps late. Spread out, the rounding follows each update on average.
    """
    master = np.array(weights, np.float32)
    bits = master.view(np.int32)
    centred = (bits & 0xFFFF == 0) & (master != 0) & np.isfinite(master)
    bits += rng.integers(-0x7FFF, 0x8000, bits.shape, np.int16) * centred
    return master


class Learner:
    """Trains on sequences of up to `context` tokens. First call `start`, or assign `state`."""

    state: TrainState

    def __init__(
        self,
        config: OptimizerConfig,
        model: ModelConfig,
        loss: Loss,
        context: int,
        dtype: DTypeLike,
        mesh: Mesh,
        schedule: optax.Schedule | None = None,
    ) -> None:
        self._mesh = mesh
        self._row_length = max(_MIN_ROW, -(-context // 128) * 128)
        self._rows = max(1, config.microbatch_tokens // self._row_length) * mesh.shape["data"]
        optimizer = make_optimizer(config, model, schedule)

        shapes, places, everywhere = param_shapes(model), param_shardings(model, mesh), sharding(mesh)
        abstract = TrainState(shapes, jax.eval_shape(optimizer.init, shapes))
        # An optimizer's moments have their parameter's path at the end of their own.
        by_path = dict(jax.tree.leaves_with_path(places))
        self._places = jax.tree.map_with_path(
            lambda path, _: next(
                (by_path[path[i:]] for i in range(len(path)) if path[i:] in by_path), everywhere
            ),
            abstract,
        )
        self.abstract_state = jax.tree.map(
            lambda x, place: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), abstract, self._places
        )
        self._init_optimizer = jax.jit(optimizer.init, out_shardings=self._places.optimizer)
        by_row = sharding(mesh, (None, "batch"), (1, self._rows))
        self.train_step = jax.jit(
            functools.partial(
                train_step,
                model=Transformer(model, config.remat),
                loss=loss,
                optimizer=optimizer,
                dtype=dtype,
            ),
            in_shardings=(self._places, Batch(Rows(*[by_row] * len(Rows._fields)), everywhere, everywhere)),  # type: ignore[arg-type,list-item]
            out_shardings=(self._places, everywhere),
            donate_argnums=0,
        )

    def start(self, params: Params) -> None:
        rng = np.random.default_rng(0)
        masters = jax.tree.map(lambda x, at: jax.device_put(_master(x, rng), at), params, self._places.params)
        self.state = TrainState(masters, self._init_optimizer(masters))

    def pack(self, examples: Sequence[Example], sampled_tokens: int) -> Batch:
        return pack(examples, sampled_tokens, self._row_length, self._rows)

    def step(self, batch: Batch) -> dict[str, float]:
        with jax.set_mesh(self._mesh):
            self.state, metrics = self.train_step(self.state, batch)
        return {name: float(value) for name, value in jax.device_get(metrics).items()}

    @property
    def masters(self) -> dict[str, jax.Array]:
        return flatten_dict(self.state.params, sep="/")

    def weights(self) -> Weights:
        """What is published: the masters' bfloat16 rounding, in host memory."""
        return to_host(self.masters, PUBLISHED)
