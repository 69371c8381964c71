"""The whole loop, as users run it."""

import json
import shutil
import signal
import struct
import subprocess
import threading
import time
import types
from pathlib import Path

import jax
import nbclient
import nbformat
import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

from swe17_jax.commands.export import ExportConfig
from swe17_jax.commands.export import export as export_run
from swe17_jax.distributed.config import DeviceConfig
from swe17_jax.errors import InputError
from swe17_jax.model import load_model
from swe17_jax.model.hf import export
from swe17_jax.presets import tiny
from swe17_jax.presets.tiny_tasks import arithmetic_tasks
from swe17_jax.report.metrics import read_metrics
from swe17_jax.run import preset, run
from swe17_jax.store.folder import FolderStore
from swe17_jax.store.ledger import read_ledger
from swe17_jax.store.versions import History
from swe17_jax.tasks.files import dump_tasks
from tests.support.commands import call, finish, json_lines, start

EVERY_STEP = """step reward/mean entropy mismatch_kl ratio/masked_frac kept/mean kept/singleton_frac
kept/capped_frac staleness/mean groups/stale groups/no_signal episode/tokens episode/turns episode/compactions
episode/errors episode/cheat_frac budget/active grad_norm sync/delta_frac sync/pause_s
time/step_s time/wait_s"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny") / "run"
    out, err = finish("run", "--preset=tiny", f"--run_dir={folder}")
    return types.SimpleNamespace(folder=folder, out=out, err=err, rows=read_metrics(FolderStore(folder)))


@pytest.fixture(scope="module")
def short(trained, tmp_path_factory):
    """Settings for brief runs from the warm-started model."""
    folder = tmp_path_factory.mktemp("short")
    finish("export", f"--run_dir={trained.folder}", "--version=0", f"--out={folder / 'model'}")
    (folder / "held_out.jsonl").write_bytes(dump_tasks(arithmetic_tasks()[1][:4]))
    return {"model": folder / "model", "eval_tasks": folder / "held_out.jsonl", "train.groups_per_step": 4}


def flags(settings):
    return ["--preset=tiny", *(f"--{name}={value}" for name, value in settings.items())]


def digests(folder):
    history = History(FolderStore(folder))
    history.refresh()
    return [manifest.digest for manifest in history]


@pytest.mark.slow
def test_it_learns(trained):
    first, last = trained.rows[0], trained.rows[-1]
    assert last["eval/pass@1"] - first["eval/pass@1"] >= 0.10
    assert last["eval/gain/low"] > 0
    assert first["eval/unparseable_frac"] < 0.05  # so the gain is not one of format
    assert f"held-out pass@1 {last['eval/pass@1']:.1%}" in trained.out
    assert all(word in trained.err for word in ("reward", "entropy", "mismatch", "delta"))


@pytest.mark.slow
def test_the_roles_overlap_within_the_staleness_bound_and_agree_at_zero(trained):
    staleness = [row["staleness/mean"] for row in trained.rows[1:]]
    assert staleness[0] == 0 < max(staleness) <= preset("tiny").train.max_staleness
    assert all(row["mismatch_max"] < 1e-3 for row in trained.rows[1:] if row["staleness/mean"] == 0)
    keys = [key for entry in read_ledger(FolderStore(trained.folder)) for key in entry.keys]
    assert len(keys) == len(set(keys))


def test_status_and_report(trained, capsys):
    steps, run_dir = preset("tiny").steps, f"--run_dir={trained.folder}"
    (status,) = json_lines(capsys, "status", run_dir)
    assert (status["step"], status["version"], status["done"]) == (steps, steps, True)
    assert [(host["version"], host["digest"]) for host in status["hosts"]] == [(steps, status["digest"])]
    rows = json_lines(capsys, "report", run_dir)
    assert [row["step"] for row in rows] == list(range(steps + 1))
    assert all(np.isfinite(row[name]) for row in rows[1:] for name in EVERY_STEP.split())
    assert status["digest"] in call(capsys, "status", run_dir)[1]
    assert len(call(capsys, "report", run_dir)[1].splitlines()) == steps + 2


def test_tensorboard_has_the_metrics(trained):
    data, found = b"".join(path.read_bytes() for path in sorted(trained.folder.glob("tensorboard/*"))), {}
    while data:  # a record is a length, its checksum, an event, and its checksum
        (length,) = struct.unpack_from("<Q", data)
        event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
        found |= {(event.step, value.tag): value.simple_value for value in event.summary.value}
    expected = {(row["step"], name): x for row in trained.rows for name, x in row.items() if name != "step"}
    assert found == pytest.approx(expected, rel=1e-6)


@pytest.mark.slow
def test_the_export_loads_in_transformers_and_scores_as_the_run_did(trained, tmp_path, capsys, laptop):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    out, tasks = tmp_path / "model", trained.folder / "tasks/eval.jsonl"
    assert call(capsys, "export", f"--run_dir={trained.folder}", f"--out={out}")[0] == 0
    chat = [{"role": "user", "content": "f should return a plus b."}]
    tokens = transformers.AutoTokenizer.from_pretrained(out).apply_chat_template(chat, return_tensors="pt")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)(**tokens).logits
    np.testing.assert_allclose(
        load_model(out).logits(tokens["input_ids"].numpy()), theirs.detach(), atol=1e-3
    )

    (by_run,) = json_lines(capsys, "eval", f"--run_dir={trained.folder}")
    (by_model,) = json_lines(capsys, "eval", f"--model={out}", f"--tasks={tasks}")
    for result in (by_run, by_model):
        assert result["pass@1/low"] < result["pass@1"] < result["pass@1/high"]
        assert result["pass@1"] == pytest.approx(trained.rows[-1]["eval/pass@1"], abs=0.01)


def test_a_finished_run_is_left_alone_and_a_conflict_is_named(trained, capsys):
    def contents():
        return {path: path.read_bytes() for path in trained.folder.rglob("*") if path.is_file()}

    before, run_dir = contents(), f"--run_dir={trained.folder}"
    assert call(capsys, "run", run_dir)[:2] == (0, trained.out)
    for arguments, message in [
        (["--seed=5"], "--seed is 0 there and 5 here"),
        (["--preset=default"], "--preset is 'tiny' there"),
        (["--steps=2"], "has taken"),
        ([f"--tasks={trained.folder}/tasks/eval.jsonl"], "--tasks holds other tasks"),
    ]:
        status, _, err = call(capsys, "run", run_dir, *arguments)
        assert (status, message in err) == (1, True), err
    assert contents() == before


def test_a_stored_task_file_that_has_lost_a_line_is_named(trained, tmp_path, capsys):
    tasks = shutil.copytree(trained.folder, tmp_path / "run") / "tasks/train.jsonl"
    tasks.write_text(tasks.read_text().partition("\n")[2])
    status, _, err = call(capsys, "run", f"--run_dir={tmp_path / 'run'}")
    assert (status, "train.jsonl has changed" in err) == (1, True)


@pytest.mark.slow
def test_in_lockstep_a_seed_fixes_every_digest_through_stops_and_kills(short, tmp_path):
    def command(name, **settings):
        return "run", "--lockstep", *flags(short | {"run_dir": tmp_path / name, "steps": 9} | settings)

    finish(*command("straight"))
    assert {row.get("staleness/mean", 0) for row in read_metrics(FolderStore(tmp_path / "straight"))} == {0}
    for stop, step in [(signal.SIGINT, 2), (signal.SIGKILL, 5)]:
        with start(*command("broken", steps=8), stderr=subprocess.PIPE) as process:
            while not (tmp_path / f"broken/ledger/{step:08d}").exists():
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.01)
            process.send_signal(stop)
            _, err = process.communicate()
        if stop == signal.SIGINT:
            assert (process.returncode, "Traceback" in err, "same command resumes" in err) == (
                130,
                False,
                True,
            )
    assert "redoing" in finish(*command("broken"))[1]
    assert digests(tmp_path / "broken") == digests(tmp_path / "straight")
    assert len(set(digests(tmp_path / "straight"))) == 10
    finish(*command("other", steps=1, seed=1))
    assert digests(tmp_path / "other")[1] != digests(tmp_path / "straight")[1]


def test_a_model_larger_than_memory_is_fetched_and_exported_a_layer_at_a_time(trained, tmp_path, monkeypatch):
    export_run(ExportConfig(str(trained.folder), str(tmp_path / "whole")))
    monkeypatch.setattr(export, "ONE_FILE", 0)
    monkeypatch.setattr("swe17_jax.commands.export.host_memory", lambda: 0)
    export_run(ExportConfig(str(trained.folder), str(tmp_path / "layers")))
    assert len(list(tmp_path.glob("layers/*.safetensors"))) == 4
    jax.tree.map(
        np.testing.assert_array_equal, *(load_model(tmp_path / x).params for x in ("whole", "layers"))
    )


@pytest.mark.slow
def test_a_seed_fixes_the_warm_start(monkeypatch, laptop):
    monkeypatch.setattr(tiny, "WARM_START_STEPS", 2)
    files = tiny.model_files()
    assert files == tiny.model_files()
    first, again, other = (tiny.warm_start(files, seed, DeviceConfig()) for seed in (0, 0, 1))
    jax.tree.map(np.testing.assert_array_equal, first, again)
    assert not np.array_equal(first["embedding"], other["embedding"])


@pytest.mark.slow
def test_a_notebook_runs_on_a_mesh_extends_the_run_and_follows_it(short, tmp_path, capsys):
    settings = short | {"run_dir": tmp_path / "run", "devices.tensor_parallel": 2, "sync.publish_every": 2}
    follow = ["export", "--follow", f"--run_dir={tmp_path / 'run'}", f"--out={tmp_path / 'out'}"]
    with start(*follow) as follower:
        timer = threading.Timer(1200, follower.kill)
        timer.start()
        first = run(preset("tiny", steps=3, **settings))
        assert digests(tmp_path / "run")[-1] in follower.communicate()[0]
        timer.cancel()
    rows = run(preset("tiny", steps=5, **settings))
    assert rows[:4] == first
    assert [row["step"] for row in rows if "sync/delta_frac" in row] == [2, 3, 4, 5]
    assert [row["step"] for row in rows if "eval/pass@1" in row] == [0, 3, 5]
    assert rows == json_lines(capsys, "report", f"--run_dir={tmp_path / 'run'}")


@pytest.mark.slow
def test_ablations_a_lag_and_the_users_own_tasks(short, tmp_path, laptop):
    rows = [json.loads(line) for line in dump_tasks(arithmetic_tasks()[0][:40]).splitlines()]
    (tmp_path / "tasks.jsonl").write_text("\ufeff" + "".join(json.dumps(row) + "\r\n\r\n" for row in rows))
    shutil.copytree(short["model"], tmp_path / "model")
    settings = {"model": tmp_path / "model", "tasks": tmp_path / "tasks.jsonl", "run_dir": tmp_path / "run"}
    settings |= {"sampling.top_p": 1, "optimizer.name": "adamw", "lockstep": True, "train.lockstep_lag": 1}
    run(preset("tiny", steps=1, **settings))
    shutil.rmtree(tmp_path / "model")  # a run holds all that it needs
    (tmp_path / "tasks.jsonl").unlink()
    metrics = run(preset("tiny", steps=3, **settings))[1:]
    assert [(row["staleness/mean"], row["kept/mean"]) for row in metrics] == [(0, 512), (1, 512), (1, 512)]
    assert metrics[0]["mismatch_max"] < 1e-3


SIXFOLD = """
from swe17_jax.recipe import Objective

class Sixfold(Objective):
    def advantages(self, rewards, lengths):
        return 2 * super().advantages(rewards, lengths)

    def loss(self, log_pi, log_mu, advantage):
        return 3 * super().loss(log_pi, log_mu, advantage)
"""


@pytest.mark.slow
def test_an_objective_changes_the_gradient_and_is_needed_to_resume_and_replay(
    short, tmp_path, capsys, laptop
):
    (tmp_path / "mine.py").write_text(SIXFOLD)
    mine, own, seen = f"{tmp_path}/mine.py:Sixfold", short | {"steps": 1, "lockstep": True}, []
    usual = run(preset("tiny", run_dir=tmp_path / "usual", **own))
    rows = run(preset("tiny", run_dir=tmp_path / "run", objective=mine, **own), watch=seen.append)
    assert rows[1]["grad_norm"] == pytest.approx(6 * usual[1]["grad_norm"], rel=1e-4)
    assert seen[-1] == rows and len(seen[0]) == 1
    for command in ("run", "replay"):
        assert "give --objective=FILE.py:Sixfold" in call(capsys, command, f"--run_dir={tmp_path / 'run'}")[2]
    assert (
        "give no --objective"
        in call(capsys, "run", f"--run_dir={tmp_path / 'usual'}", f"--objective={mine}")[2]
    )
    assert json_lines(capsys, "replay", f"--run_dir={tmp_path / 'run'}", f"--objective={mine}")[0]["matches"]
    (tmp_path / "mine.py").write_text(SIXFOLD.replace("3 *", "4 *"))
    with pytest.raises(InputError, match="a Sixfold that computed something else"):
        run(preset("tiny", run_dir=tmp_path / "run", objective=mine, **own))


@pytest.mark.slow
def test_the_notebook_in_a_short_form(short, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    book = nbformat.read(Path(__file__).parents[2] / "experiments/colab.ipynb", 4)
    (parameters,) = (cell for cell in book.cells if "parameters" in cell.metadata.get("tags", ()))
    own = {name: str(x) if isinstance(x, Path) else x for name, x in short.items()}
    parameters.source += f"\nSETTINGS |= {own | {'steps': 1}!r}\nLORA |= {{'steps': 1, 'preset': 'tiny'}}"
    nbclient.execute(book, cwd=tmp_path, timeout=900)
    outputs = [output for cell in book.cells for output in cell.get("outputs", ())]
    assert any("Sandbox: bubblewrap" in output.get("text", "") for output in outputs)
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 5
    assert (tmp_path / "runs/notebook/adapter/adapter_config.json").exists()
    assert all(text in outputs[-1].data["text/html"] for text in ("loss.replay", "sampling.top_p", "Grpo"))
    first = {
        path.name: read_metrics(FolderStore(path))[1]
        for path in tmp_path.glob("runs/notebook/*/")
        if path.name != "adapter"
    }
    assert first["replay"]["mismatch_max"] < 1e-3 < first["no_replay"]["mismatch_max"]
    assert first["grpo"]["grad_norm"] > 1.5 * first["replay"]["grad_norm"]  # a deviation is at most a half
