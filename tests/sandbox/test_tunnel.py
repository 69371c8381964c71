"""The tunnel, in every kind of sandbox."""

import contextlib
import dataclasses
import shlex
import threading

import pytest

from swe17_jax.records import Task
from swe17_jax.sandbox import SandboxConfig, open_sandbox
from swe17_jax.sandbox.relay import ADDRESS
from swe17_jax.sandbox.tunnel import Tunnel
from tests.support.containers import CONTAINERS, container, image, pod, podman  # noqa: F401

CONNECT = """
import os, socket, sys, threading, time
def connect():
    line = socket.socket()
    line.connect((b"127.0.0.1", int(os.environ["URL"].rpartition(":")[2])))
    return line
"""


@pytest.fixture(params=["bubblewrap", "unisolated", *CONTAINERS])
def sandbox(request):
    config, name = SandboxConfig(request.param if request.param not in CONTAINERS else "bubblewrap"), ""
    if request.param in CONTAINERS:
        config, build = request.getfixturevalue(request.param)
        name = build()
    with contextlib.closing(open_sandbox(config, Task("t", "", {}, {}, image=name))) as opened:
        yield opened


def in_thread(work):
    return lambda connection: threading.Thread(target=work, args=[connection], daemon=True).start()


def run(sandbox, tunnel, code):
    return tunnel.run(
        sandbox, f"python3 -c {shlex.quote(CONNECT + code)}", {"WORD": "é $x"}, {"URL": ADDRESS}
    )


def test_bytes_go_both_ways_on_several_connections_and_the_sandbox_goes_on(sandbox):
    def reverse(connection):
        with connection, connection.makefile("rb") as reader:
            connection.sendall(reader.read(1_000_000)[::-1])

    code = """
sent = [os.urandom(1_000_000) for _ in range(3)]
lines = [connect() for _ in sent]
for line, data in zip(lines, sent):
    line.sendall(data)
got = [line.makefile("rb").read() for line in lines]
print(got == [data[::-1] for data in sent], ascii(os.environ["WORD"]))
sys.exit(3)
"""
    outcome = run(sandbox, Tunnel(in_thread(reverse), 120), code)
    assert (outcome.exit_code, outcome.stderr) == (3, "True '\\xe9 $x'\n")
    assert sandbox.run(["sh", "-c", "echo next"]).stdout == "next\n"


def test_a_command_is_stopped_while_the_server_is_still_writing(sandbox):
    def flood(connection):
        with connection, contextlib.suppress(OSError):
            while True:
                connection.sendall(b"x" * 1000)
                threading.Event().wait(0.01)
                tunnel.should_stop = True

    tunnel = Tunnel(in_thread(flood), 120)
    assert run(sandbox, tunnel, "line = connect(); line.send(b'.'); time.sleep(300)").exit_code
    assert tunnel.spent_s < 100 and sandbox.run(["sh", "-c", "echo next"]).stdout == "next\n"


def test_little_is_sent_until_the_relay_has_taken_it():
    tunnel = Tunnel(lambda connection: connection.sendall(b"x" * 100_000), 1)
    tunnel.hear(b"1 aGk=\n")
    assert 0 < sum(map(len, tunnel.lines_to_send())) < 1 << 16 and not tunnel.lines_to_send()
    tunnel.hear(b"0 \n")
    assert len(tunnel.lines_to_send()) == 1


def test_lines_that_are_not_the_relays_are_dropped():
    served = []
    tunnel = Tunnel(served.append, 1)
    for piece in (b"words\n1 =\n1 a\n", b"x" * 500_000, b"\n2 aG", b"k=\n"):
        tunnel.hear(piece)
    assert [connection.recv(9) for connection in served] == [b"hi"]
    tunnel.hear(b"".join(b"%d aGk=\n" % number for number in range(3, 1000)))
    assert len(served) == 256


def test_a_container_has_the_toolchains_only_for_a_harness(container, tmp_path):  # noqa: F811
    (tmp_path / "bin").mkdir()
    for name in ("mine", "cat"):
        (tmp_path / "bin" / name).write_text("#!/bin/sh\necho mine\n")
        (tmp_path / "bin" / name).chmod(0o755)
    config = dataclasses.replace(container[0], toolchains=str(tmp_path))
    for for_harness, output in [(True, "mine\n"), (False, "")]:
        task = Task("t", "", {}, {}, image=container[1]())
        with contextlib.closing(open_sandbox(config, task, for_harness=for_harness)) as sandbox:
            assert sandbox.run(["sh", "-c", f"mine; cat /dev/null; touch {tmp_path}/new"]).stdout == output
    assert not (tmp_path / "new").exists()
