"""Runs a harness in an episode's sandbox, and answers its requests from the policy."""

import asyncio
import collections
import dataclasses
import functools
import re
import secrets
import socket
from collections.abc import Callable, Sequence

import numpy as np
import xxhash
from aiohttp import web

from swe17_jax.agent.api.app import make_runner
from swe17_jax.agent.api.prompts import Prompter
from swe17_jax.agent.api.query import ContextFull, Query
from swe17_jax.agent.api.reply import Reply
from swe17_jax.agent.config import AgentConfig
from swe17_jax.agent.harness.histories import Histories, Origin
from swe17_jax.agent.messages import calls_of
from swe17_jax.agent.player import Transcript
from swe17_jax.agent.renderer import Renderer
from swe17_jax.agent.runner import EnvironmentRunner
from swe17_jax.agent.tools import Schema
from swe17_jax.errors import Error, SandboxError
from swe17_jax.progress import say_once
from swe17_jax.protocols import Outcome, Sampler
from swe17_jax.records import Message, Request, Stop, Task
from swe17_jax.sandbox.relay import ADDRESS
from swe17_jax.sandbox.tunnel import Tunnel

_MODEL = "policy"  # what /v1/models lists; a request may name any
_ADDRESSES = {
    "OPENAI_BASE_URL": f"{ADDRESS}/v1",
    "OPENAI_API_BASE": f"{ADDRESS}/v1",
    "ANTHROPIC_BASE_URL": ADDRESS,
    "ANTHROPIC_API_BASE": ADDRESS,
}
_FAILURES_IN_A_ROW = 64  # after so many, the command itself must be wrong
_LAST_WORDS = 2000  # characters of a harness's output
_NOT_FOUND = re.compile("No such file|command not found|No module named|Cannot find module")
_SHUTDOWN_S = 10.0


@dataclasses.dataclass
class Harness:
    """What all of a harness's episodes share."""

    command: str
    prompter: Prompter
    failures: int = 0  # in a row


class HarnessPlayer:
    """Implements `Player`, and `Responder` for the episode's own endpoint.

    The harness is sent a reply only once it is whole and recorded. So whatever it has seen is trained on,
    even if it hangs up in the middle of a stream.
    """

    def __init__(
        self,
        harness: Harness,
        config: AgentConfig,
        runner: EnvironmentRunner,
        task: Task,
        seed: int,
        sampler: Sampler,
    ) -> None:
        self._harness, self._config, self._runner = harness, config, runner
        self._task, self._seed = task, seed
        self._histories = Histories(sampler)
        # Sandboxes that have the network share this machine's loopback, and so can find each other's ports.
        self._key = f"swe17-{secrets.token_hex(16)}"
        self._server: web.AppRunner | None = None
        self._tunnel = Tunnel(self._serve, config.total_tool_s)
        self._loop = asyncio.get_running_loop()
        self._answered = asyncio.Event()
        self._asked: collections.Counter[int] = collections.Counter()  # by the prompt's hash
        self._in_flight = self._promised = 0  # replies being sampled, and the most tokens that they may take
        self._turns = self._sampled = self._observed = 0
        self._stop: Stop | None = None  # the limit that it has reached
        self._full: ContextFull | None = None  # if that was the answer to its latest request
        self._failure: Exception | None = None  # of the engine
        self._longest: tuple[Sequence[Message], Sequence[Schema]] = (), ()
        self.last_words = ""

    async def take_turns(self) -> Stop:
        """Runs the harness until it exits or reaches a limit."""
        variables = {
            "SWE17_PROMPT": self._task.prompt,
            "OPENAI_API_KEY": self._key,
            "ANTHROPIC_API_KEY": self._key,
        }
        run = functools.partial(
            self._tunnel.run, command=self._harness.command, variables=variables, addresses=_ADDRESSES
        )
        server = self._server = make_runner(self, _MODEL, self._key, shutdown_s=_SHUTDOWN_S)
        await server.setup()
        try:
            outcome = await self._runner.in_sandbox(run)
        finally:
            self._tunnel.should_stop, self._server = True, None
            self._runner.tool_s = self._tunnel.spent_s
            for connection in server.server.connections if server.server else ():
                connection.force_close()  # which cancels its request
            await server.cleanup()
        self.last_words = outcome.stderr.strip()[-_LAST_WORDS:]
        if self._failure:
            raise self._failure
        if stop := self._ending(outcome):
            self._harness.failures = 0
            return stop
        cause = self._cause(outcome)
        self._harness.failures += 1
        if self._harness.failures >= _FAILURES_IN_A_ROW:
            raise Error(f"{_FAILURES_IN_A_ROW} episodes in a row have failed. In the last, {cause}")
        say_once(f"Leaving out an episode: {cause}")
        raise SandboxError(cause)

    def transcript(self) -> Transcript:
        """Its messages are the longest history that the harness sent, with the reply to it."""
        segments = self._histories.segments()
        return Transcript(segments, self._turns, *self._longest, rewrites=max(len(segments) - 1, 0))

    def release(self) -> None:
        """Lets the engine drop the episode's contexts."""
        self._histories.release()

    async def count(self, query: Query) -> int:
        """The number of tokens in the query's prompt."""
        return len((await self._prompt(query))[2])

    async def answer(self, query: Query, show: Callable[[Reply], None]) -> Reply:
        """Samples and records a reply, under the run's settings."""
        try:
            renderer, origin, prompt = await self._prompt(query)
            await self._await_turn(query, renderer)
            left = self._config.total_tokens and self._config.total_tokens - self._sampled - self._promised
            room = self._harness.prompter.room(prompt, self._config.max_tokens, query.max_tokens, left)
        except ContextFull as error:
            self._full = error
            raise
        self._full = None
        self._in_flight, self._promised = self._in_flight + 1, self._promised + room
        self._tunnel.is_waiting = True
        try:
            return await self._sample(query, renderer, origin, prompt, room)
        finally:
            self._in_flight, self._promised = self._in_flight - 1, self._promised - room
            self._tunnel.is_waiting = self._in_flight > 0
            self._answered.set()

    async def _prompt(self, query: Query) -> tuple[Renderer, Origin | None, list[int]]:
        prompter = self._harness.prompter
        renderer, origin = prompter.renderer(query, self._config.thinking), self._histories.origin(query)
        if origin:
            return renderer, origin, await prompter.prompt(query, renderer, origin.messages, origin.ids)
        return renderer, None, await prompter.prompt(query, renderer)

    async def _await_turn(self, query: Query, renderer: Renderer) -> None:
        """Returns if the limits allow another reply. Otherwise it ends the episode."""
        if self._turns and query.answered and self._config.total_observation_tokens:
            observation = "\n".join(message["content"] for message in query.messages[query.answered :])
            self._observed += len(renderer.tokenizer.encode(observation))
        while (stop := self._limit_reached()) and self._in_flight:  # those may leave some of what they hold
            self._answered.clear()
            await self._answered.wait()
        if stop:
            self._stop, self._tunnel.should_stop = stop, True
            # An error would set the harness to retrying or cleaning up, until it is stopped a moment later.
            await self._loop.create_future()

    def _limit_reached(self) -> Stop | None:
        config = self._config
        if 0 < config.total_tokens <= self._sampled + self._promised:
            return Stop.TOKEN_LIMIT
        if self._turns + self._in_flight >= config.max_turns:
            return Stop.TURN_LIMIT
        if 0 < config.total_observation_tokens < self._observed:
            return Stop.OBSERVATION_LIMIT
        return None

    async def _sample(
        self, query: Query, renderer: Renderer, origin: Origin | None, prompt: list[int], room: int
    ) -> Reply:
        # A retry gets new draws, and parallel requests get the same ones in whichever order they come.
        digest = xxhash.xxh3_64_intdigest(np.array(prompt, np.int32).tobytes(), self._seed)
        seed = xxhash.xxh3_64_intdigest(b"%d" % self._asked[digest], digest)
        self._asked[digest] += 1
        reply = Reply(renderer, prompt, query.stop, f"{seed:016x}")
        request = Request(tuple(prompt), room, renderer.tokenizer.stop_ids, seed, watch=reply.add)
        recorder = self._histories.claim(origin)
        try:
            samples = await recorder.sample(request)
            reply.close(samples.tokens.tolist())
            recorder.add(request, samples, reply.tokens)
        except Exception as error:  # no fault of the harness's, which would only try again
            self._failure, self._tunnel.should_stop = error, True
            raise
        finally:
            self._histories.unclaim(recorder)
        self._histories.remember(query, reply.message, recorder)
        self._turns, self._sampled = self._turns + 1, self._sampled + reply.tokens
        self._runner.note(calls_of(reply.message), had_tools=bool(query.tools))
        if len(query.messages) + 1 >= len(self._longest[0]):
            self._longest = [*query.messages, reply.message], query.schemas
        return reply

    def _serve(self, connection: socket.socket) -> None:
        """Called in the sandbox's thread."""
        if (server := self._server) and server.server:
            accepting = self._loop.connect_accepted_socket(server.server, connection)
            asyncio.run_coroutine_threadsafe(accepting, self._loop)
        else:
            connection.close()

    def _ending(self, outcome: Outcome) -> Stop | None:
        """None if the harness has failed. A crash that follows from a limit is the policy's doing."""
        if not self._turns:
            return None
        if self._stop or self._full:
            return self._stop or Stop.TOKEN_LIMIT
        if outcome.timed_out:
            say_once(
                "A harness has run out of --agent.total_tool_s, and scores 0. Its `detail` has its output"
            )
            return Stop.TIME_LIMIT
        return None if outcome.exit_code else Stop.SUBMITTED

    def _cause(self, outcome: Outcome) -> str:
        if self._full:
            cause = f"the harness's first request was refused: {self._full}; see --agent.context"
        elif outcome.over:
            cause = f"the harness used {outcome.over}; see the --sandbox.* flags"
        elif outcome.timed_out:
            cause = f"the harness asked for no reply in {self._tunnel.timeout_s:g} s (--agent.total_tool_s)"
        elif outcome.exit_code:
            cause = f"the harness exited with status {outcome.exit_code}"
        else:
            cause = "the harness exited without getting a reply from the model"
        if last_line := self.last_words.rpartition("\n")[2][-300:]:
            cause += f". Its output ended: {last_line!r}"
        if _NOT_FOUND.search(self.last_words) and not self._turns:
            cause += ". The sandbox has only the task's files, --sandbox.packages and --sandbox.toolchains"
        return cause
