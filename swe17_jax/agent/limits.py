"""Fits an episode's limits to the tasks, and refuses a task that cannot be played within them."""

from collections.abc import Sequence

from swe17_jax.agent.chat import Chat
from swe17_jax.agent.config import AgentConfig
from swe17_jax.agent.observations import Observer
from swe17_jax.agent.one_turn import answer_ids
from swe17_jax.errors import require
from swe17_jax.progress import say
from swe17_jax.records import Task
from swe17_jax.sandbox.config import MAX_COMMAND_BYTES

_UNKNOWN_ANSWER_TOKENS = 256  # assumed for a task that has no solution


def most_context(config: AgentConfig, max_positions: int) -> int:
    """The longest context that these settings allow, on a model with `max_positions`."""
    return min(config.context or Chat.kind(config).default_context, max_positions)


def fit(
    config: AgentConfig, chat: Chat, tasks: Sequence[Task], max_positions: int, harness: str = ""
) -> AgentConfig:
    """Works out each limit that was left at 0. Raises InputError if a prompt leaves too little room."""
    context = most_context(config, max_positions)
    if harness:
        return _fit_harness(config, tasks, context, harness)
    source = "--agent.context" if context < max_positions else "the model's limit"
    fit_limits = _fit_with_tools if chat.has_tools else _fit_one_turn
    return fit_limits(config, chat, tasks, context, source)


def _fit_harness(config: AgentConfig, tasks: Sequence[Task], context: int, harness: str) -> AgentConfig:
    """Its prompts are its own, so they cannot be measured. The task's must fit a variable."""
    texts = [("--harness", harness), *((f"task {task.id!r}: its prompt", task.prompt) for task in tasks)]
    for name, text in texts:
        require(
            len(text.encode(errors="replace")) <= MAX_COMMAND_BYTES and "\0" not in text,
            f"{name} has a NUL, or over {MAX_COMMAND_BYTES:,} bytes, so no program can be given it",
        )
    return config.within(context, config.max_tokens or max(context // 4, 1))


def _fit_with_tools(
    config: AgentConfig, chat: Chat, tasks: Sequence[Task], context: int, source: str
) -> AgentConfig:
    limits = config.within(context, config.max_tokens or max(context // 8, 1))
    observer = Observer(chat.renderer, limits.observation_tokens)
    summarises = config.compaction != "truncate"
    if summarises:
        needed = limits.max_tokens + observer.room_asking_for_summary + 2 * limits.summary_tokens
        purpose = "a reply, an observation and two summaries (see the --agent.*_tokens flags)"
    else:
        needed = 2 * limits.max_tokens + observer.room
        purpose = "two replies and an observation (see the --agent.*_tokens flags)"
    for task in tasks:
        _prompt_length(chat, task, context, source, needed, purpose, summarises)
    return limits


def _fit_one_turn(
    config: AgentConfig, chat: Chat, tasks: Sequence[Task], context: int, source: str
) -> AgentConfig:
    """Shrinks the context to the longest prompt and the longest reply."""
    require(config.tools == "shell", "--agent.tools needs --agent.max_turns above 1")
    needed = max(config.max_tokens, 1)
    prompts = [_prompt_length(chat, task, context, source, needed, "the reply") for task in tasks]
    longest_answer = 0
    cramped = []
    for task, prompt in zip(tasks, prompts, strict=True):
        answer = len(answer_ids(chat.tokenizer, task)) if task.solution else _UNKNOWN_ANSWER_TOKENS
        # The end-of-turn token after the closing fence is not needed.
        if task.solution and answer - 1 > (config.max_tokens or context - prompt):
            cramped.append(task.id)
        longest_answer = max(longest_answer, answer)
    if cramped:
        flag = "--agent.max_tokens" if config.max_tokens else source
        say(
            f"Warning: the solutions of {len(cramped)} tasks, such as {cramped[0]!r}, "
            f"do not fit a reply ({flag})"
        )

    longest_prompt = max(prompts, default=0)
    if config.max_tokens:
        max_tokens = config.max_tokens
    elif config.thinking:  # no solution says how long a thought is
        max_tokens = context - longest_prompt
    else:
        max_tokens = longest_answer * 5 // 4 + 8
    return config.within(min(context, longest_prompt + max_tokens), max_tokens)


def _prompt_length(
    chat: Chat, task: Task, context: int, source: str, needed: int, purpose: str, summarises: bool = False
) -> int:
    """The tokens that begin a task's contexts. Raises InputError unless `needed` more fit after them."""
    too_long = f"task {task.id!r}: its prompt is too long for the context of {context} tokens ({source})"
    require(chat.may_fit(task, context), too_long)
    length = len(chat.start(task))
    if summarises:
        length = max(length, len(chat.renderer.resume(chat.opening(task), [])))
    require(length + needed <= context, f"{too_long}: it has {length}, and {needed} more go to {purpose}")
    return length
