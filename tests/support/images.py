"""Container images made from this machine's own programs, in a Podman store of their own.

Import both fixtures. `podman` is the value for `SandboxConfig(container=...)`, and `image(...)` gives a name
for `Task(image=...)`. Where Podman cannot run, tests that use them are skipped.
"""

import atexit
import contextlib
import functools
import hashlib
import os
import re
import shutil
import signal
import subprocess
import sysconfig
import tarfile
import tempfile
from pathlib import Path

import pytest

from swe17_jax.sandbox.interpreter import BASE

_BASE_IMAGE = "localhost/swe17-test"
_PROGRAMS = """
    sh bash git base64 cat chmod chown cmp cp dirname env find flock grep head id ln ls md5sum mkdir mkfifo
    mv nice readlink rm sed sleep stat tee timeout touch true false xargs yes
"""
_STDLIB_FOLDERS = ("collections", "encodings", "importlib", "json", "re", "unittest")
_COMPILED = ("_posixsubprocess", "_socket", "_struct", "array", "binascii", "fcntl", "math", "select")


@pytest.fixture(scope="session")
def podman():
    program, failure = store()
    if failure:
        pytest.skip(f"Podman cannot run here: {failure}")
    return program


@pytest.fixture(scope="session")
def image(podman):
    return functools.partial(build, podman)


def build(podman, files=None, workdir="", instructions=""):
    """`files` maps paths, absolute or under `workdir`, to text. `instructions` are a Dockerfile's."""
    if not (files or workdir or instructions):
        return _BASE_IMAGE
    name = f"{_BASE_IMAGE}:{hashlib.sha256(repr((files, workdir, instructions)).encode()).hexdigest()[:12]}"
    context = Path(podman).parent / name.partition(":")[2]
    if not context.exists():
        (context / "root").mkdir(parents=True)
        for path, text in (files or {}).items():
            file = context / "root" / os.path.join(workdir, path).lstrip("/")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
            file.chmod(0o755 if text.startswith("#!") else 0o644)
        lines = [f"FROM {_BASE_IMAGE}", "COPY root /", workdir and f"WORKDIR {workdir}", instructions]
        (context / "Containerfile").write_text("\n".join(lines))
        _call(podman, "build", "--pull=never", "--layers=false", "--network=none", "-t", name, context)
    return name


@functools.cache  # each module that imports a fixture gets a copy of it
def store():
    """The program that uses the store, and why it cannot, if so."""
    if not (shutil.which("podman") and shutil.which("runc")):
        return "", "podman and runc are not both installed"
    folder = Path(tempfile.mkdtemp(prefix="swe17-podman-", dir="/tmp"))  # Podman refuses a long path
    program = folder / "podman"
    program.write_text(
        f"#!/bin/sh\nexec {shutil.which('podman')} --root={folder}/root --runroot={folder}/run "
        f"--tmpdir={folder}/tmp --runtime=runc --events-backend=none --storage-driver=overlay "
        '--storage-opt=overlay.skip_mount_home=true "$@"\n'
    )
    program.chmod(0o755)
    atexit.register(_remove, folder)
    _write_root(folder / "root.tar")
    try:
        _call(program, "import", "--change=ENV PATH=/usr/local/bin:/bin", folder / "root.tar", _BASE_IMAGE)
        limits = "--ulimit=nofile=1024", "--ulimit=nproc=1024"
        _call(program, "run", "--rm", "--pull=never", "--network=none", *limits, _BASE_IMAGE, "true")
    except RuntimeError as error:
        return "", str(error)
    return str(program), ""


def _write_root(path):
    stdlib, compiled = Path(sysconfig.get_path("stdlib")), Path(sysconfig.get_config_var("DESTSHARED"))
    programs = {f"/bin/{name}": shutil.which(name, path=os.defpath) for name in _PROGRAMS.split()}
    binaries = [BASE, *(file for name in _COMPILED for file in compiled.glob(f"{name}.*"))]
    linked = subprocess.run(["ldd", *programs.values(), *binaries], capture_output=True, text=True).stdout
    sources = [*stdlib.glob("*.py"), *(f for name in _STDLIB_FOLDERS for f in (stdlib / name).glob("*.py"))]
    same = [*binaries, *re.findall(r"(/\S+) \(0x", linked), *sources]
    with tarfile.open(path, "w", dereference=True) as tar:
        for place, source in {**programs, **{os.path.normpath(file): file for file in same}}.items():
            tar.add(source, place)
        tar.add(compiled, recursive=False)  # Python looks for it even if those modules are built in
        for name in ("python", "python3"):
            link = tarfile.TarInfo(f"usr/local/bin/{name}")
            link.type, link.linkname = tarfile.SYMTYPE, BASE
            tar.addfile(link)


def _remove(folder):
    subprocess.run([folder / "podman", "rmi", "--all", "--force"], capture_output=True)
    with contextlib.suppress(OSError):  # for a plain user, Podman keeps a process that holds its namespace
        os.kill(int((folder / "tmp/pause.pid").read_text()), signal.SIGKILL)
    shutil.rmtree(folder, ignore_errors=True)


def _call(*argv):
    reply = subprocess.run(argv, capture_output=True, text=True)
    if reply.returncode:
        raise RuntimeError(reply.stderr.strip()[-300:])
