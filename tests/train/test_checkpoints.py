import contextlib
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

from swe17_jax.errors import Error
from swe17_jax.store.folder import FolderStore
from swe17_jax.train.checkpoints import Checkpoints
from swe17_jax.train.step import TrainState


def state(value):
    return TrainState({"w": jnp.full((512, 512), float(value))}, (jnp.array(value),))


def opened(folder):
    return contextlib.closing(Checkpoints(FolderStore(folder)))


def test_a_state_may_be_donated_as_soon_as_it_is_saved(tmp_path):
    advance = jax.jit(lambda state: jax.tree.map(lambda x: x + 1, state), donate_argnums=0)
    current = state(0)
    with opened(tmp_path) as checkpoints:
        for step in range(5):
            checkpoints.save(step, current)
            current = advance(current)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["0", "3", "4"]
    with opened(tmp_path) as checkpoints:
        for step in (0, 3, 4):
            jax.tree.map(np.testing.assert_array_equal, checkpoints.restore(step, state(9)), state(step))


def test_a_half_written_checkpoint_is_passed_over_and_written_again(tmp_path):
    with opened(tmp_path) as checkpoints:
        checkpoints.save(2, state(2))
    shutil.copytree(tmp_path / "checkpoints/2", tmp_path / "checkpoints/3.orbax-checkpoint-tmp")
    with opened(tmp_path) as checkpoints:
        assert checkpoints.latest == 2
        checkpoints.save(3, state(3))
    with opened(tmp_path) as checkpoints:
        assert checkpoints.restore(checkpoints.latest, state(0)).params["w"][0, 0] == 3


def test_a_damaged_checkpoint_is_named(tmp_path):
    with opened(tmp_path) as checkpoints:
        checkpoints.save(2, state(2))
    for path in (tmp_path / "checkpoints").rglob("d/*"):
        path.write_bytes(b"")
    with opened(tmp_path) as checkpoints, pytest.raises(Error, match="checkpoints/2 cannot be read"):
        checkpoints.restore(2, state(0))


def test_a_failed_asynchronous_save_raises(tmp_path, monkeypatch):
    def full(*args):
        raise OSError("No space left on device")

    monkeypatch.setattr(ocp.StandardCheckpointHandler, "finalize", full)
    with pytest.raises(OSError, match="No space"), opened(tmp_path) as checkpoints:
        checkpoints.save(0, state(0))
