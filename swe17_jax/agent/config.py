"""An episode's limits."""

import dataclasses

from swe17_jax.errors import require
from swe17_jax.options import flatten, option

HARNESS_TURNS = 50


@dataclasses.dataclass(frozen=True)
class AgentConfig:
    """The `--agent.*` flags."""

    max_turns: int = option(
        1,
        "Most replies in an episode. With 1 the files are shown and the reply is the fix. More brings "
        f"tools. With --harness, the default is {HARNESS_TURNS}.",
    )
    context: int = option(0, "Most tokens in a context. 0: up to 1,024 with one turn, and 4,096 with more.")
    max_tokens: int = option(
        0,
        "Most tokens in a reply. 0: with one turn, room for the longest reference solution; "
        "with more, an eighth of the context, or a quarter under a harness.",
    )
    observation_tokens: int = option(
        0, "A turn's tool output is cut to this, keeping its head and tail. 0: an eighth of the context."
    )
    summary_tokens: int = option(0, "A summary is cut at this. 0: an eighth of the context.")
    compaction: str = option(
        "summary",
        "When the context is full, the agent writes a summary and goes on from it; or writes one that is not "
        "shown (a control); or loses its oldest turns (a baseline).",
        choices=("summary", "blank", "truncate"),
    )
    total_tokens: int = option(0, "An episode ends when it has sampled this many tokens. 0: no limit.")
    total_observation_tokens: int = option(
        0, "An episode ends when its observations pass this many tokens. 0: no limit."
    )
    total_tool_s: float = option(600.0, "An episode ends, and scores 0, after this many seconds in tools.")
    tools: str = option(
        "shell",
        "bash and edit; or, for small models, tools that search, read, rewrite and test Python functions.",
        choices=("shell", "functions"),
    )
    system: str = option("", "The system prompt. Empty: the template's own, if it has one.")
    thinking: bool = option(False, "Render the template with thinking on.")

    def __post_init__(self) -> None:
        require(self.max_turns >= 1, "agent.max_turns must be at least 1")
        require(0 < self.total_tool_s <= 1e6, "agent.total_tool_s must be above 0, and at most a million")
        for name, value in flatten(self).items():
            require(isinstance(value, str) or value >= 0, f"agent.{name} must be at least 0")

    def within(self, context: int, max_tokens: int) -> "AgentConfig":
        """A copy with this context and reply length, and the limits that follow from them."""
        return dataclasses.replace(
            self,
            context=context,
            max_tokens=max_tokens,
            observation_tokens=self.observation_tokens or context // 8,
            summary_tokens=self.summary_tokens or context // 8,
        )
