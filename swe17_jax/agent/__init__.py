"""The agent: its tools, its prompts and the players of an episode (start at `episode.py`).

The names exported here are all that a plug-in needs.
"""

from swe17_jax.agent.environment import Environment
from swe17_jax.agent.tools import ToolError
from swe17_jax.records import Grade, Task

__all__ = ["Environment", "Grade", "Task", "ToolError"]
