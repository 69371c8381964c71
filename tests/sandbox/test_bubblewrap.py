"""What bubblewrap adds to the contract, and what happens where it cannot run."""

import contextlib
import os
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import swe17_jax
from swe17_jax.errors import SandboxError
from swe17_jax.sandbox import SandboxConfig, bubblewrap, check_sandbox, open_sandbox


@pytest.fixture
def sandbox():
    with contextlib.closing(open_sandbox(SandboxConfig())) as sandbox:
        yield sandbox


def test_no_network(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"import socket; socket.create_connection({server.getsockname()})"
        argv = [sandbox.python, "-S", "-c", code]
        assert "ConnectionRefusedError" in sandbox.run(argv).stderr
        with contextlib.closing(open_sandbox(SandboxConfig(kind="unisolated"))) as bare:
            assert bare.run([bare.python, *argv[1:]]).exit_code == 0


def test_host_files_and_packages_are_absent(sandbox, tmp_path):
    base = sysconfig.get_path("purelib", vars={"base": sys.base_prefix})
    folders = [tmp_path, Path(swe17_jax.__file__).parent, sysconfig.get_path("purelib"), base]
    (tmp_path / "run.json").touch()
    for folder in folders:
        assert sandbox.run(["ls", "-A", str(folder)]).stdout == ""


def test_only_the_workspace_and_tmp_are_writable(sandbox):
    folders = ["/", "/dev", "/usr/bin", f"{sys.base_prefix}/lib", "/workspace", "/tmp", "/dev/shm"]
    script = 'for folder; do if [ -w "$folder" ]; then echo "$folder"; fi; done'
    assert sandbox.run(["sh", "-c", script, "sh", *folders]).stdout.split() == folders[-3:]


def test_fixed_paths_and_no_capabilities(sandbox):
    outcome = sandbox.run(["sh", "-c", "pwd; echo $HOME; grep CapEff /proc/self/status"])
    assert outcome.stdout.split() == ["/workspace", "/tmp", "CapEff:", "0" * 16]


def test_compiled_standard_modules_load(sandbox):
    assert sandbox.run([sandbox.python, "-S", "-c", "import decimal, hashlib, zlib"]).stderr == ""


def test_a_new_session_does_not_outlive_the_command(sandbox):
    script = "setsid sh -c 'exec 9>lock; flock 9; touch held; sleep 999' >/dev/null 2>&1 &"
    assert sandbox.run(["sh", "-c", script + " until [ -e held ]; do sleep 0.01; done"]).exit_code == 0
    assert sandbox.run(["flock", "-n", "lock", "true"]).exit_code == 0


def test_killed_from_outside(sandbox, monkeypatch):
    class Killed(subprocess.Popen):
        def poll(self):
            self.polls = getattr(self, "polls", 0) + 1
            if self.polls == 10:
                os.kill(self.pid, 9)
            return super().poll()

    monkeypatch.setattr(subprocess, "Popen", Killed)
    with pytest.raises(SandboxError, match=r"signal 9|status -9"):
        sandbox.run(["sleep", "999"])


def test_missing_bwrap_names_the_flag(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxError, match=r"(?s)not installed.*--sandbox\.kind=unisolated"):
        check_sandbox(SandboxConfig())
    check_sandbox(SandboxConfig(kind="unisolated"))


def test_failing_bwrap_gives_its_own_reason(monkeypatch, tmp_path):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions' >&2\nexit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxError, match=r"(?s)bwrap: No permissions.*--sandbox\.kind=unisolated"):
        check_sandbox(SandboxConfig())


def test_an_interpreter_in_a_home_folder_exposes_only_its_libraries(monkeypatch, tmp_path):
    for folder in ("lib/python3.11/site-packages", "envs/other"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.setattr(sys, "base_prefix", str(tmp_path))
    args = " ".join(bubblewrap._read_only_mounts.__wrapped__(())) + " "
    assert f"--ro-bind {tmp_path}/lib " in args and f"--tmpfs {tmp_path}/lib/python3.11/site-packages" in args
    assert f"{tmp_path} " not in args and "envs/other" not in args
