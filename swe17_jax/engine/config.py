"""The engines' settings, and what both ask of a request."""

import dataclasses
import math
import urllib.parse

from swe17_jax.errors import require
from swe17_jax.options import Scope, option
from swe17_jax.records import Request

KEY_VARIABLE = "VLLM_API_KEY"


def addresses(servers: str) -> list[str]:
    """Splits the value of --engine.servers. No error quotes an address, which might hold a password."""
    found = [part.strip().rstrip("/").removesuffix("/v1") for part in servers.split(",") if part.strip()]
    for address in found:
        require(not {"@", "?"} & set(address), f"a server's address may hold no secret; use {KEY_VARIABLE}")
        try:
            parts = urllib.parse.urlsplit(address)
            valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
        except ValueError:
            valid = False
        require(valid, "a server's address must be like http://HOST:PORT")
    return list(dict.fromkeys(found))


@dataclasses.dataclass(frozen=True)
class EngineConfig:
    """The `--engine.*` flags."""

    slots: int = option(
        64, "Sequences decoded together. Twice as many episodes are in play.", scope=Scope.CHANGEABLE
    )
    steps_per_call: int = option(
        1, "Tokens decoded per dispatch. More hides an accelerator's launch time.", scope=Scope.CHANGEABLE
    )
    draft_tokens: int = option(
        0,
        "Speculative decoding: the most tokens guessed from the context and checked at once. 0: none.",
        scope=Scope.CHANGEABLE,
    )
    cache_tokens: int = option(
        0,
        "Tokens in the KV cache. 0: a whole context for each slot, or as many as fit.",
        scope=Scope.CHANGEABLE,
    )
    kind: str = option(
        "jax", "What samples; also written --engine.", choices=("jax", "vllm"), scope=Scope.LOCAL
    )
    servers: str = option(
        "", f"vLLM servers' addresses, with commas between. Any key is in {KEY_VARIABLE}.", scope=Scope.LOCAL
    )
    compare: bool = option(
        True,
        "Check a server against our model, which this machine must then hold and run.",
        scope=Scope.LOCAL,
    )
    timeout_s: float = option(
        600.0, "Seconds that a server has for a turn, or for a reload.", scope=Scope.LOCAL
    )
    patience_s: float = option(
        1800.0, "Give up once no server has been of use for this long.", scope=Scope.LOCAL
    )

    def __post_init__(self) -> None:
        require(
            min(self.slots, self.steps_per_call) >= 1,
            "engine.slots and engine.steps_per_call must be at least 1",
        )
        for name in ("draft_tokens", "cache_tokens"):
            require(getattr(self, name) >= 0, f"engine.{name} must be at least 0")
        require(
            bool(addresses(self.servers)) == (self.kind == "vllm"),
            "--engine=vllm and --engine.servers go together",
        )
        for name in ("timeout_s", "patience_s"):
            require(0 < getattr(self, name) < math.inf, f"engine.{name} must be above 0, and finite")


def check_request(request: Request, vocab_size: int, length: int) -> None:
    """Raises InputError unless an engine with this vocabulary and context length can take the request."""
    prompt = request.prompt
    require(prompt and request.max_tokens > 0, "a request needs a prompt and room for one token")
    require(min(prompt) >= 0 and max(prompt) < vocab_size, "a prompt's token is outside the vocabulary")
    require(
        len(prompt) + request.max_tokens <= length,
        f"{len(prompt)} tokens and {request.max_tokens} more do not fit a context of {length}",
    )
    require(0 <= request.seed < 2**64, f"a request's seed must fit 64 unsigned bits, not {request.seed}")
