"""Puts the pure step on a mesh: the optimizer, the shardings, and the state between steps."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict
from jax.sharding import Mesh
from jax.typing import DTypeLike

from swe17_jax.config import OptimizerConfig
from swe17_jax.distributed.sharding import local_spans, sharding, ways
from swe17_jax.kernels.attention import kernel_for
from swe17_jax.kernels.delta_rule import CHUNK
from swe17_jax.model import lora
from swe17_jax.model.config import ModelConfig
from swe17_jax.model.hf.checkpoint import put
from swe17_jax.model.transformer import (
    Params,
    Transformer,
    fixed_params,
    muon_matrices,
    param_shapes,
    param_shardings,
)
from swe17_jax.recipe.episode_slopes import episode_slopes
from swe17_jax.recipe.muon import muon
from swe17_jax.recipe.objective import needs_whole_episodes
from swe17_jax.sync.chunks import PUBLISHED, Weights, to_host
from swe17_jax.train.checkpoints import placed_hash
from swe17_jax.train.gradient import TrainState, accumulate, combine, score, update
from swe17_jax.train.losses import Loss, Metrics, RlLoss
from swe17_jax.train.packing import Batch, Example, Layout, arrange, fill, pack
from swe17_jax.train.placing import Frozen, place
from swe17_jax.train.qk_clip import check_clippable

# The ledger records this with each step. Raise it with any change to the bits that a step computes.
ARITHMETIC = 3

# A CPU would update them side by side, and hold all their temporaries at once. Other back ends ignore it.
_ONE_PARAMETER_AT_A_TIME = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


def make_optimizer(config: OptimizerConfig, model: ModelConfig, mesh: Mesh) -> optax.GradientTransformation:
    """Muon or AdamW at a rate of 1, with each parameter's role declared and fixed ones left alone."""
    trained = functools.partial(lora.trained, model)
    matrices = jax.tree.map(lambda matrix: matrix and config.name == "muon", trained(muon_matrices(model)))
    return optax.chain(
        muon(
            1.0,
            momentum=config.momentum,
            weight_decay=config.weight_decay,
            matrices=matrices,
            specs=jax.tree.map(lambda place: place.spec, trained(param_shardings(model, mesh))),
        ),
        optax.masked(optax.set_to_zero(), trained(fixed_params(model))),
    )


def compiler_options(platform: str) -> dict[str, Any]:
    """Returns the options under which a back end gives the same bits each time that a step is run."""
    if platform != "gpu":
        return {}
    return {
        "xla_gpu_deterministic_ops": True,  # or threads add to a sum in whatever order they arrive
        "xla_gpu_autotune_level": 0,  # or timings choose among kernels that round differently
        # XLA's own matmul kernel is slow without tuning. cuBLASLt picks a fast one from the shapes alone.
        "xla_gpu_enable_triton_gemm": False,
    }


def _masters(params: Params) -> Params:
    """Float32 weights with the same bfloat16 rounding, spread evenly over the values that round to it.

    From the centre of its cell, a master changes nothing until its updates add up to half a bfloat16 step,
    and then they all land at once, many steps late. Spread out, the rounding follows each update on average.
    The noise depends on an element's place alone, so every mesh starts from the same masters.
    """

    def dither(x: jax.Array, seed: int) -> jax.Array:
        master = x.astype(jnp.float32)
        bits = jax.lax.bitcast_convert_type(master, jnp.int32)
        centred = (bits & 0xFFFF == 0) & (bits << 1 != 0) & jnp.isfinite(master)
        noise = (placed_hash(jnp.full(x.shape, seed, jnp.uint32)) % 0xFFFF).astype(jnp.int32) - 0x7FFF
        return jax.lax.bitcast_convert_type(bits + noise * centred, jnp.float32)

    leaves, tree = jax.tree.flatten(params)
    return jax.tree.unflatten(tree, [dither(x, 0x10001 * number + 1) for number, x in enumerate(leaves)])


def row_length(context: int, model: ModelConfig) -> int:
    """The length of a packed row, for sequences of up to `context` tokens.

    Short rows repeat a group's prompt more often, but in a narrow model attention costs more than that. The
    attention kernel is slow in small blocks, so long rows are multiples of its largest.
    """
    unit = 512 if context > 2048 else 128
    return max(512 if model.hidden_size >= 512 else 256, -(-context // unit) * unit)


def _abstract_state(model: ModelConfig, optimizer: optax.GradientTransformation, mesh: Mesh) -> TrainState:
    """The shape, dtype and sharding of each array of the state."""
    shapes = lora.trained(model, param_shapes(model))
    by_path = dict(jax.tree.leaves_with_path(lora.trained(model, param_shardings(model, mesh))))

    def describe(path: Any, x: Any) -> jax.ShapeDtypeStruct:
        # An optimizer's moments have their parameter's path at the end of their own.
        place = next((by_path[path[i:]] for i in range(len(path)) if path[i:] in by_path), sharding(mesh))
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place)

    return jax.tree.map_with_path(describe, TrainState(shapes, jax.eval_shape(optimizer.init, shapes)))


class Learner:
    """The weights and optimizer state on a mesh, and the compiled programs that train them.

    Call `start`, or assign `state`, first. Under LoRA load `base` too, and with a KL term its scorer. If a
    step's kept-sets average more than `kept_per_token` over a row, the gradient is compiled again with twice
    the room.
    """

    state: TrainState

    def __init__(
        self,
        config: OptimizerConfig,
        model: ModelConfig,
        loss: Loss,
        context: int,
        dtype: DTypeLike,
        mesh: Mesh,
        replay_routing: bool = True,
        kernel: str = "",
        kept_per_token: int = 8,
        teacher: ModelConfig | None = None,
    ) -> None:
        check_clippable(model, config.qk_clip)
        self._mesh, self._routing_shape, platform = mesh, model.routing_shape, mesh.devices.flat[0].platform
        self._row_length, self._kept_per_token = row_length(context, model), kept_per_token
        self._rows = max(1, config.microbatch_tokens // self._row_length) * ways(mesh, "batch")
        self._unit = CHUNK if model.recurrent or (teacher and teacher.recurrent) else 1
        self._loss, self._peak_rate = loss, config.learning_rate
        self._by_episode = isinstance(loss, RlLoss) and needs_whole_episodes(loss.objective)
        self._by_row = sharding(mesh, (None, "batch"), (1, self._rows))

        optimizer = make_optimizer(config, model, mesh)
        self.abstract_state = _abstract_state(model, optimizer, mesh)
        self._places = jax.tree.map(lambda x: x.sharding, self.abstract_state)
        self.base = Frozen(model, mesh, lora.frozen)
        # The frozen models of the KL terms. Under LoRA the reference is only adapters, on the same base.
        self.scorers = {
            name: Frozen(teacher if teacher and name == "teacher" else model, mesh, lora.trained)
            for name in (loss.objective.config.kl_weights if isinstance(loss, RlLoss) else ())
        }

        remat = config.remat == "on" or (config.remat == "auto" and platform != "cpu")
        kernel = kernel or kernel_for(mesh.devices.flat[0])
        transformer = Transformer(model, remat, kernel, bool(config.qk_clip), dtype)
        scorers = {
            name: Transformer(scorer.model, False, kernel, False, dtype)
            for name, scorer in self.scorers.items()
        }
        self._jit_gradient(transformer, scorers, replay_routing, compiler_options(platform))
        self._jit_update(config, model, optimizer, compiler_options(platform))

    def _jit_gradient(
        self,
        model: Transformer,
        scorers: dict[str, Transformer],
        replay_routing: bool,
        options: dict[str, Any],
    ) -> None:
        grads, everywhere, shapes = self._places.params, sharding(self._mesh), self.abstract_state.params
        batch = Batch(self._by_row, everywhere, everywhere)  # type: ignore[arg-type]
        scorer_places = {name: scorer.places for name, scorer in self.scorers.items()}
        how: dict[str, Any] = {"model": model, "loss": self._loss, "replay_routing": replay_routing}
        self._zeros = jax.jit(
            lambda: jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes), out_shardings=grads
        )
        self._score = jax.jit(
            functools.partial(score, **how),
            in_shardings=(grads, batch, self.base.places),
            out_shardings=everywhere,
            compiler_options=options,
        )
        self._accumulate = jax.jit(
            functools.partial(accumulate, **how, scorers=scorers),
            in_shardings=(grads, grads, batch, self.base.places, scorer_places),
            out_shardings=(grads, everywhere),
            donate_argnums=1,
            compiler_options=options,
        )

    def _jit_update(
        self,
        config: OptimizerConfig,
        model: ModelConfig,
        optimizer: optax.GradientTransformation,
        options: dict[str, Any],
    ) -> None:
        everywhere = sharding(self._mesh)
        self._begin = jax.jit(
            lambda params: TrainState(_masters(params), optimizer.init(params)), out_shardings=self._places
        )
        self._update = jax.jit(
            functools.partial(
                update,
                model=model,
                optimizer=optimizer,
                max_grad_norm=config.max_grad_norm,
                qk_clip=config.qk_clip,
            ),
            in_shardings=(self._places, self._places.params, everywhere, everywhere, everywhere),
            out_shardings=(self._places, everywhere),
            donate_argnums=0,
            compiler_options=options | _ONE_PARAMETER_AT_A_TIME,
        )

    def start(self, params: Params) -> None:
        """Sets the weights, from arrays or from files, of which this process reads only its own part."""
        masters = place(
            lambda array, where: put(array, where).astype(jnp.float32), params, self._places.params
        )
        self.state = self._begin(masters)

    def start_adapters(self, seed: int) -> None:
        """Under LoRA, `start` with adapters that change nothing yet."""
        self.start(lora.new_adapters(self.abstract_state.params, seed))

    def pack(self, examples: Sequence[Example], sampled_tokens: int) -> Batch:
        """Packs examples into a batch, which holds only the rows of this process's devices."""
        return self.fill(self.arrange(examples, sampled_tokens), examples)

    def arrange(self, examples: Sequence[Example], sampled_tokens: int) -> Layout:
        """The first half of `pack`, which needs all the examples: it decides their rows."""
        return arrange(examples, sampled_tokens, self._row_length, self._unit)

    def own_examples(self, layout: Layout) -> set[int]:
        """The numbers of the examples in this process's rows."""
        return {number for row in layout.own_rows(self._rows, self._own_rows()) for number in row}

    def fill(self, layout: Layout, examples: Sequence[Example] | Mapping[int, Example]) -> Batch:
        """The second half of `pack`, which needs only `own_examples`."""
        own = self._own_rows()
        return fill(
            layout, examples, self._row_length, self._rows, own, self._routing_shape, self._kept_per_token
        )

    def _own_rows(self) -> list[int]:
        return sorted(
            {row for spans in local_spans(self._by_row, (1, self._rows)).values() for row in spans[1]}
        )

    def abstract_batch(self) -> Batch:
        """The shapes of the batch in one call of `accumulate`."""
        empty = pack([], 1, self._row_length, 1, self._routing_shape, kept_per_token=self._kept_per_token)
        rows = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(self._global_shape(x), x.dtype, sharding=self._by_row), empty.rows
        )
        return empty._replace(rows=rows)

    def trace(self) -> dict[str, jax.stages.Traced]:
        """Traces a step's programs without running them, and returns them by name."""
        state, batch = self.abstract_state, self.abstract_batch()
        with jax.set_mesh(self._mesh):
            scorers = {name: scorer.abstract for name, scorer in self.scorers.items()}
            gradient = self._accumulate.trace(state.params, state.params, batch, self.base.abstract, scorers)
            sums = gradient.out_info[1]
            return {
                "gradient": gradient,
                "update": self._update.trace(state, state.params, sums, batch.sampled_tokens, np.float32(1)),
            }

    def _global_shape(self, rows: np.ndarray) -> tuple[int, ...]:
        return len(rows), self._rows, *rows.shape[2:]

    def _windows(self, batch: Batch) -> Iterator[Batch]:
        """The batch's windows on the devices. The caller waits for each, so that one at a time is there."""

        def on_devices(x: np.ndarray) -> jax.Array:
            return jax.make_array_from_process_local_data(self._by_row, x, self._global_shape(x))

        return (window._replace(rows=jax.tree.map(on_devices, window.rows)) for window in batch.windows())

    def gradient(self, batch: Batch) -> tuple[Params, Metrics]:
        """The gradient of the loss and the metrics, both summed over the batch's tokens."""
        episodes_loss = 0.0
        if self._by_episode:
            assert batch.episodes, "the examples must say which episodes they are parts of"
            episodes_loss, batch = self._with_slopes(batch, *batch.episodes)
        scorers = {name: scorer.params for name, scorer in self.scorers.items()}
        with jax.set_mesh(self._mesh):
            grads, found = self._zeros(), []
            for window in self._windows(batch):
                grads, own = self._accumulate(self.state.params, grads, window, self.base.params, scorers)
                found.append(jax.device_get(own))
        sums = functools.reduce(functools.partial(combine, xp=np), found)
        return grads, sums | {"loss": sums["loss"] + np.float32(episodes_loss)}

    def _with_slopes(self, batch: Batch, lengths: np.ndarray, advantages: np.ndarray) -> tuple[float, Batch]:
        """Takes a loss on whole episodes. Returns it, and the batch with its slopes as the advantages."""
        assert isinstance(self._loss, RlLoss)
        # Singletons are not packed, and keep their zeros. The last place takes the padding.
        log_pi_N, log_mu_N = np.zeros((2, lengths.sum() + 1), np.float32)
        with jax.set_mesh(self._mesh):
            for window in self._windows(batch):
                numbers, log_pi, log_mu = jax.device_get(
                    self._score(self.state.params, window, self.base.params)
                )
                log_pi_N[numbers], log_mu_N[numbers] = log_pi, log_mu
        objective = self._loss.objective
        value, slopes_N = episode_slopes(objective, log_pi_N, log_mu_N, lengths, advantages)
        rows = batch.rows._replace(advantages=-slopes_N[batch.rows.numbers])
        return objective.config.reward_weight * value, batch._replace(rows=rows)

    def update(
        self, grads: Params, sums: Metrics, sampled_tokens: np.ndarray, learning_rate: float | None = None
    ) -> dict[str, float]:
        """Applies a summed gradient to `state`, by default at the peak rate, and returns the metrics."""
        rate = self._peak_rate if learning_rate is None else learning_rate
        with jax.set_mesh(self._mesh):
            self.state, metrics = self._update(self.state, grads, sums, sampled_tokens, np.float32(rate))
        return {name: float(value) for name, value in jax.device_get(metrics).items()} | {
            "learning_rate": rate
        }

    def step(self, batch: Batch, learning_rate: float | None = None) -> dict[str, float]:
        """Takes the gradient and applies it."""
        return self.update(*self.gradient(batch), batch.sampled_tokens, learning_rate)

    @property
    def masters(self) -> dict[str, jax.Array]:
        """The float32 weights that are trained, by their slash-separated names."""
        return flatten_dict(self.state.params, sep="/")

    def weights(self) -> Weights:
        """The weights as they are published: rounded to bfloat16, in host memory."""
        return to_host(self.masters, PUBLISHED)
