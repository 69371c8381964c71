import ml_dtypes
import numpy as np
import pytest

from swe17_jax.errors import Error
from swe17_jax.store import layout
from swe17_jax.store.folder import FolderStore
from swe17_jax.sync import DeltaError
from swe17_jax.sync.publisher import Publisher
from swe17_jax.sync.subscriber import Subscriber


def weights(step):
    rng = np.random.default_rng(0)
    masters = {"layers/w": rng.normal(size=(3, 40, 50)), "norm": rng.normal(size=7)}
    return {name: (x + 1e-4 * step).astype(ml_dtypes.bfloat16) for name, x in masters.items()}


def as_bytes(arrays):
    return {name: (array.shape, array.tobytes()) for name, array in arrays.items()}


def publish(store, epoch, steps, shift=0):
    publisher = Publisher(store, epoch, chunk_elements=2500)
    for step in steps:
        publisher.publish(step, lambda step=step: weights(step + shift))
    return publisher


@pytest.fixture
def store(tmp_path):
    return FolderStore(tmp_path)


def subscribe(store):
    subscriber = Subscriber(store)
    subscriber.history.refresh()
    return subscriber


def test_a_snapshot_then_deltas_give_every_version_in_any_order(store):
    manifests = publish(store, 0, range(4)).history.manifests
    assert [m.parent for m in manifests] == [None, 0, 1, 2]
    assert len({m.digest for m in manifests}) == 4
    assert manifests[1].stored_bytes == sum(
        len(store.get(key)) for key in store.list("weights/00000001/00000000")
    )
    assert manifests[1].delta_frac == manifests[1].stored_bytes / 12_014 < manifests[0].delta_frac / 4
    subscriber = subscribe(store)
    for version in (1, 3, 3, 0, 2):
        subscriber.advance(version)
        assert as_bytes(subscriber.weights) == as_bytes(weights(version))


def test_a_damaged_last_chunk_leaves_weights_and_version_alone(store):
    last = layout.chunk(2, 0, len(publish(store, 0, range(3)).latest.stored) - 1)
    store.put(last, store.get(last)[:-1])
    subscriber = subscribe(store)
    with pytest.raises(DeltaError, match=f"{last} is damaged"):
        subscriber.advance(2)
    assert subscriber.held.version == 1
    assert as_bytes(subscriber.weights) == as_bytes(weights(1))


def test_a_restarted_trainer_that_arrives_at_the_same_weights_goes_on_with_deltas(store):
    publish(store, 0, range(6))
    manifests = publish(store, 1, range(3, 7)).history.manifests
    assert [(m.step, m.parent, m.epoch) for m in manifests[5:]] == [(5, 4, 0), (6, 5, 1)]


def test_one_that_arrives_at_other_weights_publishes_a_snapshot_under_a_new_number(store):
    publish(store, 0, range(6))
    subscriber = subscribe(store)
    subscriber.advance(5)
    manifests = publish(store, 1, range(3, 7), shift=100).history.manifests
    assert [(m.version, m.step, m.parent) for m in manifests[5:]] == [(5, 5, 4), (6, 5, None), (7, 6, 6)]
    subscriber.history.refresh()
    subscriber.advance(7)
    assert as_bytes(subscriber.weights) == as_bytes(weights(106))


def test_a_rival_cannot_replace_a_version(store):
    first = publish(store, 0, [0])
    publish(store, 1, [0, 1])
    with pytest.raises(Error, match="another trainer"):
        first.publish(1, lambda: weights(50))
    subscriber = subscribe(store)
    subscriber.advance(1)
    assert as_bytes(subscriber.weights) == as_bytes(weights(1))
