"""What a run compiles, and its profile."""

import json

import jax
import pytest

from swe17_jax.distributed.profiling import Profiler
from swe17_jax.errors import InputError
from swe17_jax.model.hf.export import write_model
from swe17_jax.model.hf.hub import config_of
from swe17_jax.model.transformer import random_params
from swe17_jax.presets import long
from swe17_jax.presets.long_tasks import log_tasks
from swe17_jax.run import preset, run
from swe17_jax.tasks.files import dump_tasks
from tests.support.commands import finish
from tests.support.compiling import compilations

COIN = """
import random
from swe17_jax.agent import Environment
from swe17_jax.records import Grade

class Coin(Environment):
    tools = ("submit",)

    def reward(self, grade):
        return Grade(random.random(), "by lot")
"""


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    folder, files = tmp_path_factory.mktemp("untrained"), long.model_files()
    write_model(folder / "model", files, config_of(files), random_params(config_of(files), 0))
    (folder / "coin.py").write_text(COIN)
    (folder / "held_out.jsonl").write_bytes(dump_tasks(log_tasks()[1][:2]))
    return {
        "model": folder / "model",
        "plugin": f"{folder}/coin.py:Coin",
        "eval_tasks": folder / "held_out.jsonl",
    }


@pytest.mark.slow
def test_nothing_compiles_after_the_first_step_and_a_chosen_one_is_profiled(
    tmp_path, monkeypatch, laptop, untrained
):
    """Episodes of any length, waiting and compacted; patches, snapshots, checkpoints and evaluations."""
    settings = {
        "steps": 6,
        "train.groups_per_step": 2,
        "engine.slots": 8,
        "agent.max_turns": 4,
        "agent.context": 400,
    }
    settings |= {"train.checkpoint_every": 2, "sync.snapshot_every": 2, "rollout.eval_every": 3}
    settings |= {"optimizer.learning_rate": 1e-5, "profile.steps": "3", "profile.dir": tmp_path / "profile"}
    before, at = {}, Profiler.at
    jax.clear_caches()
    with compilations() as compiled:
        monkeypatch.setattr(
            Profiler, "at", lambda self, step: (before.setdefault(step, [*compiled]), at(self, step))
        )
        rows = run(preset("long", run_dir=tmp_path / "run", **untrained, **settings))
    assert compiled == before[2] != before[1]
    assert [compiled.count(f"jit({name})") for name in ("accumulate", "update", "_step")] == [1, 1, 4]
    assert all(0 < row["sync/delta_frac"] < 0.15 and row["episode/turns"] > 1 for row in rows[1:])

    (capture,) = tmp_path.glob("profile/**/*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(capture)).planes
    events = [dict(event.stats) for plane in planes for line in plane.lines for event in line.events]
    assert len({event["run_id"] for event in events if event.get("hlo_module") == "jit_update"}) == 1


@pytest.mark.parametrize("steps", ["0", "7-5", "five", "1,2"])
def test_bad_steps_to_profile_are_refused(steps):
    with pytest.raises(InputError, match=r"profile\.steps"):
        preset(**{"profile.steps": steps})


@pytest.mark.slow
def test_a_command_keeps_what_it_compiled_for_the_next(tmp_path, monkeypatch, untrained):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("JAX_LOG_COMPILES", "1")
    (tmp_path / "data.jsonl").write_text(json.dumps({"prompt": "a", "completion": "b"}))
    flags = "sft", f"--model={untrained['model']}", f"--data={tmp_path / 'data.jsonl'}", "--steps=2"
    (cut := tmp_path / "swe17/compiled/killed-cache").parent.mkdir(parents=True)
    cut.write_bytes(b"half")
    logs = [finish(*flags, f"--out={tmp_path / name}")[1] for name in ("first", "second")]
    assert ["cache hit for 'jit_accumulate'" in log for log in logs] == [False, True]
