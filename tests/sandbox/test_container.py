"""What a container adds to the contract. A start is slow, so one command often shows several things."""

# ruff: noqa: F811

import contextlib
import dataclasses
import fcntl
import json
import os
import subprocess
import sys
import tempfile
import time

import pytest

from swe17_jax.errors import BrokenTask, SandboxError
from swe17_jax.grading.verifier import Verifier
from swe17_jax.protocols import Outcome
from swe17_jax.records import Task, as_text
from swe17_jax.sandbox import SandboxConfig, check_sandbox, open_sandbox
from swe17_jax.sandbox.config import MAX_PROCESSES
from tests.support.images import image, podman  # noqa: F401

FILES = {
    "a.py": "n = 1\n",
    ".hidden": "",
    ".git/HEAD": "the answer",
    "vendor/.git": "gitdir: elsewhere",
    "/repo/.git/HEAD": "the answer",
    "/opt/env/bin/tool": "#!/bin/sh\necho tool",
    "/opt/home/.bashrc": "echo noise; cd /; export PATH=/opt/env/bin:$PATH",
}


@pytest.fixture
def repo(image):
    return image(FILES, "/repo/app", 'ENV HOME=/opt/home SETTING=own\nUSER 1234\nENTRYPOINT ["false"]')


@pytest.fixture
def config(podman):
    return SandboxConfig(container=podman, timeout_s=60)


@pytest.fixture(autouse=True)
def host(tmp_path, monkeypatch):
    """The folder in which workspaces are made."""
    (tmp_path / "sandboxes").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "sandboxes"))
    return tmp_path / "sandboxes"


@pytest.fixture
def fake(tmp_path, monkeypatch):
    """Installs a script as an engine, on a PATH that has no real one."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(name, inspect="exit 1", info="", run=""):
        log = f'echo "$@" >>{tmp_path}/{name}.log'
        (tmp_path / name).write_text(
            f"#!/bin/sh\n{log}\ncase $1 in image) {inspect};; info) {info};; run) {run};; esac\n"
        )
        (tmp_path / name).chmod(0o755)
        return tmp_path / f"{name}.log"

    return install


FOUND = f"echo '{json.dumps([{'Id': 'sha256:1', 'Config': {'WorkingDir': ''}}])}'"


def task(name, **fields):
    return Task("t", "", {}, {}, image=name, **fields)


def opened(config, name, **fields):
    return contextlib.closing(open_sandbox(config, task(name, **fields)))


def sh(sandbox, script):
    outcome = sandbox.run(["sh", "-ec", script])
    assert (outcome.exit_code, outcome.stderr) == (0, "")
    return outcome.stdout.split()


def test_the_image_gives_files_and_environment_but_no_history(config, repo):
    with opened(config, repo) as sandbox:
        assert sandbox.files() == [".hidden", "a.py"] and sandbox.read("a.py") == "n = 1\n"
        script = "pwd; tool; echo $SETTING; find /repo -name HEAD; mkdir /tests /logs; rm /bin/sh"
        assert sh(sandbox, script) == ["/repo/app", "tool", "own"]
        assert sandbox.run(["sh", "-c", "test -e /tests || exit 125"]) == Outcome(125, "", "", False)


def test_the_tasks_workdir_wins_and_its_bashrc_is_not_read(config, repo):
    with opened(config, repo, workdir="/opt/home/") as sandbox:
        assert sandbox.files() == [".bashrc"]
        assert sh(sandbox, "pwd; command -v tool || :") == ["/opt/home"]


def test_isolation(config, image, monkeypatch):
    monkeypatch.setenv("https_proxy", "http://name:password@proxy.invalid")
    with opened(config, image()) as sandbox:
        script = "pwd; ls /sys/class/net; grep -E 'CapEff|NoNewPrivs' /proc/self/status; echo $https_proxy"
        assert sh(sandbox, script) == ["/workspace", "lo", "CapEff:", f"{0xEB:016x}", "NoNewPrivs:", "1"]


@pytest.mark.skipif(os.geteuid() != 0, reason="a plain user may have no control groups")
def test_processes_and_their_total_memory_are_limited(config, image):
    script = (
        "cd /sys/fs/cgroup; cat pids.max memory.max 2>/dev/null || cat */pids.max */memory.limit_in_bytes"
    )
    with opened(config, image(), memory_mb=2000) as sandbox:
        assert sh(sandbox, script) == [str(MAX_PROCESSES), str(2000 << 20)]


@pytest.mark.parametrize("ending", ["", "sleep 999"])
def test_files_are_handed_back_to_a_plain_user(config, image, host, monkeypatch, ending):
    user = os.geteuid()
    monkeypatch.setattr(os, "geteuid", lambda: user or 1000)
    with opened(dataclasses.replace(config, timeout_s=1 if ending else 60), image()) as sandbox:
        outcome = sandbox.run(["sh", "-c", f"mkdir d /tmp/d; chown 7 d /tmp/d && echo ok; {ending}"])
        if "Invalid argument" in outcome.stderr:
            pytest.skip("this user has no subordinate ids")
        assert outcome.stdout == "ok\n"
        assert [path.stat().st_uid for path in host.glob("*/*/d")] == [user, user]


def test_no_container_outlives_a_killed_swe17(config, image, host):
    code = f"""
from swe17_jax.records import Task
from swe17_jax.sandbox import SandboxConfig, open_sandbox
sandbox = open_sandbox({config!r}, Task("t", "", {{}}, {{}}, image={image()!r}))
sandbox.run(["flock", "lock", "sh", "-c", "touch held; sleep 999"])
"""
    with subprocess.Popen([sys.executable, "-c", code], env={**os.environ, "TMPDIR": str(host)}) as child:
        while not list(host.glob("*/workspace/held")):
            assert child.poll() is None
            time.sleep(0.05)
        child.kill()
    with next(host.glob("*/workspace/lock")).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # free only once the command is dead


def test_a_task_is_graded_in_its_image(config, repo):
    def change(old, new):
        return f"--- a/a.py\n+++ b/a.py\n@@ -1 +1 @@\n-n = {old}\n+n = {new}\n"

    given = task(
        repo,
        files_patch=change(1, 2),
        solution_patch=change(2, 3),
        tests_patch="--- /dev/null\n+++ b/check.py\n@@ -0,0 +1 @@\n+import a; assert a.n == 3\n",
        command="tool && python check.py",
    )
    verifier = Verifier(given, config)
    assert as_text(verifier.solution()) == {"a.py": "n = 3\n"}
    assert verifier.grade(verifier.solution()).reward == 1
    assert verifier.grade({}).reward == 0
    with pytest.raises(SandboxError, match="`podman pull localhost/absent:1`"):
        Verifier(dataclasses.replace(given, image="localhost/absent:1"), config).grade({})


def test_the_engine_that_has_the_image_is_chosen(fake):
    fake("docker")
    fake("podman", inspect=FOUND, run="exit 1")
    with opened(SandboxConfig(), "a") as sandbox, pytest.raises(SandboxError, match="podman cannot run"):
        sandbox.run(["true"])


@pytest.mark.parametrize(
    ("run", "message"),
    [
        ("echo 'no space' >&2; exit 125", "no space"),
        (r"printf '\0'; echo 'lost the daemon' >&2; exit 125", "status 125.*lost the daemon"),
        (r"printf '\0'", "status 0"),
    ],
)
def test_an_engines_failure_is_not_the_commands(fake, run, message):
    log = fake("docker", inspect=FOUND, run=run)
    with opened(SandboxConfig(), "a/b:1") as sandbox, pytest.raises(SandboxError, match=f"a/b:1.*{message}"):
        sandbox.run(["true"])
    assert log.read_text().splitlines()[-1].startswith("rm --force")


def test_no_engine_is_named_early(fake):
    tasks, config = [task(""), task("a/b:1")], SandboxConfig(kind="unisolated")
    check_sandbox(config, tasks[:1])
    with pytest.raises(SandboxError, match=r"(?s)'a/b:1' needs Docker or Podman, but neither.*pull a/b:1"):
        check_sandbox(config, tasks)
    with pytest.raises(SandboxError, match="container=other is not a program"):
        check_sandbox(SandboxConfig(container="other"), tasks)
    fake("docker", info="echo 'no daemon' >&2; exit 1")
    for start in (lambda: check_sandbox(config, tasks), lambda: open_sandbox(config, tasks[1])):
        with pytest.raises(SandboxError, match=r"(?s)'a/b:1'.*no daemon.*docker pull a/b:1"):
            start()
    fake("podman")
    check_sandbox(SandboxConfig(), tasks[1:])  # with no bwrap on this PATH
    with pytest.raises(SandboxError, match="bwrap is not installed"):
        check_sandbox(SandboxConfig(), tasks)


@pytest.mark.parametrize("name", ["--privileged", "a b", "a\n", "a\0", "$(a)"])
def test_a_bad_image_name_reaches_no_engine(fake, name):
    log = fake("docker", inspect=FOUND)
    with pytest.raises(BrokenTask, match="not the name of an image"):
        open_sandbox(SandboxConfig(), task(name))
    assert not log.exists()


@pytest.mark.parametrize("workdir", ["app", "/", "//", "/a/..", "/a:ro", "/a\0"])
def test_a_bad_workdir_is_refused(fake, workdir):
    fake("docker", inspect=FOUND)
    with pytest.raises(BrokenTask, match="workdir"):
        open_sandbox(SandboxConfig(), task("a", workdir=workdir))


def test_a_failed_copy_leaves_nothing(fake, host):
    fake("docker", inspect=FOUND, run="echo 'no /bin/sh' >&2; exit 127")
    with pytest.raises(SandboxError, match="no /bin/sh"):
        open_sandbox(SandboxConfig(), task("a", workdir="/app"))
    assert not list(host.iterdir())
