"""The decoder that the sampler and the trainer share. It returns hidden states; the head is separate."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from swe17_jax.model.cache import Cache
from swe17_jax.model.config import ModelConfig
from swe17_jax.sharding import constrain, sharding

Params = dict[str, Any]  # nested; the paths are the wire format

# Muon updates the parameters whose last axes have these names, and AdamW all others.
_MATRICES = {
    ("heads", "embed"),
    ("kv_heads", "embed"),
    ("embed", "heads"),
    ("mlp", "embed"),
    ("embed", "mlp"),
}


def _declare(module: nn.Module, name: str, init: nn.initializers.Initializer, **sizes: int) -> jax.Array:
    """A parameter whose logical axes are the names of `sizes`."""
    boxed = module.param(name, nn.with_partitioning(init, tuple(sizes)), tuple(sizes.values()), unbox=False)
    return boxed.value if isinstance(boxed, nn.Partitioned) else boxed


def _rms_norm(x: jax.Array, scale: jax.Array, eps: float) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + eps)).astype(x.dtype) * scale


def _attend(q_BTHGC: jax.Array, k_BHSC: jax.Array, v_BHSC: jax.Array, mask_BTS: jax.Array) -> jax.Array:
    scores = jnp.einsum(
        "bthgc,bhsc->bhgts", q_BTHGC, k_BHSC, precision="highest", preferred_element_type=jnp.float32
    )
    weights = jax.nn.softmax(jnp.where(mask_BTS[:, None, None], scores / math.sqrt(q_BTHGC.shape[-1]), -1e30))
    return jnp.einsum("bhgts,bhsc->bthgc", weights.astype(v_BHSC.dtype), v_BHSC, precision="highest")


class Block(nn.Module):
    config: ModelConfig

    def _norm(self, name: str, x: jax.Array, axis: str = "embed") -> jax.Array:
        return _rms_norm(
            x, _declare(self, name, nn.initializers.ones, **{axis: x.shape[-1]}), self.config.norm_eps
        )

    def _project(self, name: str, x: jax.Array, source: str, **target: int) -> jax.Array:
        # [out, in], as Hugging Face stores it.
        init = nn.initializers.normal(0.5 / math.sqrt(x.shape[-1]))
        weight = _declare(self, name, init, **target, **{source: x.shape[-1]})
        y = jnp.einsum("bti,oi->bto", x, weight, precision="highest")
        return (
            y + _declare(self, f"{name}_bias", nn.initializers.zeros, **target)
            if name in self.config.biased
            else y
        )

    @nn.compact
    def __call__(
        self,
        carry: tuple[jax.Array, Cache | None],
        layer: jax.Array,
        context: tuple[jax.Array, jax.Array, jax.Array | int],
    ) -> tuple[tuple[jax.Array, Cache | None], None]:
        c = self.config
        (x_BTD, cache), (positions_BT, mask_BTS, slot) = carry, context
        rows, length = positions_BT.shape
        by_head = (rows, length, -1, c.head_size)

        with jax.named_scope("attention"):
            h_BTD = self._norm("attention_norm", x_BTD)
            q = self._project("q", h_BTD, "embed", heads=c.heads * c.head_size).reshape(by_head)
            k = self._project("k", h_BTD, "embed", kv_heads=c.kv_heads * c.head_size).reshape(by_head)
            v = self._project("v", h_BTD, "embed", kv_heads=c.kv_heads * c.head_size).reshape(by_head)
            if c.qk_norm:
                q, k = self._norm("q_norm", q, "channel"), self._norm("k_norm", k, "channel")
            q, k = c.rope(q, positions_BT), c.rope(k, positions_BT)
            if cache is None:
                k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)
            else:
                cache = cache.write(layer, slot, positions_BT, k, v)
                k, v = cache.read(layer, slot, rows)
            mixed = _attend(q.reshape(rows, length, c.kv_heads, -1, c.head_size), k, v, mask_BTS)
            x_BTD += self._project("o", mixed.reshape(rows, length, -1), "heads", embed=c.hidden_size)

        with jax.named_scope("mlp"):
            h_BTD = self._norm("mlp_norm", x_BTD)
            gate = self._project("gate", h_BTD, "embed", mlp=c.mlp_size)
            up = self._project("up", h_BTD, "embed", mlp=c.mlp_size)
            x_BTD += self._project("down", nn.silu(gate) * up, "mlp", embed=c.hidden_size)

        return (constrain(x_BTD, ("batch", None, None)), cache), None


class Transformer(nn.Module):
    """Computes in the dtype of the parameters that it is given."""

    config: ModelConfig
    remat: bool = False  # recompute each layer in the backward pass

    @nn.compact
    def __call__(
        self,
        tokens_BT: jax.Array,
        positions_BT: jax.Array,
        mask_BTS: jax.Array,
        cache: Cache | None = None,
        slot: jax.Array | int = 0,
    ) -> tuple[jax.Array, Cache | None]:
        """`mask_BTS` says what each token sees: of its own row or, with a cache, of its slot."""
        c = self.config
        init = nn.initializers.normal(1 / math.sqrt(c.hidden_size))
        table_VD = _declare(self, "embedding", init, vocab=c.vocab_size, embed=c.hidden_size)
        if not c.tied:
            _declare(self, "head", init, vocab=c.vocab_size, embed=c.hidden_size)
        layers = nn.scan(
            nn.remat(Block, prevent_cse=False) if self.remat else Block,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=(0, nn.broadcast),
            metadata_params={nn.PARTITION_NAME: "layer"},
        )(c, name="layers")
        # The cache rides in the carry: as a scanned input it would be copied at every call.
        carry = (constrain(table_VD[tokens_BT], ("batch", None, None)), cache)
        (x_BTD, cache), _ = layers(carry, jnp.arange(c.layers), (positions_BT, mask_BTS, slot))
        scale_D = _declare(self, "final_norm", nn.initializers.ones, embed=c.hidden_size)
        return _rms_norm(x_BTD, scale_D, c.norm_eps), cache


def output_head(params: Params) -> jax.Array:
    """[V, D]. A tied head is stored once, as the embedding."""
    return params["head" if "head" in params else "embedding"]


def to_logits(params: Params, hidden: jax.Array) -> jax.Array:
    head_VD = output_head(params)
    return jnp.einsum(
        "...d,vd->...v", hidden, head_VD, precision="highest", preferred_element_type=jnp.float32
    )


def _boxed_params(config: ModelConfig, seed: int) -> Params:
    one = jnp.zeros((1, 1), jnp.int32)
    return Transformer(config).init(jax.random.key(seed), one, one, jnp.ones((1, 1, 1), bool))["params"]


def random_params(config: ModelConfig, seed: int) -> Params:
    return _each_box(lambda box: box.value, jax.jit(lambda: _boxed_params(config, seed))())


def _each_box(read: Any, boxes: Params) -> Params:
    return jax.tree.map(read, boxes, is_leaf=lambda x: isinstance(x, nn.Partitioned))


def _describe(config: ModelConfig, read: Any) -> Params:
    return _each_box(read, jax.eval_shape(lambda: _boxed_params(config, 0)))


def param_shapes(config: ModelConfig) -> Params:
    return _describe(config, lambda box: box.value)


def param_shardings(config: ModelConfig, mesh: Mesh) -> Params:
    return _describe(config, lambda box: sharding(mesh, box.names, box.value.shape))


def muon_matrices(config: ModelConfig) -> Params:
    return _describe(config, lambda box: box.names[-2:] in _MATRICES)


def compute_dtype(name: str) -> jnp.dtype:
    """ "auto" is bfloat16, except on a CPU, where that is no faster than float32."""
    if name == "auto":
        name = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    return jnp.dtype(name)
