"""Which groups a step takes. No model is needed: the versions are only manifests."""

import collections
import os

import numpy as np
import pytest
from scipy import stats

from swe17_jax.recipe import Objective
from swe17_jax.store import documents, layout, ledger
from swe17_jax.store.groups import GROUP_BYTES
from swe17_jax.store.versions import History, Manifest
from swe17_jax.train.step import Method, make_entry
from tests.support.groups import group
from tests.train.script import FORMAT, Watched, chooser_for, configure, upload, useful


def publish(store, steps):
    for version, step in enumerate(steps):
        store.create(
            layout.manifest(version), documents.encode(Manifest(version, step, 0, 0, None, "", 1, 1))
        )


def choose(store, step, act=lambda chooser: None, **settings):
    """As a trainer that has just started after `step`. The entry is read back from the ledger."""
    history, looks = History(store), iter(range(9))
    history.refresh()
    for earlier in range(1, step + 1):
        store.create(layout.ledger(earlier), documents.encode(ledger.Entry(earlier, 0, [], [], {}, {})))
    config = configure(99, **settings)
    chooser = chooser_for(config)(store, history, config, FORMAT, step, {})

    def wait():
        act(chooser)
        chooser.intake.poll(step)
        return next(looks, None) is None

    method = Method(config, Objective(), learner=None, settings={})
    assert ledger.append(store, make_entry(method, chooser.choose(step, wait, lambda: step), 0, {}))
    return ledger.read_entry(store, step + 1)


def test_a_group_is_stale_by_its_oldest_token(store):
    publish(store, range(3))
    straddling = group([1, 0], version=2, length=9)
    straddling.episodes[1].segments[0].samples.versions[0] = 0
    keys = upload(store, straddling, *useful(1, version=1), version=2)
    entry = choose(store, 2, max_staleness=1)
    assert entry.dropped == [ledger.Dropped(keys[0], "stale", [9, 9])]
    assert entry.trained[0].key == keys[1]
    assert (entry.observed["groups/stale"], entry.observed["groups/stale_tokens"]) == (1, 9)


def test_the_groups_nearest_to_going_stale_are_taken_first_and_none_twice(store):
    publish(store, range(4))
    keys = [upload(store, *useful(1, version), version=3, first=3 - version)[0] for version in range(4)]
    assert [choose(store, step, max_staleness=3).keys for step in range(3, 7)] == [[key] for key in keys]


def test_after_an_outage_stale_groups_are_dropped_and_no_host_or_length_is_favoured(store):
    publish(store, range(4))
    stale = upload(store, *useful(20, version=1), version=1)
    lengths = {}
    for host in range(8):  # the shorter a group, the sooner it is uploaded
        made = [group([1, 0], seed=40 * host + i, version=2, length=1 + i // 5) for i in range(40)]
        keys = upload(store, *made, version=2, host=f"host{host}")
        lengths |= {key: each.episodes[0].length for key, each in zip(keys, made, strict=True)}
    entry = choose(store, 3, max_staleness=1, groups_per_step=80, patience=1)

    assert sorted((dropped.key, dropped.reason) for dropped in entry.dropped) == [
        (key, "stale") for key in stale
    ]
    for trait in (lambda key: key.partition("-")[0], lengths.get):
        counts = collections.Counter(trait(each.key) for each in entry.trained)
        assert len(counts) == 8 and stats.chisquare(list(counts.values())).pvalue > 0.01


def test_foreign_and_oversized_objects_are_set_aside_by_name(store, capsys):
    publish(store, [0])
    large, good = upload(store, b"", *useful(1))
    os.truncate(store.url(large), GROUP_BYTES + 1)  # sparse
    foreign = ["groups/00000000/notes.txt", "groups/README", "groups/copy/host-00000000"]
    for key in foreign:
        store.put(key, store.get(good))
    entry = choose(store, 0)

    assert [each.key for each in entry.trained] == [good]
    assert {(each.key, each.reason) for each in entry.dropped} == {(k, "invalid") for k in (large, *foreign)}
    said = capsys.readouterr().err
    assert f"{large}: {store.url(large)} is larger than the limit" in said
    assert all(f"{key}: its name is not a group's" in said for key in foreign)


def test_a_name_that_is_not_utf_8_leaves_the_ledger_readable(store):
    publish(store, [0])
    upload(store, *useful(1))
    store.put(os.fsdecode(b"groups/caf\xe9"), b"")
    assert [dropped.key for dropped in choose(store, 0).dropped] == ["groups/caf\\udce9"]


@pytest.mark.parametrize("scores", [[True, False], [1e308, 1e308, 0]])
def test_odd_scores_leave_the_ledger_readable(store, scores):
    publish(store, [0])
    upload(store, group(scores))
    with np.errstate(over="ignore"):
        assert choose(store, 0).trained[0].rewards == scores


def test_lockstep_orders_what_is_missing_from_the_lagging_version(store):
    publish(store, [*range(0, 200, 2), 198, 200])  # a restart has published step 198 again
    waves, read = [], set()

    def play(chooser):
        waves.append(chooser.wave)
        version, first, count = chooser.wave
        made = [group([int(number != 1), 0], version=version) for number in range(first, first + count)]
        upload(store, *made, first=first, version=version, host=layout.LOCKSTEP_HOST)

    watched = Watched(store, lambda method, key: key.startswith("versions/") and read.add(key))
    for step in (200, 201):
        choose(watched, step, play, lockstep=True, lockstep_lag=1, publish_every=2, groups_per_step=2)
    assert waves == [(100, 0, 2), (100, 2, 1), (101, 3, 2)]
    assert len(read) < 25
