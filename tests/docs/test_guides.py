"""Runs the shell and Python blocks of the first run and the guides, in order, in one folder.

Commands run in this process, which saves importing JAX for each. One that ends in `&` gets its own.
"""

import contextlib
import gzip
import io
import json
import re
import runpy
import shlex
import string
from pathlib import Path

import jax
import pytest

from swe17_jax.commands import dispatch
from swe17_jax.model import load_model
from swe17_jax.presets import tiny
from swe17_jax.presets.tiny_tasks import arithmetic_tasks
from swe17_jax.tasks.files import dump_tasks, hold_out, load_tasks
from tests.docs.pages import GUIDES, ROOT, blocks_of
from tests.support.commands import finish, start
from tests.support.lamp import write_lamp

# The blocks that cannot run here, by their page and their first words. Their `swe17` lines must still parse.
NOT_RUN = {
    ("first-run.md", "sudo apt-get install"): "installs packages",
    ("guides/harness.md", "pip install --target deps openai"): "installs packages",
    ("guides/harness.md", "pip install --target deps mini"): "installs packages",
    ("guides/many-machines.md", "gcloud storage buckets create"): "needs Google Cloud",
    ("guides/many-machines.md", "pip install -e '.[cuda-plan]'"): "needs both compilers, and the hub",
    ("guides/many-machines.md", "# On the server's machine"): "needs a bucket and a vLLM server",
    ("guides/benchmark.md", "pip install -e '.[swebench]'"): "needs SWE-bench's images",
}

ONE_STEP = "--steps=1 --train.groups_per_step=1 --engine.slots=4 --rollout.eval_samples=1"
TINY = f"{ONE_STEP} --eval_tasks=few.jsonl"
# All that differs from the pages: stand-ins for what cannot be downloaded, and less work.
# Each text on the left is replaced wherever it occurs. Of two values for one flag, the later counts.
SUBSTITUTES = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "model",
    "path/to/your/model": "model",
    "path/to/your/repository": "lamp",
    "swe17 run --preset=tiny\n": f"swe17 run --preset=tiny {TINY}\n",
    "--steps=5": ONE_STEP,
    "tasks check": "tasks check --repeats=1",
    "tasks harden": "tasks harden --mutants=3 --inputs=6 --min_cases=3",
    "tasks calibrate": "tasks calibrate --engine.slots=4",
    "--samples=1\n": "--samples=1 --engine.slots=4\n",
    "--samples=4": "--samples=1 --engine.slots=4",
    # A random model solves nothing, so its run can take no step, and only evaluates.
    "--agent.max_turns=10 --agent.context=4096": "--agent.max_turns=2 --agent.context=1024 "
    "--agent.max_tokens=4 --agent.observation_tokens=32 --agent.summary_tokens=8 --engine.slots=4",
    "--episodes=tidy.jsonl": "--episodes=tidy.jsonl --samples=1",
    "--run_dir=runs/tidy": "--run_dir=runs/tidy --steps=0 --rollout.eval_samples=1",
    "tasks demonstrate": "tasks demonstrate --mistake_rate=0",
    "--optimizer.learning_rate=3e-4": "--optimizer.learning_rate=0.01 --steps=80",
    # It has learned its demonstrations by heart, so only a hot sampler makes some episodes fail.
    "--run_dir=runs/mine\nswe17 episodes": f"--run_dir=runs/mine {ONE_STEP} "
    "--sampling.top_p=1 --sampling.temperature=1.3\nswe17 episodes",
    # The arms start from the first run's model, which saves a warm start each.
    "--steps=40": "--steps=2",
    "--objective=grpo.py:Grpo": f"--objective=grpo.py:Grpo --model=my_model {TINY}",
    "lockstep=True": "lockstep=True, model='my_model', eval_tasks='few.jsonl', steps=1, "
    "**{'train.groups_per_step': 1, 'engine.slots': 4, 'rollout.eval_samples': 1}",
}
WARM_START_STEPS = 150  # half of the tiny preset's, for which there is no flag
HUMANEVAL = {
    "task_id": "HumanEval/0",
    "prompt": 'def double(x):\n    """Returns twice x."""\n',
    "entry_point": "double",
    "canonical_solution": "    return 2 * x\n",
    "test": "def check(candidate):\n    assert candidate(2) == 4\n    assert candidate(5) == 10\n",
}

BLOCKS = [block for page in GUIDES for block in blocks_of(page) if block.language != "text"]
SKIPPED = [b for b in BLOCKS if any(b.page == page and b.text.startswith(first) for page, first in NOT_RUN)]


def swe17(*args):
    """Runs a command that must succeed, and returns what it printed."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert dispatch(list(args)) == 0, args
    return out.getvalue()


class Reader:
    """Types the blocks as a reader would, and keeps what each page printed."""

    def __init__(self):
        self.variables, self.background = {}, []
        self.printed = dict.fromkeys(GUIDES, "")

    def follow(self, block):
        for old, new in SUBSTITUTES.items():
            block = block._replace(text=block.text.replace(old, new))
        if block.language == "python":
            self.printed[block.page] += self.python(block.text)
        else:
            assert block.language == "sh", f"{block.page} has a block in {block.language!r}"
            self.printed[block.page] += "".join(map(self.shell, block.lines))

    def python(self, code):
        """A block that begins with a file's name, in a comment, is saved under that name."""
        named = re.match(r"# (\w+\.py)\n", code)
        path = Path(named[1] if named else "example.py")
        path.write_text(code)
        with contextlib.redirect_stdout(io.StringIO()) as out:
            runpy.run_path(str(path))
        return out.getvalue()

    def shell(self, line):
        match shlex.split(string.Template(line).substitute(self.variables)):
            case ["swe17", *args, "&"]:
                self.background.append(start(*args))
            case ["swe17", "preflight", *args]:  # it counts the devices, of which this process hides seven
                return finish("preflight", *args)[0]
            case ["swe17", *args]:
                return swe17(*args)
            case ["wait"]:
                for process in self.background:
                    process.communicate(timeout=1800)
                    assert process.returncode == 0
            case [assignment] if "=" in assignment:
                name, _, value = assignment.partition("=")
                self.variables[name] = value
            case _:
                pytest.fail(f"cannot run {line!r}; list its block in NOT_RUN")
        return ""


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    """What each page printed. The current folder is then the one in which the pages were followed."""
    folder, reader, device = tmp_path_factory.mktemp("guides"), Reader(), jax.devices()[:1]
    write_lamp(folder)
    (folder / "few.jsonl").write_bytes(dump_tasks(arithmetic_tasks()[1][:4]))
    (folder / "HumanEval.jsonl.gz").write_bytes(gzip.compress(json.dumps(HUMANEVAL).encode()))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(jax, "devices", lambda: device)
        patch.setattr(tiny, "WARM_START_STEPS", WARM_START_STEPS)
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # as in this process
        try:
            for block in BLOCKS:
                if block not in SKIPPED:
                    reader.follow(block)
        finally:
            for process in reader.background:
                process.kill()
        yield reader.printed


def rows_of(path):
    return list(map(json.loads, Path(path).read_text().splitlines()))


def metrics_of(run_dir):
    return list(map(json.loads, swe17("report", f"--run_dir={run_dir}", "--json").splitlines()))


def test_every_guide_is_followed_and_the_tables_above_are_current():
    guides = {f"guides/{path.name}" for path in ROOT.glob("docs/guides/*.md")}
    assert set(GUIDES) == {"first-run.md", *guides}
    assert len(SKIPPED) == len(NOT_RUN)
    assert [old for old in SUBSTITUTES if not any(old in block.text for block in BLOCKS)] == []


@pytest.mark.parametrize(
    "line", [line for block in SKIPPED for line in block.lines if line.startswith("swe17 ")]
)
def test_the_commands_that_cannot_run_here_parse(line, monkeypatch):
    """`--help` is answered after the other flags have been read, and an unknown one is an error."""
    monkeypatch.chdir(ROOT)
    args = shlex.split(line.replace("gs://", "no/such/"))[1:]
    with pytest.raises(SystemExit) as stopped:
        dispatch([*args, "--help"])
    assert stopped.value.code == 0


@pytest.mark.slow
def test_the_first_run_shows_why_an_episode_scored_0(printed):
    shown = printed["first-run.md"]
    assert "score 0 (wrong_answer)" in shown and "Detail\n  | FAILED main:f(" in shown
    assert "held-out pass@1" in shown and "<svg" in Path("report.html").read_text()
    assert all({"reason", "detail", "diff"} <= row.keys() for row in rows_of("held_out.jsonl"))


@pytest.mark.slow
def test_a_new_task_file_is_trained_on_hardened_and_calibrated(printed):
    assert len(load_tasks("checked.jsonl")) == len(load_tasks("tasks.jsonl"))
    assert metrics_of("runs/own")[1]["grad_norm"] > 0
    assert all(len(task.cases) > 2 for task in load_tasks("hardened.jsonl"))
    assert load_tasks("calibrated.jsonl")


@pytest.mark.slow
def test_the_plug_ins_tool_is_offered(printed):
    for row in rows_of("tidy.jsonl"):
        assert [tool["function"]["name"] for tool in row["tools"]] == ["bash", "edit", "submit", "search"]
    assert metrics_of("runs/tidy")[0]["eval/errors"] == 0


@pytest.mark.slow
def test_a_repository_leads_to_an_agent_that_solves_tasks(printed):
    shown = printed["guides/repository.md"]
    assert "```search" in shown and "held-out pass@1" in shown
    assert float(re.search(r"pass@1: ([\d.]+)%", shown)[1]) > 0
    trained, held_out = hold_out(load_tasks("bugs.jsonl"))
    assert [row["id"] for row in rows_of("demos.jsonl")] == [task.id for task in trained]
    swe17("eval", "--run_dir=runs/mine", "--episodes=episodes.jsonl")
    assert [row["id"] for row in rows_of("episodes.jsonl")] == [task.id for task in held_out]
    assert load_model("my_agent").config == load_model("model").config


@pytest.mark.slow
def test_the_best_version_is_exported_by_name(printed):
    _, best = max((row["eval/pass@1"], row["step"]) for row in metrics_of("runs/mine"))
    assert f"Wrote version {best} " in swe17("export", "--run_dir=runs/mine", "--version=best", "--out=best")


@pytest.mark.slow
def test_sft_reads_the_episodes_of_a_run(printed):
    Path("played.jsonl").write_text(swe17("episodes", "--run_dir=runs/mine", "--json"))
    rows = rows_of("played.jsonl")
    assert len(rows) >= 4 and {row["reward"] for row in rows} == {0, 1}
    assert all(bool(row["detail"]) != row["reward"] for row in rows)
    assert "Wrote again" in swe17("sft", "--model=warm", "--data=played.jsonl", "--out=again")


@pytest.mark.slow
def test_each_arm_of_the_ablation_takes_another_step_from_the_same_rewards(printed):
    steps = [metrics_of(f"runs/{arm}")[1] for arm in ("base", "no_replay", "grpo")]
    assert len({step["reward/mean"] for step in steps}) == 1
    assert len({step["grad_norm"] for step in steps}) == 3
    assert "loss.replay" in Path("ablation.html").read_text()


@pytest.mark.slow
def test_the_fork_shares_its_parents_steps_and_goes_on_at_its_own_rate(printed):
    assert [row["learning_rate"] for row in metrics_of("runs/slower")[1:]] == [1e-3, 5e-4]


@pytest.mark.slow
def test_roles_that_start_apart_finish_the_run(printed):
    assert re.search(r"step 1 of 1, .*, done", printed["guides/many-machines.md"])


@pytest.mark.slow
def test_an_imported_benchmark_is_scored(printed):
    assert [task.id for task in load_tasks("humaneval.jsonl")] == ["HumanEval/0"]
    assert "pass@1: " in printed["guides/benchmark.md"]
