"""Plays an episode: sample a reply, run its calls, show the results, and compact when the context is full."""

import dataclasses
import functools
from collections.abc import Callable

from swe17_jax.agent.chat import Chat
from swe17_jax.agent.config import AgentConfig
from swe17_jax.agent.session import Grader, Session
from swe17_jax.agent.tools import Call, ToolError
from swe17_jax.agent.transcript import Transcript
from swe17_jax.errors import SandboxError
from swe17_jax.protocols import Sampler, Sandbox
from swe17_jax.records import Episode, Grade, Stop, Task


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
        score: float | None
        try:
            stop = await play.take_turns()
            grade = Grade(0.0, "timeout")
            if stop != Stop.TIME_LIMIT:
                grade = await play.session.grade(self.verify, self.config.total_tool_s)
            score, reason = grade.reward, grade.reason
        except SandboxError as error:
            score, reason, stop = None, str(error), Stop.ERROR
        finally:
            segments = play.transcript.close()
            play.session.close()
        return Episode(segments, score, reason, stop, play.turns, play.session.tool_s, play.summary_tokens)


class _Play:
    def __init__(self, agent: Agent, task: Task, seed: int, sampler: Sampler) -> None:
        self._agent, self._config, self._chat, self._task = agent, agent.config, agent.chat, task
        self._start, self._stop_ids = self._chat.start(task), self._chat.stop_ids(task)
        self.transcript = Transcript(sampler, self._start, seed, continues=self._config.max_turns > 1)
        self.session = Session(self._chat.environment, self._chat.tools, task, agent.open_sandbox)
        self.turns = self.summary_tokens = self._observed = 0
        self._carried: list[int] = []  # where the turns start that a truncation kept

    @property
    def _tokens_left(self) -> int:
        total = self._config.total_tokens
        return total - self.transcript.sampled if total else self._config.context

    async def take_turns(self) -> Stop:
        config, transcript = self._config, self.transcript
        while True:
            most = min(config.max_tokens, config.context - len(transcript.tokens), self._tokens_left)
            reply = await transcript.sample(most, self._stop_ids)
            self.turns += 1
            ended = reply[-1] in self._stop_ids
            try:
                calls, outputs = await self._act(reply, ended)
            except TimeoutError:
                return Stop.TIME_LIMIT
            if self.session.done:
                return Stop.SUBMITTED
            if self._tokens_left <= 0 or (self.turns == config.max_turns and not ended):
                return Stop.TOKEN_LIMIT
            if self.turns == config.max_turns:
                return Stop.TURN_LIMIT
            if stop := await self._observe(calls, outputs, ended):
                return stop

    async def _act(self, reply: list[int], ended: bool) -> tuple[list[Call], list[str]]:
        tokenizer, start = self._chat.tokenizer, self.transcript.starts[-1]
        text = tokenizer.decode_after(
            self.transcript.tokens[start - 1], reply[: -1 if reply[-1] in tokenizer.stop_ids else None]
        )
        try:
            calls = self._chat.calls(self._task, text, ended)
            if self.turns < self._config.max_turns and not self._chat.has_room(calls, self._agent.room[0]):
                raise ToolError("your reply calls too many tools")
        except ToolError as error:
            return [], [f"Error: {error}"]
        return calls, await self.session.call(calls, self._config.total_tool_s)

    async def _observe(self, calls: list[Call], outputs: list[str], ended: bool) -> Stop | None:
        """Leaves the transcript ready for the next reply, in this context or a new one."""
        config, chat, transcript = self._config, self._chat, self.transcript
        (room, room_asking), end = self._agent.room, chat.tokenizer.end_of_turn
        transcript.tokens += [] if ended else end
        observation = chat.observation(calls, outputs, room - len(end))
        self._observed += len(observation)
        if 0 < config.total_observation_tokens < self._observed:
            return Stop.OBSERVATION_LIMIT

        after_next_reply = len(transcript.tokens) + len(observation) + config.max_tokens
        if config.compaction == "truncate":
            transcript.tokens += observation
            if after_next_reply > config.context:
                self._truncate()
        elif after_next_reply + room_asking + config.summary_tokens <= config.context:
            transcript.tokens += observation
        elif config.total_tokens and self._tokens_left <= config.summary_tokens:
            return Stop.TOKEN_LIMIT
        else:  # the last check reserved room for this
            transcript.tokens += chat.observation(
                calls, outputs, room_asking - len(end), ask_for_summary=True
            )
            summary = await transcript.sample(config.summary_tokens, self._stop_ids)
            self.summary_tokens += len(summary)
            transcript.restart(chat.resume(self._task, summary if config.compaction == "summary" else []))
        return None

    def _truncate(self) -> None:
        """Keeps the latest turn, and as many before it as leave half the room free."""
        tokens, head = self.transcript.tokens, len(self._start)
        starts = self._carried + self.transcript.starts
        most = (self._config.context - self._config.max_tokens - head) // 2
        kept = [start for start in starts if len(tokens) - start <= most] or starts[-1:]
        self.transcript.restart(self._start + tokens[kept[0] :])
        self._carried = [start - kept[0] + head for start in kept]
