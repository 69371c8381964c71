"""Workspaces in which untrusted code runs under limits."""

from swe17_jax.sandbox.backends import check_sandbox, open_sandbox
from swe17_jax.sandbox.config import SandboxConfig
from swe17_jax.sandbox.folder import check_files

__all__ = ["SandboxConfig", "check_files", "check_sandbox", "open_sandbox"]
