"""Checkpoints as large models are published: quantized, in shards, and too large to read whole."""

import json
import tracemalloc

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from swe17_jax.distributed.sharding import make_mesh, sharding
from swe17_jax.errors import InputError
from swe17_jax.model import load_model
from swe17_jax.model.config import read_config
from swe17_jax.model.hf import hub
from swe17_jax.model.hf.checkpoint import put
from swe17_jax.model.hf.quantization import read_quantization
from swe17_jax.model.hf.shards import Shards
from tests.support.checkpoints import KIMI, settings, write_tiny_model

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}


def int4(group=8, **changes):
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "symmetric": True, "group_size": group}
    groups = {"group_0": {"weights": weights | changes}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


def write_shards(folder, *shards):
    folder.mkdir(exist_ok=True)
    for number, tensors in enumerate(shards):
        safetensors.numpy.save_file(tensors, folder / f"model-{number}.safetensors")
    names = {name: f"model-{number}.safetensors" for number, tensors in enumerate(shards) for name in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))


def read(folder, quantization, shape):
    reader = Shards(folder, read_quantization(quantization)).reader("w", shape)
    return reader(np.arange(shape[0]), slice(0, shape[1]))


def test_a_packed_word_holds_eight_values_from_its_low_bits_up(tmp_path):
    words = np.array([[0x76543210, 0xFEDCBA98]], np.uint32).view(np.int32)
    write_shards(tmp_path, {"w_packed": words, "w_scale": np.array([[0.5, 2]], ml_dtypes.bfloat16)})
    assert read(tmp_path, int4(), (1, 16))[0].tolist() == [*np.arange(-8, 0) * 0.5, *np.arange(8) * 2]


def test_a_partial_block_has_a_scale_of_its_own_in_any_shard(tmp_path):
    values = {"w": np.full((576, 128), 3, ml_dtypes.float8_e4m3fn)}
    write_shards(tmp_path, values, {"w_scale_inv": np.arange(5, dtype=np.float32)[:, None]})
    assert read(tmp_path, FP8, (576, 128))[[0, 511, 512, 575], 7].tolist() == [0, 9, 12, 12]
    write_shards(tmp_path, values)
    with pytest.raises(InputError, match="lacks the tensor w_scale_inv"):
        read(tmp_path, FP8, (576, 128))


@pytest.mark.parametrize(
    "changes", [{"num_bits": 8}, {"symmetric": False}, {"type": "float"}, {"actorder": "group"}]
)
def test_other_packed_formats_are_refused_by_name(changes):
    with pytest.raises(InputError, match=next(iter(changes))):
        read_config(settings(quantization_config=int4(**changes)))


def to_fp8(rng, name, shape):
    values = rng.standard_normal(shape).astype(ml_dtypes.float8_e4m3fn)
    scales = rng.random((-(-shape[0] // 7), -(-shape[1] // 5)), np.float32)
    plain = values.astype(np.float32) * np.kron(scales, np.ones((7, 5), np.float32))[: shape[0], : shape[1]]
    return plain, {name: values}, {f"{name}_scale_inv": scales}


def to_int4(rng, name, shape):
    values, scales = (
        rng.integers(-8, 8, shape),
        rng.random((shape[0], shape[1] // 8)).astype(ml_dtypes.bfloat16),
    )
    words = sum((values[:, i::8] + 8) << 4 * i for i in range(8)).astype(np.uint32).view(np.int32)
    plain = values.astype(ml_dtypes.bfloat16) * np.repeat(scales, 8, 1)
    return (
        plain,
        {f"{name}_packed": words},
        {f"{name}_scale": scales, f"{name}_shape": np.array(shape, np.int32)},
    )


@pytest.mark.parametrize(
    ("quantize", "quantization"), [(to_fp8, FP8 | {"weight_block_size": [7, 5]}), (to_int4, int4())]
)
def test_any_slice_of_a_quantized_model_is_that_of_its_plain_twin(tmp_path, quantize, quantization):
    write_tiny_model(tmp_path / "plain", **KIMI)
    tensors, rng = safetensors.numpy.load_file(tmp_path / "plain/model.safetensors"), np.random.default_rng(0)
    first, second = {}, {"model.layers.3.eh_proj.weight": np.zeros(1)}  # for multi-token prediction
    for name, tensor in tensors.items():
        own, scales = {name: tensor}, {}
        if "_proj" in name:
            tensors[name], own, scales = quantize(rng, name, tensor.shape)
        first, second = first | own, second | scales
    safetensors.numpy.save_file(tensors, tmp_path / "plain/model.safetensors")
    write_shards(tmp_path / "small", first, second)
    config = settings(**KIMI, quantization_config=quantization, num_nextn_predict_layers=1)
    (tmp_path / "small/config.json").write_text(json.dumps(config))

    def check(stored, expected):
        np.testing.assert_array_equal(stored, expected)
        for _ in range(5):
            index = tuple(slice(*sorted(rng.choice(size + 1, 2, replace=False))) for size in stored.shape)
            np.testing.assert_array_equal(stored[index], expected[index])

    stored = hub.fetch_params(tmp_path / "small", read_config(config))
    jax.tree.map(check, stored, jax.device_get(load_model(tmp_path / "plain").params))


def test_opening_reads_no_weights_and_a_device_gets_only_its_part(tmp_path):
    model = write_tiny_model(tmp_path, **KIMI | {"moe_intermediate_size": 8192})
    expected = model.params["layers_1"]["expert_up"]
    tracemalloc.start()
    stored = hub.fetch_params(tmp_path, model.config)["layers_1"]["expert_up"]
    stored[:, :1, :, :]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < expected.nbytes / 2

    asked = []

    class Watched:
        shape = stored.shape

        def __getitem__(self, index):
            asked.append(stored[index].size)
            return stored[index]

    place = sharding(make_mesh(data=2, expert=2), (None, "experts", None, "embed"), stored.shape)
    np.testing.assert_array_equal(put(Watched(), place), expected)
    assert asked == [expected.size // 4] * 4
