"""Workspaces in which untrusted code runs under limits."""

from swe17_jax.sandbox.config import SandboxConfig, usable_cores
from swe17_jax.sandbox.folder import check_files
from swe17_jax.sandbox.kinds import check_sandbox, open_sandbox

__all__ = ["SandboxConfig", "check_files", "check_sandbox", "open_sandbox", "usable_cores"]
