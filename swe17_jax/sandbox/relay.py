"""Runs a command, and carries its connections to one loopback port out of the sandbox.

This file is sent into the sandbox as text, so it imports nothing of ours and keeps to Python 3.6. `tunnel.py`
is its other end. Each line between the two is a connection's number, a space and some bytes in base64. A line
with no bytes closes the connection. The first line in is the command and its variables, as JSON, and each
later one is acknowledged with an empty line for the number 0.
"""

import binascii
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from typing import Any, Callable, Dict

ADDRESS = "{address}"  # in a variable that lists it, this stands for the port's URL

_connections: Dict[int, socket.socket] = {}
_writing = threading.Lock()


def _in_thread(work: Callable[..., None], *args: Any) -> None:
    threading.Thread(target=work, args=args, daemon=True).start()


def _send(number: int, data: bytes) -> None:
    with _writing:
        sys.stdout.buffer.write(b"%d %s" % (number, binascii.b2a_base64(data)))
        sys.stdout.buffer.flush()


def _accept(listener: socket.socket) -> None:
    number = 0
    while True:
        number += 1
        _connections[number], _ = listener.accept()
        _connections[number].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _in_thread(_carry_out, number)


def _carry_out(number: int) -> None:
    data = b"."
    while data:
        try:
            data = _connections[number].recv(1 << 16)
        except OSError:
            data = b""
        _send(number, data)
    _connections.pop(number).close()


def _carry_in() -> None:
    for line in sys.stdin.buffer:
        number, _, text = line.partition(b" ")
        data = binascii.a2b_base64(text)
        _send(0, b"")
        try:
            if data:
                _connections[int(number)].sendall(data)
            else:
                _connections[int(number)].shutdown(socket.SHUT_RDWR)
        except (KeyError, OSError):  # the command has closed it
            pass
    os.killpg(0, signal.SIGKILL)  # the host has died


def main() -> None:
    """Exits with the command's status. All of the command's output goes to stderr."""
    order = json.loads(sys.stdin.buffer.readline().decode())
    listener = socket.socket()
    listener.bind(("127.0.0.1", 0))
    listener.listen(64)
    address = "http://127.0.0.1:" + str(listener.getsockname()[1])
    variables = dict(order["variables"])
    variables.update({name: value.replace(ADDRESS, address) for name, value in order["addresses"].items()})
    command = subprocess.Popen(
        [b"bash", b"-c", order["command"].encode()],
        stdin=subprocess.DEVNULL,
        stdout=sys.stderr,
        env={**os.environb, **{name.encode(): value.encode() for name, value in variables.items()}},
    )
    _in_thread(_accept, listener)
    _in_thread(_carry_in)
    status = command.wait()
    os._exit(status if status >= 0 else 128 - status)


if __name__ == "__main__":
    main()
