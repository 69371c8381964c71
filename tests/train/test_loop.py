"""The trainer against a scripted host."""

import functools
import shutil
import threading

import numpy as np
import pytest
from swe17_jax.sync.manifest import History, SyncConfig

from swe17_jax.errors import Error, InputError
from swe17_jax.recipe.objective import LossConfig
from swe17_jax.recipe.sampling import SamplingConfig
from swe17_jax.report.metrics import read_metrics
from swe17_jax.store import documents, layout
from swe17_jax.store.folder import FolderStore
from swe17_jax.store.groups import encode_group
from swe17_jax.store.heartbeat import Periodic, TrainerStatus
from swe17_jax.train.learner import Learner, OptimizerConfig
from swe17_jax.train.ledger import read_ledger
from swe17_jax.train.loop import Plan, TrainConfig, Trainer, claim_epoch
from swe17_jax.train.step import rl_loss
from tests.checkpoints import tiny_model
from tests.groups import group, one_device

MODEL = tiny_model()


@functools.cache
def learner():
    loss = rl_loss(SamplingConfig(), LossConfig())
    return Learner(OptimizerConfig(learning_rate=1e-2), MODEL.config, loss, 64, "float32", one_device())


def trainer(store, steps, publish_every=1, stop=None, **train):
    config, sync = TrainConfig(**{"groups_per_step": 1} | train), SyncConfig(publish_every, poll_s=0.01)
    plan = Plan(steps, False, config, sync, SamplingConfig(), LossConfig(), 96, 64, {})
    made = Trainer(store, plan, learner(), stop or threading.Event())
    made.restore(lambda: MODEL.params)
    return made


def upload(store, *groups, first=0, version=0):
    keys = [layout.group(version, "host", first + i) for i in range(len(groups))]
    for key, made in zip(keys, groups, strict=True):
        store.create(key, made if isinstance(made, bytes) else encode_group(made))
    return keys


def useful(count, version=0):
    return [group([1, 0, 0], seed=seed, version=version) for seed in range(count)]


def versions(store):
    return [(m.step, m.digest) for m in History(store).refresh()]


@pytest.fixture
def store(tmp_path):
    return FolderStore(tmp_path / "run")


def test_five_steps_publishing_every_two(store):
    upload(store, *useful(5))
    trainer(store, 5, publish_every=2).train()
    assert [step for step, _ in versions(store)] == [0, 2, 4, 5]
    rows = read_metrics(store)
    assert [row["step"] for row in rows if "sync/delta_frac" in row] == [2, 4, 5]
    assert [row["staleness/mean"] for row in rows] == [0, 1, 2, 3, 4]


def test_bad_groups_are_set_aside_by_name_and_the_run_goes_on(store, capsys):
    outside = group([1, 0])
    (segment,) = outside.episodes[0].segments
    segment.tokens[-1] = min(set(range(96)) - set(segment.samples.kept_ids))
    bad = [outside, b"junk", group([1, 0], version=7), group([0.7] * 7), group([1, None])]
    keys = upload(store, *bad, group([1, 0, None]))
    trainer(store, 1).train()

    assert f"{keys[0]}: a sampled token is not in its kept-set" in capsys.readouterr().err
    (entry,) = read_ledger(store)
    assert [(g["key"], g["rewards"]) for g in entry.trained] == [(keys[5], [1, 0])]
    reasons = {g["key"]: g["reason"] for g in entry.dropped}
    assert [reasons[key] for key in keys[:5]] == ["invalid"] * 3 + ["no_signal"] * 2
    (row,) = read_metrics(store)
    assert (row["groups/invalid"], row["groups/no_signal"], row["episode/errors"]) == (3, 2, 2)
    assert row["reward/mean"] == pytest.approx((7 * 0.7 + 1 + 1) / 10)


def test_a_group_is_stale_by_its_oldest_token(store):
    upload(store, *useful(2))
    trainer(store, 2, max_staleness=1).train()
    straddling = group([1, 0], version=2, length=9)
    straddling.episodes[1].segments[0].samples.versions[0] = 0
    keys = upload(store, straddling, *useful(1, version=1), version=2)
    trainer(store, 3, max_staleness=1).train()
    entry = read_ledger(store)[2]
    assert entry.dropped == [{"key": keys[0], "reason": "stale", "lengths": [9, 9]}]
    assert entry.trained[0]["key"] == keys[1]
    assert (entry.observed["groups/stale"], entry.observed["groups/stale_tokens"]) == (1, 9)


def test_only_groups_without_signal_end_the_run_with_a_message(store):
    upload(store, *[group([0, 0])] * 5)
    with pytest.raises(Error, match=r"last 5 groups.*5 no_signal; their mean reward is 0.00"):
        trainer(store, 1, patience=5).train()


def test_a_restart_redoes_the_steps_since_its_checkpoint(store, tmp_path):
    straight = FolderStore(tmp_path / "straight")
    for each in (store, straight):
        upload(each, *useful(5))
    trainer(straight, 5).train()
    trainer(store, 4, checkpoint_every=2).train()
    shutil.rmtree(store.url("checkpoints/4"))  # as if killed before the last was written
    store.delete(layout.metrics(4))
    kept = read_metrics(store)
    trainer(store, 5).train()

    assert versions(store) == versions(straight)
    assert len({digest for _, digest in versions(store)}) == 6
    assert [entry.keys for entry in read_ledger(store)] == [entry.keys for entry in read_ledger(straight)]
    rows = read_metrics(store)
    assert rows[:3] == kept
    assert [row["grad_norm"] for row in rows] == [row["grad_norm"] for row in read_metrics(straight)]


def test_a_trained_group_that_has_changed_is_not_redone(store):
    (key,) = upload(store, *useful(1))
    trainer(store, 1).train()
    shutil.rmtree(store.url("checkpoints/1"))
    store.put(key, encode_group(group([0, 1])))
    with pytest.raises(InputError, match="has changed since step 1"):
        trainer(store, 1).train()


def test_nothing_is_published_from_a_non_finite_gradient(store):
    upload(store, group([1e300, 0]), *useful(1))
    with np.errstate(over="ignore"):
        trainer(store, 2).train()
    first, second, third = (digest for _, digest in versions(store))
    assert first == second != third
    assert [(row["skipped"], row["grad_norm"] is None) for row in read_metrics(store)] == [
        (1, True),
        (0, False),
    ]


def test_a_trainer_exits_when_a_later_one_starts(store):
    earlier = trainer(store, 1)
    claim_epoch(store)
    upload(store, *useful(1))
    with pytest.raises(Error, match="another trainer"):
        earlier.train()
    assert read_ledger(store) == []


def test_a_waiting_trainer_says_so_never_pauses_hosts_and_stops_with_a_checkpoint(store):
    stop, seen = threading.Event(), []
    upload(store, *useful(3))

    def watch():
        status = documents.read(store, layout.TRAINER_STATUS, TrainerStatus)
        if status and (status.step, status.activity) == (1, "waiting for 1 more groups"):
            seen.append(status)
            stop.set()

    with Periodic(watch, 0.01):
        trainer(store, 2, stop=stop, groups_per_step=2).train()
    assert not seen[0].backlog_full
    assert any(key.startswith("checkpoints/1/") for key in store.list("checkpoints"))
