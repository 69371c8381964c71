"""A request on its way through the engine."""

import numpy as np

from swe17_jax.recipe.sampling import Draw
from swe17_jax.records import Request, Samples


class Job:
    """A request, and what has been sampled for it so far."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.draft: list[int] = []  # a guess at the next tokens
        # Up to this position, the experts are in `routing` or went to an earlier request.
        self.routed = 0
        self.routing: list[np.ndarray] = []
        self._tokens = np.empty(len(request.prompt) + request.max_tokens, np.int32)
        self._tokens[: len(request.prompt)] = request.prompt
        self._draws: list[Draw] = []  # one a token, its kept-set unpadded
        self._versions: list[int] = []
        self._stopped = False

    @property
    def tokens(self) -> np.ndarray:
        """The prompt, and the tokens sampled so far."""
        return self._tokens[: len(self.request.prompt) + len(self._draws)]

    @property
    def remaining(self) -> int:
        """How many more tokens may be sampled. It is 0 once it has been stopped."""
        return 0 if self._stopped else self.request.max_tokens - len(self._draws)

    def add(self, draw: Draw, version: int) -> None:
        """Appends a sampled token."""
        self._tokens[len(self.request.prompt) + len(self._draws)] = draw.token
        self._draws.append(draw._replace(kept=draw.kept[draw.kept >= 0]))
        self._versions.append(version)
        token, watch = int(draw.token), self.request.watch
        self._stopped = bool(watch and watch(token)) or token in self.request.stop_ids

    def samples(self) -> Samples:
        """The finished job's result."""
        tokens, logprobs, entropy, capped, kept = zip(*self._draws, strict=True)
        routing = np.concatenate(self.routing)
        return Samples(
            tokens=np.array(tokens, np.int32),
            logprobs=np.array(logprobs, np.float32),
            entropy=np.array(entropy, np.float32),
            versions=np.array(self._versions, np.int32),
            capped=np.array(capped, bool),
            kept_sizes=np.array([len(ids) for ids in kept], np.int32),
            kept_ids=np.concatenate(kept, dtype=np.int32),
            routing=routing if routing.size else routing[:0],
        )
