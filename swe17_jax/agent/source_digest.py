"""Hashes the source of a plug-in, so that a run or a journal notices when it has been edited."""

import ast
import codecs
import contextlib
import importlib.machinery
import importlib.util
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

import xxhash


def source_digest(kind: type) -> str:
    """A hash of the files that define a class and its bases, and of the user's modules that they import."""
    ours = [base.__module__ for base in kind.__mro__ if base.__module__.startswith("swe17_jax.")]
    return _digest([*_own_files(kind), *(Path(str(sys.modules[name].__file__)) for name in ours)])


def user_source_digest(kind: type) -> str:
    """The same without swe17's own files, so that a run outlasts an upgrade."""
    return _digest(_own_files(kind))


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
