"""The store's work goes on beside the devices', and each process packs only its own rows."""

import functools
import threading

import jax
import numpy as np
import pytest

from swe17_jax.errors import StoreError
from swe17_jax.store import documents, layout, ledger
from swe17_jax.train.learner import Learner
from swe17_jax.train.shares import Shares
from swe17_jax.train.step import examples_of
from tests.support.groups import group
from tests.train.script import (
    HANG_S,
    Script,
    Watched,
    ahead_of,
    digests,
    method,
    saved,
    trained,
    trainer,
    upload,
    useful,
)


def after_gradient(monkeypatch, number, act):
    """Calls `act` once that many gradients have been computed."""
    gradient, counted = Learner.gradient, []

    def watched(self, batch):
        result = gradient(self, batch)
        counted.append(batch)
        if len(counted) == number:
            act()
        return result

    monkeypatch.setattr(Learner, "gradient", watched)


def test_the_next_gradient_does_not_wait_for_the_last_version_but_the_writes_keep_their_order(
    store, monkeypatch
):
    upload(store, *useful(3))
    second, writes = threading.Event(), []
    after_gradient(monkeypatch, 2, second.set)

    def before(request, key):
        if request == "create" and key.startswith(("ledger/", "versions/", "metrics/")):
            writes.append(key)
            if key == layout.manifest(1):
                assert second.wait(HANG_S)

    trainer(Watched(store, before), 3).train()
    each_step = (layout.ledger, layout.manifest, layout.metrics)
    assert writes == [layout.manifest(0), *(key(step) for step in (1, 2, 3) for key in each_step)]


def test_the_next_batch_is_made_during_a_step_and_a_stop_loses_none_of_its_groups(store, monkeypatch):
    keys, stop, packed = upload(store, *useful(3)), Script(store), threading.Semaphore(0)
    fill = Learner.fill
    monkeypatch.setattr(Learner, "fill", lambda *args: (fill(*args), packed.release())[0])

    def stop_once_two_are_packed():
        assert packed.acquire(timeout=HANG_S) and packed.acquire(timeout=HANG_S)
        stop.set()

    after_gradient(monkeypatch, 1, stop_once_two_are_packed)
    trainer(store, 3, stop).train()
    assert (ledger.count_steps(store), saved(store)[-1], len(digests(store))) == (1, (1, 0), 2)
    trainer(store, 3).train()
    assert sorted(trained(store)) == keys


def test_nothing_follows_a_write_that_has_failed(store):
    def fail():
        raise StoreError("the bucket is gone")

    upload(store, *useful(3))
    with pytest.raises(StoreError, match="the bucket is gone"):
        trainer(ahead_of(store, "create", layout.manifest(1), fail), 3).train()
    assert (ledger.count_steps(store), len(digests(store)), saved(store)) == (1, 1, [(0, 0)])
    assert not store.list(layout.METRICS)


@pytest.mark.parametrize("place", [0, 1])
def test_a_process_downloads_only_the_groups_in_its_rows_and_packs_them_as_the_leader_would(store, place):
    groups = [group([1, 0, None, 1], seed=seed, length=60) for seed in range(12)]
    listed = [
        ledger.Trained(key, documents.content_hash(store.get(key)), each.scores)
        for key, each in zip(upload(store, *groups), groups, strict=True)
    ]
    entry, how, read = ledger.Entry(1, 0, listed, [], {}, {}), method(1), set()
    examples, sampled_tokens = examples_of(how, entry, groups)
    whole, rows = how.learner.pack(examples, sampled_tokens), how.learner.arrange(examples, sampled_tokens)

    how.learner._own_rows = lambda: [place]
    watched = Watched(store, lambda request, key: read.add(key))
    shares = Shares(watched, how.learner, None, functools.partial(examples_of, how))
    shares._fill_here(entry, rows, [3] * len(groups))

    own = whole._replace(rows=jax.tree.map(lambda x: x[:, place : place + 1], whole.rows))
    jax.tree.map(np.testing.assert_array_equal, shares._batches[1], own)
    assert read == {listed[number // 3].key for row in rows.rows[place::2] for number in row}
    assert len(read) < len(groups)
