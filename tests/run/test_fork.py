"""Forks of real runs, of a random model that is rewarded by lot."""

import dataclasses
import json
import shutil
import tarfile
from pathlib import Path

import jax
import numpy as np
import pytest

from swe17_jax.commands import dispatch
from swe17_jax.errors import InputError, StoreError
from swe17_jax.presets import PRESETS
from swe17_jax.report.metrics import read_metrics
from swe17_jax.run import preset, run
from swe17_jax.run.create import create_or_resume
from swe17_jax.run.load import read_stored
from swe17_jax.run.published import fetch_version
from swe17_jax.store import documents, layout
from swe17_jax.store.backends import open_store
from swe17_jax.store.folder import FolderStore
from swe17_jax.store.groups import decode_group
from swe17_jax.store.ledger import read_entry
from swe17_jax.store.pins import pinned
from swe17_jax.store.results import Evaluation, Ranking, RunRecord, read_run
from swe17_jax.sync.subscriber import Subscriber
from swe17_jax.tasks.files import dump_tasks
from swe17_jax.train.checkpoints import list_checkpoints
from tests.agent.scripted import TASK, TOKENIZER
from tests.run.test_lora import PLUGIN, succeed
from tests.support.checkpoints import byte_tokenizer_files, write_tiny_model
from tests.support.commands import call, json_lines
from tests.train.script import Watched, alter, digests

pytestmark = pytest.mark.slow

STRICT = "--sync.publish_every=1 --train.lockstep_lag=1 --train.max_staleness=1"
LOT = "--plugin=lot.py:ByLot"
FLAGS = """--model=model --agent.max_tokens=6 --lockstep --engine.slots=4 --train.groups_per_step=2
--rollout.group_size=4 --rollout.eval_samples=1 --rollout.eval_every=2 --optimizer.learning_rate=0.01
--tasks=a.jsonl:3,b.jsonl --steps=6 --train.checkpoint_every=1 --train.keep_checkpoints=0
--train.lockstep_lag=2 --sync.publish_every=2 --sync.snapshot_every=1 --sync.keep_snapshots=0
--length.penalty=always --length.min_solve_rate=0.25 --lora.rank=2"""


def write_tasks(path, *ids):
    Path(path).write_bytes(dump_tasks(dataclasses.replace(TASK, id=name, family="") for name in ids))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder, first = tmp_path_factory.mktemp("forked"), jax.devices()[:1]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(jax, "devices", lambda: first)
        files = byte_tokenizer_files()
        write_tiny_model(folder / "model", files=files, vocab_size=TOKENIZER.size, num_hidden_layers=1)
        Path("lot.py").write_text(PLUGIN)
        write_tasks("a.jsonl", "a1", "a2")
        write_tasks("b.jsonl", "b1", "b2")
        assert dispatch(["run", "--run_dir=parent", LOT, *FLAGS.split()]) == 0
    return folder


@pytest.fixture
def parent(made, tmp_path, monkeypatch, laptop):
    shutil.copytree(made, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return FolderStore("parent")


def contents(store):
    return {key: store.get(key) for key in store.list("")}


def fork(point, store=None, **settings):
    """Makes the fork, and takes no step."""
    settings = {"run_dir": "fork", "plugin": "lot.py:ByLot"} | settings
    config = preset(fork=point, **settings)
    create_or_resume(store or open_store(config.run_dir), config, PRESETS[config.preset])
    return open_store(config.run_dir)


def test_the_parents_mixture_is_drawn_and_scored_by_source(parent, capsys):
    sources = []
    for row in read_metrics(parent)[1:]:
        groups = [decode_group(parent.get(key), key) for key in read_entry(parent, row["step"]).keys]
        sources += [group.task_id[0] for group in groups]
        for name in "ab":
            scores = [score for group in groups if group.task_id[0] == name for score in group.scores]
            assert row.get(f"reward/mean/{name}") == (np.mean(scores) if scores else None)
    assert abs(sources.count("a") - 0.75 * len(sources)) < 1
    last = documents.read(parent, layout.evaluation(3), Evaluation)
    assert [[row[f"eval/pass@1/{name[0]}"]] for name in last.ids] == last.scores
    status, _, err = call(capsys, "run", "--run_dir=parent", LOT, "--tasks=a.jsonl,b.jsonl")
    assert status == 1 and "other weights" in err
    assert (
        "b.jsonl is also the input"
        in call(capsys, "eval", "--tasks=a.jsonl,b.jsonl", "--episodes=b.jsonl")[2]
    )
    assert json_lines(capsys, "eval", "--oracle", "--tasks=a.jsonl,b.jsonl")[0]["pass@1/b"] == 1


def test_an_unchanged_fork_reaches_its_parents_digest_without_its_parent(parent, capsys):
    before, expected, budgets = contents(parent), digests(parent), list_checkpoints(parent)[3].budgets
    command = "run", "--fork=parent@3", "--run_dir=fork", LOT
    succeed(capsys, *command, "--steps=4", "--train.keep_checkpoints=1")
    assert contents(parent) == before
    for name in ("parent", "model"):
        shutil.rmtree(name)
    Path("a.jsonl").unlink()
    succeed(capsys, *command, "--steps=6")

    store = FolderStore("fork")
    assert digests(store) == expected and len({digest for _, digest in expected}) == 4
    assert (read_run(store).parent, read_run(store).forked_at) == (parent.url(""), 3)
    first, last = list_checkpoints(store)
    assert (first.step, last.step) == (3, 6) and first.budgets == budgets != {}
    (audit,) = json_lines(capsys, "replay", "--run_dir=fork")
    assert (audit["from_step"], audit["to_step"], audit["matches"]) == (3, 6, True)
    assert [row["step"] for row in read_metrics(store)] == list(range(7))
    assert f"episodes are in {parent.url('')}" in call(capsys, "episodes", "--run_dir=fork", "--step=3")[2]
    succeed(capsys, "episodes", "--run_dir=fork", "--step=4")
    for version in ("0", "best"):
        succeed(capsys, "export", "--run_dir=fork", f"--version={version}", f"--out={version}")


def test_a_fork_with_other_flags_and_deleted_weights_makes_its_own_evaluations(parent):
    for key in (*parent.list(layout.SNAPSHOTS), *parent.list(layout.WEIGHTS)):
        if layout.number_of(key):
            parent.delete(key)
    with pytest.raises(InputError, match=r"version 1, whose weights the run in .* has deleted"):
        fork("parent@4")
    write_tasks("other.jsonl", "other")
    settings = {"optimizer.weight_decay": 0.1, "train.lockstep_lag": 0, "length.percentile": 90.0}
    settings |= {"eval_tasks": "other.jsonl", "plugin": "lot.py:ByLot", "steps": 5}
    rows = run(preset(fork="parent@4", run_dir="fork", **settings))

    store = FolderStore("fork")
    assert [row["step"] for row in rows if "eval/pass@1" in row] == [0, 4, 5]
    assert all(documents.read(store, key, Evaluation).ids == ["other"] for key in store.list(layout.EVALS))
    assert rows[5]["eval/gain"] == rows[5]["eval/pass@1"] - rows[0]["eval/pass@1"]
    assert read_entry(store, 5).settings["optimizer.weight_decay"] == 0.1
    assert read_stored(store, "fork").tasks == read_stored(parent, "parent").tasks
    assert list_checkpoints(store)[0].budgets == {}


def test_the_best_version_of_a_fork_is_one_whose_weights_it_has(parent):
    for version, score in enumerate([0.0, 1.0, 0.0, 0.0]):
        alter(parent, layout.evaluation(version), Evaluation, scores=[[score]] * 2)
    free = {"lockstep": False}
    store = fork("parent", **free)
    assert Ranking(store).best() == fetch_version(Subscriber(store), 1).version == 1
    for key in (*parent.list(layout.SNAPSHOTS), *parent.list(layout.WEIGHTS)):
        if layout.number_of(key) == 1:
            parent.delete(key)
    assert Ranking(fork("parent@2", run_dir="second", **free)).best() == 0


def test_an_interrupted_fork_is_made_again(parent, capsys):
    whole = contents(fork("parent@3", run_dir="whole"))
    for point, last in [("parent@5", layout.ledger(2)), ("parent@6", layout.RUN)]:

        def fail(method, key, last=last):
            if method in ("put", "create") and key == last:
                raise StoreError("full")

        with pytest.raises(StoreError):
            fork(point, Watched(FolderStore("fork"), fail))
    assert "unfinished fork" in call(capsys, "run", "--run_dir=fork")[2]
    assert contents(fork("parent@3")) | {layout.RUN: b""} == whole | {layout.RUN: b""}


def test_other_tasks_bring_their_own_held_out_set_and_lose_their_budgets(parent):
    (kept,) = (name for name in list_checkpoints(parent)[-1].budgets if name.startswith("a"))
    Path("new").mkdir()
    Path("new/b.jsonl").write_text(Path("b.jsonl").read_text().replace('"prompt": "', '"prompt": "Now: '))
    store = fork("parent", tasks="a.jsonl,new/b.jsonl")
    assert read_run(store).shares == {"a": 0.5, "b": 0.5}
    assert list(list_checkpoints(store)[0].budgets) == [kept]
    assert pinned(store) == [0, 3] and not store.list(layout.EVALS)
    fork("parent")  # its own flags resume it
    reweighted = fork("parent", run_dir="second", tasks="a.jsonl,b.jsonl:4")
    assert read_run(reweighted).shares == {"a": 0.2, "b": 0.8} and len(reweighted.list(layout.EVALS)) == 4


def test_a_teacher_is_copied_unless_it_is_changed(parent):
    shutil.copytree("model", "teacher")
    fork("parent", **{"loss.teacher": "teacher"}).put("teacher/weights/part", b"weights")
    shutil.rmtree("teacher")
    for name, settings, keys in [("same", {}, 2), ("other", {"loss.teacher": "model"}, 1)]:
        store = fork("fork", run_dir=name, **settings)
        assert len(store.list("teacher")) == keys and read_stored(store, name).teacher
    assert not fork("fork", run_dir="none", **{"loss.teacher": ""}).list("teacher")


def test_a_mesh_that_the_inherited_teacher_does_not_divide_is_refused(parent, monkeypatch):
    write_tiny_model(
        Path("teacher"), files=byte_tokenizer_files(), vocab_size=TOKENIZER.size, intermediate_size=45
    )
    fork("parent", **{"loss.teacher": "teacher"})
    monkeypatch.setattr(jax, "devices", lambda: jax.local_devices()[:2])
    with pytest.raises(InputError, match=r"for the teacher, .* 45 MLP channels"):
        fork("fork", run_dir="split", **{"devices.tensor_parallel": 2})
    assert not FolderStore("split").list("")


def test_bad_forks_are_refused_before_anything_is_written(parent, capsys):
    FolderStore("mine").put("weights/notes.txt", b"mine")
    shutil.copytree("parent", "other")
    alter(FolderStore("other"), layout.RUN, RunRecord, parent=parent.url(""), forked_at=2)
    write_tasks("b.jsonl", "edited", "since")
    before = contents(FolderStore("."))
    for flags, words in [
        ("--lora.rank=4 --optimizer.name=adamw", "--lora.rank is 2 there and 4 here; --optimizer.name is"),
        ("--preset=tiny --model=x", "cannot change these flags"),
        ("--fork=parent@9", "there are: [0, 1, 2, 3, 4, 5, 6]"),
        ("--fork=parent@last", "there is no run in"),
        ("--optimizer.schedule=constant --optimizer.decay_to=0.3", "decay_to needs --optimizer.schedule"),
        ("--lockstep=false --train.lockstep_lag=3", "lockstep_lag needs --lockstep"),
        ("--steps=2", "counts on from step 6"),
        ("--plugin=", "give --plugin=FILE.py:ByLot"),
        ("--run_dir=parent", "must be outside"),
        ("--run_dir=", "needs a --run_dir"),
        ("--run_dir=other --fork=parent@3", "already holds a fork of"),
        ("--run_dir=mine --tasks=a.jsonl", "notes.txt is in the way"),
        (f"--tasks=a.jsonl --fork=parent@4 {STRICT}", "max_staleness must be at least 2"),
        ("", "has changed since the run"),
    ]:
        status, _, err = call(capsys, "run", "--fork=parent", "--run_dir=fork", LOT, *flags.split())
        assert status == 1 and words in err, err
    assert {key: data for key, data in contents(FolderStore(".")).items() if "pycache" not in key} == before


def test_a_fork_goes_to_a_bucket_and_back(parent, bucket):
    url = f"{bucket.url}/fork"
    fork("parent@3", run_dir=url)
    store = fork(url, run_dir="back")
    assert read_run(store).parent == url
    assert contents(store) | {layout.RUN: b""} == contents(fork("parent@3")) | {layout.RUN: b""}


def test_a_run_in_the_first_released_format_is_forked_with_its_own_files(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parents[1] / "stored/format_1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    store, expected = fork("run", plugin="plugin.py:Parity"), json.loads(Path("expected.json").read_text())
    assert fetch_version(Subscriber(store), -1).digest == expected["digest"]
    assert read_metrics(store) == read_metrics(FolderStore("run"))
    assert list_checkpoints(store)[0].budgets == list_checkpoints(FolderStore("run"))[-1].budgets
