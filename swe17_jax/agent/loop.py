"""Our own agent's loop.

The model replies, its tool calls run, and it is shown their results. When the context is nearly full it
writes a summary, and goes on in a fresh context from the task and that summary. Each context becomes one
segment of the episode. It ends when the model submits or reaches a limit.
"""

import xxhash

from swe17_jax.agent.chat import Chat
from swe17_jax.agent.config import AgentConfig
from swe17_jax.agent.messages import calls_of
from swe17_jax.agent.observations import Observation, Observer
from swe17_jax.agent.player import Transcript
from swe17_jax.agent.recorder import SegmentRecorder
from swe17_jax.agent.runner import EnvironmentRunner
from swe17_jax.agent.tools import Call, ToolError
from swe17_jax.protocols import Sampler
from swe17_jax.records import Request, Stop, Task


class Loop:
    """Implements `Player`."""

    last_words = ""

    def __init__(
        self,
        chat: Chat,
        observer: Observer,
        config: AgentConfig,
        runner: EnvironmentRunner,
        task: Task,
        seed: int,
        sampler: Sampler,
    ) -> None:
        self.chat, self.observer, self.config, self.runner = chat, observer, config, runner
        self.task, self.seed, self.sampler = task, seed, sampler
        self.stop_ids = chat.stop_ids(task)
        self.conversation = chat.begin(task)
        self.recorders: list[SegmentRecorder] = []  # one for each context
        self.turns = 0
        self.sampled_tokens = self.summary_tokens = self.observation_tokens = 0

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

            observation = self.observer.observe(calls, outputs)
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
        reply = await self.sample(min(self.config.max_tokens, free, self.tokens_left))
        text = self.conversation.text_of(reply)
        self.conversation.add_sampled(reply)
        self.turns += 1
        return text, reply[-1] in self.stop_ids

    async def run_calls(self, text: str, ended: bool) -> tuple[list[Call], list[str]]:
        """Returns the reply's calls and their outputs. A malformed reply has no calls, and one error."""
        try:
            calls = self.chat.calls(self.task, text, ended)
            if self.turns < self.config.max_turns and not self.observer.can_answer(calls):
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
            needed += len(self.chat.tokenizer.end_of_turn)
        if config.compaction != "truncate":
            needed += self.observer.room_asking_for_summary + config.summary_tokens
        return needed <= config.context

    async def summarise(self, calls: list[Call], outputs: list[str]) -> None:
        """Self-compaction. The summary is sampled like any reply, so it is trained on too."""
        observation = self.observer.observe(calls, outputs, ask_for_summary=True)
        self.conversation.add_observation(observation.messages, summary_next=True)
        summary = await self.sample(self.config.summary_tokens)
        self.summary_tokens += len(summary)
        self.conversation.add_sampled(summary, self.config.compaction)
        self.conversation.resume()

    async def sample(self, max_tokens: int) -> list[int]:
        """Samples and records what comes next. The caller adds the ids to the conversation."""
        number = len(self.conversation.contexts) - 1
        if number == len(self.recorders):
            self.release()
            self.recorders.append(SegmentRecorder(self.sampler, keep_context=self.chat.has_tools))
        # A draw depends on the seed and the position. Positions recur in each context, so the seed changes.
        seed = xxhash.xxh3_64_intdigest(b"%d" % number, self.seed) if number else self.seed
        request = Request(tuple(self.conversation.tokens), max_tokens, self.stop_ids, seed)
        samples = await self.recorders[-1].sample(request)
        self.recorders[-1].add(request, samples, len(samples.tokens))
        self.sampled_tokens += len(samples.tokens)
        return samples.tokens.tolist()

    def release(self) -> None:
        """Lets the engine drop the present context."""
        if self.recorders:
            self.recorders[-1].release()

    def transcript(self) -> Transcript:
        """What has been played so far."""
        segments = tuple(filter(None, (recorder.segment() for recorder in self.recorders)))
        tools = [tool.schema for tool in self.chat.renderer.tools.values()]
        return Transcript(segments, self.turns, self.conversation.messages, tools, self.summary_tokens)

    @property
    def tokens_left(self) -> int:
        total = self.config.total_tokens
        return total - self.sampled_tokens if total else self.config.context
