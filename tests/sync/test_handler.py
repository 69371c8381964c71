import gc
import tracemalloc

import jax
import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from swe17_jax.errors import InputError
from swe17_jax.store.folder import FolderStore
from swe17_jax.sync import DeltaCheckpointHandler, DeltaError, DeltaRestore, DeltaSave, parts
from swe17_jax.sync.chunks import to_host
from swe17_jax.sync.config import SyncConfig
from swe17_jax.sync.publisher import Publisher
from tests.sync.weights import holds, subscribe

CODECS = pytest.mark.parametrize("codec", ["xor", "ulp"])


@pytest.fixture
def checkpointer():
    with ocp.Checkpointer(DeltaCheckpointHandler()) as made:
        yield made


def table(step):
    return (np.random.default_rng(0).normal(size=(16, 64)) + 1e-4 * step).astype(ml_dtypes.bfloat16)


def tree(step):
    return {
        "model": {"table": table(step), "scale": np.full(3, 1 + step, np.float32)},
        "odd": {"step": np.array(step), "empty": np.zeros((0, 4)), "mask": np.arange(5) > step},
    }


def bits(arrays):
    return jax.tree.map(lambda x: f"{x.dtype}{x.shape} {np.asarray(x).tobytes().hex()}", arrays)


def on_mesh(shape, *spec, kind=AxisType.Auto):
    mesh = jax.make_mesh(shape, ("a", "b"), axis_types=(kind,) * 2)
    return NamedSharding(mesh, PartitionSpec(*spec))


@CODECS
def test_a_snapshot_and_a_delta_through_a_checkpointer(checkpointer, tmp_path, codec):
    checkpointer.save(tmp_path / "0", args=DeltaSave(tree(0), codec=codec, chunk_elements=50))
    checkpointer.save(tmp_path / "1", args=DeltaSave(tree(1), tree(0), codec=codec, chunk_elements=300))
    held = checkpointer.restore(tmp_path / "0")
    assert bits(held) == bits(tree(0))
    with pytest.raises(DeltaError, match="is a delta: restore it with a base"):
        checkpointer.restore(tmp_path / "1")
    patched = checkpointer.restore(tmp_path / "1", args=DeltaRestore(held))
    assert bits(patched) == bits(held) == bits(tree(1))
    assert checkpointer.metadata(tmp_path / "1").item_metadata.arrays["model/table"].shape == [16, 64]


@pytest.mark.parametrize("in_background", [False, True])
def test_it_is_one_item_of_a_checkpoint_manager(tmp_path, in_background):
    options = ocp.CheckpointManagerOptions(enable_async_checkpointing=in_background)
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        for step in range(3):
            weights = DeltaSave(tree(step), tree(step - 1) if step else None)
            manager.save(step, args=ocp.args.Composite(weights=weights, notes=ocp.args.JsonSave([step])))
    with ocp.CheckpointManager(tmp_path) as manager:
        held = None
        for step in manager.all_steps():
            args = ocp.args.Composite(weights=DeltaRestore(held), notes=ocp.args.JsonRestore())
            restored = manager.restore(step, args=args)
            held = restored.weights
    assert bits(held) == bits(tree(2)) and restored.notes == [2]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_arrays_saved_on_one_mesh_are_restored_on_another_and_have_one_digest(checkpointer, tmp_path, kind):
    here, there = on_mesh((4, 2), "a", "b", kind=kind), on_mesh((1, 8), "b", None, kind=kind)
    digests = set()
    for name, place in [("host", np.asarray), ("mesh", lambda x: jax.device_put(x, here))]:
        old, new = ([place(table(step).astype(np.float32))] for step in (0, 1))
        options = {"dtype": ml_dtypes.bfloat16, "chunk_elements": 200}  # three rows: across the shards
        checkpointer.save(tmp_path / f"{name}0", args=DeltaSave(old, **options))
        with jax.set_mesh(here.mesh):
            checkpointer.save(tmp_path / f"{name}1", args=DeltaSave(new, old, **options))
        digests.add(DeltaCheckpointHandler().metadata(tmp_path / f"{name}1").digest)
    assert len(digests) == 1
    held = [jax.ShapeDtypeStruct((16, 64), ml_dtypes.bfloat16, sharding=there)]
    for step in (0, 1):
        held = checkpointer.restore(tmp_path / f"mesh{step}", args=DeltaRestore(held))
        assert held[0].sharding == there and bits(held) == bits([table(step)])


@pytest.mark.parametrize("spec", [(), ("a", None, "b"), (None, ("a", "b"))])
def test_chunks_of_any_axis_are_gathered_from_the_shards(spec):
    array = np.arange(2 * 8 * 12, dtype=np.int32).reshape(2, 8, 12)
    placed = {"w": jax.device_put(array, on_mesh((2, 4), *spec))}
    for elements in (8, 40, 100):
        np.testing.assert_array_equal(to_host(placed, elements=elements)["w"], array)


@CODECS
def test_every_bit_pattern_survives(checkpointer, tmp_path, codec):
    rng, place = np.random.default_rng(0), on_mesh((8, 1), "a")
    every = np.arange(2**16, dtype=np.uint16)
    # -0.0, a signalling NaN, a quiet one with a payload, a denormal
    wide = np.array([0x80000000, 0x7F800001, 0xFFC12345, 1] * 2, np.uint32)
    steps = [(every, wide)]
    for sparse in (every % 4 == turn for turn in range(4)):  # each pattern changes, by one, in a sparse delta
        steps.append((steps[-1][0] + sparse, steps[-1][1] ^ np.uint32(1 << 31)))
    steps.append((rng.permutation(every), wide[::-1].copy()))
    saved = held = None
    for step, (narrow, wide) in enumerate(steps):
        base, saved = saved, jax.device_put((narrow.view(ml_dtypes.bfloat16), wide.view(np.float32)), place)
        checkpointer.save(
            tmp_path / str(step), args=DeltaSave(saved, base, codec=codec, chunk_elements=2**15)
        )
        like = held or jax.tree.map(jax.numpy.zeros_like, saved)
        held = checkpointer.restore(tmp_path / str(step), args=DeltaRestore(like))
        assert [np.asarray(x).tobytes() for x in held] == [narrow.tobytes(), wide.tobytes()]


@pytest.mark.parametrize("step", [1, 10_000], ids=["sparse", "dense"])
def test_an_array_that_is_in_a_tree_twice_is_patched_once(checkpointer, tmp_path, step):
    def tied(array):
        return {"embed": array, "head": array.T}

    with pytest.raises(InputError, match="update_base"):
        checkpointer.save(tmp_path / "0", args=DeltaSave(tied(table(1)), tied(table(0)), update_base=True))
    checkpointer.save(tmp_path / "1", args=DeltaSave(tied(table(step)), tied(table(0))))
    held = tied(table(0))
    assert bits(checkpointer.restore(tmp_path / "1", args=DeltaRestore(held))) == bits(tied(table(step)))
    assert bits(held) == bits(tied(table(step)))


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (lambda: DeltaSave(table(0), codec="zip"), "unknown codec"),
        (lambda: DeltaSave(table(0), chunk_elements=0), "chunk_elements"),
        (lambda: DeltaSave(table(0), chunk_elements=2**30), "chunk_elements"),
        (lambda: DeltaSave(table(1), jax.device_put(table(0)), update_base=True), "update_base"),
        (lambda: DeltaSave({"w": table(1)}, {"w": table(0).T}), r"'w' is bfloat16\[64, 16\] in the base"),
        (lambda: DeltaSave({"w": table(1)}, {}), "'w' is absent in the base"),
        (lambda: DeltaSave({"a/b": 1, "a": {"b": 2}}), "same slash-separated path"),
        (lambda: DeltaSave({"name": "ab"}), "'name'"),
        (lambda: DeltaSave({"key": jax.random.key(0)}), "'key'"),
    ],
)
def test_what_could_not_be_restored_is_not_saved(tmp_path, args, cause):
    with pytest.raises((InputError, DeltaError), match=cause):
        DeltaCheckpointHandler().save(tmp_path, args())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["snapshot", "delta"])
def test_a_base_of_another_shape_is_refused(checkpointer, tmp_path, name):
    base = {"w": table(0)} if name == "delta" else None
    checkpointer.save(tmp_path / name, args=DeltaSave({"w": table(1)}, base))
    for other in ({"w": table(0).T}, {"w": table(0), "v": table(0)}):
        with pytest.raises(DeltaError, match="in the base"):
            checkpointer.restore(tmp_path / name, args=DeltaRestore(other))


@pytest.mark.slow
@CODECS
def test_beyond_one_copy_of_the_weights_and_the_staged_delta_memory_is_a_few_chunks(
    tmp_path, monkeypatch, codec
):
    elements, count, rng = 2**15, 128, np.random.default_rng(0)
    chunk = 2 * elements
    monkeypatch.setattr(parts, "_PART_BYTES", chunk // 4)  # as the defaults are to each other
    monkeypatch.setattr(parts, "usable_cores", lambda: 2)  # each holds a few
    monkeypatch.setattr("sys.intern", str)  # pathlib's names could make its table grow by megabytes
    masters, store = {"w": rng.standard_normal((count, elements), np.float32)}, FolderStore(tmp_path)
    publisher = Publisher(store, 0, SyncConfig(codec=codec), chunk_elements=elements)

    def peak(call, *args):
        """In chunks."""
        gc.collect()
        tracemalloc.start()
        try:
            call(*args)
            return tracemalloc.get_traced_memory()[1] / chunk
        finally:
            tracemalloc.stop()

    assert count < peak(publisher.publish, 0, masters) < count + 24
    masters["w"][:, ::50] *= 1.01
    assert peak(publisher.publish, 1, masters) < 24
    subscriber = subscribe(store)
    assert count < peak(subscriber.advance, 0) < count + 16
    staged = 6 * count * elements / 50 / chunk  # an offset and a value for each change
    assert peak(subscriber.advance, 1) < staged + 16
    assert holds(subscriber, masters)
