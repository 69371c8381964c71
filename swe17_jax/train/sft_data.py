"""What `sft` reads: conversations, trajectories, episodes, and tasks that have a solution."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from swe17_jax.agent.chat import Chat
from swe17_jax.agent.config import AgentConfig
from swe17_jax.agent.messages import assistant, with_system
from swe17_jax.agent.one_turn import one_turn_prompt
from swe17_jax.agent.renderer import renderer_for
from swe17_jax.agent.sequences import to_sequences
from swe17_jax.agent.trajectories import read_messages, read_tools
from swe17_jax.errors import InputError, require
from swe17_jax.jsonl import naming, read_json, read_jsonl
from swe17_jax.progress import bar, say
from swe17_jax.records import CHEAT, SUCCESS, Stop, Task
from swe17_jax.tasks.files import parse_task_rows
from swe17_jax.tokenizer.text import Tokenizer
from swe17_jax.train.packing import Example, from_sequence

Row = dict[str, Any]

_TRAJECTORIES = (".traj", ".traj.json")
_COUNTS = {
    "split": "Split {} conversations that are longer than the context of {context} tokens",
    "too_long": "Left out {} replies that do not fit a context of {context} tokens with the turn before",
    "thoughts": "Left out the reasoning of {} replies, as thinking is off; see --agent.thinking",
    "cheats": "Left out {} episodes that tried to cheat",
    "empty": "Left out {} episodes whose harness failed before any reply",
    "unrewarded": "Left out {} episodes below --min_reward",
    "failures": "Training on {} episodes that failed; --min_reward=1 leaves them out",
}


def read_data(path: str) -> tuple[list[tuple[str, Row]], list[Task]]:
    """Returns the conversations in a file or folder, each with its place for messages, and the tasks."""
    root = Path(path).expanduser()
    if root.is_dir():
        files = sorted(file for file in root.rglob("*.traj*") if file.name.endswith(_TRAJECTORIES))
        require(files, f"{path} holds no file whose name ends in {' or '.join(_TRAJECTORIES)}")
        return [(str(file), row) for file in files for row in _read_whole(file)], []
    if _has_lines(root):
        rows = list(read_jsonl(path))
        places = [f"{path}, line {line}" for line, _ in rows]
    else:
        rows = list(enumerate(_read_whole(root), 1))
        places = [f"{path}, row {number}" if len(rows) > 1 else path for number, _ in rows]
    conversations = [(place, row) for place, (_, row) in zip(places, rows, strict=True) if not _is_task(row)]
    # A task may be repeated, to give it more weight.
    tasks = parse_task_rows([(line, row) for line, row in rows if _is_task(row)], path)
    return conversations, list(tasks.values())


def _has_lines(path: Path) -> bool:
    """A .json file may be either kind. It is JSON Lines if its first line is a whole object."""
    if path.suffix.lower() != ".json":
        return path.suffix.lower() != ".traj"
    try:
        next(read_jsonl(path))
    except InputError:
        return False
    return True


def _read_whole(path: Path) -> list[Row]:
    """The file holds a row, a list of rows, or one conversation's messages."""
    content = read_json(path)
    items = content if isinstance(content, list) else [content]
    require(items and all(isinstance(item, dict) for item in items), f"{path} holds no conversation")
    return [{"messages": items}] if "role" in items[0] else items


def _is_task(row: Row) -> bool:
    said = any(row.get(field) is not None for field in ("messages", "history", "completion"))
    return not said and any(row.get(field) is not None for field in ("files", "repo", "image", "cases"))


def as_one_turn(task: Task, chat: Chat, context: int) -> Row | None:
    """The reply that writes a task's solution. None if that needs tools, or would not fit."""
    if task.image or task.files_patch or task.solution_patch or task.solution_command or not task.solution:
        return None
    words = one_turn_prompt(task)
    if task.solution.keys() - set(words.paths) or not chat.may_fit(task, context):
        return None
    reply = assistant(words.prefix + words.answer(task.solution)) | {"prefix": chat.prefix(task)}
    conversation = chat.begin(task)
    fits = len(conversation.tokens) + len(conversation.ids_of(reply)) <= context
    return {"messages": [*chat.opening(task), reply]} if fits else None


@dataclasses.dataclass
class Encoder:
    """Turns rows into examples, and counts what it splits or leaves out."""

    tokenizer: Tokenizer
    agent: AgentConfig
    context: int
    min_reward: float = -math.inf
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def encode(self, rows: Sequence[tuple[str, Row]]) -> list[Example]:
        """Turns the rows into examples, and reports what it split or left out."""
        examples: list[Example] = []
        with bar("Tokenizing", len(rows), iterable=rows, unit="row", leave=False, delay=2) as progress:
            for place, row in progress:
                with naming(place):
                    examples += self._examples(row) if self._is_wanted(row) else ()
        for name, text in _COUNTS.items():
            if self.counts[name]:
                say(text.format(self.counts[name], context=self.context))
        hint = "; raise --context" if self.counts["too_long"] else ""
        require(examples, f"no reply is left to train on{hint}")
        return examples

    def _is_wanted(self, row: Row) -> bool:
        if str(row.get("reason")).startswith(CHEAT):
            self.counts["cheats"] += 1
            return False
        if row.get("stop") == Stop.ERROR and not row.get("messages"):
            self.counts["empty"] += 1
            return False
        if "reward" not in row:
            return True
        reward = row["reward"] if isinstance(row["reward"], int | float) else -math.inf  # its sandbox broke
        if reward < self.min_reward:
            self.counts["unrewarded"] += 1
            return False
        self.counts["failures"] += reward < SUCCESS
        return True

    def _examples(self, row: Row) -> Iterator[Example]:
        given = row.get("messages") or row.get("history")
        if given is None and "completion" in row:
            given = [*_side(row.get("prompt"), "user"), *_side(row["completion"], "assistant")]
        require(given, 'a row needs "messages", or "prompt" and "completion", or to be a task')
        messages = with_system(read_messages(given), self.agent.system)
        thinking = self.agent.thinking or row.get("thinking") is True
        tools = read_tools(row.get("tools") or row.get("functions"))
        renderer = renderer_for(messages, self.tokenizer, tools, thinking)
        tokenized = to_sequences(messages, renderer, self.context)
        self.counts["split"] += tokenized.was_split
        self.counts["too_long"] += tokenized.replies_too_long
        written = (m for m in messages if m["role"] == "assistant" and "token_ids" not in m)
        self.counts["thoughts"] += (
            0 if renderer.thinks else sum(bool(renderer.thought_of(m)[0]) for m in written)
        )
        for tokens, positions in tokenized.sequences:
            yield from_sequence(tokens, positions)


def _side(value: Any, role: str) -> list[Any]:
    return value if isinstance(value, list) else [{"role": role, "content": value}]
