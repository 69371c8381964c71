"""Lets a command in a sandbox reach one server in this process, and nothing else.

The server has no port. `relay.py` listens inside the sandbox, and its connections travel over the command's
own stdin and stdout, which is the one channel that bubblewrap, containers and pods all have.
"""

import base64
import collections
import contextlib
import inspect
import json
import re
import socket
from collections.abc import Callable, Mapping

from swe17_jax.protocols import Outcome, Sandbox
from swe17_jax.sandbox import relay

_SOURCE = inspect.getsource(relay)
_LINE = re.compile(rb"(\d{1,9}) ([A-Za-z0-9+/=]*)")
_MAX_LINE_BYTES = 1 << 17
_MAX_CONNECTIONS = 256
# Less than a pipe holds is ever on its way in. Writing more could block us, while a container's engine is
# blocked in writing to us.
_PIECE_BYTES, _UNACKNOWLEDGED = 8 << 10, 4
_STALLED_S = 30.0  # a connection whose server reads nothing for so long is closed


class Tunnel:
    """Implements `protocols.Link`. `serve` is given the server's end of each new connection.

    The code in the sandbox can write anything in place of the relay's lines, so bad ones are dropped.
    """

    def __init__(self, serve: Callable[[socket.socket], object], timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self.spent_s = 0.0
        self.is_waiting = False
        self.should_stop = False
        self._serve = serve
        self._connections: dict[int, socket.socket] = {}
        self._partial = b""  # the start of a line
        self._lines: collections.deque[bytes] = collections.deque()  # to be sent
        self._on_their_way = -1  # the first line is not acknowledged

    def run(
        self, sandbox: Sandbox, command: str, variables: Mapping[str, str], addresses: Mapping[str, str]
    ) -> Outcome:
        """Runs a shell command with these variables, in `addresses` of which `relay.ADDRESS` is filled in."""
        order = {"command": command, "variables": dict(variables), "addresses": dict(addresses)}
        self._lines.append(json.dumps(order).encode())
        try:
            return sandbox.run([sandbox.python, "-I", "-S", "-c", _SOURCE], link=self)
        finally:
            for number in list(self._connections):
                self._close(number)

    def hear(self, data: bytes) -> None:
        """Takes a piece of the relay's output."""
        *lines, partial = (self._partial + data).split(b"\n")
        self._partial = partial[-_MAX_LINE_BYTES:]
        for found in filter(None, map(_LINE.fullmatch, lines)):
            with contextlib.suppress(ValueError):
                self._deliver(int(found[1]), base64.b64decode(found[2]))

    def lines_to_send(self) -> list[bytes]:
        """What the server has written, as far as the relay has room for it."""
        for number, connection in list(self._connections.items()):
            connection.setblocking(False)
            try:
                while data := connection.recv(_PIECE_BYTES):
                    self._lines.append(b"%d %s" % (number, base64.b64encode(data)))
            except BlockingIOError:
                continue
            except OSError:
                pass
            self._close(number)
        count = min(len(self._lines), _UNACKNOWLEDGED - self._on_their_way)
        self._on_their_way += count
        return [self._lines.popleft() for _ in range(count)]

    def _deliver(self, number: int, data: bytes) -> None:
        if not number:
            self._on_their_way = max(self._on_their_way - 1, 0)
            return
        if data and number not in self._connections and len(self._connections) < _MAX_CONNECTIONS:
            self._connections[number], theirs = socket.socketpair()
            self._serve(theirs)
        elif data and number not in self._connections and len(self._lines) < _MAX_CONNECTIONS:
            self._lines.append(b"%d " % number)  # it is one too many
        if not (data and (connection := self._connections.get(number))):
            self._close(number)
            return
        try:
            connection.settimeout(_STALLED_S)
            connection.sendall(data)
        except OSError:
            self._close(number)

    def _close(self, number: int) -> None:
        if connection := self._connections.pop(number, None):
            connection.close()
            self._lines.append(b"%d " % number)
