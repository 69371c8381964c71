"""Compares a server with our own tokenizer and model, before any episode depends on it."""

import asyncio
import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from flax.traverse_util import unflatten_dict

from swe17_jax.engine.vllm import wire
from swe17_jax.engine.vllm.client import GENERATE, Client, Refused
from swe17_jax.engine.vllm.wire import Reply, Unusable
from swe17_jax.model.config import ModelConfig
from swe17_jax.model.transformer import Params, Transformer
from swe17_jax.recipe.sampling import SamplingConfig
from swe17_jax.records import Request
from swe17_jax.tokenizer.text import Tokenizer

_TEXTS = (
    "def mean(values):\n\treturn sum(values) / len(values)  # 1234.5\n",
    "The test fails, so the fix is wrong. Naïve 修复 → 42!",
    "x = x + 1\nx = x + 1\ny = x * 2\n",
)
_PROMPT, _SAMPLED = 24, 12
# Mean absolute differences of log-probabilities. bfloat16 alone gives a few hundredths.
_WRONG_WEIGHTS, _SAMPLER_FLOOR, _SAMPLER_FACTOR = 0.2, 0.01, 3


class Offers(NamedTuple):
    """Whether a server returns each token's kept-set as a mask, and whether it returns routing."""

    masks: bool
    routing: bool


@functools.partial(jax.jit, static_argnums=0)
def _logits(config: ModelConfig, params: Params, tokens_T: jax.Array) -> jax.Array:
    model = Transformer(config, dtype=jnp.float32)
    hidden_TD = model.run(params, tokens_T[None], jnp.arange(len(tokens_T))[None]).hidden[0]
    return jnp.matmul(hidden_TD, model.output_head(params).T, precision="highest")


class Probe:
    """Checks that a server samples what the trainer will assume. Raises Refused, with the remedy, if not."""

    def __init__(
        self, model: ModelConfig, tokenizer: Tokenizer, sampling: SamplingConfig, length: int
    ) -> None:
        self._model, self._tokenizer, self._sampling, self._length = model, tokenizer, sampling, length

    async def check_setup(self, client: Client) -> None:
        """Checks the context length and the tokenizer. This works while the server is paused."""
        for served in (await client.call("/v1/models", kind=dict, method="GET")).get("data", [])[:1]:
            if (most := served.get("max_model_len") or self._length) < self._length:
                raise client.refusal(f"takes {most} tokens; start it with --max-model-len {self._length}")
        for text in _TEXTS:
            reply = await client.call("/tokenize", {"prompt": text, "add_special_tokens": False}, dict)
            if reply.get("tokens") != self._tokenizer.encode(text):
                raise client.refusal(
                    "has another tokenizer than the model's; check its --model and --tokenizer"
                )

    async def check_sampling(self, client: Client, weights: Mapping[str, np.ndarray] | None) -> Offers:
        """Samples a few tokens and, given `weights`, compares their probabilities with our model's."""
        room = min(_SAMPLED, self._length // 2)
        prompts = [
            tuple(self._tokenizer.encode(text))[: min(_PROMPT, self._length - room)] for text in _TEXTS
        ]
        requests = [Request(prompt, room, frozenset(), seed) for seed, prompt in enumerate(prompts)]
        try:
            offers = await self._offers(client, requests[0])
            bodies = [wire.body(each, self._sampling, offers.masks, prompt_logprobs=0) for each in requests]
            try:
                replies = [await client.call(GENERATE, body, Reply) for body in bodies]
            except Refused as error:
                if "logprobs" not in str(error):
                    raise
                raise Refused(f"{error}; start it with --max-logprobs {self._sampling.max_kept}") from None
            if weights is not None:
                await asyncio.to_thread(self._compare, weights, requests, replies)
        except Unusable as error:
            raise client.refusal(str(error)) from None
        return offers

    async def _offers(self, client: Client, request: Request) -> Offers:
        """Also checks that log-probabilities come after truncation: with top_k=1, one token has them all."""
        body = wire.body(request, SamplingConfig(), False, top_p=1.0, top_k=1, logprobs=5, temperature=2.0)
        (choice, *_) = (await client.call(GENERATE, body, Reply)).choices
        lists = [np.array([each.logprob for each in at.top_logprobs]) for at in choice.logprobs.content]
        if all((own > wire.OUTSIDE).all() or abs(scipy.special.logsumexp(own)) > 1e-3 for own in lists):
            raise Unusable(
                "takes log-probabilities before top-p; start it with --logprobs-mode processed_logprobs"
            )
        if choice.sampling_mask is not None and self._sampling.top_p == 1:
            raise Unusable("cannot sample from the whole vocabulary; start it without --return-sampling-mask")
        return Offers(choice.sampling_mask is not None, choice.routed_experts is not None)

    def _compare(
        self, weights: Mapping[str, np.ndarray], requests: list[Request], replies: list[Reply]
    ) -> None:
        """A prompt's log-probabilities come before the sampler, so they tell its faults from the weights'."""
        params = unflatten_dict({name: jnp.asarray(np.asarray(x)) for name, x in weights.items()}, sep="/")
        sampling = self._sampling
        of_prompts: list[float] = []
        of_samples = []
        for request, reply in zip(requests, replies, strict=True):
            drawn = wire.samples(reply.choices[0], request, sampling, self._model, lambda _: 0)
            tokens, first = [*request.prompt, *drawn.tokens], len(request.prompt) - 1
            padded = np.pad(np.int32(tokens), (0, _PROMPT + _SAMPLED - len(tokens)))  # type: ignore[arg-type]
            logits_TV = np.asarray(_logits(self._model, params, padded), np.float64)
            theirs = [
                own[token].logprob
                for token, own in zip(tokens, reply.prompt_logprobs or (), strict=False)
                if own and token in own
            ]
            if len(theirs) != first:
                raise Unusable("gives no log-probabilities for a prompt, so its weights cannot be checked")
            logprobs_TV = scipy.special.log_softmax(logits_TV[:first], -1)
            of_prompts.extend(logprobs_TV[range(first), tokens[1 : first + 1]] - theirs)
            sets = np.split(drawn.kept_ids, np.cumsum(drawn.kept_sizes)[:-1])
            for i, kept in enumerate(sets):
                logits_V = logits_TV[first + i] / sampling.temperature
                logits_K = logits_V[kept] if len(kept) else logits_V
                ours = logits_V[drawn.tokens[i]] - scipy.special.logsumexp(logits_K)
                of_samples.append(abs(ours - drawn.logprobs[i]) + _cut_error(logits_V, kept, sampling))
        noise = np.abs(of_prompts).mean()
        if not noise < _WRONG_WEIGHTS:
            raise Unusable(
                f"has other weights: its log-probabilities are {noise:.2f} from ours on average; check its "
                "--model, --dtype and --quantization"
            )
        error = np.mean(of_samples)
        if not error < _SAMPLER_FLOOR + _SAMPLER_FACTOR * noise / min(sampling.temperature, 1):
            raise Unusable(
                f"samples from another distribution than it was asked to, {error:.2f} from ours on average; "
                "start it without --logits-processors, and let no gateway change the settings"
            )


def _cut_error(logits_V: np.ndarray, kept: np.ndarray, sampling: SamplingConfig) -> float:
    """By how much a set falls short of top_p, or passes it without its last token. Top-k comes first."""
    if not len(kept):
        return 0.0
    mass_K = np.exp(logits_V[kept] - scipy.special.logsumexp(np.sort(logits_V)[-wire.top_k(sampling) :]))
    return max(sampling.top_p - mass_K.sum(), mass_K.sum() - mass_K.min() - sampling.top_p, 0.0)
