"""The sandbox of a task that names an image. Each command gets a new container around the same two folders.

So no command can break the shell that the next one needs, and the kernel ends all that it started.
"""

import contextlib
import dataclasses
import os
import posixpath
import resource
import secrets
import tempfile
from collections.abc import Sequence

from swe17_jax.errors import BrokenTask, SandboxError
from swe17_jax.protocols import Outcome
from swe17_jax.sandbox import container_engine, process
from swe17_jax.sandbox.base import WORKSPACE, FolderSandbox
from swe17_jax.sandbox.config import MAX_BUILD_MB, MAX_PROCESSES, SandboxConfig
from swe17_jax.sandbox.watch import Disk

_CHORE_S = 600.0  # to copy a workspace out of its image, or to take back its files

_OPTIONS = (
    *("--rm", "--pull=never", "--network=none", "--hostname=sandbox", "--log-driver=none"),
    *("--entrypoint=/bin/sh", "--init=false", "--no-healthcheck", "--stop-timeout=0"),
    *("--user=0:0", "--security-opt=no-new-privileges", "--cap-drop=ALL"),
    # What root needs to treat the image's files and users as its own. Both engines' defaults include them.
    *(f"--cap-add={name}" for name in ("CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "SETGID", "SETUID")),
    *("--env=TMPDIR=/tmp", "--env=PYTHONHASHSEED=0", "--env=PYTHONDONTWRITEBYTECODE=1"),
    # Podman's defaults may be above our own hard limits, and then nothing starts.
    *(
        f"--ulimit={name}={min(n for n in (resource.getrlimit(limit)[1], 1 << 15) if n > 0)}"
        for name, limit in (("nofile", resource.RLIMIT_NOFILE), ("nproc", resource.RLIMIT_NPROC))
    ),
    # Both engines would pass on the host's proxies, whose addresses can hold passwords.
    *(
        f"--env={case(f'{kind}_proxy')}="
        for kind in ("http", "https", "ftp", "all", "no")
        for case in (str.lower, str.upper)
    ),
)

# On the host. A container outlives its client, but stdin ends if swe17 dies, even by SIGKILL.
# The removal is repeated while the client lives, since it may not have made the container yet.
_WATCH = """
exec 3<&0 </dev/null
{
    read -r _ <&3
    tries=60
    while kill -0 $$ && [ $((tries -= 1)) != 0 ]; do "$1" rm --force --volumes "$0"; sleep 1; done
    "$1" rm --force --volumes "$0"
} >/dev/null 2>&1 &
exec "$@" 3<&-
"""

# Process 1 of the container. $0 is not empty if files must be handed back to the user who runs swe17.
# The status goes to a file too, because an engine reports its own failures with the same numbers.
# The first line lets the watch find this process.
_INIT = """# {name}
[ $$ = 1 ] && {start} || exit
owner=$(stat -c %u:%g /.swe17/stdin 2>/dev/null)
(exec "$@" </.swe17/stdin)
status=$?
kill -9 -1 2>/dev/null
[ -z "$0" ] || chown -hR "$owner" "$PWD" /tmp >/dev/null 2>&1
echo $status >/.swe17/status
exit $status
"""

# SWE-bench's images activate their environment in ~/.bashrc. One in the workspace would be the agent's.
_ACTIVATE = """
if command -v bash >/dev/null && [ -f ~/.bashrc ] && [ ! ~ -ef . ]; then
    exec bash -c '. ~/.bashrc </dev/null >/dev/null 2>&1; cd "$0" && exec "$@"' "$PWD" "$@"
fi
exec "$@"
"""

# Copies the folder $0 to the current one, and prints the .git folders above it.
_COPY = """
[ -d "$0" ] || exit 0
out=$PWD
cd -P "$0" && rm -rf .git && find . -name .git -prune -exec rm -rf {} + && cp -a . "$out" || exit
while [ "$PWD" != / ] && cd ..; do
    if [ -d .git ]; then echo "${PWD%/}/.git"; fi
done
"""


class ContainerSandbox(FolderSandbox):
    """Runs commands in a task's image, with Docker or Podman. The workspace is a copy of its workdir."""

    python = "python3"

    def __init__(self, config: SandboxConfig, image: str, workdir: str) -> None:
        self._image = container_engine.find_image(config.container, image)
        given = workdir or self._image.workdir.rstrip("/")
        self._workdir = posixpath.normpath(given or WORKSPACE)
        self._is_copy = bool(given)
        plain = self._workdir.isprintable() and ":" not in self._workdir  # which separates a mount's fields
        if not (plain and self._workdir.startswith("/") and self._workdir.strip("/")):
            raise BrokenTask(f"its workdir {given!r:.80} is not an absolute path below /, without ':'")
        self._history: list[str] = []  # the .git folders above the workdir, which commands must not see
        self._disk: Disk | None = None
        super().__init__(config)
        self._disk = Disk(self._root, max(config.disk_mb, MAX_BUILD_MB), counts_all_writes=True)

    def close(self) -> None:
        """Removes the workspace, including files that the container's root still owns."""
        super().close()
        if os.path.exists(self._root):  # a command kept its files from being handed back
            with contextlib.suppress(SandboxError, OSError):
                self._chore(["true"], self._root, "/.swe17/root")
            super().close()

    def _furnish(self) -> None:
        os.chmod(self._tmp, 0o1777)
        os.mkdir(f"{self._root}/empty")
        if self._is_copy:
            argv = ["/bin/sh", "-c", _COPY, self._workdir]
            self._history = self._chore(argv, self._workspace, "/.swe17/copy").splitlines()

    def _run(self, argv: Sequence[str], stdin: bytes) -> Outcome:
        # Of two mounts at one place, the later is kept: the workspace may be /tmp.
        folders = {"/tmp": self._tmp, self._workdir: self._workspace}
        volumes = [f"{path}:{place}:z" for place, path in folders.items()]
        volumes += [f"{self._root}/empty:{place}:ro,z" for place in self._history]
        memory = f"{self._config.memory_mb}m"
        options = [
            *(f"--volume={volume}" for volume in volumes),
            *(f"--workdir={self._workdir}", f"--pids-limit={MAX_PROCESSES}"),
            *(f"--memory={memory}", f"--memory-swap={memory}"),
        ]
        script = f"{process.limits(self._config, MAX_BUILD_MB)} || exit{_ACTIVATE}"
        plain_user = os.geteuid() != 0
        outcome = self._contain(
            options, ["/bin/sh", "-c", script, "sh", *argv], stdin, self._config, plain_user
        )
        if (outcome.timed_out or outcome.over) and plain_user:
            self._chore(["true"], self._root, "/.swe17/root")
        return outcome

    def _chore(self, argv: Sequence[str], path: str, place: str) -> str:
        """Runs a command of ours in the host's folder `path`, and hands back all that is there."""
        options = [f"--volume={path}:{place}:z", f"--workdir={place}"]
        config = dataclasses.replace(self._config, timeout_s=_CHORE_S, output_kb=64)
        outcome = self._contain(options, argv, b"", config, hand_back=True)
        if outcome.exit_code:
            reason = "it timed out" if outcome.timed_out else outcome.stderr.strip()[-300:]
            raise SandboxError(f"cannot set up {self._workdir} from the image {self._image.name!r}: {reason}")
        return outcome.stdout

    def _contain(
        self, options: list[str], argv: Sequence[str], stdin: bytes, config: SandboxConfig, hand_back: bool
    ) -> Outcome:
        """Runs a command in a new container. With `hand_back`, its files go to the user who runs swe17."""
        image = self._image
        name = f"swe17-{secrets.token_hex(8)}"
        with contextlib.ExitStack() as stack:
            source = stack.enter_context(tempfile.NamedTemporaryFile(dir=self._root))
            status = stack.enter_context(tempfile.NamedTemporaryFile(dir=self._root))
            source.write(stdin)
            source.flush()
            lifeline = os.pipe()
            for end in lifeline:
                stack.callback(os.close, end)
            init = _INIT.format(name=name, start=process.START)
            command = [
                *("/bin/sh", "-c", _WATCH, name, image.engine, "run", f"--name={name}", *_OPTIONS, *options),
                *(f"--volume={source.name}:/.swe17/stdin:ro,z", f"--volume={status.name}:/.swe17/status:z"),
                *(image.id, "-c", init, "y" if hand_back else "", *argv),
            ]
            try:
                outcome = process.run(
                    command,
                    stdin=lifeline[0],
                    cwd="/",
                    env=os.environ,
                    config=config,
                    disk=self._disk,
                    marker=f"/bin/sh\0-c\0# {name}",
                )
                stopped = outcome.timed_out or outcome.over
                if not stopped and status.read(8) != b"%d\n" % outcome.exit_code:
                    raise SandboxError(f"it broke off (status {outcome.exit_code}) {outcome.stderr[-300:]}")
            except BaseException as error:
                with contextlib.suppress(SandboxError):  # the first failure says more
                    container_engine.remove(image.engine, name)
                if isinstance(error, SandboxError):
                    raise SandboxError(f"{image.engine} cannot run {image.name!r}: {error}") from None
                raise
        if stopped:
            container_engine.remove(image.engine, name)
        return outcome
