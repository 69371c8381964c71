"""The grader gets the tree that the agent left, and so does SWE-bench's harness, as far as git can say it."""

import contextlib
import dataclasses
import functools
import subprocess
import sys

import pytest

from swe17_jax.grading.predictions import diff_of, patch_of
from swe17_jax.records import Kind, Node, Task
from swe17_jax.sandbox import SandboxConfig, open_sandbox, workspace
from swe17_jax.sandbox.workspace import Workspace, apply_patch, at_start
from tests.agent.scripted import SUBMIT, bash, play

CONFIG = SandboxConfig(timeout_s=60)
LATIN = diff_of("latin.txt", None, Node(Kind.FILE, b"caf\xe9 1\n"))
TASK = Task("t", "Do it.", {"a": "1\n", "b": "2\n", "d/e": "3\n"}, {}, files_patch=LATIN, command="true")
EDITS = {
    "a mode": "chmod +x a",
    "a new script": "echo true > new; chmod 755 new",
    "a binary file": "printf 'a\\0\\377' > new",
    "another encoding": "sed -i s/1/2/ latin.txt",
    "links": "ln -s a new; ln -sf /etc/passwd b; ln -s nowhere dangling",
    "a file for a folder": "rm -r d; echo 4 > d",
    "a folder for a file": "rm a; mkdir a; echo 4 > a/new",
    "odd names": "echo 1 > 'back\\slash'; echo 2 > $'new\\nline'; echo 3 > $'\\xe9'",
    "an empty folder": "mkdir -p new/inner; chmod 500 new; rm d/e",
    "a private file": "chmod 600 a",
}
BEYOND_GIT = ("an empty folder", "a private file")
LIST = "find . -mindepth 1 -printf '%p %y %m %l\\n' | sort; find . -type f -print0 | sort -z | xargs -0 cksum"


def opened(task=TASK):
    return contextlib.closing(Workspace(task, functools.partial(open_sandbox, CONFIG)))


@pytest.mark.parametrize("name", EDITS)
def test_a_change_arrives_whole(name):
    with opened() as own:
        own.run(["bash", "-c", EDITS[name]])
        listing, submission = own.run(["bash", "-c", f"({LIST}) | cksum"]).stdout.strip(), own.submission()
    task = dataclasses.replace(TASK, command=f"[ \"$( ({LIST}) | cksum)\" = '{listing}' ]")
    assert play(bash(EDITS[name]), SUBMIT, task=task).episode.score == 1
    with at_start(CONFIG, task) as sandbox:
        assert sandbox.run(["bash", "-c", task.command]).exit_code == 1
        if name not in BEYOND_GIT:
            apply_patch(sandbox, patch_of(task, submission, CONFIG))
            assert sandbox.run(["bash", "-c", task.command]).exit_code == 0


def test_the_edit_tool_keeps_bytes_that_are_not_utf_8():
    task = dataclasses.replace(TASK, command="cmp latin.txt <(printf 'caf\\351 2\\n')")
    assert play("```edit latin.txt old=1\n2\n```", SUBMIT, task=task).episode.score == 1


def test_caches_are_left_out_and_large_builds_do_not_crowd_out_the_fix(monkeypatch):
    monkeypatch.setattr(workspace, "MAX_CHANGED_MB", 1)
    script = """mkdir target env __pycache__; touch target/CACHEDIR.TAG env/pyvenv.cfg __pycache__/a.pyc
        head -c 2000000 /dev/zero > large.o; head -c 9 /dev/zero > small.o; echo 4 > a; rm b; chmod u+s a"""
    with opened() as own:
        own.run(["bash", "-c", script])
        assert own.submission() == {
            "a": Node(Kind.FILE, b"4\n"),
            "b": None,
            "small.o": Node(Kind.FILE, bytes(9)),
        }
        assert own.changes() == {"a": "4\n", "b": None}


def test_a_build_from_before_the_last_edit_is_not_taken_as_fresh():
    task = dataclasses.replace(TASK, command="[ z.o -ot a ]")
    assert play(bash("head -c 9 /dev/zero > z.o; echo 4 > a"), SUBMIT, task=task).episode.score == 1


def test_a_plugin_that_hangs_does_not_keep_the_process_or_its_sandbox(tmp_path):
    code = """
import threading
from swe17_jax.agent import Environment
from tests.agent.scripted import SUBMIT, play
class Hangs(Environment):
    def submit(self) -> str:
        "Ends."
        self.bash("true")
        threading.Event().wait()
print(play(SUBMIT, environment=Hangs, total_tool_s=1).episode.stop)
"""
    command = ["env", f"TMPDIR={tmp_path}", sys.executable, "-c", code]
    assert subprocess.run(command, capture_output=True, text=True, timeout=120).stdout == "time_limit\n"
    assert not list(tmp_path.glob("swe17-sandbox-*"))
