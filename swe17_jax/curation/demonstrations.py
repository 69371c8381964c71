"""A script plays each task's solution through the agent's real loop and tools."""

import asyncio
import collections
import dataclasses
import functools
import random
import sys
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from swe17_jax.agent import Environment
from swe17_jax.agent.chat import Chat
from swe17_jax.agent.config import AgentConfig
from swe17_jax.agent.episode import Agent
from swe17_jax.agent.limits import fit
from swe17_jax.agent.messages import ASK_FOR_SUMMARY, assistant
from swe17_jax.agent.source_digest import source_digest
from swe17_jax.agent.tools import Call
from swe17_jax.agent.trajectories import as_row
from swe17_jax.config import MISTAKE_RATE
from swe17_jax.curation.demonstration_moves import Fix, Move, script
from swe17_jax.curation.journal import Journal
from swe17_jax.errors import BrokenTask, InputError, SandboxError, require
from swe17_jax.grading.verifier import Verifier
from swe17_jax.parallel import in_threads, usable_cores
from swe17_jax.progress import bar, say
from swe17_jax.records import SUCCESS, Grade, Node, Request, Samples, Task, as_text
from swe17_jax.sandbox import SandboxConfig, check_sandbox, open_sandbox
from swe17_jax.sandbox.workspace import Work, at_start, originals
from swe17_jax.tokenizer.text import Tokenizer


def as_samples(ids: Sequence[int]) -> Samples:
    """Dresses the tokens that a script wrote as an engine's samples."""
    zeros, counts = np.zeros(len(ids), np.float32), np.zeros(len(ids), np.int32)
    return Samples(np.array(ids, np.int32), zeros, zeros, counts, zeros > 0, counts, counts[:0])


class _Player:
    """Implements `protocols.Sampler` by making a script's moves."""

    def __init__(self, chat: Chat, moves: Sequence[Move]) -> None:
        self._chat, self._moves = chat, collections.deque(moves)
        self._asking = len(
            chat.renderer.after_reply([], [{"role": "user", "content": ASK_FOR_SUMMARY}], True)
        )
        self.played: list[Move | None] = []  # for each reply; None for a summary

    async def generate(self, request: Request) -> Samples:
        require(self._moves, "submit does not end the episode")
        move, renderer = self._moves[0], self._chat.renderer
        if ASK_FOR_SUMMARY in renderer.tokenizer.decode(request.prompt[-self._asking :]):
            if move.recall:  # once only: what it shows may fill the context again
                self._moves[0] = dataclasses.replace(move, recall=None)
                self._moves.appendleft(Move(move.recall, move.summary))
            self.played.append(None)
            ids = renderer.tokenizer.reply(move.summary)
            return as_samples(ids[: request.max_tokens])
        call_id = f"functions.{move.call.name}:{sum(map(bool, self.played))}"
        ids = renderer.to_ids(assistant("", [Call(move.call.name, move.call.arguments, call_id)]))
        require(len(ids) <= request.max_tokens, "a reply is longer than --agent.max_tokens")
        self.played.append(self._moves.popleft())
        return as_samples(ids)

    def release(self, context: Hashable) -> None:
        """It keeps nothing."""


def _fix(task: Task, verifier: Verifier, sandbox: SandboxConfig) -> Fix:
    require(task.has_solution, "it has no solution")
    if task.solution_command or task.in_place:  # a script is run as it is
        task_without = dataclasses.replace(task, solution_command="", in_place=False)
        after = as_text(Verifier(task_without, sandbox).solution())
    else:
        after = as_text(verifier.solution())
    if task.image or task.files_patch:
        with at_start(sandbox, task) as opened:
            before = originals(opened, after)
    else:
        before = {path: task.files[path] for path in after if path in task.files}
    return Fix(task, before, {path: text for path, text in sorted(after.items()) if text != before.get(path)})


def _demonstrate(
    task: Task, chat: Chat, limits: AgentConfig, sandbox: SandboxConfig, mistake_rate: float, seed: int
) -> dict[str, Any]:
    verifier = Verifier(task, sandbox)
    fix = _fix(task, verifier, sandbox)
    player = _Player(chat, script(chat.environment, fix, mistake_rate, random.Random(f"{seed} {task.id}")))

    async def verify(task: Task, changes: Work) -> Grade:
        # Whether the solution itself passes is for `tasks check` to say, and takes longer than the episode.
        if isinstance(changes, Mapping) and not task.solution_command and as_text(changes) == fix.after:
            nodes = {path: new for path, new in verifier.solution().items() if isinstance(new, Node)}
            if all(changes.get(path) == new for path, new in nodes.items()):
                return Grade(SUCCESS, "equals_solution")
        return verifier.grade(changes)

    agent = Agent(limits, chat, player, functools.partial(open_sandbox, sandbox), verify)
    episode = asyncio.run(agent.play(task, seed))
    if episode.score is None:
        raise SandboxError(episode.reason)
    require(episode.score >= SUCCESS, f"it scores {episode.score:g} ({episode.reason}; stop: {episode.stop})")
    row = as_row(task.id, episode, chat.renderer.thinking)
    messages = row["messages"]
    replies = (i for i, m in enumerate(messages) if m["role"] == "assistant" and not m.get("given"))
    for i, move in zip(replies, player.played, strict=True):
        if move and move.is_mistake:
            messages[i]["weight"] = 0
        if move and move.ending:  # or it would teach the model to submit after a failure
            shown = messages[i + 1]["content"]
            require(shown.endswith(move.ending), f"its tests do not pass after the fix: {shown[-200:]}")
    return row


def demonstrate(
    tasks: Sequence[Task],
    tokenizer: Tokenizer,
    environment: type[Environment],
    agent: AgentConfig,
    sandbox: SandboxConfig,
    journal: Journal,
    mistake_rate: float = MISTAKE_RATE,
    seed: int = 0,
) -> list[dict[str, Any]]:
    """Returns a row for each task that the script solves. Those in the journal are not played again.

    The script takes as many turns as it needs, so that it shows how an episode ends.
    """
    agent = dataclasses.replace(agent, max_turns=sys.maxsize)
    chat = Chat.of(tokenizer, environment, agent)
    code = source_digest(environment)
    check_sandbox(sandbox, tasks)

    def attempt(task: Task) -> dict[str, Any]:
        if not (row := journal.get(key := journal.key([journal.key(task), code]))):
            try:
                limits = fit(agent, chat, [task], sys.maxsize)
                row = _demonstrate(task, chat, limits, sandbox, mistake_rate, seed)
            except (InputError, BrokenTask) as error:
                return {"id": task.id, "failure": str(error)}  # not kept, since its cause may be mended
            journal.add(key, row)
        return row

    played = in_threads(attempt, tasks, usable_cores(), ahead=16)
    with bar("Demonstrating", len(tasks), iterable=played, unit="task", leave=False) as progress:
        rows = list(progress)
    if failed := [row for row in rows if "failure" in row]:
        first = "{id!r}: {failure}".format(**failed[0])
        require(len(failed) < len(rows), f"the script solves none of the tasks. The first was {first}")
        say(f"Left out {len(failed)} of {len(rows)} tasks that the script does not solve, such as {first}")
    return [row for row in rows if "failure" not in row]
