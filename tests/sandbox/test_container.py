"""What a container adds to the contract. A start is slow, so one command often shows several things."""

# ruff: noqa: F811

import contextlib
import dataclasses
import os
import socket
import subprocess
import sys
import time

import pytest

from swe17_jax.errors import BrokenTask, InputError, SandboxError
from swe17_jax.grading.verifier import Verifier
from swe17_jax.protocols import Outcome
from swe17_jax.records import Task, as_text
from swe17_jax.sandbox import SandboxConfig, check_sandbox, open_sandbox, watch
from swe17_jax.sandbox.config import MAX_PROCESSES
from swe17_jax.sandbox.workspace import at_start
from tests.sandbox.test_contract import python
from tests.sandbox.test_totals import FORKS
from tests.support.containers import CONTAINERS, container, image, pod, podman  # noqa: F401

FILES = {
    "a.py": "n = 1\n",
    ".hidden": "",
    ".git/HEAD": "the answer",
    "vendor/.git": "gitdir: elsewhere",
    "/repo/.git/HEAD": "the answer",
    "/opt/env/bin/tool": "#!/bin/sh\necho tool",
    "/opt/home/.bashrc": "echo noise; cd /; export PATH=/opt/env/bin:$PATH",
}


@pytest.fixture(params=CONTAINERS)
def way(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def config(way):
    return way[0]


@pytest.fixture
def repo(way):
    return way[1](FILES, "/repo/app", 'ENV HOME=/opt/home SETTING=own\nUSER 1234\nENTRYPOINT ["false"]')


@pytest.fixture
def fake(tmp_path, monkeypatch):
    """Installs a script as an engine, on a PATH that has no real one."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(name, inspect="exit 1", info="", run="", pull=""):
        log = f'echo "$1 $2" >>{tmp_path}/{name}.log'
        cases = f"image) {inspect};; info) {info};; run) {run};; pull) {pull};;"
        (tmp_path / name).write_text(f"#!/bin/sh\n{log}\ncase $1 in {cases} esac\n")
        (tmp_path / name).chmod(0o755)
        return tmp_path / f"{name}.log"

    return install


def task(name, **fields):
    return Task("t", "", {}, {}, image=name, **fields)


def opened(config, name, **fields):
    return at_start(config, task(name, **fields))


def sh(sandbox, script):
    outcome = sandbox.run(["sh", "-ec", script])
    assert (outcome.exit_code, outcome.stderr) == (0, "")
    return outcome.stdout.split()


def change(old, new):
    return f"--- a/a.py\n+++ b/a.py\n@@ -1 +1 @@\n-n = {old}\n+n = {new}\n"


def test_the_image_gives_files_and_environment_but_no_history(config, repo):
    with opened(config, repo) as sandbox:
        assert sandbox.files() == [".hidden", "a.py"] and sandbox.read("a.py") == "n = 1\n"
        script = "pwd; tool; echo $SETTING; grep -r 'the answer' /repo || echo exit >~/.bashrc"
        assert sh(sandbox, script) == ["/repo/app", "tool", "own"]
        assert sandbox.run(["sh", "-c", "tool; exit 125"]) == Outcome(125, "tool\n", "", False)


def test_the_agent_gets_a_working_repository_with_no_future_in_it(config, way):
    history = """
        git init -q --template= && git config user.name a && git config user.email a@b
        git add -f . && git commit -qm old && git tag v1.2
        echo 'n = 99' >a.py && git commit -qam future && git tag v2 && git checkout -q v1.2
    """
    files = {"a.py": "n = 1\n", ".gitignore": "*.log\n", "tracked.log": ""}
    name = way[1](files, "/app")
    with contextlib.closing(open_sandbox(config, task(name))) as sandbox:
        sh(sandbox, f"{history}\ntouch built.log; echo 'n = 2' >a.py")  # as a planted bug would be
        sandbox.settle()
        assert sh(sandbox, "git status --short; git describe; git rev-list --all --count") == ["v1.2", "1"]
        assert sh(sandbox, "git ls-files") == sorted(files)
        assert sh(sandbox, "git cat-file --batch-all-objects --batch | grep -a '^n = '") == ["n", "=", "2"]
        assert sh(sandbox, "echo 3 >a.py; git commit -qam mine; git diff --name-only HEAD~") == ["a.py"]


def test_a_task_in_place_keeps_its_history_and_has_its_services(config, repo):
    start = "(until [ -e ask ]; do sleep 0.01; done; mv ask answer) &"
    with opened(config, repo, in_place=True, start_command=start) as sandbox:
        script = "touch ask; until [ -e answer ]; do sleep 0.01; done; cat .git/HEAD"
        assert sh(sandbox, script) == ["the", "answer"]
    with (
        pytest.raises(SandboxError, match=r"cannot set up.*no port"),
        opened(config, repo, start_command="echo no port >&2; false"),
    ):
        pass


def test_the_tasks_workdir_wins_and_its_bashrc_is_not_read(config, repo):
    with opened(config, repo, workdir="/opt/home/") as sandbox:
        assert sandbox.files() == [".bashrc"]
        assert sh(sandbox, "pwd; command -v tool || :") == ["/opt/home"]
    with pytest.raises(BrokenTask, match="workdir is /"):
        open_sandbox(config, task(repo, workdir="/a/.."))


def test_isolation(config, way, monkeypatch):
    if config.kind != "kubernetes":  # whose client would go through it
        monkeypatch.setenv("https_proxy", "http://name:password@proxy.invalid")
    with opened(config, way[1]()) as sandbox:
        script = "pwd; grep -E 'CapEff|NoNewPrivs' /proc/self/status; echo $https_proxy"
        assert sh(sandbox, script) == ["/workspace", "CapEff:", f"{0x200404FB:016x}", "NoNewPrivs:", "1"]
        assert sh(sandbox, "find /run /var -name token 2>/dev/null || :") == []


@pytest.mark.skipif(os.geteuid() != 0, reason="a plain user may have no control groups")
def test_processes_and_their_total_memory_are_limited(container):
    script = (
        "cd /sys/fs/cgroup; cat pids.max memory.max 2>/dev/null || cat */pids.max */memory.limit_in_bytes"
    )
    with opened(container[0], container[1](), memory_mb=2000) as sandbox:
        assert sh(sandbox, script) == [str(MAX_PROCESSES), str(2000 << 20)]


@pytest.mark.skipif(os.geteuid() != 0, reason="a plain user may have no control groups")
def test_running_out_of_memory_leaves_no_file_in_the_users_folder(container, monkeypatch, tmp_path):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    with opened(dataclasses.replace(container[0], memory_mb=128, timeout_s=3), container[1]()) as sandbox:
        assert python(sandbox, FORKS).exit_code
    assert not list(folder.iterdir())


@pytest.mark.skipif(os.geteuid() != 0, reason="a plain user's container may hide what it writes")
def test_files_anywhere_count_towards_the_limit(container, monkeypatch):
    monkeypatch.setattr("swe17_jax.sandbox.container_engine.MAX_BUILD_MB", 1)
    with opened(dataclasses.replace(container[0], disk_mb=30), container[1]()) as sandbox:
        outcomes = (sandbox.run(["sh", "-c", "head -c 3000000 /dev/zero >>/big"]) for _ in range(300))
        over = next(filter(None, (outcome.over for outcome in outcomes)))
        assert over == "more than 30 MB of files" and sh(sandbox, "rm /big; echo ok") == ["ok"]
        monkeypatch.setattr(watch, "MIN_FREE_BYTES", 1 << 62)
        with pytest.raises(SandboxError, match="is full"):
            sandbox.run(["sleep", "9"])


# It says which interfaces there are, and sends nothing.
INTERFACES = "grep -o '^ *[a-z0-9]*:' /proc/net/dev | grep -c -E 'eth|tap' || :"


@pytest.mark.parametrize(
    ("allowed", "fields", "agent", "verifier"),
    [
        ("off", {"in_place": True}, 0, 0),
        ("verifier", {"in_place": True}, 0, 1),
        ("verifier", {}, 0, 1),
        ("all", {}, 1, 1),
        ("all", {"in_place": True, "network_for": "nobody"}, 0, 0),
    ],
)
def test_who_gets_the_network(container, allowed, fields, agent, verifier):
    config, given = dataclasses.replace(container[0], network=allowed), task(container[1](), **fields)
    if allowed != "off" and (failure := bridge_failure(config.container, given.image)):
        pytest.skip(f"Podman cannot make a bridge here: {failure}")
    with at_start(config, given) as sandbox:
        assert sh(sandbox, INTERFACES) == [str(agent)]
    given = dataclasses.replace(given, command=f"[ $({INTERFACES}) = {verifier} ]")
    assert Verifier(given, config).grade({}).reward == 1


def bridge_failure(podman, name):
    limits = "--ulimit=nofile=1024", "--ulimit=nproc=1024"
    done = subprocess.run(
        [podman, "run", "--rm", "--network=bridge", *limits, name, "true"], capture_output=True
    )
    return done.stderr.decode()[-200:] if done.returncode else ""


@pytest.mark.parametrize(("allowed", "agent", "verifier"), [("off", 0, 0), ("verifier", 0, 1), ("all", 1, 1)])
def test_who_gets_the_network_without_an_image(allowed, agent, verifier):
    with socket.create_server(("127.0.0.1", 0)) as server:
        config = SandboxConfig(network=allowed)
        given = task("", command=f": </dev/tcp/127.0.0.1/{server.getsockname()[1]}")
        with at_start(config, given) as sandbox:
            assert (sandbox.run(["bash", "-c", given.command]).exit_code == 0) == agent
        assert Verifier(given, config).grade({}).reward == verifier


def test_a_task_that_needs_the_network_is_refused_by_name(capsys):
    needy = Task("needy", "", {}, {}, command="true", network_for="verifier")
    with pytest.raises(InputError, match="network=verifier allows: needy"):
        check_sandbox(SandboxConfig(), [needy])
    check_sandbox(SandboxConfig(), [needy, task("")])
    assert "needy" in capsys.readouterr().err
    with pytest.raises(SandboxError, match="'needy' needs the network"):
        Verifier(needy, SandboxConfig()).grade({})
    assert Verifier(needy, SandboxConfig(network="verifier")).grade({}).reward == 1
    with pytest.raises(SandboxError, match="network=all"):
        open_sandbox(SandboxConfig(network="verifier"), dataclasses.replace(needy, network_for="all"))


@pytest.mark.parametrize("work", ["sandbox.run(['yes'])", "time.sleep(999)"])
def test_no_container_outlives_a_killed_swe17(container, podman, work):
    code = f"""
import time
from swe17_jax.records import Task
from swe17_jax.sandbox import SandboxConfig, open_sandbox
sandbox = open_sandbox({container[0]!r}, Task("t", "", {{}}, {{}}, image={container[1]()!r}))
sandbox.run(["sh", "-c", "sleep 999 &"])
print(flush=True)
{work}
"""

    def containers():
        return subprocess.run([podman, "ps", "--all", "--quiet"], capture_output=True, check=True).stdout

    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as child:
        assert child.stdout.readline() and containers()
        child.kill()
    for _ in range(300):
        if not containers():
            return
        time.sleep(0.2)
    pytest.fail("the container is still there")


def test_a_task_is_graded_in_a_fresh_container(config, repo):
    given = task(
        repo,
        files_patch=change(1, 2),
        solution_patch=change(2, 3),
        solution_command="touch /installed",
        tests_patch="--- /dev/null\n+++ b/check.py\n@@ -0,0 +1 @@\n+import a; assert a.n == 3\n",
        command="tool && python check.py && [ ! -e /installed ]",
    )
    verifier = Verifier(given, config)
    assert as_text(verifier.solution()) == {"a.py": "n = 3\n"}
    assert verifier.grade(verifier.solution()).reward == 1
    assert verifier.grade({}).reward == 0
    with pytest.raises(SandboxError, match="localhost/absent:1"):
        Verifier(dataclasses.replace(given, image="localhost/absent:1"), config).grade({})


def test_the_engine_that_has_the_image_is_chosen_and_its_failure_is_named(fake):
    fake("docker")
    log = fake("podman", inspect="", run="echo 'no space' >&2; exit 125")
    with pytest.raises(SandboxError, match="podman cannot run 'a/b:1': no space"):
        open_sandbox(SandboxConfig(), task("a/b:1"))
    assert log.read_text().splitlines()[-1] == "rm --force"


def test_an_image_is_pulled_only_when_asked_for(fake, tmp_path, capfd):
    pulled = tmp_path / "pulled"
    log = fake("docker", inspect=f"[ -e {pulled} ]", pull=f"echo 'layer 1 of 2'; : >{pulled}", run="exit 1")
    with pytest.raises(SandboxError, match=r"--sandbox.pull, or run `docker pull a/b:1`"):
        open_sandbox(SandboxConfig(), task("a/b:1"))
    for _ in range(2):
        with pytest.raises(SandboxError, match="cannot run"):
            open_sandbox(SandboxConfig(pull=True), task("a/b:1"))
    out, err = capfd.readouterr()
    assert log.read_text().count("pull a/b:1") == 1 and not out and "layer 1 of 2" in err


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


@pytest.mark.parametrize(
    ("name", "workdir"),
    [*((name, "") for name in ("--privileged", "a b", "a\n", "a\0", "$(a)")), ("a", "app"), ("a", "/a\0")],
)
def test_a_bad_image_or_workdir_reaches_no_engine(fake, name, workdir):
    log = fake("docker", inspect="")
    with pytest.raises(BrokenTask, match="workdir" if workdir else "not the name of an image"):
        open_sandbox(SandboxConfig(), task(name, workdir=workdir))
    assert not log.exists()
