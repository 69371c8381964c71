"""Weights from a publisher, through a store and a subscriber, into an engine as sparse patches."""

import dataclasses

import jax
import ml_dtypes
import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

from swe17_jax.distributed.sharding import make_mesh
from swe17_jax.engine.config import EngineConfig
from swe17_jax.engine.native import weights as device_weights
from swe17_jax.engine.native.engine import JaxEngine
from swe17_jax.store.folder import FolderStore
from swe17_jax.sync.config import SyncConfig
from swe17_jax.sync.publisher import Publisher
from swe17_jax.sync.subscriber import Subscriber
from tests.engine.test_jax_engine import LENGTH, SAMPLING, assert_same, cold, generate, request, run
from tests.support.checkpoints import tiny_model
from tests.support.compiling import compilations
from tests.support.groups import one_device
from tests.sync.weights import as_bytes, rounded


class Link:
    """A trainer's float32 weights, and an engine that follows them."""

    def __init__(self, folder, model, dtype="float32", mesh=None):
        self.masters = {name: x.copy() for name, x in flatten_dict(model.params, sep="/").items()}
        self.engine = JaxEngine(EngineConfig(4), model.config, SAMPLING, LENGTH, dtype, mesh or one_device())
        self.device = self.engine._decoder.weights
        self._model, self._dtype, self._rng = model, dtype, np.random.default_rng(0)
        # Small chunks, so that most start inside their parameter.
        self._publisher = Publisher(FolderStore(folder), 0, SyncConfig(), chunk_elements=700)
        self._subscriber = Subscriber(FolderStore(folder))
        self._publisher.publish(0, self.masters)

    def step(self, *names):
        """Changes about 1% of these parameters, with the first and the last element of each."""
        for name in names:
            flat = self.masters[name].reshape(-1)
            flat[[0, -1, *self._rng.choice(flat.size, flat.size // 100)]] *= -1.5
        self._publisher.publish(self._publisher.latest.step + 1, self.masters)

    async def follow(self):
        subscriber = self._subscriber
        version = subscriber.history.refresh().version
        subscriber.advance(version)
        changes = subscriber.take_changes()
        await self.engine.update(subscriber.weights, version, changes)
        return changes

    def published(self):
        return {name: x.astype(self._dtype) for name, x in rounded(self.masters).items()}

    def model(self):
        return dataclasses.replace(self._model, params=unflatten_dict(self.published(), sep="/"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "forced"),
    [(np.float32, False), (ml_dtypes.bfloat16, False), (ml_dtypes.bfloat16, True)],
    ids=["float32", "bfloat16", "bfloat16 as on an accelerator"],
)
@pytest.mark.parametrize("devices", [1, 8])
def test_patches_leave_the_device_bit_equal_to_the_trainer(tmp_path, monkeypatch, dtype, forced, devices):
    monkeypatch.setattr(device_weights, "_BATCH", 4)  # so that a chunk needs several, and a padded one
    names = ["embedding", "layers/up", "layers/q"]

    async def scenario():
        link = Link(tmp_path, tiny_model(), dtype, make_mesh(jax.devices()[:devices], tensor=min(devices, 2)))
        # A denormal, -0.0 and a NaN payload, which a CPU's bfloat16 scatter would lose.
        odd = np.array([0x0001, 0x8000, 0 if forced else 0x7FC5], np.uint16).view(ml_dtypes.bfloat16)
        link.masters["embedding"][3, :3] = odd
        link.step()
        link.device._can_patch |= forced
        assert await link.follow() is None
        places = {name: x.sharding for name, x in link.device._arrays.items()}
        link.masters["embedding"][40, :3] = odd
        patches, scatter = [], device_weights._scatter
        monkeypatch.setattr(device_weights, "_scatter", lambda *args: patches.append(1) or scatter(*args))
        for steps, dense in [(1, None), (3, None), (2, "layers/q"), (1, None)]:
            if dense:
                link.masters[dense][1] += 1
            for _ in range(steps):
                link.step(*names)
            with compilations() as compiled:
                changes = await link.follow()
            assert not compiled and {change.name for change in changes} == set(names)
            assert {change.name for change in changes if change.offsets is None} == {dense} - {None}
            assert as_bytes(link.device._arrays) == as_bytes(link.published())
        assert {name: x.sharding for name, x in link.device._arrays.items()} == places
        assert bool(patches) == (forced or dtype == np.float32)

    run(scenario())


@pytest.mark.slow
def test_a_tied_table_is_patched_once_and_gives_the_trainers_logits(tmp_path):
    async def scenario():
        link, tokens = Link(tmp_path, tiny_model(tie_word_embeddings=True)), [list(range(0, 96, 8))]
        await link.follow()
        before = link.model()
        link.step("embedding")
        changes = await link.follow()
        differing = np.count_nonzero(before.params["embedding"] != link.published()["embedding"])
        assert sum(len(change.offsets) for change in changes) == differing
        assert "head" not in link.device.params
        received = dataclasses.replace(before, params=link.device.params).logits(tokens)
        np.testing.assert_array_equal(received, link.model().logits(tokens))
        assert np.abs(received - before.logits(tokens)).max() > 0.1

    run(scenario())


def test_the_same_prompt_after_a_patch_gives_the_log_probabilities_of_a_cold_engine(tmp_path):
    async def scenario():
        link, requests = Link(tmp_path, tiny_model()), [request(0), request(1)]
        await link.follow()
        before = await generate(link.engine, requests)
        link.step("layers/k", "layers/v")  # which a cached prompt would not see
        assert all(change.offsets is not None for change in await link.follow())
        after = await generate(link.engine, requests)
        assert_same(after, await cold(requests, link.model()))
        assert abs(after[0].entropy[0] - before[0].entropy[0]) > 1e-3

    run(scenario())
