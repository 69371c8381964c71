"""What every kind of sandbox does."""

import contextlib
import dataclasses
import fcntl
import os
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from swe17_jax.errors import InputError, SandboxError
from swe17_jax.protocols import Outcome
from swe17_jax.records import Kind, Node, Task
from swe17_jax.sandbox import SandboxConfig, check_sandbox, open_sandbox
from tests.support.containers import CONTAINERS, container, image, pod, podman  # noqa: F401

LOCAL = ("bubblewrap", "unisolated")
only_local = pytest.mark.parametrize("kind", LOCAL, indirect=True)
only_lasting = pytest.mark.parametrize("kind", CONTAINERS, indirect=True)


@pytest.fixture(params=[*LOCAL, *CONTAINERS])
def kind(request):
    """The config and the task that choose it."""
    if request.param in LOCAL:
        return SandboxConfig(kind=request.param), Task("t", "", {}, {})
    config, build = request.getfixturevalue(request.param)
    return config, Task("t", "", {}, {}, image=build())


@pytest.fixture
def host(tmp_path, monkeypatch):
    """The folder in which workspaces are made."""
    folder = tmp_path / "sandboxes"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def make(kind, host):
    config, task = dataclasses.replace(kind[0], timeout_s=60), kind[1]
    with contextlib.ExitStack() as stack:
        yield lambda **limits: stack.enter_context(
            contextlib.closing(open_sandbox(dataclasses.replace(config, **limits), task))
        )


def sh(sandbox, script):
    return sandbox.run(["sh", "-c", script])


def python(sandbox, code):
    return sandbox.run([sandbox.python, "-S", "-c", code])


def test_check_passes_and_leaves_nothing(kind, host):
    config, task = kind
    check_sandbox(config, [task])
    assert not list(host.iterdir())


def test_streams_and_exit_code(make):
    outcome = make().run(["sh", "-c", 'cat; echo "$0" >&2; exit 3', "a  $b"], stdin="é\r\n")
    assert outcome == Outcome(3, "é\r\n", "a  $b\n", timed_out=False)


def test_large_stdin_that_nobody_reads(make):
    assert make().run(["true"], stdin="x" * 1_000_000).exit_code == 0


def test_unknown_command_fails_without_breaking_the_sandbox(make):
    assert make().run(["no-such-command"]).exit_code == 127


def test_files_last_between_commands_and_are_not_shared(make):
    sandbox = make()
    sandbox.write("a/b/c.txt", "a longer text")
    sandbox.write("a/b/c.txt", "é\r\n")
    sh(sandbox, "cp a/b/c.txt $TMPDIR/d; chmod 0 .")
    assert sh(sandbox, "tee d <$TMPDIR/d").stdout == sandbox.read("d") == "é\r\n"
    assert sh(make(), "ls -A; ls -A $TMPDIR").stdout == ""


@only_local
@pytest.mark.parametrize(("ending", "timed_out"), [("", False), ("time.sleep(999)", True)])
def test_no_process_outlives_a_command(make, host, ending, timed_out):
    code = f"""
import fcntl, os, time
lock = open("lock", "w")
fcntl.flock(lock, fcntl.LOCK_EX)
if os.fork() == 0:
    time.sleep(999)
print("hi", flush=True)
{ending}
"""
    outcome = python(make(timeout_s=0.7 if timed_out else 60), code)
    assert (outcome.stdout, outcome.timed_out, outcome.exit_code != 0) == ("hi\n", timed_out, timed_out)
    with next(host.glob("*/workspace/lock")).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # free only once the child is dead


@only_lasting
def test_services_and_files_anywhere_last_but_a_command_that_times_out_does_not(make):
    sandbox = make(timeout_s=2)
    service = "while echo noise && echo noise >&2; do if [ -e ask ]; then mv ask answer; fi; done"
    sh(sandbox, f"echo a >/bin/new; chmod 700 /bin/new; {service} &")
    assert sh(sandbox, "flock held sleep 999").timed_out
    script = "flock held touch ask; until [ -e answer ]; do sleep 0.01; done; stat -c %a /bin/new"
    assert sh(sandbox, script) == Outcome(0, "700\n", "", timed_out=False)
    assert sandbox.read("answer") == ""


@only_lasting
def test_a_command_cannot_break_the_sandbox_and_so_escape_its_score(make):
    sandbox = make(timeout_s=2)
    for script in ("kill -9 -1", "kill -TERM -1 1 $PPID", "kill -STOP $$", "rm -rf /.swe17 $PWD"):
        sh(sandbox, script)
        assert sh(sandbox, "echo hi") == Outcome(0, "hi\n", "", timed_out=False), script
    sh(sandbox, "rm /bin/cat")
    assert sh(sandbox, "true").exit_code == 126
    with pytest.raises(InputError, match="lacks"):
        sandbox.files()


def test_any_node_is_put_and_found_again_and_no_link_is_followed(make):
    sandbox = make()
    sh(sandbox, "mkdir d gone; echo kept >d/f; echo old >run; chmod 755 run; ln -s d link; ln -s d was")
    assert list(sandbox.nodes(["link/f", "absent", "../x"])) == []
    before = sandbox.digests(sandbox.walk(lambda *_: False))
    nodes = {
        "-a b\n'$(c)\\\udcff": Node(Kind.FILE, bytes(range(256)) * 999, 0o640),
        "new": Node(Kind.FOLDER, b"", 0o700),
        "to": Node(Kind.LINK, b"-no where", 0o777),
        "was/f": Node(Kind.FILE, b""),
    }
    sandbox.put(nodes | {"run": "new\n", "gone": None, "link/f": None})
    assert dict(sandbox.nodes([*nodes, "run"])) == nodes | {"run": Node(Kind.FILE, b"new\n", 0o755)}
    after = sandbox.digests(sandbox.walk(lambda *_: False))
    assert {path for path, _ in before.items() ^ after.items()} == {*nodes, "run", "gone", "was"}
    sandbox.put({path: "x" * 256 * 999 for path in list(nodes)[:1]})
    assert sandbox.digests(after) != after


def test_background_process_does_not_hold_the_call(make):
    assert sh(make(), "sleep 999 & echo hi") == Outcome(0, "hi\n", "", timed_out=False)


def test_endless_output_is_bounded(make):
    outcome = make(timeout_s=0.3, output_kb=1).run(["yes"])
    assert outcome.timed_out and outcome.stdout.startswith("y\ny\n") and len(outcome.stdout) < 1100


def test_long_output_keeps_head_and_tail(make):
    outcome = python(make(output_kb=1), "import os; [os.write(f, b'a' * 600 + b'z' * 600) for f in (1, 2)]")
    assert outcome.stdout == outcome.stderr == "a" * 512 + "\n[176 bytes cut]\n" + "z" * 512


def test_bad_bytes_are_replaced_in_output_and_kept_in_files(make):
    sandbox = make()
    assert sh(sandbox, r"printf '\377' | tee f").stdout == "\ufffd"
    sandbox.write("g", sandbox.read("f"))
    assert dict(sandbox.nodes(["g"]))["g"].data == b"\xff"


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no limit on address space")
def test_huge_allocation_fails(make):
    outcome = python(make(memory_mb=128), "bytes(200 << 20)")
    assert outcome.exit_code == 1 and "MemoryError" in outcome.stderr


def test_huge_file_fails(make):
    outcome = python(make(), "open('f', 'w').truncate(1 << 36)")
    assert outcome.exit_code == 1 and "too large" in outcome.stderr


@pytest.mark.parametrize("victim", ["$$", "0"])
def test_killing_itself_or_its_group_is_a_failed_command(make, victim, monkeypatch):
    # Another test may fill a container's memory at this very moment.
    monkeypatch.setattr("swe17_jax.sandbox.procfs.out_of_memory_kills", lambda: 0)
    outcome = sh(make(), f"kill -9 {victim}")
    assert outcome.exit_code != 0 and not outcome.timed_out


def test_environment_is_fixed(make, monkeypatch):
    monkeypatch.setenv("HOST_SETTING", "x")
    env = make().run(["env"]).stdout
    assert "HOST_SETTING" not in env and "PYTHONHASHSEED=0\n" in env


def test_own_session(make):
    assert int(python(make(), "import os; print(os.getsid(0))").stdout) != os.getsid(0)


@pytest.mark.parametrize("path", ["../x", "/x", "a/../../x", "", "a//b", "./a", "a\0", "a\\b", "x" * 256])
def test_bad_paths_are_refused(make, path):
    sandbox = make()
    with pytest.raises(InputError, match="path"):
        sandbox.write(path, "")
    with pytest.raises(InputError, match="path"):
        sandbox.read(path)


@pytest.mark.parametrize("path", ["file", "link/outside", "link/new", "fifo", "folder"])
def test_only_regular_files_are_read_or_written(make, tmp_path, path):
    outside = tmp_path / "outside"
    outside.write_text("kept")
    sandbox = make()
    script = f"ln -s '{outside}' file && ln -s '{tmp_path}' link && mkfifo fifo && mkdir folder"
    assert sh(sandbox, script).exit_code == 0
    with pytest.raises(InputError):
        sandbox.read(path)
    with pytest.raises(InputError):
        sandbox.write(path, "changed")
    assert outside.read_text() == "kept" and not (tmp_path / "new").exists()


def test_missing_file(make):
    with pytest.raises(InputError, match="does not exist"):
        make().read("a/b")


def test_close_removes_deep_and_locked_folders(make, host):
    sandbox = make()
    code = "import os\nos.mkdir('locked', 0)\nfor _ in range(1100): os.mkdir('d'); os.chdir('d')"
    assert python(sandbox, code).exit_code == 0
    sandbox.close()
    assert not list(host.iterdir())
    with pytest.raises(SandboxError):
        sandbox.run(["true"])
    with pytest.raises(SandboxError):
        sandbox.write("a", "")


@only_local
def test_full_disk_is_a_broken_sandbox(make, host, monkeypatch):
    full = shutil.disk_usage(host)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: full)
    with pytest.raises(SandboxError, match="is full"):
        make().run(["false"])


def test_threads(make):
    sandboxes = [make() for _ in range(6)]
    with ThreadPoolExecutor(4) as pool:
        outputs = pool.map(lambda n: sandboxes[n].run(["cat"], stdin=str(n)).stdout, range(6))
    assert list(outputs) == [str(n) for n in range(6)]


@pytest.mark.parametrize(
    "setting",
    [{"kind": "docker"}, {"timeout_s": 0}, {"timeout_s": float("nan")}, {"memory_mb": 1}, {"output_kb": 0}],
)
def test_bad_config(setting):
    with pytest.raises(InputError, match=f"sandbox.{next(iter(setting))}"):
        SandboxConfig(**setting)


def test_files_lists_regular_files_and_follows_no_link(make, monkeypatch):
    sandbox = make()
    sh(sandbox, "mkdir -p a/b; touch z a/b/c; ln -s /usr/bin folder; ln -s z link; mkfifo pipe")
    assert sandbox.files() == ["a/b/c", "z"]
    monkeypatch.setattr("swe17_jax.sandbox.folder.MAX_FILES", 6)
    with pytest.raises(InputError, match="more than 6 files"):
        sandbox.files()


def test_python_on_the_path_is_the_graders_and_leaves_no_bytecode(make):
    sandbox = make()
    sandbox.write("m.py", "import sys; print(sys.version)")
    assert sh(sandbox, "python -c 'import m'; python3 m.py").stdout == f"{sys.version}\n" * 2
    assert sandbox.files() == ["m.py"]
