import contextlib
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

from swe17_jax.distributed.sharding import make_mesh, sharding
from swe17_jax.errors import Error, StoreError
from swe17_jax.store import layout
from swe17_jax.train.checkpoints import Checkpoints, list_checkpoints, restore
from swe17_jax.train.gradient import TrainState
from tests.support.groups import one_device
from tests.train.script import flip_a_byte, lose_checkpoint, saved

# Random bits do not compress, so no decompressor notices damage to them.
NOISE = np.random.default_rng(0).integers(0, 1 << 32, (256, 256), np.uint32)


def state(value):
    return TrainState({"w": jnp.full((512, 512), float(value))}, (jnp.array(value), jnp.array(NOISE + value)))


def save(store, *steps, epoch=0):
    with contextlib.closing(Checkpoints(store, epoch)) as checkpoints:
        for step in steps:
            checkpoints.save(step, state(step), {})


def resumed_step(store):
    with contextlib.closing(Checkpoints(store, 9)) as checkpoints:
        checkpoint, found = checkpoints.restore_latest(state(99))
    step = checkpoint.step
    jax.tree.map(np.testing.assert_array_equal, found, state(step))
    return step


def test_a_state_may_be_donated_as_soon_as_it_is_saved(store):
    advance = jax.jit(lambda state: jax.tree.map(lambda x: x + 1, state), donate_argnums=0)
    current = state(0)
    with contextlib.closing(Checkpoints(store, 0)) as checkpoints:
        for step in range(5):
            checkpoints.save(step, current, {})
            current = advance(current)
    assert saved(store) == [(0, 0), (3, 0), (4, 0)]
    assert len(list(Path(store.url(layout.CHECKPOINTS)).iterdir())) == 6  # their folders and records
    for each in list_checkpoints(store):
        jax.tree.map(np.testing.assert_array_equal, restore(store, each, state(9)), state(each.step))


@pytest.mark.parametrize("suffix", ["", ".orbax-checkpoint-tmp"])
def test_a_half_written_checkpoint_is_passed_over_written_again_and_cleared_away(store, suffix):
    save(store, 2, 3)
    lose_checkpoint(store, 3)
    folder = layout.checkpoint(3, 0)
    shutil.move(store.url(folder), store.url(folder + suffix))
    assert resumed_step(store) == 2
    save(store, 3, epoch=1)
    assert resumed_step(store) == 3
    assert not store.list(folder + suffix)


def test_a_damaged_checkpoint_is_named(store):
    save(store, 2)
    for path in Path(store.url(layout.CHECKPOINTS)).rglob("d/*"):
        path.write_bytes(b"")
    with pytest.raises(Error, match=f"{layout.checkpoint(2, 0)} cannot be read"):
        resumed_step(store)


def test_one_flipped_bit_is_found_and_the_earlier_checkpoint_is_used(store, capsys):
    save(store, 2, 3)
    flip_a_byte(store, layout.checkpoint(3, 0))
    assert resumed_step(store) == 2
    assert f"{layout.checkpoint(3, 0)} is damaged: its checksum is wrong" in capsys.readouterr().err


def test_a_checkpoint_passes_its_checksum_on_another_mesh(store):
    def placed(mesh):
        tree = TrainState({"w": NOISE.view(np.float32)}, (NOISE.view(jnp.bfloat16), np.int32(7)))
        axes = ("embed", "mlp")
        return jax.tree.map(lambda x: jax.device_put(x, sharding(mesh, axes[: x.ndim], x.shape)), tree)

    with contextlib.closing(Checkpoints(store, 0)) as checkpoints:
        checkpoints.save(0, placed(make_mesh(tensor=2)), {})
    for mesh in (one_device(), make_mesh(tensor=4)):
        found = restore(store, *list_checkpoints(store), placed(mesh))
        assert found.params["w"].sharding.mesh == mesh


def test_a_deposed_trainer_cannot_damage_its_successors_checkpoints(store):
    save(store, 0, 3, epoch=1)
    unfinished = f"{layout.checkpoint(4, 1)}.orbax-checkpoint-tmp/_METADATA"
    store.put(unfinished, b"")
    successors = store.list(layout.CHECKPOINTS)
    save(store, 3, 5, 6, epoch=0)
    assert set(successors) <= set(store.list(layout.CHECKPOINTS))
    assert saved(store) == [(0, 1), (3, 1), (5, 0), (6, 0)]
    save(store, 7, epoch=1)
    assert saved(store) == [(0, 1), (6, 0), (7, 1)]


def test_a_failed_asynchronous_save_raises(store, monkeypatch):
    def full(*args):
        raise OSError("No space left on device")

    monkeypatch.setattr(ocp.StandardCheckpointHandler, "finalize", full)
    with pytest.raises(StoreError, match=rf"{layout.checkpoint(0, 0)} was not saved \(No space"):
        save(store, 0)
    assert saved(store) == []
