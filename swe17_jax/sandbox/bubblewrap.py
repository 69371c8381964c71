"""The bwrap command line: what a sandbox sees of this machine."""

import functools
import os
import shutil
import sys
from pathlib import Path

from swe17_jax.errors import SandboxError

WORKSPACE = "/workspace"
# The interpreter behind any virtual environment.
PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
LINKS, PYTHON_NAMES = "/sandbox/bin", ("python", "python3")

# Not all of /usr: containers keep checkouts in /usr/src.
_SYSTEM = (
    *("/usr/bin", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/bin", "/lib", "/lib64"),
    *("/etc/alternatives", "/etc/ld.so.cache"),
)


def command(workspace: str, tmp: str) -> list[str]:
    """The arguments to put before a command."""
    bwrap = shutil.which("bwrap")
    if bwrap is None:
        raise SandboxError("bwrap is not installed (on Debian or Ubuntu: apt install bubblewrap)")
    return [
        *(bwrap, "--unshare-all", "--cap-drop", "ALL", "--hostname", "sandbox", "--die-with-parent"),
        # The inside cannot signal bwrap through a shared process group, so a killed bwrap is never its doing.
        "--new-session",
        # The kernel ends every other process of the namespace before it reports that process 1 has ended.
        "--as-pid-1",
        *("--proc", "/proc", "--dev", "/dev", "--bind", tmp, "/dev/shm", "--bind", tmp, "/tmp"),
        *("--bind", workspace, WORKSPACE, "--chdir", WORKSPACE),
        *_read_only_mounts(),
        *(arg for name in PYTHON_NAMES for arg in ("--symlink", PYTHON, f"{LINKS}/{name}")),
        # Files on a tmpfs are memory that no limit counts, and bwrap before 0.7 cannot size one.
        *("--remount-ro", "/dev", "--remount-ro", "/proc", "--remount-ro", "/"),
        "--",
    ]


@functools.cache
def _read_only_mounts() -> tuple[str, ...]:
    # Only the interpreter's libraries: its prefix may be a home folder, or hold other conda environments.
    interpreter = [PYTHON, *(os.path.join(sys.base_prefix, lib) for lib in ("lib", sys.platlibdir))]
    args: list[str] = []
    mounted: list[Path] = []
    for path in map(Path, [*_SYSTEM, *interpreter]):
        if not path.exists() or any(map(path.is_relative_to, mounted)):
            continue
        if path.is_symlink() and any(map(path.resolve().is_relative_to, mounted)):
            args += ["--symlink", str(path.resolve()), str(path)]
            continue
        for place in dict.fromkeys([path, path.resolve()]):
            args += ["--ro-bind", str(place), str(place)]
            mounted.append(place)

    # An installed copy of this package holds the built-in tasks' solutions.
    private = {Path(__file__).resolve().parents[1]}
    for mount in mounted:
        found = [*mount.glob("python*/site-packages"), *mount.glob("python*/dist-packages")]
        private.update(path for path in found if path == path.resolve() or mount != mount.resolve())
    for path in sorted(private):
        if any(map(path.is_relative_to, mounted)) and private.isdisjoint(path.parents):
            args += ["--tmpfs", str(path), "--remount-ro", str(path)]
    return tuple(args)
