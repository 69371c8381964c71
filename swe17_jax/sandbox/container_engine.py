"""Finds the container engine, Docker or Podman, that has an image. Nothing here pulls one."""

import dataclasses
import os
import re
import shutil
import subprocess

import msgspec

from swe17_jax.errors import BrokenTask, SandboxError

_PROGRAMS = ("docker", "podman")
_CALL_S = 120.0


@dataclasses.dataclass(frozen=True)
class Image:
    """An image that is on this machine, and the engine that has it."""

    engine: str  # the program's path
    name: str
    id: str
    workdir: str


class _Config(msgspec.Struct, rename="pascal"):
    working_dir: str = ""


class _Inspected(msgspec.Struct, rename="pascal"):
    id: str
    config: _Config | None = None


def find_image(program: str, name: str) -> Image:
    """Looks an image up. `program` is the engine to ask, or empty to ask each that is installed."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.:/@-]{0,511}", name):
        raise BrokenTask(f"{name!r:.80} is not the name of an image")
    for engine in _installed(program):
        reply = _call(engine, "image", "inspect", name)
        if reply.returncode == 0:
            try:
                (found,) = msgspec.json.decode(reply.stdout, type=tuple[_Inspected])
            except msgspec.DecodeError as error:
                raise SandboxError(f"cannot read what {engine} says of the image {name!r}: {error}") from None
            return Image(engine, name, found.id, found.config.working_dir if found.config else "")
    engine = working(program, name)
    raise SandboxError(f"the image {name!r} is not on this machine; get it with `{_pull(engine, name)}`")


def working(program: str, image: str) -> str:
    """The first engine that answers. `image` is named in the error if there is none."""
    faults = []
    for engine in _installed(program):
        reply = _call(engine, "info")
        if reply.returncode == 0:
            return engine
        faults.append(f"`{engine} info` fails: {reply.stderr.strip()[-300:]}")
    absent = f"--sandbox.container={program} is not a program" if program else "neither is installed"
    raise SandboxError(
        f"the image {image!r} needs Docker or Podman, but {'; '.join(faults) or absent}\n"
        f"Once one works, get the image with `{_pull(program or _PROGRAMS[0], image)}`."
    )


def remove(engine: str, container: str) -> None:
    """Ends every process in the container, if it is still there."""
    reply = _call(engine, "rm", "--force", "--volumes", container)
    if reply.returncode and not re.search("no such container|already in progress", reply.stderr.lower()):
        raise SandboxError(f"cannot remove the container {container}: {reply.stderr.strip()[-300:]}")


def _installed(program: str) -> list[str]:
    found = map(shutil.which, [program] if program else _PROGRAMS)
    return [os.path.abspath(path) for path in found if path]


def _pull(engine: str, image: str) -> str:
    return f"{os.path.basename(engine)} pull {image}"


def _call(*argv: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_CALL_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(argv, 1, "", str(error))
