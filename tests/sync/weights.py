"""Made-up weights that drift as a trainer's do, and the two ends that sync them."""

import ml_dtypes
import numpy as np

from swe17_jax.sync.config import SyncConfig
from swe17_jax.sync.publisher import Publisher
from swe17_jax.sync.subscriber import Subscriber


def masters(step):
    """A step changes about 2% of their rounding."""
    rng = np.random.default_rng(0)
    start = {"layers/w": rng.normal(size=(3, 40, 50)), "norm": rng.normal(size=7)}
    return {name: (x + 2e-5 * step).astype(np.float32) for name, x in start.items()}


def rounded(arrays):
    return {name: np.asarray(x).astype(ml_dtypes.bfloat16) for name, x in arrays.items()}


def as_bytes(arrays):
    return {name: (x.dtype, x.shape, np.asarray(x).tobytes()) for name, x in arrays.items()}


def holds(subscriber, arrays):
    return as_bytes(subscriber.weights) == as_bytes(rounded(arrays))


def publish(store, steps, *, epoch=0, weights=masters, **config):
    publisher = Publisher(store, epoch, SyncConfig(**config), chunk_elements=1200)
    for step in steps:
        publisher.publish(step, weights(step))
        publisher.tend(window=0)
    return publisher


def subscribe(store, version=None, cache=None):
    subscriber = Subscriber(store, cache)
    subscriber.history.refresh()
    if version is not None:
        subscriber.advance(version)
    return subscriber
