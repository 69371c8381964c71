"""The function tools, and the scripts that play them and the shell."""

import dataclasses
import json
import random

import pytest

from swe17_jax.agent import Environment
from swe17_jax.agent.config import AgentConfig
from swe17_jax.agent.function_tools import FunctionTools
from swe17_jax.agent.messages import calls_of
from swe17_jax.curation.demonstration_moves import Fix, script
from swe17_jax.curation.demonstrations import demonstrate
from swe17_jax.curation.journal import Journal
from swe17_jax.errors import InputError
from swe17_jax.records import Task
from swe17_jax.sandbox import SandboxConfig
from swe17_jax.sandbox.workspace import Workspace
from swe17_jax.tasks.files import dump_tasks, hold_out
from tests.agent.scripted import SUBMIT, TOKENIZER, play
from tests.agent.test_conversation import tokenizer_of
from tests.support.checkpoints import byte_tokenizer_files, write_tiny_model
from tests.support.commands import call

FIXED = '''class Calc:
    def add(self, a, b):
        """Sums."""
        return a + b

def add_one(a): ...
'''
TESTS = {"tests/test_calc.py": "import calc\ndef test_add(): assert calc.Calc().add(1, 2) == 3, 'no'"}
TASK = Task(
    "add",
    "Fix `Calc.add`.",
    {"src/calc.py": FIXED.replace("+", "-"), **TESTS},
    {"src/calc.py": FIXED},
    tests=TESTS,
    extra={"failing": ["tests/test_calc.py::test_add"]},
)


def edit(operator):
    return f"```edit\ndef add(self, a, b):\n    return a {operator} b\n```"


def test_the_function_tools_find_show_rewrite_and_test():
    steps = [
        (edit("+"), "Error: read a function first"),
        ("```search\nadd\n```", "src/calc.py Calc.add\nsrc/calc.py add_one"),
        ("```search\nsub\n```", "Nothing found."),
        ("```read ../calc.py\nCalc.add\n```", "Error: path '../calc.py' leaves the workspace"),
        ("```read src/calc.py\nadd\n```", "Error: src/calc.py has no function add"),
        ("```read src/calc.py\nCalc.add\n```", "def add(self, a, b):\n    return a - b"),
        (edit("-"), "Error: that changes nothing"),
        (edit("?"), "Error: that is not valid Python"),
        (edit("*"), "Edited."),
        ("```test\n```", "Failed: AssertionError: no"),
        (edit("+"), "Edited."),
        ("```test\n```", "Passed."),
    ]
    played = play(*(reply for reply, _ in steps), SUBMIT, environment=FunctionTools, task=TASK)
    episode = played.episode
    assert [m["content"] for m in episode.messages if m["role"] == "tool"] == [shown for _, shown in steps]
    assert episode.score == 1 and episode.diff.count("\n-") == 2  # the file's name, and the one line


def demonstration(tmp_path, environment, tokenizer=TOKENIZER, mistake_rate=0, task=TASK, **limits):
    agent, journal = AgentConfig(**limits), Journal(tmp_path / "journal", limits)
    sandbox = SandboxConfig(timeout_s=60)
    (row,) = demonstrate([task], tokenizer, environment, agent, sandbox, journal, mistake_rate, seed=1)
    replies = [message for message in row["messages"] if message["role"] == "assistant"]
    return row, [calls_of(m)[0].name + "?" * ("weight" in m) if calls_of(m) else "summary" for m in replies]


@pytest.mark.parametrize("model", ["smollm2", "qwen3_coder", "k2-thinking"])
def test_the_script_plays_the_real_tools_in_any_format(tmp_path, model):
    row, names = demonstration(tmp_path, FunctionTools, tokenizer_of(model), context=8000)
    assert names == ["search", "read", "edit", "test", "submit"] and row["reward"] == 1
    assert row["messages"][-2]["content"] == "Passed." and not any("token_ids" in m for m in row["messages"])


def test_a_mistake_is_played_but_not_trained_and_a_full_context_is_summarised(tmp_path):
    limits = {"context": 850, "max_tokens": 80, "observation_tokens": 80, "summary_tokens": 70}
    row, names = demonstration(tmp_path, FunctionTools, mistake_rate=1, **limits)
    assert names.count("edit?") == names.count("edit") == 1 and row["reward"] == 1
    before_the_fix = names[: names.index("edit")]
    last_summary = len(before_the_fix) - before_the_fix[::-1].index("summary")
    assert "read" in before_the_fix[last_summary:]  # it never rewrites what it cannot see


def test_the_shell_script_searches_reads_edits_and_tests(tmp_path):
    row, names = demonstration(tmp_path, Environment)
    results = [m["content"] for m in row["messages"] if m["role"] == "tool"]
    assert names == ["bash", "bash", "edit", "bash", "submit"]
    assert "./src/calc.py:2:" in results[0] and "return a - b" in results[1] and "1 passed" in results[3]


def test_the_shell_scripts_edits_turn_any_file_into_any_other():
    rng = random.Random(0)
    for _ in range(300):
        old, new = ("".join(rng.choices(["a\n", "b\n", "\n", "ab", " "], k=rng.randrange(12))) for _ in "12")
        files = {"f": old}
        workspace = Workspace(TASK, None)
        workspace.read, workspace.write = files.__getitem__, files.__setitem__
        for move in script(Environment, Fix(TASK, dict(files), {"f": new}), 0, rng):
            if move.call.name == "edit":
                Environment(TASK, workspace).edit(**move.call.arguments)
        assert files["f"] == new


def test_a_task_that_the_tools_cannot_solve_is_named(tmp_path):
    task = dataclasses.replace(TASK, solution={"src/calc.py": FIXED, "notes.txt": "x"})
    with pytest.raises(InputError, match=r"'add': the function tools cannot write notes\.txt"):
        demonstration(tmp_path, FunctionTools, task=task)


def test_the_command_leaves_out_what_a_run_would_evaluate_on(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tiny_model(tmp_path / "model", files=byte_tokenizer_files(), vocab_size=320)
    tasks = [
        dataclasses.replace(TASK, id=str(n), files={"src/calc.py": TASK.files["src/calc.py"]})
        for n in range(6)
    ]
    (tmp_path / "tasks.jsonl").write_bytes(dump_tasks(tasks))
    status, _, err = call(capsys, "tasks", "demonstrate", "--model=model", "--tasks=tasks.jsonl", "--out=d")
    assert status == 0, err
    written = [json.loads(line)["id"] for line in (tmp_path / "d").read_text().splitlines()]
    assert written == [task.id for task in hold_out(tasks)[0]] and len(written) < 6


def test_a_script_ends_though_each_reading_fills_the_context(tmp_path):
    limits = {"context": 730, "max_tokens": 80, "observation_tokens": 80, "summary_tokens": 30}
    row, names = demonstration(tmp_path, FunctionTools, **limits)
    assert names.count("read") == 2 and names.count("summary") >= 3 and row["reward"] == 1


def test_no_demonstration_submits_after_its_tests_failed(tmp_path):
    files = {**TASK.files, "tests/test_calc.py": "import a_missing_package"}
    with pytest.raises(InputError, match=r"do not pass after the fix: .*a_missing_package"):
        demonstration(tmp_path, FunctionTools, task=dataclasses.replace(TASK, files=files))


def test_hidden_tests_cannot_be_run():
    task = dataclasses.replace(TASK, files={"src/calc.py": FIXED})
    played = play("```test\n```", SUBMIT, environment=FunctionTools, task=task)
    assert "there are no tests in your folder" in played.shown[0]
