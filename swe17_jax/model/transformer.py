"""The decoder that the sampler and the trainer share. It returns hidden states; the head is separate."""

import functools
import math
from typing import Any, NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh
from jax.typing import DTypeLike

from swe17_jax.distributed.sharding import constrain, sharding
from swe17_jax.kernels.attention import PLAIN
from swe17_jax.kernels.flash_attention import RESIDUALS
from swe17_jax.model.block import Block
from swe17_jax.model.config import ModelConfig, Stack
from swe17_jax.model.kv_cache import Cache
from swe17_jax.model.layer import RESIDUAL, Context, declare, declare_norm, rms_norm
from swe17_jax.model.lora import is_adapter
from swe17_jax.model.moe import BIAS_TERMS
from swe17_jax.model.products import published

Params = dict[str, Any]  # nested; the paths are the wire format

# Muon updates the parameters whose last two axes have such names, and AdamW all others.
_CHANNELS = {"embed", "heads", "kv_heads", "mlp", "rank", "latent", "adapter"}

# What the backward pass keeps without `remat`.
_PRODUCTS = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    jax.checkpoint_policies.save_only_these_names(RESIDUALS),
)


class Output(NamedTuple):
    """What one call of the transformer returns."""

    hidden: jax.Array  # [B, T, D]
    cache: Cache | None
    routing: jax.Array  # int16 [B, T, *routing_shape]: the experts that it would choose, replayed or not
    peaks: dict[str, jax.Array]  # if asked for, each stack's largest attention logits [layers, heads]


class Transformer(nn.Module):
    """The decoder, from token ids to the hidden states after the final norm.

    It computes in the dtype of its parameters. With `dtype`, it takes float32 masters instead, and computes
    with their bfloat16 rounding, held in that dtype. It rounds a layer at a time, so that a trainer holds no
    second copy of the weights.
    """

    config: ModelConfig
    remat: bool = False  # the backward pass recomputes a layer's matrix products too, not only the rest
    kernel: str = PLAIN  # for attention without a cache: a name in `kernels.attention.KERNELS`
    peaks: bool = False
    dtype: DTypeLike | None = None

    @nn.nowrap
    def run(self, params: Params, *args: Any, **options: Any) -> Output:
        """Calls the model with these parameters. The other arguments are those of `__call__`."""
        return cast(Output, self.apply({"params": params}, *args, **options))

    @nn.nowrap
    def output_head(self, params: Params) -> jax.Array:
        """Returns the matrix [V, D] from hidden states to logits, rounded as the other weights are."""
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
    ) -> Output:
        """Runs every layer on a batch of tokens.

        Without a cache, token s is seen by the tokens s <= t < ends[s] of its row; by default, by all after
        it. With a cache, each row is one token of the pass that `Cache.during` described.
        A position below 0 marks padding. `routing` replays experts, where it is not -1.
        """
        c = self.config
        real_BT = positions_BT >= 0
        if cache is None and ends_BT is None:
            ends_BT = jnp.full(tokens_BT.shape, tokens_BT.shape[1])
        context = Context(positions_BT, c.rope.turns(positions_BT), real_BT, ends_BT)
        init = nn.initializers.normal(1 / math.sqrt(c.hidden_size))
        table_VD = declare(self, "embedding", init, vocab=c.vocab_size, embed=c.hidden_size)
        if not c.tied:
            declare(self, "head", init, vocab=c.vocab_size, embed=c.hidden_size)
        if cache is None:  # gather the table's channels; decoding looks up too few tokens for that to pay
            table_VD = constrain(table_VD, ("vocab", None))
        # The cache rides in the carry: as a scanned input it would be copied at every call.
        carry = (constrain(constrain(table_VD[tokens_BT], ("batch", "tokens", None)), RESIDUAL), cache)
        chosen_LBTK = jnp.zeros((0, *tokens_BT.shape, c.routing_shape[1]), jnp.int16)
        peaks: dict[str, Any] = {}
        for cycle in c.cycles:
            if self.is_initializing():
                self._declare(cycle, carry, context)
                continue
            replayed = None
            if cycle[0].sparse and routing is not None:
                replayed = jnp.moveaxis(routing, 2, 0)[len(chosen_LBTK) :][: len(cycle) * cycle[0].length]
            carry, chosen, own_peaks = self._loop(cycle, carry, replayed, context)
            chosen_LBTK = chosen_LBTK if chosen is None else jnp.concatenate([chosen_LBTK, chosen])
            peaks |= own_peaks
        scale_D = declare_norm(self, "final_norm", embed=c.hidden_size)
        layout = RESIDUAL if cache is None else ("batch", None, None)
        hidden_BTD = constrain(rms_norm(carry[0], scale_D, c.norm_eps, c.centred_norms), layout)
        return Output(hidden_BTD, carry[1], jnp.moveaxis(chosen_LBTK, 0, 2), peaks)

    @nn.nowrap
    def _declare(self, cycle: list[Stack], carry: Any, context: Context) -> None:
        """Makes the stacks' parameters."""
        scanned = nn.scan(
            Block,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=(0, nn.broadcast),
            metadata_params={nn.PARTITION_NAME: "layer"},
        )
        for stack in cycle:
            layers = scanned(
                self.config, stack.sparse, stack.recurrent, self.kernel, False, None, name=stack.name
            )
            layers(carry, (jnp.arange(stack.length), None), context)

    @nn.nowrap
    def _loop(
        self, cycle: list[Stack], carry: Any, replayed_LBTK: jax.Array | None, context: Context
    ) -> tuple[Any, jax.Array | None, dict[str, jax.Array]]:
        """Runs a layer of each stack in turn. Returns the carry, the chosen experts and any peaks."""
        c, turns = self.config, len(cycle)

        def layer(stack: Stack, carry: Any, params: Params, own: Any) -> Any:
            block = Block(c, stack.sparse, stack.recurrent, self.kernel, self.peaks, self.dtype, parent=None)
            return block.apply({"params": params}, carry, own, context)

        if carry[1] is None:
            saved = None if self.remat else _PRODUCTS
            # Only a loop of one layer keeps XLA from merging the second forward pass with the first.
            layer = jax.checkpoint(layer, prevent_cse=turns > 1, policy=saved, static_argnums=0)

        def turn(carry: Any, inputs: list[Any]) -> tuple[Any, list[Any]]:
            outputs = []
            for stack, own in zip(cycle, inputs, strict=True):
                carry, output = layer(stack, carry, *own)
                outputs.append(output)
            return carry, outputs

        inputs = []
        for number, stack in enumerate(cycle):
            alike = c.recurrent.layers if c.recurrent and stack.recurrent else c.attention_layers
            numbers_L = jnp.array([alike.index(each) for each in stack.layers])
            replayed = None if replayed_LBTK is None else replayed_LBTK[number::turns]
            inputs.append((self.variables["params"][stack.name], (numbers_L, replayed)))
        carry, outputs = jax.lax.scan(turn, carry, inputs)
        chosen, peaks = zip(*outputs, strict=True)
        by_stack = {stack.name: peak for stack, peak in zip(cycle, peaks, strict=True) if peak is not None}
        return carry, jax.lax.collapse(jnp.stack(chosen, 1), 0, 2) if cycle[0].sparse else None, by_stack


def _head(params: Params) -> jax.Array:
    """[V, D]. A tied head is stored once, as the embedding."""
    return params["head" if "head" in params else "embedding"]


def to_logits(params: Params, hidden: jax.Array) -> jax.Array:
    """Applies the output head to hidden states [..., D], and returns float32 logits [..., V]."""
    head_VD = _head(params)
    return jnp.einsum(
        "...d,vd->...v", hidden, head_VD, precision="highest", preferred_element_type=jnp.float32
    )


def _boxed_params(config: ModelConfig, seed: int) -> Params:
    one = jnp.zeros((1, 1), jnp.int32)
    return Transformer(config).init(jax.random.key(seed), one, one)["params"]


def random_params(config: ModelConfig, seed: int) -> Params:
    """Returns freshly initialised float32 parameters."""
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
    """Returns a tree like the parameters, with each one's shape and dtype."""
    return _describe(config, lambda box: box.value)


def param_shardings(config: ModelConfig, mesh: Mesh | AbstractMesh) -> Params:
    """Returns a tree like the parameters, with each one's layout on the mesh."""
    return _describe(config, lambda box: sharding(mesh, box.names, box.value.shape))


def muon_matrices(config: ModelConfig) -> Params:
    """Returns a tree like the parameters that is True for the hidden matrices, which Muon updates."""
    return _describe(config, lambda box: _CHANNELS.issuperset(box.names[-2:]) and len(box.names) > 1)


def fixed_params(config: ModelConfig) -> Params:
    """Returns a tree like the parameters that is True for those never trained: the routers' biases."""
    return _describe(config, lambda box: "terms" in box.names)


def count_parameters(config: ModelConfig) -> int:
    """Counts the parameters as a checkpoint holds them: no adapters, and a router's bias as one vector."""
    sizes = _describe(config, lambda box: box.value.size // (BIAS_TERMS if "terms" in box.names else 1))
    return sum(size for path, size in jax.tree.leaves_with_path(sizes) if not is_adapter(path[-1].key))


def compute_dtype(name: str) -> jnp.dtype:
    """Resolves a dtype's name. "auto" is bfloat16, except on a CPU, where float32 is as fast."""
    if name == "auto":
        name = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    return jnp.dtype(name)
