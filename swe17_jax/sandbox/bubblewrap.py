"""The bwrap command line: what a sandbox sees of this machine."""

import functools
import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from swe17_jax.errors import SandboxError
from swe17_jax.sandbox import interpreter
from swe17_jax.sandbox.config import WORKSPACE

TOOLS = "/sandbox"

# Not all of /usr: containers keep checkouts in /usr/src.
_SYSTEM = (
    *("/usr/bin", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/bin", "/lib", "/lib64"),
    *("/usr/include", "/usr/libexec", "/usr/share", "/etc/alternatives", "/etc/ld.so.cache"),
)
_FOR_NETWORK = ("/etc/resolv.conf", "/etc/hosts", "/etc/ssl/certs", "/etc/pki/tls/certs", "/etc/pki/ca-trust")


def command(
    workspace: str, tmp: str, tools: Mapping[str, str], toolchains: tuple[str, ...], online: bool
) -> list[str]:
    """The arguments to put before a command. `tools` maps names under TOOLS to paths on this machine."""
    bwrap = shutil.which("bwrap")
    if bwrap is None:
        raise SandboxError("bwrap is not installed (on Debian or Ubuntu: apt install bubblewrap)")
    return [
        *(bwrap, "--unshare-all", "--cap-drop", "ALL", "--hostname", "sandbox", "--die-with-parent"),
        *(["--share-net"] if online else []),
        *(arg for path in _FOR_NETWORK if online for arg in ("--ro-bind-try", path, path)),
        # The inside cannot signal bwrap through a shared process group, so a killed bwrap is never its doing.
        "--new-session",
        # The kernel ends every other process of the namespace before it reports that process 1 has ended.
        "--as-pid-1",
        *("--proc", "/proc", "--dev", "/dev", "--bind", tmp, "/dev/shm", "--bind", tmp, "/tmp"),
        *("--bind", workspace, WORKSPACE, "--chdir", WORKSPACE),
        *_read_only_mounts(toolchains),
        *(arg for name, path in tools.items() for arg in ("--ro-bind", path, f"{TOOLS}/{name}")),
        # Files on a tmpfs are memory that no limit counts, and bwrap before 0.7 cannot size one.
        *("--remount-ro", "/dev", "--remount-ro", "/proc", "--remount-ro", "/"),
        "--",
    ]


@functools.cache
def _read_only_mounts(toolchains: tuple[str, ...]) -> tuple[str, ...]:
    # Only the interpreter's libraries: its prefix may be a home folder, or hold other conda environments.
    python = [interpreter.BASE, *(os.path.join(sys.base_prefix, lib) for lib in ("lib", sys.platlibdir))]
    java = map(str, Path("/etc").glob("java*"))  # a JDK's own folder links to its settings there
    args: list[str] = []
    mounted: list[Path] = []
    for path in map(Path, [*toolchains, *_SYSTEM, *java, *python]):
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

    # A command could swap the folders above a mount in /tmp for links, which the next bwrap would follow.
    above = {f"/tmp/{path.parts[2]}" for path in mounted if path.parent.parent.is_relative_to("/tmp")}
    for folder in sorted(above):
        args = ["--tmpfs", folder, *args, "--remount-ro", folder]
    return tuple(args)
