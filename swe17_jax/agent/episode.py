"""One episode, from the first prompt to the grade.

The model replies, its tool calls run, and it is shown their results. When the context is nearly full it
writes a summary, and goes on in a fresh context from the task and that summary. Each context becomes one
segment of the episode. When the model submits or reaches a limit, its work is graded.
"""

import dataclasses
import functools
from collections.abc import Callable

from swe17_jax.agent.chat import Chat
from swe17_jax.agent.config import AgentConfig
from swe17_jax.agent.messages import calls_of
from swe17_jax.agent.observations import Observation, Observer
from swe17_jax.agent.recorder import SegmentRecorder
from swe17_jax.agent.runner import EnvironmentRunner, Grader
from swe17_jax.agent.tools import Call, ToolError
from swe17_jax.errors import SandboxError
from swe17_jax.protocols import Sampler, Sandbox
from swe17_jax.records import UNPARSEABLE, Episode, Grade, Stop, Task


@dataclasses.dataclass(frozen=True)
class Agent:
    """Plays episodes, any number at once."""

    config: AgentConfig  # with every limit worked out, by `limits.fit`
    chat: Chat
    sampler: Sampler
    open_sandbox: Callable[[Task], Sandbox]
    verify: Grader

    async def play(self, task: Task, seed: int, sampler: Sampler | None = None) -> Episode:
        """Plays and grades one episode. If its sandbox breaks, its score is None."""
        play = _Play(self, task, seed, sampler or self.sampler)
        try:
            stop = await play.take_turns()
            grade = await play.grade(stop)
        except SandboxError as error:
            stop, grade = Stop.ERROR, Grade(0.0, str(error))
        finally:
            play.close()
        return play.as_episode(stop, grade)

    @functools.cached_property
    def observer(self) -> Observer:
        """Cuts tool output to fit. All episodes share it."""
        return Observer(self.chat.renderer, self.config.observation_tokens)


class _Play:
    """One episode in progress."""

    def __init__(self, agent: Agent, task: Task, seed: int, sampler: Sampler) -> None:
        self.agent = agent
        self.config = agent.config
        self.task = task
        self.stop_ids = agent.chat.stop_ids(task)
        self.conversation = agent.chat.begin(task)
        self.recorder = SegmentRecorder(sampler, self.conversation, seed, keep_context=agent.chat.has_tools)
        self.runner = EnvironmentRunner(agent.chat.environment, agent.chat.tools, task, agent.open_sandbox)
        self.turns = 0
        self.summary_tokens = 0
        self.observation_tokens = 0

    async def take_turns(self) -> Stop:
        """The agent's loop. Returns why it ended."""
        config, conversation = self.config, self.conversation
        while True:
            text, ended = await self.sample_reply()
            try:
                calls, outputs = await self.run_calls(text, ended)
            except TimeoutError:
                return Stop.TIME_LIMIT
            if stop := self.reason_to_stop(ended):
                return stop

            observation = self.agent.observer.observe(calls, outputs)
            self.observation_tokens += observation.length
            if 0 < config.total_observation_tokens < self.observation_tokens:
                return Stop.OBSERVATION_LIMIT

            if self.has_room_after(observation):
                conversation.add_observation(observation.messages)
            elif config.compaction == "truncate":
                conversation.add_observation(observation.messages)
                conversation.truncate(conversation.turns_to_keep(config.context - config.max_tokens))
            elif config.total_tokens and self.tokens_left <= config.summary_tokens:
                return Stop.TOKEN_LIMIT
            else:
                await self.summarise(calls, outputs)

    async def sample_reply(self) -> tuple[str, bool]:
        """Returns the reply's text, and whether the model ended it before its token limit did."""
        free = self.config.context - len(self.conversation.tokens)
        reply = await self.recorder.sample(min(self.config.max_tokens, free, self.tokens_left), self.stop_ids)
        text = self.conversation.text_of(reply)
        self.conversation.add_sampled(reply)
        self.turns += 1
        return text, reply[-1] in self.stop_ids

    async def run_calls(self, text: str, ended: bool) -> tuple[list[Call], list[str]]:
        """Returns the reply's calls and their outputs. A malformed reply has no calls, and one error."""
        try:
            calls = self.agent.chat.calls(self.task, text, ended)
            if self.turns < self.config.max_turns and not self.agent.observer.can_answer(calls):
                raise ToolError("your reply calls too many tools")
        except ToolError as error:
            return [], [f"Error: {error}"]
        outputs = await self.runner.call(calls, self.config.total_tool_s)
        # The conversation's copies of the calls have ids, which their results must name.
        return calls_of(self.conversation.messages[-1]), outputs

    def reason_to_stop(self, ended: bool) -> Stop | None:
        if self.runner.done:
            return Stop.SUBMITTED
        if self.tokens_left <= 0:
            return Stop.TOKEN_LIMIT
        if self.turns == self.config.max_turns:
            return Stop.TURN_LIMIT if ended else Stop.TOKEN_LIMIT
        return None

    def has_room_after(self, observation: Observation) -> bool:
        """Whether the context can hold the observation, one more turn, and a summary after that turn."""
        config, tokens = self.config, self.conversation.tokens
        needed = len(tokens) + observation.length + config.max_tokens
        if tokens[-1] not in self.stop_ids:  # the reply was cut off, so its turn has yet to be closed
            needed += len(self.agent.chat.tokenizer.end_of_turn)
        if config.compaction != "truncate":
            needed += self.agent.observer.room_asking_for_summary + config.summary_tokens
        return needed <= config.context

    async def summarise(self, calls: list[Call], outputs: list[str]) -> None:
        """Self-compaction. The summary is sampled like any reply, so it is trained on too."""
        observation = self.agent.observer.observe(calls, outputs, ask_for_summary=True)
        self.conversation.add_observation(observation.messages, summary_next=True)
        summary = await self.recorder.sample(self.config.summary_tokens, self.stop_ids)
        self.summary_tokens += len(summary)
        self.conversation.add_sampled(summary, self.config.compaction)
        self.conversation.resume()

    async def grade(self, stop: Stop) -> Grade:
        if stop == Stop.TIME_LIMIT:
            return Grade(0.0, "timeout")
        messages = self.conversation.messages
        return await self.runner.grade(self.agent.verify, self.config.total_tool_s, messages)

    def close(self) -> None:
        self.recorder.release()
        self.runner.close()

    def as_episode(self, stop: Stop, grade: Grade) -> Episode:
        is_scored = stop != Stop.ERROR
        return Episode(
            segments=self.recorder.segments(),
            score=grade.reward if is_scored else None,
            reason=grade.reason,
            stop=stop,
            turns=self.turns,
            tool_s=self.runner.tool_s,
            summary_tokens=self.summary_tokens,
            detail=grade.detail,
            diff=grade.diff,
            messages=self.conversation.messages,
            tools=[tool.schema for tool in self.agent.chat.renderer.tools.values()],
            unparseable=grade.reason in UNPARSEABLE or (is_scored and self.runner.was_unparseable),
        )

    @property
    def tokens_left(self) -> int:
        total = self.config.total_tokens
        return total - self.recorder.sampled if total else self.config.context
