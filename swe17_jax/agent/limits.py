"""Fits an episode's limits to the tasks, and refuses a task that cannot be played within them."""

from collections.abc import Sequence

from swe17_jax.agent.chat import Chat
from swe17_jax.agent.config import AgentConfig
from swe17_jax.agent.repair import answer_ids
from swe17_jax.errors import require
from swe17_jax.progress import say
from swe17_jax.records import Task

_UNKNOWN_ANSWER_TOKENS = 256


def most_context(config: AgentConfig, max_positions: int) -> int:
    return min(config.context or (1024 if config.max_turns == 1 else 4096), max_positions)


def fit(config: AgentConfig, chat: Chat, tasks: Sequence[Task], max_positions: int) -> AgentConfig:
    require(config.max_turns > 1 or config.tools == "shell", "--agent.tools needs --agent.max_turns above 1")
    context = most_context(config, max_positions)
    source = "--agent.context" if context < max_positions else "the model's limit"
    limits = config.within(context, config.max_tokens or max(context // 8, 1))
    if config.max_turns == 1:
        needed, purpose = max(config.max_tokens, 1), "the reply"
    elif config.compaction == "truncate":
        needed = 2 * limits.max_tokens + chat.room(limits.observation_tokens)[0]
        purpose = "two replies and an observation (see the --agent.*_tokens flags)"
    else:
        needed = limits.max_tokens + chat.room(limits.observation_tokens)[1] + 2 * limits.summary_tokens
        purpose = "a reply, an observation and two summaries (see the --agent.*_tokens flags)"
    longest = 0
    for task in tasks:
        too_long = f"task {task.id!r}: its prompt is too long for the context of {context} tokens ({source})"
        require(chat.may_fit(task, context), too_long)
        length = len(chat.start(task))
        if config.max_turns > 1 and config.compaction != "truncate":
            length = max(length, len(chat.dialect.resume(chat.opening(task), [])))
        require(length + needed <= context, f"{too_long}: it has {length}, and {needed} more go to {purpose}")
        longest = max(longest, length)
    if config.max_turns > 1:
        return limits
    max_tokens = _room_to_answer(config, chat, tasks, context, source)
    if config.thinking and not config.max_tokens:  # no solution says how long a thought is
        max_tokens = context - longest
    return config.within(min(context, longest + max_tokens), max_tokens)


def _room_to_answer(config: AgentConfig, chat: Chat, tasks: Sequence[Task], context: int, source: str) -> int:
    longest, cramped = 0, []
    for task in tasks:
        answer = len(answer_ids(chat.tokenizer, task)) if task.solution else _UNKNOWN_ANSWER_TOKENS
        # The end-of-turn token after the closing fence is not needed.
        if task.solution and answer - 1 > (config.max_tokens or context - len(chat.start(task))):
            cramped.append(task.id)
        longest = max(longest, answer)
    if cramped:
        flag = "--agent.max_tokens" if config.max_tokens else source
        say(
            f"Warning: the solutions of {len(cramped)} tasks, such as {cramped[0]!r}, "
            f"do not fit a reply ({flag})"
        )
    return config.max_tokens or longest * 5 // 4 + 8
