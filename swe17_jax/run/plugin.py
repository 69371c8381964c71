"""Loads a user's environment or objective. Only a process's own flag can name such code."""

import ast
import codecs
import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import TypeVar

import jax
import numpy as np
import xxhash

from swe17_jax.agent import Environment
from swe17_jax.agent.config import AgentConfig
from swe17_jax.agent.function_tools import FunctionTools
from swe17_jax.agent.tools import tools_of
from swe17_jax.errors import InputError, require
from swe17_jax.recipe.objective import LossConfig, Objective

T = TypeVar("T")


def class_name(plugin: str) -> str:
    return plugin.rpartition(":")[2]


@functools.cache
def _import_file(path: Path, source: bytes) -> ModuleType:
    """An edited file is imported anew. Python's cache of bytecode could miss an edit within a second."""
    spec = importlib.util.spec_from_file_location(f"swe17_plugin_{path.stem}", path)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(source, path, "exec"), vars(module))
    return module


def _load(flag: str, value: str, base: type[T], package: str) -> type[T]:
    source, _, name = value.rpartition(":")
    require(source and name, f"--{flag} is {value!r}, not FILE.py:CLASS or MODULE:CLASS")
    try:
        path = Path(source).expanduser().resolve()
        module = (
            _import_file(path, path.read_bytes())
            if source.endswith(".py")
            else importlib.import_module(source)
        )
        found = getattr(module, name)
    except Exception as error:  # a module can raise anything
        raise InputError(f"--{flag}={value} cannot be loaded: {type(error).__name__}: {error}") from error
    require(
        isinstance(found, type) and issubclass(found, base),
        f"--{flag}={value} is not a subclass of swe17_jax.{package}.{base.__name__}",
    )
    return found


def load_plugin(plugin: str) -> type[Environment]:
    found = _load("plugin", plugin, Environment, "agent")
    require(tools_of(found), f"--plugin={plugin} lists no tools")
    return found


def environment_for(plugin: str, agent: AgentConfig) -> type[Environment]:
    if plugin:
        return load_plugin(plugin)
    return FunctionTools if agent.tools == "functions" else Environment


def source_digest(kind: type) -> str:
    """Of the files that define a class and its bases, so that what an edited plug-in did is not reused."""
    ours = [base.__module__ for base in kind.__mro__ if base.__module__.startswith("swe17_jax.")]
    return _digest([*_own_files(kind), *(Path(str(sys.modules[name].__file__)) for name in ours)])


def plugin_digest(plugin: str) -> str:
    """Of the user's code alone, so that a run outlasts an upgrade of swe17."""
    return _digest(_own_files(load_plugin(plugin)))


def _digest(files: Iterable[Path]) -> str:
    """The same wherever the files lie, and however their lines end."""
    texts = (path.read_bytes().removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n") for path in files)
    return xxhash.xxh3_64_hexdigest(b"\0".join(sorted(texts)))


def _own_files(kind: type) -> set[Path]:
    """The modules of a class and its bases, and those that they import, less swe17 and libraries."""
    libraries = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
    waiting, seen, files = [base.__module__ for base in kind.__mro__], set(), set()
    while waiting:
        name = waiting.pop()
        package, file = name.partition(".")[0], _file_of(name)
        is_library = not file or package == "swe17_jax" or any(map(Path(file).is_relative_to, libraries))
        if (
            name in seen
            or not file.endswith(".py")
            or (is_library and package not in packages - {"swe17_jax"})
        ):
            continue
        seen.add(name)
        files.add(Path(file))
        for node in ast.walk(ast.parse(Path(file).read_bytes())):
            if isinstance(node, ast.Import):
                waiting += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                here = name if file.endswith("__init__.py") else name.rpartition(".")[0]
                with contextlib.suppress(ImportError):
                    origin = importlib.util.resolve_name("." * node.level + (node.module or ""), here)
                    waiting += [origin, *(f"{origin}.{alias.name}" for alias in node.names)]
    return files


def _file_of(module: str) -> str:
    """Also of one that is only imported inside a function. None of it is run."""
    if loaded := sys.modules.get(module):
        return getattr(loaded, "__file__", None) or ""
    folders, spec = None, None
    for part in module.split("."):
        spec = importlib.machinery.PathFinder.find_spec(part, folders)
        folders = list(spec.submodule_search_locations or ()) if spec else []
    return (spec and spec.origin) or ""


def probe(objective: Objective) -> np.ndarray:
    """What it makes of a made-up group and tokens. A run keeps this, to tell an objective that was edited."""
    advantages = objective.advantages(np.array([1.0, 0.0, 0.5, 0.0]), np.array([4, 90, 2, 1500]))
    require(np.shape(advantages) == (4,), "it must give an advantage for each episode")
    log_ratio, advantage = np.meshgrid(np.linspace(-2.47, 2.53, 21), [-1.5, 0.25])
    log_mu = -3 - np.abs(log_ratio)
    tokens = np.array([log_mu + log_ratio, log_mu, advantage], np.float32)
    loss = jax.jit(lambda *arrays: objective.loss(*arrays))
    terms = loss(*tokens)
    require(terms.shape == log_mu.shape, "it must give a loss for each token, not their sum or mean")
    require(
        np.allclose(terms[:1, :3], loss(*tokens[:, :1, :3]), 1e-4, 1e-6),
        "a token's loss must not depend on the others, which are any tokens and padding; use `advantages`",
    )
    slopes = jax.grad(lambda log_pi: loss(log_pi, *tokens[1:]).sum())(tokens[0])
    found = np.concatenate([advantages, np.ravel(terms), np.ravel(slopes)])
    require(np.isfinite(found).all(), "it gives values that are not finite")
    return found


def load_objective(name: str, config: LossConfig) -> Objective:
    """It is tried at once, so that a slip shows before any episode is played."""
    if not name:
        return Objective(config)
    kind = _load("objective", name, Objective, "recipe")
    try:
        probe(objective := kind(config))
    except Exception as error:
        cause = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        raise InputError(f"--objective={name} fails: {cause}") from error
    return objective
