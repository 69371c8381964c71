"""The benchmark's workload, and the product's own parts assembled around it."""

import asyncio
import dataclasses
import functools
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import tokenizers
from flax.traverse_util import flatten_dict

from swe17_jax.distributed.sharding import make_mesh
from swe17_jax.engine.config import EngineConfig
from swe17_jax.engine.native.engine import JaxEngine
from swe17_jax.model.hf import hub
from swe17_jax.model.transformer import Params
from swe17_jax.presets.default import repair_tasks
from swe17_jax.records import Episode, Group, Request, Samples, Segment, Stop, Task
from swe17_jax.rollout.play import derive_seed
from swe17_jax.run import preset
from swe17_jax.run.roles import rl_learner
from swe17_jax.sync.chunks import PUBLISHED, Weights
from swe17_jax.train.learner import Learner

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, PROMPT_TOKENS = 6, 50


@dataclasses.dataclass(frozen=True)
class Workload:
    model: str
    prompts: Sequence[Sequence[int]]
    texts: Sequence[str]
    dtype: str
    samples: int = 8
    tokens: int = 32
    top_p: float = 0.95
    max_kept: int = 64
    temperature: float = 1.0
    learning_rate: float = 1e-6

    @functools.cached_property
    def shape(self) -> Any:
        return hub.read_shape(self.model)

    @property
    def context(self) -> int:
        return len(self.prompts[0]) + self.tokens

    @property
    def mesh(self) -> jax.sharding.Mesh:
        return make_mesh(jax.devices()[:1])  # as the peers have

    def config(self, optimizer: str = "adamw") -> Any:
        sampling = {f"sampling.{name}": getattr(self, name) for name in ("top_p", "max_kept", "temperature")}
        return preset(
            **sampling, **{"optimizer.name": optimizer, "optimizer.learning_rate": self.learning_rate}
        )

    def params(self) -> Params:
        return hub.fetch_params(self.model, self.shape)

    def weights(self) -> Weights:
        return {
            name: np.asarray(x).astype(PUBLISHED) for name, x in flatten_dict(self.params(), sep="/").items()
        }

    def learner(self, optimizer: str = "adamw") -> Learner:
        learner = rl_learner(self.config(optimizer), self.shape, self.context, self.dtype, self.mesh)
        learner.start(self.params())
        return learner

    def engine(self, slots: int = 0, context: int = 0, draft_tokens: int = 0) -> JaxEngine:
        config = EngineConfig(slots or len(self.prompts) * self.samples, draft_tokens=draft_tokens)
        return JaxEngine(
            config, self.shape, self.config().sampling, context or self.context, self.dtype, self.mesh
        )

    async def play(self, engine: JaxEngine, turn: int, rounds: int = 1) -> list[Group]:
        """Every episode samples exactly `tokens`. Its reward costs nothing, and differs within a group."""

        async def episode(prompt: Sequence[int], seed: int) -> Episode:
            samples: Samples = await engine.generate(Request(tuple(prompt), self.tokens, frozenset(), seed))
            tokens = np.array([*prompt, *samples.tokens], np.int32)
            segment = Segment(tokens, np.arange(len(prompt), len(tokens), dtype=np.int32), samples)
            return Episode((segment,), float(samples.tokens.sum() % 2), "", Stop.SUBMITTED)

        async def group(number: int, prompt: Sequence[int]) -> Group:
            seeds = (derive_seed(turn, number, i) for i in range(self.samples))
            return Group(str(number), tuple(await asyncio.gather(*(episode(prompt, seed) for seed in seeds))))

        # Each round begins with a token of its own, so that no two groups share their prompt.
        prompts = [
            [(first + more) % self.shape.vocab_size, *rest]
            for more in range(rounds)
            for first, *rest in self.prompts
        ]
        return await asyncio.gather(*(group(*each) for each in enumerate(prompts)))

    async def recorded(self) -> list[Group]:
        engine = self.engine()
        await engine.update(self.weights(), 0)
        return await self.play(engine, 0)


def repair_text(task: Task) -> str:
    return f"{task.prompt}\n\n```python\n{task.files['main.py']}```\n\nThe fixed function:\n\n```python\n"


def make_workload(folder: str = "") -> Workload:
    """The prompts are the first built-in repairs, of different functions, that have the right length."""
    folder = folder or str(hub.download(MODEL))
    tokenizer, found = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json"), {}
    for task in repair_tasks()[0]:
        text = repair_text(task)
        if len(ids := tokenizer.encode(text, add_special_tokens=False).ids) == PROMPT_TOKENS:
            found.setdefault(task.family, (ids, text))
    prompts, texts = zip(*[*found.values()][:PROMPTS], strict=True)
    # In another process, or this one would hold the accelerator.
    ask = "from swe17_jax.model.transformer import compute_dtype; print(compute_dtype('auto'))"
    return Workload(
        folder, prompts, texts, subprocess.check_output([sys.executable, "-c", ask], text=True).strip()
    )
