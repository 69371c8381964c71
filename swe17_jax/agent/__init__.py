"""The agent's loop, its tools and its words. The names here are what a plug-in needs."""

from swe17_jax.agent.environment import Environment
from swe17_jax.agent.tools import ToolError
from swe17_jax.records import Grade, Task

__all__ = ["Environment", "Grade", "Task", "ToolError"]
