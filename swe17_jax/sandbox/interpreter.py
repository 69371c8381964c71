"""The Python of a sandbox without an image: a virtual environment that holds pytest and the user's packages.

It is three folders: `python` is the environment, and `pytest` and `packages` are on its path.
"""

import functools
import os
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from swe17_jax.errors import SandboxError

# The interpreter behind any virtual environment.
BASE = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
STARTUP = "SWE17_STARTUP"  # a variable that may name a folder with a sitecustomize.py
_SITE = sysconfig.get_path("purelib", "venv", vars={"base": "python"})


def create(root: str, seen_at: str, more: Sequence[str]) -> None:
    """Makes the folder `python` under `root`, for commands that find `root` at `seen_at`.

    The folders `more` go on its path too.
    """
    scripts, site = Path(root, "python/bin"), Path(root, _SITE)
    scripts.mkdir(parents=True)
    site.mkdir(parents=True)
    Path(root, "python/pyvenv.cfg").write_text(
        f"home = {os.path.dirname(BASE)}\ninclude-system-site-packages = false\n"
    )
    # Not by PYTHONPATH alone, which commands often replace.
    (site / "sandbox.pth").write_text(
        f"import site; site.addsitedir({seen_at + '/packages'!a}); site.addsitedir({seen_at + '/pytest'!a})\n"
        f"import sys; sys.path += {list(more)!a}\n"
        f"import os, sys; sys.path[:0] = filter(None, [os.environ.get({STARTUP!a})])\n"
    )
    for name in ("python", "python3"):
        (scripts / name).symlink_to(BASE)
    (scripts / "pytest").write_text('#!/bin/sh\nexec "${0%/*}/python" -P -m pytest "$@"\n')
    (scripts / "pytest").chmod(0o755)


def libraries(packages: str) -> dict[str, str]:
    """What to mount or link beside `python`: the relative path of each, and where it is on this machine."""
    return {**_pytest(), **({"packages": packages} if packages else {})}


@functools.cache
def _pytest() -> Mapping[str, str]:
    found, waiting = {}, ["pytest"]
    for name in waiting:
        try:
            installed = metadata.distribution(name)
        except metadata.PackageNotFoundError:
            raise SandboxError(f"the sandbox needs the package {name}, which is not installed") from None
        # A Linux distribution's own packages have no list of files.
        listed = [line.split(",")[0] for line in (installed.read_text("RECORD") or "").splitlines()]
        modules = [name.lower(), *(installed.read_text("top_level.txt") or "").split()]
        tops = {path.split("/")[0] for path in listed} or {m + end for m in modules for end in ("", ".py")}
        for top in sorted(tops - {"", "..", "__pycache__"}):
            if os.path.exists(path := str(installed.locate_file(top))):
                found[f"pytest/{top}"] = os.path.realpath(path)
        for need in map(Requirement, installed.requires or ()):
            if need.name not in waiting and (not need.marker or need.marker.evaluate({"extra": ""})):
                waiting.append(need.name)
    return found
