"""One episode: a player works on a task in a sandbox, and what it leaves there is graded."""

import dataclasses
import functools
from collections.abc import Callable

from swe17_jax.agent.api.prompts import Prompter
from swe17_jax.agent.chat import Chat
from swe17_jax.agent.config import AgentConfig
from swe17_jax.agent.harness.player import Harness, HarnessPlayer
from swe17_jax.agent.loop import Loop
from swe17_jax.agent.observations import Observer
from swe17_jax.agent.player import Player
from swe17_jax.agent.runner import EnvironmentRunner, Grader
from swe17_jax.errors import SandboxError
from swe17_jax.protocols import Sampler, Sandbox
from swe17_jax.records import Episode, Grade, Stop, Task


@dataclasses.dataclass(frozen=True)
class Agent:
    """Plays episodes, any number at once."""

    config: AgentConfig  # with every limit worked out, by `limits.fit`
    chat: Chat
    sampler: Sampler
    open_sandbox: Callable[[Task], Sandbox]
    verify: Grader
    harness: str = ""  # a shell command that plays in place of our own loop

    async def play(self, task: Task, seed: int, sampler: Sampler | None = None) -> Episode:
        """Plays and grades one episode. If its sandbox or its harness breaks, its score is None."""
        runner = EnvironmentRunner(self.chat.environment, self.chat.tools, task, self.open_sandbox)
        player = self._player(task, seed, sampler or self.sampler, runner)
        try:
            stop = await player.take_turns()
            if stop == Stop.TIME_LIMIT:
                grade = Grade(0.0, "timeout", player.last_words)
            else:
                grade = await runner.grade(
                    self.verify, self.config.total_tool_s, player.transcript().messages
                )
        except SandboxError as error:
            stop, grade = Stop.ERROR, Grade(0.0, str(error), player.last_words)
        finally:
            player.release()
            runner.close()
        is_scored = stop != Stop.ERROR
        return Episode(
            **vars(player.transcript()),
            score=grade.reward if is_scored else None,
            reason=grade.reason,
            stop=stop,
            tool_s=runner.tool_s,
            detail=grade.detail,
            diff=grade.diff,
            unparseable=is_scored and runner.was_unparseable,
        )

    @functools.cached_property
    def observer(self) -> Observer:
        """Cuts tool output to fit. All episodes share it."""
        return Observer(self.chat.renderer, self.config.observation_tokens)

    @functools.cached_property
    def _harness(self) -> Harness:
        return Harness(self.harness, Prompter(self.chat.tokenizer, self.config.context, self.config.system))

    def _player(self, task: Task, seed: int, sampler: Sampler, runner: EnvironmentRunner) -> Player:
        if self.harness:
            return HarnessPlayer(self._harness, self.config, runner, task, seed, sampler)
        return Loop(self.chat, self.observer, self.config, runner, task, seed, sampler)
