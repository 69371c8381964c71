"""Runs commands in a container that lasts, through one bash process whose streams stay open.

Asking an engine or a cluster to start each command would cost several tenths of a second. The shell also ends
when its input does, so a container does not outlive the host that opened it.
"""

import secrets
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from swe17_jax.errors import SandboxError
from swe17_jax.protocols import Link
from swe17_jax.sandbox.config import SandboxConfig
from swe17_jax.sandbox.process import KILLED, Capture
from swe17_jax.sandbox.watch import LOOK_S, Watch

STDOUT, STDERR = 1, 2
PRIVATE = "/.swe17"  # emptied before each command
LINKED = f"{PRIVATE}/linked"  # where a script reads the lines of its link
_ANSWER_S = 120.0  # for the shell to begin a command, or to end one that it was told to stop
_CANNOT_RUN = 126

# A request is a line with a token and the size of its input, and then a script that ends in a NUL. The shell
# answers with the token and "+" on both streams, takes the input, and runs the script. Meanwhile "s" stops
# the script and "k" kills every process. The token and the status end both streams. A newline confirms it.
# A line for the script's link lies between "ii" and ".". Some versions of bash can lose one character when a
# `read` times out, so that mark is doubled, and the other orders are repeated.
#
# Output passes through pipes of the command's own, so that a service which it leaves running can neither
# block nor write into a later answer.
SHELL = f"""
exec 8<&0 9>&2 </dev/null 2>/dev/null
set -m
trap : HUP INT QUIT TERM USR1 USR2 PIPE ALRM
relay_out() {{ cat <&5 3>&- 4>&- & out=$!; }}
relay_err() {{ cat <&6 >&9 3>&- 4>&- & err=$!; }}
while read -r token size <&8 && IFS= read -r -d '' script <&8; do
    if ! {{ rm -rf {PRIVATE} && mkdir {PRIVATE} && mkfifo {PRIVATE}/{{out,err,none,linked}} && cat && head; }}
    then
        printf %s- "$token"
        continue
    fi
    exec 3<>{PRIVATE}/out 4<>{PRIVATE}/err 5<{PRIVATE}/out 6<{PRIVATE}/err 7<>{LINKED}
    printf %s+ "$token" >&9
    printf %s+ "$token"
    head -c "$size" <&8 >{PRIVATE}/in
    relay_out
    relay_err
    (exec 3>&- 4>&- 5<&- 6<&- 7>&- 8<&- 9>&-; set +m; eval "$script") \\
        <{PRIVATE}/in >{PRIVATE}/out 2>{PRIVATE}/err &
    job=$! looks=0
    while kill -0 $job; do
        ((++looks < 100)) && pause=0.005 || pause=0.05
        order=
        read -r -N 1 -t $pause order <&8
        case $?$order in
            0s) kill -9 -$job ;;
            0k) kill -9 -1 ;;
            *i) IFS= read -r line <&8; line=${{line#i}}; printf '%s\\n' "${{line%.}}" >&7 ;;
            1) break 2 ;;
        esac
    done
    wait $job
    status=$?
    # The command may have stopped or killed the relays. One that is dying needs a moment to be seen dead.
    ((status > 128)) && read -r -t 0.05 -u 7 7<>{PRIVATE}/none
    kill -CONT $out || relay_out
    kill -CONT $err || relay_err
    printf '%s%03d' "$token" $status >&3
    printf '%s%03d' "$token" $status >&4
    line=.
    while [[ $line == *. ]]; do read -r line <&8 || break 2; done
    kill -9 $out $err
    wait $out $err
    exec 3>&- 4>&- 7>&-
    cat <&5 >/dev/null 8<&- 9>&- &
    cat <&6 >/dev/null 8<&- 9>&- &
done
kill -9 -1
"""


class Killed(SandboxError):
    """The shell was ended by what ran in the container. `over` names the limit that was passed, if any."""

    def __init__(self, over: str = "") -> None:
        super().__init__(over)
        self.over = over


class Container(Protocol):
    """A container in which `SHELL` runs. Its methods raise SandboxError if it is lost."""

    def send(self, data: bytes) -> None:
        """Writes to the shell's input."""

    def receive(self, timeout_s: float) -> list[tuple[int, bytes]]:
        """What the shell has written, as pieces of STDOUT and STDERR. Empty if nothing came in time."""

    def watch(self, config: SandboxConfig) -> Watch:
        """Begins to hold a command to its limits."""

    def connect(self) -> None:
        """Gives it the network."""

    def close(self) -> None:
        """Removes it."""


class Reply(NamedTuple):
    """How a script ended."""

    status: int
    stdout: Capture
    stderr: Capture
    timed_out: bool = False
    over: str = ""


class _Stream:
    """Finds what lies between the two tokens of one stream."""

    def __init__(self, token: bytes, limit: int, link: Link | None = None) -> None:
        self._token, self._pending = token, b""
        self.capture = Capture(limit, link)
        self.sign = b""  # which follows the first token
        self.status: int | None = None

    def add(self, data: bytes) -> None:
        self._pending += data
        if not self.sign:
            _, found, rest = self._pending.partition(self._token)
            if not (found and rest):
                self._pending = self._pending[-1000:]
                return
            self.sign, self._pending = rest[:1], rest[1:]
        if self.status is None:
            before, found, rest = self._pending.partition(self._token)
            # What may be the start of the token is held back. It holds no newline.
            end = len(before) if found else max(len(before) - len(self._token), before.rfind(b"\n") + 1)
            self.capture.add(self._pending[:end])
            self._pending = self._pending[end:]
            if len(rest) >= 3:
                self.status = int(rest[:3]) if rest[:3].isdigit() else KILLED

    @property
    def unframed(self) -> str:
        """The end of what came in place of a token."""
        return self._pending.decode(errors="replace").strip()[-300:]


def run(
    container: Container,
    script: str,
    stdin: bytes,
    config: SandboxConfig,
    asleep: Callable[[], None] = lambda: None,
    link: Link | None = None,
) -> Reply:
    """Runs a bash script under the limits of `config`. Calls `asleep` when it is seen to sleep."""
    token, limit = secrets.token_hex(16).encode(), config.output_kb << 10
    streams = {STDOUT: _Stream(token, limit, link), STDERR: _Stream(token, limit)}
    stdout, stderr = streams[STDOUT].capture, streams[STDERR].capture

    def pump(deadline: float = float("inf")) -> None:
        if time.monotonic() > deadline:
            raise SandboxError(f"the container does not answer. {streams[STDERR].unframed}".strip())
        for number, data in container.receive(LOOK_S):
            streams[number].add(data)

    def is_running() -> bool:
        return any(stream.status is None for stream in streams.values())

    try:
        container.send(b"%s %d\n%s\0" % (token, len(stdin), script.encode(errors="surrogateescape")))
        deadline = time.monotonic() + _ANSWER_S
        while not streams[STDOUT].sign:
            pump(deadline)
        if streams[STDOUT].sign != b"+":
            stderr.add(b"The container lacks rm, mkdir, mkfifo, cat or head, so nothing can run in it.\n")
            return Reply(_CANNOT_RUN, stdout, stderr)
        container.send(stdin)
        watch = container.watch(config)
        while is_running() and not watch.ends(link):
            for line in link.lines_to_send() if link else ():
                container.send(b"ii%s.\n" % line)
            pump()
            watch.look(link)
            if watch.asleep:
                asleep()
        stopped, deadline = is_running(), time.monotonic() + _ANSWER_S
        while is_running():
            container.send(b"k" if watch.over else b"s")
            pump(deadline)
        container.send(b"\n")
    except Killed as killed:
        return Reply(KILLED, stdout, stderr, over=killed.over)
    if stopped:
        return Reply(KILLED, stdout, stderr, timed_out=not watch.over, over=watch.over)
    watch.finish()
    return Reply(streams[STDOUT].status or 0, stdout, stderr, over=watch.over)
