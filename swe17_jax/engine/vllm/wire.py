"""A request as vLLM takes it, and its reply as our records."""

import base64
import io
from collections.abc import Callable
from typing import Annotated, Any

import msgspec
import numpy as np
import xxhash

from swe17_jax.model.config import ModelConfig
from swe17_jax.recipe.sampling import SamplingConfig
from swe17_jax.records import Request, Samples

OUTSIDE = -9999.0  # JSON has no -inf
_MASS_SLACK = 1e-3


class Candidate(msgspec.Struct):
    """A token and its log-probability."""

    token_id: int
    logprob: float


class Position(Candidate):
    """A sampled token, with the likeliest tokens at its position."""

    top_logprobs: list[Candidate] = []  # the sampled token first


class Logprobs(msgspec.Struct):
    """The log-probabilities of a completion, by position."""

    content: list[Position]


class Span(msgspec.Struct):
    """The tokens of a completion that one version of the weights sampled."""

    version: str
    start: int
    end: int


class Choice(msgspec.Struct):
    """One completion."""

    finish_reason: str
    token_ids: list[int]
    logprobs: Logprobs
    sampling_mask: list[list[int]] | None = None
    routed_experts: str | None = None
    weight_versions: list[Span] | None = None


class Scored(msgspec.Struct):
    """The log-probability of a prompt's token."""

    logprob: float


class Reply(msgspec.Struct):
    """The server's answer to a request for tokens."""

    choices: Annotated[list[Choice], msgspec.Meta(min_length=1)]
    prompt_logprobs: list[dict[int, Scored] | None] | None = None


class Unusable(Exception):
    """A reply cannot be trained on. The message continues "the server at ADDRESS ..."."""


def top_k(sampling: SamplingConfig) -> int:
    """The top_k to ask for. It is below `max_kept`, since vLLM also keeps tokens that tie with the k-th."""
    return sampling.max_kept - sampling.max_kept // 8 if sampling.top_p < 1 else 0


def body(request: Request, sampling: SamplingConfig, masks: bool, **changes: Any) -> dict[str, Any]:
    """A request's JSON. It gives every setting that shapes the distribution, so no default counts."""
    # vLLM starts its generator afresh for each request, and an episode's turns have one seed.
    seed = xxhash.xxh3_64_intdigest(b"%d" % len(request.prompt), request.seed) >> 1
    settings = {
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": top_k(sampling),
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "seed": seed,
        "max_tokens": request.max_tokens,
        "stop_token_ids": sorted(request.stop_ids),
        "ignore_eos": True,
        "detokenize": False,
        "logprobs": 0 if masks or sampling.top_p == 1 else sampling.max_kept,
    }
    return {"token_ids": request.prompt, "sampling_params": settings | changes}


def listed(position: Position) -> list[int]:
    """Reads a position's kept-set, likeliest first, from log-probabilities that were taken after top-p."""
    kept = sorted((-each.logprob, each.token_id) for each in position.top_logprobs if each.logprob > OUTSIDE)
    mass = np.exp([-cost for cost, _ in kept]).sum()
    if abs(mass - 1) > _MASS_SLACK:
        raise Unusable(
            f"lists tokens whose probabilities sum to {mass:.3f}; start it with --logprobs-mode "
            "processed_logprobs, or raise --sampling.max_kept if many logits tie"
        )
    return [token for _, token in kept]


def samples(
    choice: Choice,
    request: Request,
    sampling: SamplingConfig,
    model: ModelConfig,
    version_of: Callable[[str], int],
) -> Samples:
    """Checks a completion, and converts it to `Samples`. `version_of` reads a label of the weights."""
    tokens, positions = choice.token_ids, choice.logprobs.content
    stops = [i + 1 for i, token in enumerate(tokens) if token in request.stop_ids]
    if len(tokens) != min([*stops, request.max_tokens]) or tokens != [each.token_id for each in positions]:
        raise Unusable(
            f"ended a reply after {len(tokens)} tokens, unasked; is its --max-model-len too small?"
        )
    # First, since a server that has restarted is no reason to refuse it.
    spans = choice.weight_versions or [Span("", 0, len(tokens))]
    versions = np.concatenate(
        [np.full(span.end - span.start, version_of(span.version), np.int32) for span in spans]
    )
    if min(each.logprob for each in positions) <= OUTSIDE:
        raise Unusable("gives logits that are not finite")
    kept: list[list[int]] = [[] for _ in tokens]
    if sampling.top_p < 1:
        kept = choice.sampling_mask or [listed(each) for each in positions]
        if len(kept) != len(tokens) or any(token not in own for token, own in zip(tokens, kept, strict=True)):
            raise Unusable("sampled a token outside its kept-set")
        if max(map(len, kept)) > sampling.max_kept:
            raise Unusable(
                "kept more tokens than were asked for; raise --sampling.max_kept if many logits tie"
            )
    ids = np.array([token for own in kept for token in own], np.int32)
    if len(versions) != len(tokens) or not all(0 <= token < model.vocab_size for token in (*tokens, *ids)):
        raise Unusable("sent tokens that have no version, or are outside the model's vocabulary")
    return Samples(
        tokens=np.array(tokens, np.int32),
        logprobs=np.array([each.logprob for each in positions], np.float32),
        entropy=np.full(len(tokens), np.nan, np.float32),
        versions=versions,
        capped=np.zeros(len(tokens), bool),
        kept_sizes=np.array([len(own) for own in kept], np.int32),
        kept_ids=ids,
        routing=_routing(choice.routed_experts, len(request.prompt) + len(tokens) - 1, model),
    )


def _routing(encoded: str | None, count: int, model: ModelConfig) -> np.ndarray:
    """vLLM has a row for every layer, with experts or not, and lists a token's experts in any order."""
    if not (encoded and model.experts):
        return np.zeros((0, *model.routing_shape), np.int16)
    try:
        routed = np.load(io.BytesIO(base64.b64decode(encoded)), allow_pickle=False)
    except (ValueError, EOFError):
        raise Unusable("sent routing that is not an array") from None
    if routed.shape != (expected := (count, model.layers, model.experts.active)):
        raise Unusable(f"sent routing of shape {routed.shape}, not {expected}")
    layers = list(model.experts.layers) if model.experts else []
    return np.sort(routed[:, layers], -1).astype(np.int16)
