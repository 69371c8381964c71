import os
import subprocess

import pytest

from swe17_jax.curation import bug_reports
from swe17_jax.curation import synth as synthesis
from swe17_jax.curation.check import check_task
from swe17_jax.curation.repo_files import read_tree
from swe17_jax.curation.synth import SynthConfig, synth
from swe17_jax.errors import InputError
from swe17_jax.grading.trial import Trial
from swe17_jax.records import Task
from swe17_jax.sandbox import SandboxConfig
from swe17_jax.tasks.files import load_tasks

SANDBOX = SandboxConfig(timeout_s=60)
CODE = """READY = True
assert READY

def is_on():
    return True   # for now

def is_spare():
    return False
"""
TESTS = "import lamp\ndef test_on():\n    assert lamp.is_on()\ndef test_never():\n    assert False\n"


def write(root, files):
    for path, content in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def test_only_bugs_that_the_tests_catch_become_tasks(tmp_path, capsys):
    root = write(tmp_path / "lamp", {"src/lamp.py": CODE, "tests/test_lamp.py": TESTS, "setup.py": "x = 1"})
    synth(SynthConfig(str(root), str(root / "tasks.jsonl"), sandbox=SANDBOX))
    out = capsys.readouterr().out
    assert "Kept 1 of 3 tasks" in out and "1 breaks_suite" in out and "1 not_caught" in out
    [task] = load_tasks(root / "tasks.jsonl")
    assert dict(task.files) == {"src/lamp.py": CODE.replace("True   #", "False   #"), "setup.py": "x = 1"}
    assert (task.solution, task.family) == ({"src/lamp.py": CODE}, "lamp:src/lamp.py:is_on")
    assert task.expected == ("tests/test_lamp.py::test_on",) and task.timeout_s >= 10
    assert "tests/test_lamp.py::test_on\n    assert False" in task.prompt and "src/" not in task.prompt
    assert check_task(task, SANDBOX, repeats=1).reason == ""
    assert "tasks.jsonl" not in read_tree(root, 1)


def test_a_flaky_test_is_not_expected_and_an_interrupted_run_resumes(tmp_path, monkeypatch):
    runs = []

    class Scripted:
        def __init__(self, task, config):
            self.is_clean = not task.solution

        def run(self, changes):
            runs.append(self.is_clean)
            if len(runs) == 5:
                raise KeyboardInterrupt
            return Trial(results={"steady": self.is_clean, "flaky": len(runs) != 2})

    monkeypatch.setattr(synthesis, "Verifier", Scripted)
    root = write(tmp_path / "lamp", {"lamp.py": CODE, "test_lamp.py": TESTS})
    config = SynthConfig(str(root), str(tmp_path / "out"), count=2, show_tests=True)
    with pytest.raises(KeyboardInterrupt):
        synth(config)
    synth(config)
    tasks = load_tasks(config.out)
    assert runs.count(True) == 3 and [task.expected for task in tasks] == [("steady",)] * 2
    assert "test_lamp.py" in tasks[0].files and tasks[0].repo is tasks[1].repo


def test_a_prompt_shows_neither_the_changed_line_nor_its_place():
    task = Task("t", "-", {"m.py": "x = 1\nreturn a - b\n"}, {"m.py": "x = 1\nreturn a + b\n"})
    message = 'assert 3 == 1\n  return a-b\nFile "m.py", line 2\nm.py:2: warning\n<A at 0x7f0123456789>'
    prompt = bug_reports._prompt(task, 1, [bug_reports._symptom(task, "t[return a + b]", message)])
    assert prompt.endswith("\nt\n    assert 3 == 1\n    <A at 0x...>")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"lamp.py": CODE}, "has no tests"),
        ({"test_lamp.py": TESTS}, "no Python code"),
        ({"lamp.py": CODE, "vendor/lamp.py": CODE, "test_lamp.py": TESTS}, "no Python code"),
        (
            {"lamp.py": "import wick\n", "test_lamp.py": TESTS},
            "(?s)No module named 'wick'.*--sandbox.packages",
        ),
    ],
)
def test_a_repository_that_cannot_be_used_is_refused_with_the_cause(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        synth(SynthConfig(str(write(tmp_path / "r", files)), str(tmp_path / "out"), sandbox=SANDBOX))
    assert os.listdir(tmp_path) == ["r"]


def test_a_tree_holds_only_the_source(tmp_path):
    kept = {"a.py": "é\r\n", "pkg/build/__init__.py": "", "pkg/secrets.py": "", "pkg/keep.log": ""}
    dropped = (
        *(".env", "prod.env", "config/credentials.json", "id_rsa", "build/lib/a.py", "a.py.orig"),
        *("env/pyvenv.cfg", "env/a.py", "a.egg-info/PKG-INFO", "pkg/x.log", "data/a.py", "mine.py", "a\\b"),
    )
    others = {
        ".gitignore": "*.log\n/data/\n",
        "pkg/.gitignore": "!keep.log\n",
        "a.so": b"\0",
        "b.txt": b"\xe9",
    }
    key = "-----BEGIN " + "PRIVATE KEY-----\n" + "A" * 64
    root = write(tmp_path / "r", {**kept, **dict.fromkeys(dropped, "x"), **others, "server.txt": key})
    subprocess.run(["git", "init", "-q", root], check=True)
    write(root, {".git/info/exclude": "mine.py\n"})
    write(tmp_path, {"outside/b.py": "x"})
    (root / "link").symlink_to(tmp_path / "outside")
    (root / "link.py").symlink_to(tmp_path / "outside/b.py")
    os.mkfifo(root / "pipe")
    assert read_tree(root, 1) == kept


def test_a_source_distribution_keeps_what_its_checkout_ignored(tmp_path):
    write(tmp_path, {".gitignore": "_version.py\n", "_version.py": ""})
    assert read_tree(tmp_path, 1) == {}
    assert "_version.py" in read_tree(write(tmp_path, {"PKG-INFO": ""}), 1)


def test_a_tree_with_too_much_text_is_refused(tmp_path):
    write(tmp_path, {"a.bin": b"\0" * 2**21, "a.txt": "é" * 300_000})
    assert list(read_tree(tmp_path, 1)) == ["a.txt"]
    with pytest.raises(InputError, match=r"more than 1 MB of text \(reached at b.txt\)"):
        read_tree(write(tmp_path, {"b.txt": "é" * 300_000}), 1)
    with pytest.raises(InputError, match="is not a folder"):
        read_tree(tmp_path / "a.txt", 1)
