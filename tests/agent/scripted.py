"""An agent whose model is a list of replies."""

import asyncio
import dataclasses
import functools

import numpy as np

from swe17_jax.agent import Environment
from swe17_jax.agent.chat import Chat
from swe17_jax.agent.config import AgentConfig
from swe17_jax.agent.episode import Agent
from swe17_jax.agent.limits import fit
from swe17_jax.agent.messages import ASK_FOR_SUMMARY
from swe17_jax.records import Case, Samples, Task
from swe17_jax.rollout.grader import Grader
from swe17_jax.sandbox import SandboxConfig, open_sandbox
from swe17_jax.tokenizer.text import Tokenizer
from tests.support.checkpoints import byte_tokenizer_files

TOKENIZER = Tokenizer(byte_tokenizer_files())
(END,) = TOKENIZER.stop_ids
BROKEN, FIXED = "def add(a, b):\n    return a - b\n", "def add(a, b):\n    return a + b\n"
TASK = Task("add", "add() is wrong.", {"calc.py": BROKEN}, {"calc.py": FIXED}, (Case("calc:add", (1, 2), 3),))
FIX, SUBMIT = f"```edit calc.py\n{FIXED}```", "```submit\n```"


def bash(command):
    return f"```bash\n{command}\n```"


class Replies:
    """Each is a text, which ends its turn, or token ids. They are sampled as far as the request allows."""

    def __init__(self, replies, summary="So far.", tokenizer=TOKENIZER):
        self._replies, self._summary, self._tokenizer = iter(replies), summary, tokenizer
        self.requests, self.released = [], []

    async def generate(self, request):
        self.requests.append(request)
        asked = ASK_FOR_SUMMARY in self._tokenizer.decode(request.prompt)
        reply = self._summary if asked else next(self._replies)
        ids = self._tokenizer.reply(reply) if isinstance(reply, str) else reply
        stops = [i + 1 for i, token in enumerate(ids) if token in request.stop_ids]
        tokens = np.int32(ids[: min([*stops, request.max_tokens])])
        zeros, ones = np.zeros(len(tokens), np.float32), np.ones(len(tokens), np.int32)
        return Samples(tokens, zeros, zeros, ones, zeros > 0, ones, tokens)

    def release(self, context):
        self.released.append(context)


def make_agent(
    sampler,
    *,
    environment=Environment,
    tokenizer=TOKENIZER,
    task=TASK,
    timeout_s=20,
    harness="",
    sandbox=None,
    **limits,
):
    """With a real sandbox and grader."""
    config, sandbox = AgentConfig(**{"max_turns": 20} | limits), sandbox or SandboxConfig(timeout_s=timeout_s)
    chat = Chat.of(tokenizer, environment, config)
    opener = functools.partial(open_sandbox, sandbox, for_harness=bool(harness))
    fitted = fit(config, chat, [task], 1 << 20, harness)
    return Agent(fitted, chat, sampler, opener, Grader(SandboxConfig(timeout_s=20)), harness)


@dataclasses.dataclass
class Played:
    episode: object
    sampler: Replies
    shown: list  # the text after each reply of the first context, up to the next

    @property
    def outcome(self):
        return self.episode.score, self.episode.stop


def play(*replies, summary="So far.", tokenizer=TOKENIZER, task=TASK, **options):
    sampler = Replies(replies, summary, tokenizer)
    episode = asyncio.run(make_agent(sampler, tokenizer=tokenizer, task=task, **options).play(task, 7))
    first = episode.segments[0]
    gaps = [(a + 1, b) for a, b in zip(first.positions, first.positions[1:], strict=False) if b > a + 1]
    return Played(episode, sampler, [tokenizer.decode(first.tokens[a:b]) for a, b in gaps])
