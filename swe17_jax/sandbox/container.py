"""The sandbox of a task that has an image: one container or pod, which lasts as long as the sandbox."""

import contextlib
import dataclasses
import posixpath
import shlex
from collections.abc import Callable, Sequence

from swe17_jax.errors import BrokenTask, InputError, SandboxError
from swe17_jax.protocols import Link, Outcome
from swe17_jax.records import Task
from swe17_jax.sandbox import cores, process, shell
from swe17_jax.sandbox.config import MAX_BUILD_MB, WORKSPACE, SandboxConfig
from swe17_jax.sandbox.container_files import ContainerFiles

# What root needs to install packages and run services. Docker's and Kubernetes' defaults include them.
CAPABILITIES = (
    *("AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID"),
    *("KILL", "NET_BIND_SERVICE", "SETGID", "SETUID", "SYS_CHROOT"),
)
ENVIRONMENT = {"TMPDIR": "/tmp", "PYTHONHASHSEED": "0", "PYTHONDONTWRITEBYTECODE": "1"}
_OFFLINE = "export PIP_RETRIES=0 CARGO_NET_OFFLINE=true"  # or they would spend minutes on retries
_CHORE_S, _CHORE_KB = 600.0, 256 << 10

_PROGRAMS = """
for name in chmod chown find ln md5sum touch xargs; do
    command -v $name >/dev/null || { echo "it has no $name" >&2; exit 1; }
done
[ -d /tmp ] || mkdir -m 1777 /tmp
pwd
"""
# SWE-bench's images activate their environment in ~/.bashrc. It is read once, before the agent can edit it.
_VARIABLES = """
[ -f ~/.bashrc ] && [ ! ~ -ef . ] || exit 0
bash -c '. ~/.bashrc </dev/null >/dev/null 2>&1; export -p' || :
"""
# Any history may hold the answer, if only as the state before a bug was planted. So a repository is replaced
# by one whose only commit is the start. It keeps the latest tag, from which builds take their version.
_NEW_HISTORY = f"""
git() {{ command git -c core.compression=0 -c gc.auto=0 "$@"; }}
if [ -e .git ] && type -P git >/dev/null; then
    chown 0 . .git  # git refuses a repository of another user's
    tag=$(git describe --tags --abbrev=0)
    git ls-files -z --cached --ignored --exclude-standard >{shell.PRIVATE}/tracked
fi
find . -name .git -prune -exec rm -rf {{}} + || exit
(while [ "$PWD" != / ] && cd ..; do rm -rf .git || exit; done) || exit
[ -e {shell.PRIVATE}/tracked ] || exit 0
export GIT_AUTHOR_DATE='2000-01-01 00:00 +0000' GIT_COMMITTER_DATE='2000-01-01 00:00 +0000'
git init -q && git config user.name agent && git config user.email agent@sandbox && git add -A &&
    git update-index --add --remove -z --stdin <{shell.PRIVATE}/tracked &&
    git commit -q --allow-empty --no-verify -m Start && {{ [ -z "$tag" ] || git tag -a -m Start "$tag"; }}
"""


class ContainerSandbox(ContainerFiles):
    """Runs commands in a task's image. Files anywhere, installed packages and services last between them."""

    python = "python3"

    def __init__(
        self,
        config: SandboxConfig,
        task: Task,
        start: Callable[[], shell.Container],
        toolchains: Sequence[str] = (),
    ) -> None:
        """The programs of `toolchains`, which the container has mounted, are found after the image's own."""
        self._config, self._task = config, task
        self._more_path = "".join(f":{folder}/bin" for folder in toolchains)
        self._workdir = _checked(task.workdir) if task.workdir else "."
        self._is_set_up = False
        self._container = start()
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            self._workdir = self._chore(_PROGRAMS).decode(errors="surrogateescape").removesuffix("\n")
            if self._workdir == "/" and not (task.workdir or task.in_place):
                self._workdir = WORKSPACE
            if self._workdir == "/" and not task.in_place:
                raise BrokenTask("its workdir is /, which only an 'in_place' task can have")
            self._variables = self._chore(_VARIABLES).decode(errors="surrogateescape")
            undo.pop_all()
        self._is_set_up = True

    def run(self, argv: Sequence[str], *, stdin: str = "", link: Link | None = None) -> Outcome:
        """Runs a command in the workspace, under the limits. What it leaves in the background goes on."""
        process.check_command(argv)
        config, script = process.limits_for(self._config, link), self._script(argv)
        if link:
            script = f"{script} <{shell.LINKED}"
        is_local = config.kind != "kubernetes"
        with (
            cores.CORES.take(config.memory_mb) if is_local else contextlib.nullcontext(lambda: None) as asleep
        ):
            reply = shell.run(self._container, script, stdin.encode(errors="replace"), config, asleep, link)
        return process.outcome_of(*reply)

    def settle(self) -> None:
        """Replaces the history, unless the task is verified in place, and starts the task's services."""
        self._is_set_up = False
        if not self._task.in_place:
            self._chore(_NEW_HISTORY)
        if self._task.start_command:
            self._chore(self._script(["bash", "-c", self._task.start_command]))
        self._is_set_up = True

    def hand_to_verifier(self, output_kb: int) -> None:
        """Gives later commands the verifier's network, and that much room for their output."""
        if self._config.network == "verifier":
            self._container.connect()
            self._config = dataclasses.replace(self._config, network="all")
        self._config = dataclasses.replace(self._config, output_kb=output_kb)

    def close(self) -> None:
        """Removes the container."""
        self._container.close()

    def _enter(self) -> str:
        workdir = shlex.quote(self._workdir)
        return f"[ -d {workdir} ] || mkdir -p {workdir}; cd {workdir} || exit"

    def _script(self, argv: Sequence[str]) -> str:
        limits = f"ulimit -c 0 -f {MAX_BUILD_MB << 10} -d {self._config.memory_mb << 10}"
        offline = _OFFLINE if self._config.network != "all" else ""
        path = f"PATH=$PATH{shlex.quote(self._more_path)}"
        return "\n".join(
            [self._variables, path, offline, limits, self._enter(), f"exec -- {shlex.join(argv)}"]
        )

    def _chore(self, script: str, stdin: bytes = b"") -> bytes:
        config = dataclasses.replace(self._config, timeout_s=_CHORE_S, output_kb=_CHORE_KB)
        reply = shell.run(self._container, f"{self._enter()}\n{script}", stdin, config)
        if not (reply.status or reply.stdout.cut):
            return reply.stdout.data()
        cause = reply.stderr.text().strip()[-300:] or reply.over or f"status {reply.status}"
        if not self._is_set_up:
            raise SandboxError(f"cannot set up the image {self._task.image!r}: {cause}")
        if reply.timed_out or "No space left" in cause:
            raise SandboxError(
                f"cannot use the container's files: {'timed out' if reply.timed_out else cause}"
            )
        # The programs worked at the start, so the commands that have run since are to blame.
        raise InputError(f"the workspace cannot be used: {'it is too large' if reply.stdout.cut else cause}")


def _checked(workdir: str) -> str:
    if not (workdir.startswith("/") and workdir.isprintable()):
        raise BrokenTask(f"its workdir {workdir!r:.80} is not an absolute path")
    return "/" + posixpath.normpath(workdir).lstrip("/")
