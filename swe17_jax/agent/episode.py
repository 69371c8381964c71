"""Plays an episode: prompt, sample, edit, grade."""

import dataclasses
import functools
from collections.abc import Awaitable, Callable, Mapping, Sequence

import numpy as np

from swe17_jax.agent.repair import Brief, brief
from swe17_jax.errors import SandboxError, require
from swe17_jax.options import option
from swe17_jax.progress import say
from swe17_jax.protocols import Engine
from swe17_jax.records import Episode, Grade, Request, Segment, Stop, Task
from swe17_jax.tokenizer import Tokenizer

Grader = Callable[[Task, Mapping[str, str]], Awaitable[Grade]]

_UNKNOWN_ANSWER_TOKENS = 256
_MAX_CHARACTERS_PER_TOKEN = 64  # lets a huge prompt be refused without tokenizing it


@dataclasses.dataclass(frozen=True)
class AgentConfig:
    context: int = option(
        1024, "Most tokens in a prompt and its reply. The cache is only as long as the tasks need."
    )
    max_tokens: int = option(0, "Most tokens in a reply. 0 leaves room for the longest reference solution.")

    def __post_init__(self) -> None:
        require(
            self.context >= 2 and self.max_tokens >= 0, "agent.context and agent.max_tokens must be positive"
        )


def _prompt(tokenizer: Tokenizer, words: Brief) -> list[int]:
    return tokenizer.prompt([{"role": "user", "content": words.request}], words.opening)


def _answer(tokenizer: Tokenizer, task: Task, words: Brief) -> list[int]:
    return tokenizer.reply([{"role": "user", "content": words.request}], words.answer(task.solution))


def demonstration(tokenizer: Tokenizer, task: Task) -> tuple[list[int], list[int]]:
    """A task's prompt, and the reply that writes its solution."""
    words = brief(task)
    require(task.solution, f"task {task.id!r} has no solution to learn from")
    new = sorted(task.solution.keys() - set(words.paths))
    require(not new, f"task {task.id!r}: its solution adds {new[:1]}, which a reply cannot; list it in files")
    return _prompt(tokenizer, words), _answer(tokenizer, task, words)


def fit(config: AgentConfig, tokenizer: Tokenizer, tasks: Sequence[Task], max_positions: int) -> AgentConfig:
    """Resolves the limits to what the tasks need. Refuses a task whose prompt leaves no room to reply."""
    context = min(config.context, max_positions)
    source = "--agent.context" if context < max_positions else "the model's limit"
    longest_prompt, longest_answer, cramped = 0, 0, []
    for task in tasks:
        words = brief(task)
        too_long = f"task {task.id!r}: its prompt is too long for the context of {context} tokens ({source})"
        require(len(words.request) <= context * _MAX_CHARACTERS_PER_TOKEN, too_long)
        length = len(_prompt(tokenizer, words))
        require(
            length + max(config.max_tokens, 1) <= context, f"{too_long}: it has {length}, before the reply"
        )
        answer = len(_answer(tokenizer, task, words)) if task.solution else _UNKNOWN_ANSWER_TOKENS
        # The end-of-turn token after the closing fence is not needed.
        if task.solution and answer - 1 > (config.max_tokens or context - length):
            cramped.append(task.id)
        longest_prompt, longest_answer = max(longest_prompt, length), max(longest_answer, answer)
    if cramped:
        flag = "--agent.max_tokens" if config.max_tokens else source
        say(
            f"Warning: the solutions of {len(cramped)} tasks, such as {cramped[0]!r}, "
            f"do not fit a reply ({flag})"
        )
    max_tokens = config.max_tokens or longest_answer * 5 // 4 + 8
    return AgentConfig(context=min(context, longest_prompt + max_tokens), max_tokens=max_tokens)


class Agent:
    def __init__(self, config: AgentConfig, tokenizer: Tokenizer, engine: Engine, grade: Grader) -> None:
        self._config, self._tokenizer, self._engine, self._grade = config, tokenizer, engine, grade
        self._fence_ids = functools.cache(tokenizer.ids_containing)

    async def play(self, task: Task, seed: int) -> Episode:
        words = brief(task)
        prompt = _prompt(self._tokenizer, words)
        # With one file to write, nothing after its closing fence matters.
        stop_ids = self._tokenizer.stop_ids | (self._fence_ids(words.fence) if words.opening else frozenset())
        max_tokens = min(self._config.max_tokens, self._config.context - len(prompt))
        samples = await self._engine.generate(Request(tuple(prompt), max_tokens, stop_ids, seed))

        sampled = samples.tokens.tolist()
        positions = len(prompt) + np.arange(len(sampled), dtype=np.int32)
        segments = (Segment(np.array(prompt + sampled, np.int32), positions, samples),)
        stop = Stop.SUBMITTED if sampled[-1] in stop_ids else Stop.TOKEN_LIMIT
        # Decoded after its prompt, a reply keeps a leading space that some tokenizers would strip.
        tail = prompt[-1:]
        reply = self._tokenizer.decode(tail + sampled).removeprefix(self._tokenizer.decode(tail))
        edits = words.edits(reply)
        if not edits:
            return Episode(segments, 0.0, "no_code", stop)
        try:
            grade = await self._grade(task, edits)
        except SandboxError as error:
            return Episode(segments, None, str(error), Stop.ERROR)
        return Episode(segments, grade.reward, grade.reason, stop)
