"""One layer: grouped-query or latent attention, and then an MLP or a mixture of experts."""

import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from swe17_jax.distributed.sharding import constrain
from swe17_jax.model import attention, moe
from swe17_jax.model.config import Experts, ModelConfig
from swe17_jax.model.kv_cache import Cache
from swe17_jax.model.products import linear, published

RESIDUAL = ("batch", "sequence", None)
# The router's bias is float32, and rounding it would change the choice of experts. It is held as this many
# bfloat16 numbers that sum to it exactly, so it travels as any other parameter does. It is never trained.
BIAS_TERMS = 3


class Context(NamedTuple):
    """What every layer is told about the tokens."""

    positions_BT: jax.Array
    turns: tuple[jax.Array, jax.Array]  # RoPE's, for those positions
    real_BT: jax.Array  # not padding
    ends_BS: jax.Array | None  # without a cache
    slots_B: jax.Array | None  # with one: each row's slot, or None for a row in each
    reach: jax.Array | None  # and how much of it any row sees


def declare(module: Any, name: str, init: nn.initializers.Initializer, **sizes: int) -> jax.Array:
    """A parameter whose logical axes are the names of `sizes`."""
    boxed = module.param(name, nn.with_partitioning(init, tuple(sizes)), tuple(sizes.values()), unbox=False)
    value = boxed.value if isinstance(boxed, nn.Partitioned) else boxed
    # Pinned, so that FSDP gathers the narrow copy.
    return value if module.dtype is None else constrain(published(value, module.dtype), tuple(sizes))


def rms_norm(x: jax.Array, scale: jax.Array, eps: float) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + eps)).astype(x.dtype) * scale


class Block(nn.Module):
    config: ModelConfig
    sparse: bool
    kernel: str
    peaks: bool
    dtype: DTypeLike | None

    @nn.compact
    def __call__(
        self, carry: tuple[jax.Array, Cache | None], own: tuple[jax.Array, jax.Array | None], context: Context
    ) -> tuple[tuple[jax.Array, Cache | None], tuple[jax.Array | None, jax.Array | None]]:
        """`own` is the layer's number and any experts to replay. Reports its own choice, and its peaks."""
        c, (x_BTD, cache), (layer, replayed_BTK) = self.config, carry, own
        with jax.named_scope("attention"):
            h_BTD = constrain(self._norm("attention_norm", x_BTD), ("batch", None, None))
            attend = self._latent_attention if c.latent else self._grouped_attention
            mixed, cache, peaks = attend(h_BTD, cache, layer, context)
            mixed = mixed.reshape(*x_BTD.shape[:2], -1)
            x_BTD += self._project("o", mixed, "heads", embed=c.hidden_size)
        with jax.named_scope("mlp"):
            h_BTD = self._norm("mlp_norm", x_BTD)
            if c.experts and self.sparse:
                y_BTD, chosen_BTK = self._mixture(c.experts, h_BTD, replayed_BTK, context.real_BT)
            else:
                y_BTD, chosen_BTK = self._mlp("", h_BTD, c.mlp_size), None
        return (constrain(x_BTD + y_BTD, RESIDUAL), cache), (chosen_BTK, peaks)

    def _norm(self, name: str, x: jax.Array, axis: str = "embed", eps: float | None = None) -> jax.Array:
        scale = declare(self, name, nn.initializers.ones, **{axis: x.shape[-1]})
        return rms_norm(x, scale, eps or self.config.norm_eps)

    def _matrix(self, name: str, **sizes: int) -> jax.Array:
        """[..., out, in], as Hugging Face stores it."""
        return declare(self, name, nn.initializers.normal(0.5 / math.sqrt([*sizes.values()][-1])), **sizes)

    def _project(self, name: str, x: jax.Array, source: str, **target: int) -> jax.Array:
        y = linear(x, self._matrix(name, **target, **{source: x.shape[-1]}))
        y = constrain(y, RESIDUAL if "embed" in target else ("batch", None, *target))
        if name in self.config.biased:
            y += declare(self, f"{name}_bias", nn.initializers.zeros, **target)
        return y

    def _heads(self, name: str, x: jax.Array, source: str, size: int, axis: str = "heads") -> jax.Array:
        count = self.config.heads if axis == "heads" else self.config.kv_heads
        return self._project(name, x, source, **{axis: count * size}).reshape(*x.shape[:2], count, size)

    def _scaled(self, q_BTHC: jax.Array, kv_heads: int) -> jax.Array:
        scaled = (q_BTHC.astype(jnp.float32) * self.config.softmax_scale).astype(q_BTHC.dtype)
        return scaled.reshape(*q_BTHC.shape[:2], kv_heads, -1, q_BTHC.shape[-1])

    def _within_row(
        self, q_BTHGC: jax.Array, k_BTHC: jax.Array, v_BTHC: jax.Array, context: Context
    ) -> tuple[jax.Array, None, jax.Array | None]:
        assert context.ends_BS is not None
        k_BHSC, v_BHSC = k_BTHC.swapaxes(1, 2), v_BTHC.swapaxes(1, 2)
        peaks = attention.peaks(q_BTHGC, k_BHSC, context.ends_BS, context.real_BT) if self.peaks else None
        return attention.attend(q_BTHGC, k_BHSC, v_BHSC, context.ends_BS, self.kernel), None, peaks

    def _grouped_attention(
        self, h_BTD: jax.Array, cache: Cache | None, layer: jax.Array, context: Context
    ) -> tuple[jax.Array, Cache | None, jax.Array | None]:
        c, turns = self.config, context.turns
        q = self._heads("q", h_BTD, "embed", c.head_size)
        k, v = (self._heads(name, h_BTD, "embed", c.head_size, "kv_heads") for name in "kv")
        if c.qk_norm:
            q, k = self._norm("q_norm", q, "channel"), self._norm("k_norm", k, "channel")
        q, k = self._scaled(c.rope(q, turns), c.kv_heads), c.rope(k, turns)
        if cache is None:
            return self._within_row(q, k, v, context)
        cache = cache.write(layer, context.slots_B, context.positions_BT, k, v)
        return cache.attend(layer, context.slots_B, context.positions_BT, context.reach, q), cache, None

    def _latent_attention(
        self, h_BTD: jax.Array, cache: Cache | None, layer: jax.Array, context: Context
    ) -> tuple[jax.Array, Cache | None, jax.Array | None]:
        """Checkpoints fuse q with q_rope, kv_down with k_rope, and k with v. Muon needs them apart."""
        c, turns, source = self.config, context.turns, (h_BTD, "embed")
        m = c.latent
        assert m
        # These two norms ignore rms_norm_eps in the models' own code, and in transformers.
        if m.query_rank:
            down = self._project("q_down", h_BTD, "embed", rank=m.query_rank)
            source = self._norm("q_down_norm", down, "rank", 1e-6), "latent"
        q = self._heads("q", *source, c.head_size)
        q_rope = c.rope(self._heads("q_rope", *source, m.rope_size), turns)
        latent = self._norm(
            "kv_down_norm", self._project("kv_down", h_BTD, "embed", rank=m.rank), "rank", 1e-6
        )
        k_rope = c.rope(self._project("k_rope", h_BTD, "embed", rank=m.rope_size)[:, :, None], turns)
        if cache is None:
            k, v = (
                self._heads("k", latent, "latent", c.head_size),
                self._heads("v", latent, "latent", m.value_size),
            )
            k = jnp.concatenate([k, jnp.broadcast_to(k_rope, q_rope.shape)], -1)
            return self._within_row(self._scaled(jnp.concatenate([q, q_rope], -1), c.heads), k, v, context)

        # The up projections move to the query and the result, so that no key or value is ever built.
        k_up, v_up = (
            self._matrix(name, heads=c.heads * size, latent=m.rank).reshape(c.heads, size, m.rank)
            for name, size in (("k", c.head_size), ("v", m.value_size))
        )
        where = layer, context.slots_B, context.positions_BT
        cache = cache.write(*where, k_rope, latent[:, :, None])
        q = jnp.einsum("btogc,gcr->btogr", self._scaled(q, 1), k_up, precision="highest")
        mixed = cache.attend(*where, context.reach, self._scaled(q_rope, 1), q)
        return jnp.einsum("btogr,gcr->btgc", mixed, v_up, precision="highest"), cache, None

    def _mlp(self, prefix: str, h_BTD: jax.Array, size: int) -> jax.Array:
        h_BTD = constrain(h_BTD, ("batch", None, None))
        gate, up = (self._project(prefix + name, h_BTD, "embed", mlp=size) for name in ("gate", "up"))
        return self._project(f"{prefix}down", nn.silu(gate) * up, "mlp", embed=self.config.hidden_size)

    def _mixture(
        self, e: Experts, h_BTD: jax.Array, replayed_BTK: jax.Array | None, real_BT: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        sizes = {"experts": e.count, "mlp": e.size, "embed": self.config.hidden_size}
        router_ED = self._matrix("router", routes=e.count, embed=sizes["embed"])
        logits_BTE = jnp.einsum(
            "btd,ed->bte", h_BTD, router_ED, precision="highest", preferred_element_type=jnp.float32
        )
        scores_BTE = (jax.nn.sigmoid if e.sigmoid else jax.nn.softmax)(constrain(logits_BTE, RESIDUAL))
        biased_BTE = scores_BTE
        if e.sigmoid:
            terms = declare(self, "router_bias", nn.initializers.zeros, terms=BIAS_TERMS, routes=e.count)
            biased_BTE += sum(terms.astype(jnp.float32))
        own_BTK = chosen_BTK = moe.choose(e, jax.lax.stop_gradient(biased_BTE))
        if replayed_BTK is not None:  # the choice is replayed, but not its weights: the router still learns
            chosen_BTK = jnp.where(replayed_BTK >= 0, replayed_BTK, own_BTK)
        gate, up, down = (
            self._matrix(f"expert_{name}", **{axis: sizes[axis] for axis in axes})
            for name, axes in zip(("gate", "up", "down"), moe.AXES, strict=True)
        )
        weights_BTK = moe.weigh(e, scores_BTE, chosen_BTK)
        y_BTD = moe.apply(h_BTD, jnp.where(real_BT[..., None], chosen_BTK, -1), weights_BTK, (gate, up, down))
        if e.shared_size:
            y_BTD += self._mlp("shared_", h_BTD, e.shared_size)
        return y_BTD, own_BTK.astype(jnp.int16)
