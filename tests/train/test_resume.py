"""Restarts, rival trainers, pruning and a full disk."""

import shutil

import pytest

from swe17_jax.errors import Error, InputError, StoreError
from swe17_jax.report.metrics import read_metrics
from swe17_jax.store import layout
from swe17_jax.store.folder import FolderStore
from swe17_jax.store.groups import encode_group
from swe17_jax.store.ledger import read_ledger
from swe17_jax.sync.chunks import digest
from swe17_jax.sync.subscriber import Subscriber
from swe17_jax.train.audit import audit
from swe17_jax.train.epoch import Epoch
from tests.support.groups import group
from tests.train.script import (
    Script,
    Watched,
    ahead_of,
    digests,
    lose_checkpoint,
    method,
    saved,
    trained,
    trainer,
    upload,
    useful,
    versions,
)

FRESH = {"max_staleness": 9}  # so that version 0's groups last


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    """Six steps with nothing in their way."""
    store = FolderStore(tmp_path_factory.mktemp("straight"))
    upload(store, *useful(6))
    trainer(store, 6, **FRESH).train()
    return store


@pytest.fixture(scope="module")
def _ahead(tmp_path_factory):
    store = FolderStore(tmp_path_factory.mktemp("ahead"))
    upload(store, *useful(6))
    trainer(store, 5, checkpoint_every=3, **FRESH).train()
    lose_checkpoint(store, 5)
    return store


@pytest.fixture
def ahead(_ahead, store):
    """Version 5 is published, and the last checkpoint is of step 3."""
    shutil.copytree(_ahead.url(""), store.url(""))
    return store


def followed(store, *targets):
    """The digest that a host arrives at by way of these versions."""
    subscriber = Subscriber(store)
    subscriber.history.refresh()
    for version in targets:
        subscriber.advance(version)
    return digest(subscriber.weights)


def test_a_restart_redoes_the_steps_since_its_checkpoint_and_goes_on_with_deltas(ahead, straight, capsys):
    ahead.delete(layout.metrics(5))
    kept = [ahead.get(layout.metrics(step)) for step in range(1, 5)]
    trainer(ahead, 6, **FRESH).train()

    assert "Resuming from checkpoint 3, and redoing 2 steps" in capsys.readouterr().err
    assert digests(ahead) == digests(straight)
    assert len({found for _, found in digests(ahead)}) == 7
    assert [manifest.parent for manifest in versions(ahead)] == [None, 0, 1, 2, 3, 4, 5]
    assert followed(ahead, 5, 6) == versions(straight)[6].digest
    assert trained(ahead) == trained(straight)
    assert [ahead.get(layout.metrics(step)) for step in range(1, 5)] == kept
    first, second = ([row.get("grad_norm") for row in read_metrics(each)] for each in (ahead, straight))
    assert first == second


def test_a_restart_that_arrives_at_other_weights_publishes_a_snapshot_under_a_new_number(ahead, capsys):
    before = versions(ahead)
    trainer(ahead, 6, baseline="mean", **FRESH).train()

    assert "baseline was 'length' and is 'mean'" in capsys.readouterr().err
    *old, snapshot, delta = versions(ahead)
    assert old == before
    assert [(m.version, m.step, m.parent) for m in (snapshot, delta)] == [(6, 5, None), (7, 6, 6)]
    assert snapshot.digest != old[5].digest
    assert followed(ahead, 5, 7) == delta.digest


def test_a_restart_between_two_versions_goes_on_with_a_delta(store, straight):
    upload(store, *useful(6))
    stop = Script(store)
    trainer(ahead_of(store, "create", layout.ledger(3), stop.set), 4, stop, publish_every=2, **FRESH).train()
    assert saved(store)[-1] == (3, 0)
    trainer(store, 4, publish_every=2, **FRESH).train()
    assert [manifest.parent for manifest in versions(store)] == [None, 0, 1]
    assert followed(store, 1, 2) == versions(straight)[4].digest


def test_a_trained_group_that_has_changed_is_not_redone(ahead):
    ahead.put(trained(ahead)[3], encode_group(group([0, 1])))
    with pytest.raises(InputError, match="has changed since step 4"):
        trainer(ahead, 5, **FRESH).train()


def test_a_trainer_exits_when_a_later_one_starts(store):
    earlier = trainer(store, 1)
    Epoch(store)
    upload(store, *useful(1))
    with pytest.raises(Error, match="another trainer"):
        earlier.train()
    assert not store.list(layout.LEDGER)


@pytest.mark.parametrize("last_write", [layout.ledger(6), layout.manifest(6)])
def test_a_deposed_trainers_last_write_is_adopted(ahead, straight, last_write):
    successors = []
    deposed = ahead_of(ahead, "create", last_write, lambda: successors.append(trainer(ahead, 7, **FRESH)))
    with pytest.raises(Error, match="another trainer"):
        trainer(deposed, 7, **FRESH).train()
    (extra,) = upload(ahead, *useful(1, version=5), version=5)
    successors[0].train()

    assert [entry.epoch for entry in read_ledger(ahead)][4:] == [0, 1, 2]
    assert trained(ahead) == [*trained(straight), extra]
    assert digests(ahead)[:-1] == digests(straight)
    assert followed(ahead, 6, 7) == versions(ahead)[7].digest


def test_a_deposed_trainer_that_loses_the_step_exits(ahead, straight):
    deposed = ahead_of(ahead, "create", layout.ledger(6), lambda: trainer(ahead, 6, **FRESH).train())
    with pytest.raises(Error, match="another trainer has taken step 6"):
        trainer(deposed, 6, **FRESH).train()
    assert digests(ahead) == digests(straight)


def test_pruning_keeps_what_a_resume_and_a_replay_need(store):
    settings = {"prune": True, "checkpoint_every": 2, "max_staleness": 1}

    def play():  # as stale as may be, so that a step needs a group from before its checkpoint
        step = versions(store)[-1].step
        upload(store, *useful(1, max(step - 1, 0)), version=max(step - 1, 0), first=step)

    def start(steps):
        trainer(store, steps, Script(store, play), **settings).train()

    start(6)
    before = digests(store)
    lose_checkpoint(store, 6)
    start(6)  # now the oldest checkpoint is certain to be of step 4 when it prunes
    assert saved(store) == [(4, 0), (6, 1)]
    assert [key for key in trained(store) if store.get(key)] == trained(store)[4:]
    assert digests(store) == before
    found = audit(store, None, lambda _: method(6, **settings))
    assert (found.from_step, found.to_step, found.matches) == (4, 6, True)


@pytest.mark.parametrize("first_refused", [layout.ledger(6), "weights/00000006", "checkpoints/00000006"])
def test_a_full_disk_ends_the_trainer_with_that_message_and_it_resumes(ahead, straight, first_refused):
    refused = []

    def refuse(method, key):
        if method in ("put", "create") and (refused or key.startswith(first_refused)):
            refused.append(key)
            raise StoreError(f"cannot write {key}: No space left on device")

    with pytest.raises(StoreError, match="No space left on device"):
        trainer(Watched(ahead, refuse), 6, Script(ahead), **FRESH).train()
    trainer(ahead, 6, **FRESH).train()
    assert (digests(ahead), trained(ahead)) == (digests(straight), trained(straight))
    assert saved(ahead)[-1] == (6, 2)
