"""Keeps JAX's CUDA plug-in, which the `cuda-plan` extra installs, out of runs on a machine with no GPU."""

import logging
import os
import sys

_MODULES = ("jax_cuda12_plugin", "jax_plugins.xla_cuda12")
_DEVICE_FILES = ("/dev/nvidia0", "/dev/nvidiactl", "/dev/dxg")  # JAX uses no GPU unless one of these exists


def hide_if_no_gpu() -> None:
    """Makes the plug-in look absent to JAX. Call it before JAX is imported, or at least before it is used.

    With no GPU, loading the plug-in takes seconds, and prints warnings and a traceback.
    """
    if any(map(os.path.exists, _DEVICE_FILES)):
        return
    for name in _MODULES:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]  # importing it now fails
    logging.getLogger("jax._src.xla_bridge").addFilter(_is_not_about_the_hidden_plugin)


def _is_not_about_the_hidden_plugin(record: logging.LogRecord) -> bool:
    return not any(name in record.getMessage() for name in _MODULES)
