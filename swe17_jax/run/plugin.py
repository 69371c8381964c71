"""Finds the environment that a host plays in. Only the host's own flag can name a user's code."""

import functools
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from swe17_jax.agent import Environment
from swe17_jax.agent.tools import tools_of
from swe17_jax.errors import InputError, require

PLUGIN_HELP = "Your own tools and reward: an Environment subclass, as FILE.py:CLASS or MODULE:CLASS."


def class_name(plugin: str) -> str:
    return plugin.rpartition(":")[2]


@functools.cache
def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"swe17_plugin_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_plugin(plugin: str) -> type[Environment]:
    source, _, name = plugin.rpartition(":")
    require(source and name, f"--plugin is {plugin!r}, not FILE.py:CLASS or MODULE:CLASS")
    try:
        is_file = source.endswith(".py")
        module = (
            _import_file(Path(source).expanduser().resolve()) if is_file else importlib.import_module(source)
        )
        found = getattr(module, name)
    except Exception as error:  # a module can raise anything
        raise InputError(f"--plugin={plugin} cannot be loaded: {type(error).__name__}: {error}") from error
    require(
        isinstance(found, type) and issubclass(found, Environment),
        f"--plugin={plugin} is not a subclass of swe17_jax.agent.Environment",
    )
    require(tools_of(found), f"--plugin={plugin} lists no tools")
    return found
