"""The decoder that the sampler and the trainer share. It returns hidden states; the head is separate."""

import functools
import math
from typing import Any, NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from swe17_jax.distributed.sharding import constrain, sharding
from swe17_jax.model.attention import PLAIN
from swe17_jax.model.block import BIAS_TERMS, RESIDUAL, Block, Context, declare, rms_norm
from swe17_jax.model.config import ModelConfig
from swe17_jax.model.kv_cache import Cache
from swe17_jax.model.products import published

Params = dict[str, Any]  # nested; the paths are the wire format

# Muon updates the parameters whose last two axes have such names, and AdamW all others.
_CHANNELS = {"embed", "heads", "kv_heads", "mlp", "rank", "latent"}


class Output(NamedTuple):
    hidden: jax.Array  # [B, T, D]
    cache: Cache | None
    routing: jax.Array  # int16 [B, T, *routing_shape]: the experts that it would choose, replayed or not
    peaks: dict[str, jax.Array]  # if asked for, each stack's largest attention logits [layers, heads]


class Transformer(nn.Module):
    """Computes in the dtype of the parameters that it is given or, with `dtype`, at their published rounding.

    That rounds masters a layer at a time, so a trainer holds no second copy of them.
    """

    config: ModelConfig
    remat: bool = False  # the backward pass recomputes a layer's matrix products too, not only the rest
    kernel: str = PLAIN  # for attention without a cache
    peaks: bool = False
    dtype: DTypeLike | None = None

    @nn.nowrap
    def run(self, params: Params, *args: Any, **options: Any) -> Output:
        return cast(Output, self.apply({"params": params}, *args, **options))

    @nn.nowrap
    def output_head(self, params: Params) -> jax.Array:
        """[V, D], as it is computed with."""
        return _head(params) if self.dtype is None else published(_head(params), self.dtype)

    @nn.compact
    def __call__(
        self,
        tokens_BT: jax.Array,
        positions_BT: jax.Array,
        *,
        ends_BT: jax.Array | None = None,
        routing: jax.Array | None = None,
        cache: Cache | None = None,
        slots_B: jax.Array | None = None,
    ) -> Output:
        """Without a cache, `ends_BT` says what each token sees; by default, all before it in its row.

        With one, row b continues slot b, or `slots_B[b]`; several rows may make up one slot's tokens. A
        position below 0 or past the cache marks padding. `routing` replays experts, where it is not -1.
        """
        c, real_BT, reach = self.config, positions_BT >= 0, None
        if cache is not None:
            real_BT &= positions_BT < cache.length
            reach = jnp.where(real_BT, positions_BT, 0).max() + 1
        elif ends_BT is None:
            ends_BT = jnp.full(tokens_BT.shape, tokens_BT.shape[1])
        context = Context(positions_BT, c.rope.turns(positions_BT), real_BT, ends_BT, slots_B, reach)
        init = nn.initializers.normal(1 / math.sqrt(c.hidden_size))
        table_VD = declare(self, "embedding", init, vocab=c.vocab_size, embed=c.hidden_size)
        if not c.tied:
            declare(self, "head", init, vocab=c.vocab_size, embed=c.hidden_size)
        if cache is None:  # as FSDP does for a layer; decoding looks up too few tokens to be worth it
            table_VD = constrain(table_VD, ("vocab", None))
        saved = None if self.remat else jax.checkpoint_policies.dots_with_no_batch_dims_saveable
        scanned = nn.scan(
            nn.remat(Block, prevent_cse=False, policy=saved) if cache is None else Block,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=(0, nn.broadcast),
            metadata_params={nn.PARTITION_NAME: "layer"},
        )
        # The cache rides in the carry: as a scanned input it would be copied at every call.
        carry = (constrain(constrain(table_VD[tokens_BT], ("batch", None, None)), RESIDUAL), cache)
        chosen_LBTK = jnp.zeros((0, *tokens_BT.shape, c.routing_shape[1]), jnp.int16)
        peaks: dict[str, Any] = {}
        for stack in c.stacks:
            replayed = None
            if stack.sparse and routing is not None:
                replayed = jnp.moveaxis(routing, 2, 0)[len(chosen_LBTK) :][: stack.length]
            carry, (chosen, peak) = scanned(
                c, stack.sparse, self.kernel, self.peaks, self.dtype, name=stack.name
            )(carry, (stack.first + jnp.arange(stack.length), replayed), context)
            chosen_LBTK = jnp.concatenate([chosen_LBTK, chosen]) if chosen is not None else chosen_LBTK
            peaks |= {stack.name: peak} if self.peaks else {}
        scale_D = declare(self, "final_norm", nn.initializers.ones, embed=c.hidden_size)
        hidden_BTD = constrain(rms_norm(carry[0], scale_D, c.norm_eps), ("batch", None, None))
        return Output(hidden_BTD, carry[1], jnp.moveaxis(chosen_LBTK, 0, 2), peaks)


def _head(params: Params) -> jax.Array:
    """[V, D]. A tied head is stored once, as the embedding."""
    return params["head" if "head" in params else "embedding"]


def to_logits(params: Params, hidden: jax.Array) -> jax.Array:
    head_VD = _head(params)
    return jnp.einsum(
        "...d,vd->...v", hidden, head_VD, precision="highest", preferred_element_type=jnp.float32
    )


def _boxed_params(config: ModelConfig, seed: int) -> Params:
    one = jnp.zeros((1, 1), jnp.int32)
    return Transformer(config).init(jax.random.key(seed), one, one)["params"]


def random_params(config: ModelConfig, seed: int) -> Params:
    return _each_box(lambda box: box.value, jax.jit(lambda: _boxed_params(config, seed))())


def _each_box(read: Any, boxes: Params) -> Params:
    return jax.tree.map(read, boxes, is_leaf=lambda x: isinstance(x, nn.Partitioned))


@functools.cache
def _boxed_shapes(config: ModelConfig) -> Params:
    with jax.set_mesh(None):
        return jax.eval_shape(lambda: _boxed_params(config, 0))


def _describe(config: ModelConfig, read: Any) -> Params:
    return _each_box(read, _boxed_shapes(config))


def param_shapes(config: ModelConfig) -> Params:
    return _describe(config, lambda box: box.value)


def param_shardings(config: ModelConfig, mesh: Mesh) -> Params:
    return _describe(config, lambda box: sharding(mesh, box.names, box.value.shape))


def muon_matrices(config: ModelConfig) -> Params:
    return _describe(config, lambda box: _CHANNELS.issuperset(box.names[-2:]) and len(box.names) > 1)


def frozen_params(config: ModelConfig) -> Params:
    return _describe(config, lambda box: "terms" in box.names)


def count_parameters(config: ModelConfig) -> int:
    """As its checkpoint would: a router's bias counts once."""
    sizes = _describe(config, lambda box: box.value.size // (BIAS_TERMS if "terms" in box.names else 1))
    return sum(jax.tree.leaves(sizes))


def compute_dtype(name: str) -> jnp.dtype:
    """ "auto" is bfloat16, except on a CPU, where that is no faster than float32."""
    if name == "auto":
        name = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    return jnp.dtype(name)
