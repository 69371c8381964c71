import itertools
import json
import shutil
import tracemalloc

import numpy as np
import pytest

from swe17_jax.errors import Error, InputError, StoreError
from swe17_jax.store import documents, layout
from swe17_jax.store.folder import FolderStore
from swe17_jax.store.pins import pin, pinned
from swe17_jax.store.results import Evaluation, Ranking
from swe17_jax.sync import DeltaCheckpointHandler, DeltaError, DeltaRestore, parts
from swe17_jax.sync.chunks import digest
from swe17_jax.sync.cleanup import clean_up
from swe17_jax.sync.config import SyncConfig
from swe17_jax.sync.publisher import Publisher
from tests.sync.weights import as_bytes, holds, masters, publish, rounded, subscribe


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(parts, "_PART_BYTES", 250)
    monkeypatch.setattr("os.fsync", lambda _: None)  # it would be most of these tests' time


@pytest.fixture
def store(tmp_path):
    return FolderStore(tmp_path / "run")


def folder(version):
    return layout.weights(version, 0, 0)


def part_keys(store, version):
    return store.list(folder(version))[:-1]


def before_each(store, method, call):
    inner = getattr(store, method)
    setattr(store, method, lambda key, *args: (call(key), inner(key, *args))[1])


def route(subscriber, store, version):
    """The version of each folder that `advance` opens; a later snapshot's is negative."""
    keys = []
    before_each(store, "get", keys.append)
    subscriber.history.refresh()
    subscriber.advance(version)
    indexes = (key for key in keys if key.endswith("/index"))
    return [layout.number_of(key) * (1 if key.endswith("-00000000/index") else -1) for key in indexes]


def offered(store):
    return [layout.number_of(key) for key in store.list(layout.SNAPSHOTS)]


def stored(store):
    return sorted({layout.number_of(key) for key in store.list(layout.WEIGHTS)})


def edit(store, key, **fields):
    store.put(key, json.dumps(json.loads(store.get(key)) | fields).encode())


@pytest.mark.parametrize("codec", ["xor", "ulp"])
def test_a_snapshot_then_deltas_give_every_version_in_any_order(store, codec):
    manifests = list(publish(store, range(4), codec=codec).history)
    assert [m.parent for m in manifests] == [None, 0, 1, 2]
    assert [m.digest for m in manifests] == [digest(rounded(masters(s)), elements=1200) for s in range(4)]
    assert manifests[1].stored_bytes == sum(len(store.get(key)) for key in part_keys(store, 1))
    assert manifests[1].delta_frac == manifests[1].stored_bytes / 12_014 < manifests[0].delta_frac / 4
    subscriber = subscribe(store)
    for version in (1, 3, 3, 0, 2, 1):
        subscriber.advance(version)
        assert subscriber.held.version == version and holds(subscriber, masters(version))


@pytest.mark.parametrize("version", [1, 3], ids=["twice", "out of order"])
def test_a_delta_from_other_weights_is_refused(store, version):
    publish(store, range(4))
    weights = rounded(masters(1))
    with pytest.raises(DeltaError, match="applied twice, or out of order"):
        DeltaCheckpointHandler(store=store).restore(folder(version), DeltaRestore(weights))
    assert as_bytes(weights) == as_bytes(rounded(masters(1)))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-1], "is damaged"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "is damaged"),
        (lambda data: data + b"\0", "is larger than"),
        (None, "is missing"),
    ],
)
def test_a_damaged_last_part_leaves_weights_and_version_alone(store, damage, cause):
    publish(store, range(3))
    *others, last = part_keys(store, 2)
    assert others
    store.put(last, damage(store.get(last))) if damage else store.delete(last)
    subscriber = subscribe(store, 1)
    subscriber.take_changes()
    with pytest.raises(DeltaError, match=f"{last} {cause}"):
        subscriber.advance(2)
    assert subscriber.held.version == 1 and holds(subscriber, masters(1))
    assert subscriber.take_changes() == []


def test_changes_are_the_places_that_differ_and_none_after_a_snapshot(store):
    publish(store, range(4))
    subscriber = subscribe(store, 1)
    assert subscriber.take_changes() is None
    subscriber.advance(3)
    places = {
        (change.name, np.ravel_multi_index(change.origin, masters(0)[change.name].shape) + offset)
        for change in subscriber.take_changes()
        for offset in change.offsets
    }
    old, new = rounded(masters(1)), rounded(masters(3))
    assert places == {(name, at) for name in old for at in np.flatnonzero(old[name] != new[name])} != set()
    subscriber.advance(0)
    assert subscriber.take_changes() is None


@pytest.mark.parametrize(
    ("pace", "held", "expected"),
    [(1, 2, [3, 4, 5]), (10_000, 2, [-4, 5]), (1, None, [-4, 5])],
    ids=["small deltas", "large deltas", "a new host"],
)
def test_a_late_host_takes_the_cheaper_of_the_chain_and_a_snapshot(store, pace, held, expected):
    publish(store, range(6), weights=lambda step: masters(pace * step), snapshot_every=4)
    subscriber = subscribe(store, held)
    assert route(subscriber, store, 5) == expected
    assert holds(subscriber, masters(pace * 5))


def test_snapshots_are_periodic_across_a_restart_and_0_keeps_every_version(store):
    publish(store, range(5), snapshot_every=3, keep_snapshots=0)
    publish(store, range(4, 10), epoch=1, snapshot_every=3, keep_snapshots=0)
    assert offered(store) == [0, 3, 6, 9] and stored(store) == list(range(10))


def test_a_request_makes_the_trainer_offer_a_snapshot(store):
    publisher = publish(store, range(4))
    store.delete(part_keys(store, 2)[0])
    subscriber = subscribe(store, 1)
    with pytest.raises(DeltaError):
        subscriber.advance(3)
    store.put(layout.request(*subscriber.broken), b"")
    publisher.tend(window=0)
    assert offered(store) == [0, 3] and not store.list(layout.REQUESTS)
    assert route(subscriber, store, 3) == [-3] and holds(subscriber, masters(3))


def test_a_damaged_snapshot_gives_way_to_an_earlier_one(store):
    publish(store, range(6), snapshot_every=2)
    store.delete(store.list(layout.numbered(layout.WEIGHTS, 4))[-2])
    subscriber = subscribe(store)
    assert route(subscriber, store, 5) == [-4, -2, 3, 4, 5] and holds(subscriber, masters(5))


@pytest.mark.parametrize(("needed", "pins", "floor"), [(9, [], 6), (5, [], 4), (9, [3, 8], 2), (-1, [], 0)])
def test_clean_up_keeps_what_is_needed_or_pinned(store, needed, pins, floor):
    history = publish(store, range(10), snapshot_every=2, keep_snapshots=0).history
    for version in pins:
        pin(store, version)
    clean_up(store, history, Ranking(store), 2, needed)
    assert offered(store) == list(range(floor, 10, 2)) and stored(store) == sorted({0, *range(floor, 10)})
    for version in (0, *pins, max(needed, 0)):
        assert holds(subscribe(store, version), masters(version))


def evaluate(store, version, *scores):
    names = [str(n) for n in range(len(scores))]
    evaluation = Evaluation(version, version, names, names, list(scores), [["x"]] * len(scores))
    store.create(layout.evaluation(version), documents.encode(evaluation))


def test_clean_up_keeps_the_best_version_until_another_is_as_good(store):
    history, ranking = publish(store, range(12), snapshot_every=2, keep_snapshots=0).history, Ranking(store)
    evaluate(store, 0, [0, 0], [0, 1])
    evaluate(store, 3, [1, None], [0, 0])  # a half: an episode whose sandbox broke does not count
    evaluate(store, 5, [0.9, 0.9], [0.9, 1])
    evaluate(store, 6, [None], [None])
    clean_up(store, history, ranking, 2, 11)
    assert ranking.best() == 3 and stored(store) == [0, 2, 3, 8, 9, 10, 11]
    assert holds(subscribe(store, 3), masters(3)) and holds(subscribe(store, 11), masters(11))
    evaluate(store, 9, [1, 0], [0, 1])
    clean_up(store, history, ranking, 2, 11)
    assert ranking.best() == 9 and stored(store) == [0, 8, 9, 10, 11]


def test_clean_up_cut_short_after_any_delete_leaves_every_offer_a_way_to_the_latest(store, tmp_path):
    def weights(step):
        return {"norm": masters(10_000 * step)["norm"]}

    publish(store, range(6), weights=weights, snapshot_every=2, keep_snapshots=0)
    for allowed in itertools.count():
        copy = FolderStore(shutil.copytree(store.url(""), tmp_path / str(allowed)))
        deletes, finished = itertools.count(), False

        def crash(key, deletes=deletes, allowed=allowed):
            if next(deletes) >= allowed:
                raise StoreError("cut short")

        before_each(copy, "delete", crash)
        history, handler = subscribe(copy).history, DeltaCheckpointHandler(store=copy)
        try:
            clean_up(copy, history, Ranking(copy), 1, 5)
            finished = True
        except StoreError:
            pass
        for offer in history.snapshots():
            held = handler.restore(offer.folder)
            for version in range(offer.version + 1, 6):
                handler.restore(folder(version), DeltaRestore(held))
            assert as_bytes(held) == as_bytes(rounded(weights(5)))
        if finished:
            break
    assert allowed == 10 and offered(copy) == [4] and stored(copy) == [0, 4, 5]


def test_a_host_whose_version_is_removed_while_it_reads_recovers_from_a_snapshot(store):
    history = publish(store, range(6), snapshot_every=2, keep_snapshots=0).history
    subscriber, second = subscribe(store, 1), part_keys(store, 2)[1]
    before_each(store, "get", lambda key: key == second and clean_up(store, history, Ranking(store), 1, 5))
    assert route(subscriber, store, 5) == [2, -4, 5]
    assert holds(subscriber, masters(5))


def test_a_restarted_trainer_that_arrives_at_the_same_weights_goes_on_with_deltas(store):
    publish(store, range(6))
    history = publish(store, range(3, 7), epoch=1).history
    assert [(m.step, m.parent, m.epoch) for m in history][4:] == [(4, 3, 0), (5, 4, 0), (6, 5, 1)]
    assert holds(subscribe(store, 6), masters(6))


def test_one_that_arrives_at_other_weights_publishes_a_snapshot_under_a_new_number(store):
    publish(store, range(6))
    subscriber = subscribe(store, 5)
    history = publish(store, range(3, 7), epoch=1, weights=lambda step: masters(step + 100)).history
    assert [(m.version, m.step, m.parent) for m in history][5:] == [(5, 5, 4), (6, 5, None), (7, 6, 6)]
    assert route(subscriber, store, 7) == [6, 7] and holds(subscriber, masters(106))
    assert all(holds(subscribe(store, version), masters(version)) for version in (3, 4, 5))


@pytest.mark.parametrize(("lost", "expected"), [(False, [(4, 1)]), (True, [(3, None), (4, 2)])])
def test_one_that_resumes_between_versions_fetches_the_latest_or_else_starts_afresh(store, lost, expected):
    publish(store, [0, 2])
    if lost:
        store.delete(part_keys(store, 1)[0])
    publisher = Publisher(store, 1, SyncConfig())
    for step in (3, 4):
        publisher.publish(step, masters(step), due=step == 4, pinned=step == 4)
    assert [(m.step, m.parent) for m in publisher.history][2:] == expected
    assert pinned(store) == [publisher.latest.version]
    assert holds(subscribe(store, publisher.latest.version), masters(4))


def test_a_publication_that_fails_half_way_spoils_no_later_one(store):
    publisher, full = publish(store, range(2)), FolderStore(store.url(""))

    def refuse(key, data):
        raise StoreError("No space left on device")

    store.put = refuse
    with pytest.raises(StoreError):
        publisher.publish(2, masters(2))
    store.put = full.put
    publisher.publish(3, masters(3))
    assert publisher.latest.parent == 1 and holds(subscribe(store, 2), masters(3))


def test_a_rival_cannot_replace_a_version(store):
    first = publish(store, [0])
    publish(store, [0, 1], epoch=1)
    with pytest.raises(Error, match="another trainer"):
        first.publish(1, masters(50))
    assert holds(subscribe(store, 1), masters(1))


@pytest.mark.parametrize(("step", "parents"), [(1, [None, 0, 1]), (50, [None, 0, None, 2])])
def test_the_later_trainer_goes_on_when_the_one_it_deposed_gets_a_last_write_in(store, step, parents):
    first, second = publish(store, [0]), publish(store, [0], epoch=1)
    first.publish(1, masters(step))
    second.publish(1, masters(1))
    second.publish(2, masters(2))
    assert [m.parent for m in second.history] == parents
    assert holds(subscribe(store, len(parents) - 1), masters(2))


def test_a_fenced_trainer_publishes_nothing(store):
    def fence():
        raise Error("deposed")

    publish(store, [0])
    with pytest.raises(Error, match="deposed"):
        Publisher(store, 1, SyncConfig(), fence).publish(1, masters(1))
    assert len(subscribe(store).history) == 1


UNREADABLE = pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda store, key: store.put(key, store.get(key)[:-5]), "is damaged"),
        (lambda store, key: edit(store, key, digest=7), "is damaged: .*digest"),
        (lambda store, key: store.put(key, b'{"weights": 1}'), "was not written by swe17"),
        (lambda store, key: edit(store, key, format=2), "has format 2, and this swe17 reads format 1"),
    ],
)


@UNREADABLE
def test_an_unreadable_manifest_is_named(store, spoil, cause):
    publish(store, range(2))
    spoil(store, layout.manifest(1))
    with pytest.raises(InputError, match=f"{layout.manifest(1)} {cause}"):
        subscribe(store)


@UNREADABLE
def test_an_unreadable_index_is_named(store, spoil, cause):
    publish(store, range(2))
    spoil(store, f"{folder(1)}/index")
    with pytest.raises(DeltaError, match=f"{folder(1)}/index {cause}"):
        subscribe(store, 1)


def test_a_damaged_old_manifest_stops_neither_a_late_host_nor_a_restarted_trainer(store):
    publish(store, range(5), snapshot_every=4)
    store.put(layout.manifest(2), b"junk")
    publish(store, [4, 5], epoch=1)
    assert holds(subscribe(store, 5), masters(5))
    for version in (2, 3):
        with pytest.raises(DeltaError, match=f"{layout.manifest(2)} is damaged"):  # which a host survives
            subscribe(store, version)


def test_a_manifest_or_a_folder_of_another_version_is_refused(store):
    publish(store, range(3))
    shutil.copytree(store.url(folder(2)), store.url(folder(1)), dirs_exist_ok=True)
    with pytest.raises(DeltaError, match="holds weights of digest"):
        subscribe(store, 1)
    store.put(layout.manifest(2), store.get(layout.manifest(1)))
    with pytest.raises(InputError, match="is of another version"):
        subscribe(store)


@pytest.mark.parametrize("keep", [slice(-1), slice(0)])
def test_an_index_that_lacks_parts_is_refused(store, keep):
    publish(store, range(2))
    key = f"{folder(1)}/index"
    edit(store, key, parts=json.loads(store.get(key))["parts"][keep])
    subscriber = subscribe(store, 0)
    with pytest.raises(DeltaError, match="do not give the weights"):
        subscriber.advance(1)
    assert holds(subscriber, masters(0))


def array(shape, dtype="bfloat16"):
    return {"arrays": {"w": {"shape": shape, "dtype": dtype}}}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (array([2**25, 2**25]), "lists 2,251,799,813,685,248 bytes"),
        (array([2**40, 2**40]), "is damaged"),
        (array([0, 2**62, 2**62]), "is damaged"),
        (array([-1]), "is damaged"),
        (array([1], "V1000000000"), "is damaged"),
        (array([2**50], "U"), "is damaged"),  # of no width, until NumPy makes an array of it
        (array([1], "object"), "is damaged"),
        (array([1], "nonsense"), "is damaged"),
        ({"chunk_elements": 2**40}, "is damaged"),
        ({"parts": [{"hash": "0" * 32, "bytes": 2**40}]}, "is damaged"),
    ],
)
def test_an_index_of_absurd_sizes_is_refused_before_anything_is_allocated(store, fields, cause):
    publish(store, [0])
    edit(store, f"{folder(0)}/index", **fields)
    tracemalloc.start()
    try:
        with pytest.raises(DeltaError, match=f"index {cause}"):
            subscribe(store, 0)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
