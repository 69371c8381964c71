"""Plays an episode: sample a reply, run its calls, show the results, and compact when the context is full."""

import dataclasses
import functools
from collections.abc import Callable

from swe17_jax.agent.chat import Chat
from swe17_jax.agent.config import AgentConfig
from swe17_jax.agent.dialect import calls_of
from swe17_jax.agent.session import Grader, Session
from swe17_jax.agent.tools import Call, ToolError
from swe17_jax.agent.transcript import Transcript
from swe17_jax.errors import SandboxError
from swe17_jax.protocols import Sampler, Sandbox
from swe17_jax.records import UNPARSEABLE, Episode, Grade, Stop, Task


@dataclasses.dataclass(frozen=True)
class Agent:
    config: AgentConfig  # as `limits.fit` leaves it
    chat: Chat
    sampler: Sampler
    open_sandbox: Callable[[Task], Sandbox]
    verify: Grader

    @functools.cached_property
    def room(self) -> tuple[int, int]:
        return self.chat.room(self.config.observation_tokens)

    async def play(self, task: Task, seed: int, sampler: Sampler | None = None) -> Episode:
        play = _Play(self, task, seed, sampler or self.sampler)
        messages, score = play.conversation.messages, None
        try:
            stop = await play.take_turns()
            grade = Grade(0.0, "timeout")
            if stop != Stop.TIME_LIMIT:
                grade = await play.session.grade(self.verify, self.config.total_tool_s, messages)
            score = grade.reward
        except SandboxError as error:
            grade, stop = Grade(0.0, str(error)), Stop.ERROR
        finally:
            segments = play.transcript.close()
            play.session.close()
        return Episode(
            segments,
            score,
            grade.reason,
            stop,
            play.turns,
            play.session.tool_s,
            play.summary_tokens,
            grade.detail,
            grade.diff,
            messages,
            [tool.schema for tool in self.chat.dialect.tools.values()],
            unparseable=grade.reason in UNPARSEABLE or (score is not None and play.was_unparseable),
        )


class _Play:
    def __init__(self, agent: Agent, task: Task, seed: int, sampler: Sampler) -> None:
        self._agent, self._config, self._chat, self._task = agent, agent.config, agent.chat, task
        self.conversation, self._stop_ids = self._chat.begin(task), self._chat.stop_ids(task)
        self.transcript = Transcript(sampler, self.conversation, seed, continues=self._config.max_turns > 1)
        self.session = Session(self._chat.environment, self._chat.tools, task, agent.open_sandbox)
        self.turns = self.summary_tokens = self._observed = 0

    @property
    def _tokens_left(self) -> int:
        total = self._config.total_tokens
        return total - self.transcript.sampled if total else self._config.context

    @property
    def was_unparseable(self) -> bool:
        """A plug-in's tools need change no file, so `no_code` alone does not show it."""
        verdict = self.session.verdict
        return verdict == "syntax_error" or (verdict == "no_code" and not self.session.has_called)

    async def take_turns(self) -> Stop:
        config, conversation = self._config, self.conversation
        while True:
            most = min(config.max_tokens, config.context - len(conversation.tokens), self._tokens_left)
            reply = await self.transcript.sample(most, self._stop_ids)
            text = conversation.text_of(reply)
            conversation.add_sampled(reply)
            self.turns += 1
            ended = reply[-1] in self._stop_ids
            try:
                calls, outputs = await self._act(text, ended)
            except TimeoutError:
                return Stop.TIME_LIMIT
            if self.session.done:
                return Stop.SUBMITTED
            if self._tokens_left <= 0 or (self.turns == config.max_turns and not ended):
                return Stop.TOKEN_LIMIT
            if self.turns == config.max_turns:
                return Stop.TURN_LIMIT
            if stop := await self._observe(calls, outputs):
                return stop

    async def _act(self, text: str, ended: bool) -> tuple[list[Call], list[str]]:
        try:
            calls = self._chat.calls(self._task, text, ended)
            if self.turns < self._config.max_turns and not self._chat.has_room(calls, self._agent.room[0]):
                raise ToolError("your reply calls too many tools")
        except ToolError as error:
            return [], [f"Error: {error}"]
        outputs = await self.session.call(calls, self._config.total_tool_s)
        # As recorded, each has an id. A call too malformed to be recorded is answered as an error is.
        return calls_of(self.conversation.messages[-1]), outputs

    async def _observe(self, calls: list[Call], outputs: list[str]) -> Stop | None:
        """Leaves the conversation ready for the next reply, in this context or a new one."""
        config, chat, conversation = self._config, self._chat, self.conversation
        (room, room_asking), end = self._agent.room, len(chat.tokenizer.end_of_turn)
        observation, length = chat.observation(calls, outputs, room - end)
        self._observed += length
        if 0 < config.total_observation_tokens < self._observed:
            return Stop.OBSERVATION_LIMIT

        unended = end * (conversation.tokens[-1] not in self._stop_ids)
        after_next_reply = len(conversation.tokens) + unended + length + config.max_tokens
        if config.compaction == "truncate":
            conversation.add_observation(observation)
            if after_next_reply > config.context:
                conversation.truncate(conversation.turns_to_keep(config.context - config.max_tokens))
        elif after_next_reply + room_asking + config.summary_tokens <= config.context:
            conversation.add_observation(observation)
        elif config.total_tokens and self._tokens_left <= config.summary_tokens:
            return Stop.TOKEN_LIMIT
        else:  # the last check reserved room for this
            observation, _ = chat.observation(calls, outputs, room_asking - end, ask_for_summary=True)
            conversation.add_observation(observation, summary_next=True)
            summary = await self.transcript.sample(config.summary_tokens, self._stop_ids)
            self.summary_tokens += len(summary)
            conversation.add_sampled(summary, config.compaction)
            conversation.resume()
        return None
