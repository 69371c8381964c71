"""The trainer's two pure functions, `accumulate` and `update`, and the losses that they can take.

A step with more tokens calls `accumulate` more often, so the compiled shapes never change.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from swe17_jax.distributed.sharding import mesh_axes, on_each_device, spec
from swe17_jax.model.config import ModelConfig
from swe17_jax.model.layer import RESIDUAL
from swe17_jax.model.lora import joined
from swe17_jax.model.transformer import Params, Transformer
from swe17_jax.recipe.objective import LossConfig, Objective, policy_loss
from swe17_jax.recipe.replay import full_logprobs, kept_logprobs
from swe17_jax.recipe.sampling import SamplingConfig
from swe17_jax.train.packing import Batch, Rows
from swe17_jax.train.qk_clip import clip_logits

Metrics = dict[str, jax.Array]
# Hidden states [R, T, D], the head and the rows, to a summed loss and per-token diagnostics. The step
# averages those, or takes their largest if the name ends in "_max". It runs on each device. One that shares
# a row gets only its own part of the hidden states; `_kept` and `_full` give it the whole row's log π.
Loss = Callable[[jax.Array, jax.Array, Rows], tuple[jax.Array, Metrics]]


_CHOICES, _RECORDED, _REROUTED = "routing/choices", "routing/recorded_frac", "routing/mismatch_frac"
_peaks = "attention/{}_max".format


class TrainState(NamedTuple):
    """Everything that a checkpoint holds on the devices."""

    params: Params  # float32 masters; under LoRA, of the adapters alone
    optimizer: optax.OptState


def replays(sampling: SamplingConfig, config: LossConfig) -> bool:
    """Whether tokens are scored over their kept-sets. With top_p = 1 none are recorded."""
    return config.replay and sampling.top_p < 1


def _sharers(rows: Rows) -> tuple[str, ...]:
    """Returns the mesh axes along which a row's hidden states are split."""
    return mesh_axes(spec(("sequence",), rows.tokens.shape[1:])[0])


def _kept(hidden_RTD: jax.Array, head_VD: jax.Array, rows: Any, temperature: float) -> jax.Array:
    """log π of the targets over their kept-sets. Each is scored on the device that holds its source."""
    (count, length, size), sharers = hidden_RTD.shape, _sharers(rows)
    first = jax.lax.axis_index(sharers) * length if sharers else 0
    sources_RE = jnp.take_along_axis(rows.sources, rows.kept_owners, 1) - first
    own_RE = (sources_RE >= 0) & (sources_RE < length)
    # As one row: under vmap, each would have a gradient of the whole head.
    row_R1 = jnp.arange(count)[:, None]
    log_pi = kept_logprobs(
        hidden_RTD.reshape(-1, size),
        head_VD,
        rows.targets.ravel(),
        jnp.where(own_RE, rows.kept_ids, -1).ravel(),
        (rows.kept_owners + row_R1 * rows.targets.shape[1]).ravel(),
        temperature,
        source_E=(jnp.where(own_RE, sources_RE, 0) + row_R1 * length).ravel(),
    ).reshape(rows.targets.shape)
    return jax.lax.psum(log_pi, sharers) if sharers else log_pi  # an empty set gives 0


def _full(hidden_RTD: jax.Array, head_VD: jax.Array, rows: Rows, temperature: float) -> jax.Array:
    """log π of the targets over the whole vocabulary.

    Here every target costs a product with the whole head. So the devices that share a row pool its hidden
    states, and each scores an equal number of the targets.
    """
    sharers, sources_RN, targets_RN = _sharers(rows), jnp.maximum(rows.sources, 0), jnp.asarray(rows.targets)
    if sharers:
        size = targets_RN.shape[1] // jax.lax.axis_size(sharers)
        first = jax.lax.axis_index(sharers) * size
        hidden_RTD = jax.lax.all_gather(hidden_RTD, sharers, axis=1, tiled=True)
        sources_RN, targets_RN = (
            jax.lax.dynamic_slice_in_dim(x, first, size, 1) for x in (sources_RN, targets_RN)
        )
    score = jax.vmap(lambda hidden_ND, targets_N: full_logprobs(hidden_ND, head_VD, targets_N, temperature))
    log_pi_RN = score(jnp.take_along_axis(hidden_RTD, sources_RN[..., None], 1), targets_RN)
    return jax.lax.all_gather(log_pi_RN, sharers, axis=1, tiled=True) if sharers else log_pi_RN


def rl_loss(sampling: SamplingConfig, objective: Objective) -> Loss:
    """The RL loss: log π over each token's kept-set, put through the objective."""
    score = _kept if replays(sampling, objective.config) else _full

    def loss(hidden_RTD: jax.Array, head_VD: jax.Array, rows: Any) -> tuple[jax.Array, Metrics]:
        log_pi_RN = score(hidden_RTD, head_VD, rows, sampling.temperature)
        return policy_loss(log_pi_RN, rows.logprobs, rows.advantages, rows.sources >= 0, objective)

    return loss


def sft_loss(hidden_RTD: jax.Array, head_VD: jax.Array, rows: Rows) -> tuple[jax.Array, Metrics]:
    """The negative log-likelihood of the targets, over the whole vocabulary."""
    return -jnp.sum(jnp.where(rows.sources >= 0, _full(hidden_RTD, head_VD, rows, 1.0), 0)), {}


def combine(ours: Metrics, theirs: Metrics, xp: Any = jnp) -> Metrics:
    """Merges two micro-batches' metrics: the larger for names that end in "_max", and otherwise the sum."""
    return {
        name: (xp.maximum if name.endswith("_max") else xp.add)(x, theirs[name]) for name, x in ours.items()
    }


def accumulate(
    params: Params,
    grads: Params,
    batch: Batch,
    frozen: Params | None = None,
    *,
    model: Transformer,
    loss: Loss,
    replay_routing: bool = True,
) -> tuple[Params, Metrics]:
    """Adds the gradient of the batch's summed loss to `grads`, in float32, one micro-batch at a time.

    Under LoRA, `params` are the adapters, and `frozen` is the rest of the model.
    """

    def score(hidden_RTD: jax.Array, head_VD: jax.Array, rows: Any) -> tuple[jax.Array, Metrics]:
        value, per_token = loss(hidden_RTD, head_VD, rows)
        return value[None], per_token

    def summed(params: Params, rows: Any) -> tuple[jax.Array, Metrics]:
        params = joined(params, frozen or {})
        routing = rows.routing if replay_routing else None
        output = model.run(params, rows.tokens, rows.positions, ends_BT=rows.ends, routing=routing)
        by_row, by_token = spec(("batch",), rows.tokens.shape[:1]), spec(RESIDUAL, output.hidden.shape)
        # Left to XLA, the head's gradient would be summed across devices once for each chunk of tokens.
        values, per_token = on_each_device(score, (by_token, PartitionSpec(), by_row), by_row)(
            output.hidden, model.output_head(params), rows
        )
        metrics = {name: x.max() if name.endswith("_max") else x.sum() for name, x in per_token.items()}
        metrics |= {_peaks(stack): x for stack, x in output.peaks.items()}
        if model.config.experts:
            metrics |= _count_choices(rows, output.routing)
        return values.sum(), metrics

    @jax.jit  # so that it is traced once, and not again for its shapes
    def microbatch(params: Params, grads: Params, rows: Rows) -> tuple[Params, Metrics]:
        value, pull, metrics = jax.vjp(lambda params: summed(params, rows), params, has_aux=True)
        # Each layer's gradient is added in place. `jax.grad` would first build a second copy of them all.
        sums = jax.tree.map(jax.new_ref, grads)
        pull.with_refs(sums)(jnp.ones_like(value))  # type: ignore[attr-defined]
        return jax.tree.map(jax.freeze, sums), metrics | {"loss": value}

    def rows_at(index: jax.Array | int) -> Rows:
        return jax.tree.map(lambda x: jnp.asarray(x)[index], batch.rows)

    def step(index: jax.Array, totals: tuple[Params, Metrics]) -> tuple[Params, Metrics]:
        grads, metrics = microbatch(params, totals[0], rows_at(index))
        return grads, combine(totals[1], metrics)

    _, shapes = microbatch.eval_shape(params, grads, rows_at(0))
    zeros = {name: jnp.zeros(x.shape, jnp.float32) for name, x in shapes.items()}
    return jax.lax.fori_loop(0, batch.microbatches, step, (grads, zeros))


def average(sums: Metrics, sampled_tokens: ArrayLike) -> Metrics:
    """Turns the sums from `accumulate` into means over the step's sampled tokens."""
    totals = {_REROUTED: sums.get(_RECORDED, 0), _RECORDED: sums.get(_CHOICES, 0)}
    return {
        name: x if name.endswith("_max") else x / jnp.maximum(totals.get(name, sampled_tokens), 1)
        for name, x in sums.items()
        if name != _CHOICES
    }


def _count_choices(rows: Rows, own_RTLK: jax.Array) -> Metrics:
    recorded, chosen_too = rows.routing >= 0, (rows.routing[..., None] == own_RTLK[..., None, :]).any(-1)
    real = jnp.broadcast_to(rows.positions[..., None, None] >= 0, recorded.shape)
    counted = {_CHOICES: real, _RECORDED: recorded, _REROUTED: recorded & ~chosen_too}
    return {name: jnp.sum(x, dtype=jnp.float32) for name, x in counted.items()}


def update(
    state: TrainState,
    grads: Params,
    sums: Metrics,
    sampled_tokens: ArrayLike,
    *,
    model: ModelConfig,
    optimizer: optax.GradientTransformation,
    max_grad_norm: float,
    qk_clip: float = 0.0,
) -> tuple[TrainState, Metrics]:
    """Applies the gradient, which was taken at the weights that the sampler has, to the masters."""
    metrics, norm = average(sums, sampled_tokens), optax.tree.norm(grads) / sampled_tokens
    finite = jnp.isfinite(norm) & jnp.isfinite(metrics["loss"])
    peaks = {stack.name: metrics.pop(_peaks(stack.name)) for stack in model.stacks if qk_clip}
    if qk_clip:
        metrics["attention/logit_max"] = jnp.concatenate([*peaks.values()]).max()

    def moved(state: TrainState) -> TrainState:
        # The mean and the clipping as one factor, tied to the loop: any other way, XLA copies the gradient.
        factor = jnp.minimum(1, max_grad_norm / norm) / sampled_tokens
        state, factor = jax.lax.optimization_barrier((state, factor))
        scaled = optax.tree.scale(factor, grads)
        updates, optimizer_state = optimizer.update(scaled, state.optimizer, state.params)
        params: Any = optax.apply_updates(state.params, updates)
        return TrainState(clip_logits(model, params, peaks, qk_clip) if qk_clip else params, optimizer_state)

    # A loop of one trip or none works in place. A `cond`, or choosing afterwards, holds both states.
    state = jax.lax.fori_loop(0, finite.astype(int), lambda _, state: moved(state), state)
    return state, metrics | {"grad_norm": norm, "skipped": 1.0 - finite}
