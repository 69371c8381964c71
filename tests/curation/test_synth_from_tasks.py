import json

import pytest

from swe17_jax.commands import dispatch
from swe17_jax.curation.check import check_task
from swe17_jax.curation.synth import SynthConfig, synth
from swe17_jax.errors import InputError
from swe17_jax.sandbox import SandboxConfig
from swe17_jax.tasks.files import load_tasks

SANDBOX = SandboxConfig(timeout_s=60)
CODE = "def is_on():\n    return True\n\ndef is_spare():\n    return False\n"
CASES = {"cases": [{"function": "lamp:is_on", "args": [], "expect": True}]}
TESTS = {"test_lamp.py": "import lamp\ndef test_on():\n    assert lamp.is_on()\n"}
REPO = {"repo": {"name": "lamp", "files": {"wick.py": "x = 1\n"}, "tests": TESTS}}


def row(name, **fields):
    return {"id": name, "prompt": "Write a lamp.", "files": {}, "solution": {"lamp.py": CODE}, **fields}


def write(path, *rows):
    path.write_text("".join(json.dumps(each) + "\n" for each in rows))
    return str(path)


@pytest.mark.parametrize("verifier", [CASES, {"tests": TESTS}, REPO])
def test_the_bug_that_the_verifier_catches_becomes_a_sound_task(tmp_path, capsys, verifier):
    source = write(tmp_path / "in", row("lamp", solution={"lamp.py": CODE, "README": "A lamp"}, **verifier))
    dispatch(["tasks", "synth", f"--tasks={source}", f"--out={tmp_path}/out", "--sandbox.timeout_s=60"])
    assert "(1 not_caught)" in capsys.readouterr().out
    [task] = load_tasks(tmp_path / "out")
    shared = verifier.get("repo", {}).get("files", {})
    assert dict(task.files) == {"lamp.py": CODE.replace("True", "False"), "README": "A lamp", **shared}
    assert (task.solution, task.family) == ({"lamp.py": CODE}, "lamp")
    assert task.prompt.startswith("Write a lamp.\n\n") and "bug" in task.prompt
    assert check_task(task, SANDBOX, repeats=1).reason == ""


def test_tasks_take_turns_until_the_count_is_reached(tmp_path):
    cases = [{"function": "m:add", "args": [7, 3], "expect": 11}]
    solution = {"m.py": "def add(a, b):\n    return a + b + 1\n"}
    source = write(tmp_path / "in", *(row(name, solution=solution, cases=cases) for name in "abc"))
    synth(SynthConfig(tasks=source, out=str(tmp_path / "out"), count=3, sandbox=SANDBOX))
    assert sorted(task.family for task in load_tasks(tmp_path / "out")) == ["a", "b", "c"]


def test_sources_that_cannot_be_used_are_named(tmp_path, capsys):
    source = write(
        tmp_path / "in",
        row("bare", solution={}, **CASES),
        row("script", solution_command="true", **CASES),
        row("wrong", cases=[{"function": "lamp:is_on", "args": [], "expect": "never"}]),
    )
    with pytest.raises(InputError, match="no task was kept"):
        synth(SynthConfig(tasks=source, out=str(tmp_path / "out"), sandbox=SANDBOX))
    out = capsys.readouterr().out
    assert "bare: no_solution" in out and "script: patched" in out and "2 solution_fails" in out
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.parametrize("given", [{}, {"repo": "r", "tasks": "t"}])
def test_it_takes_one_input(given):
    with pytest.raises(InputError, match="one of --repo and --tasks"):
        synth(SynthConfig(out="out", **given))
