"""One transformer layer: a token mixer, and then an MLP or a mixture of experts."""

import flax.linen as nn
import jax

from swe17_jax.distributed.sharding import constrain
from swe17_jax.model.attention import grouped_query_attention, latent_attention
from swe17_jax.model.kv_cache import Cache
from swe17_jax.model.layer import RESIDUAL, Context, Layer
from swe17_jax.model.mlp import mlp
from swe17_jax.model.moe import mixture_of_experts
from swe17_jax.model.recurrence import gated_delta_net


class Block(Layer):
    """A pre-norm residual block, in the form that a scan runs over a stack of layers."""

    @nn.compact
    def __call__(
        self, carry: tuple[jax.Array, Cache | None], own: tuple[jax.Array, jax.Array | None], context: Context
    ) -> tuple[tuple[jax.Array, Cache | None], tuple[jax.Array | None, jax.Array | None]]:
        """Updates the carry, which is the residual stream and the cache.

        `own` is this layer's number among those with its kind of mixer, and
        the experts to replay if there are any. Beside the carry, it returns
        the experts that the router chose and each head's largest attention logit.
        """
        x_BTD, cache = carry
        number, replayed_BTK = own
        with jax.named_scope("attention"):
            h_BTD = constrain(self.norm("attention_norm", x_BTD), ("batch", "tokens", None))
            attention = latent_attention if self.config.latent else grouped_query_attention
            mixer, output = (gated_delta_net, "linear_o") if self.recurrent else (attention, "o")
            mixed, cache, peaks = mixer(self, h_BTD, cache, number, context)
            mixed = mixed.reshape(*x_BTD.shape[:2], -1)
            x_BTD += self.project(output, mixed, "heads", embed=self.config.hidden_size)
        with jax.named_scope("mlp"):
            h_BTD = self.norm("mlp_norm", x_BTD)
            if self.sparse:
                y_BTD, chosen_BTK = mixture_of_experts(self, h_BTD, replayed_BTK, context.real_BT)
            else:
                y_BTD, chosen_BTK = mlp(self, h_BTD, self.config.mlp_size), None
        return (constrain(x_BTD + y_BTD, RESIDUAL), cache), (chosen_BTK, peaks)
