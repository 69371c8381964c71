import json

import huggingface_hub
import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from swe17_jax.errors import InputError
from swe17_jax.model import load_model
from swe17_jax.model.hf.export import check_destination, write_model
from swe17_jax.model.hf.hub import read_files
from tests.support.checkpoints import settings, tiny_model, write_tiny_model

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tmp_path):
    write_tiny_model(tmp_path / "model")
    return tmp_path / "model"


def change_tensors(folder, changes):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors") | changes
    safetensors.numpy.save_file(
        {k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors"
    )


def assert_loads(name):
    jax.tree.map(np.testing.assert_array_equal, load_model(name).params, tiny_model().params)


def test_a_byte_order_mark_and_stored_rope_frequencies_are_accepted(folder):
    (folder / "config.json").write_text(json.dumps(settings()), "utf-8-sig")
    change_tensors(folder, {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4, np.float32)})
    assert_loads(folder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({UP: None}, f"lacks the tensor {UP}"),
        ({UP: np.zeros((32, 48), np.float32)}, rf"{UP} is \(32, 48\).*\(48, 32\)"),
        ({UP: np.zeros((48, 32), np.int8)}, f"{UP} is stored as I8"),
        ({UP: np.zeros((48, 32), ml_dtypes.float8_e4m3fn)}, f"{UP} is stored as F8"),
        ({"model.layers.2.mlp.up_proj.weight": np.zeros(1)}, "model.layers.2.mlp.up_proj.weight"),
    ],
)
def test_a_wrong_tensor_is_named(folder, changes, cause):
    change_tensors(folder, changes)
    with pytest.raises(InputError, match=cause):
        load_model(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
@pytest.mark.parametrize("end", [0, 20, -1, None])
def test_a_cut_or_missing_file_is_named(folder, name, end):
    if end is None:
        (folder / name).unlink()
    else:
        (folder / name).write_bytes((folder / name).read_bytes()[:end])
    with pytest.raises(InputError, match=name):
        load_model(folder)


def test_a_missing_shard_is_named(folder):
    (folder / "model.safetensors").rename(folder / "model-1.safetensors")
    index = {"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match=r"model-2\.safetensors"):
        load_model(folder)


def test_a_tied_head_may_be_stored_only_if_it_equals_the_embedding(folder):
    (folder / "config.json").write_text(json.dumps(settings(tie_word_embeddings=True)))
    with pytest.raises(InputError, match=r"lm_head\.weight differs"):
        load_model(folder)
    change_tensors(folder, {"lm_head.weight": tiny_model().params["embedding"]})
    assert "head" not in load_model(folder).params


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("nobody/nothing", r"'nobody/nothing'.*404 Not Found"),
        ("./no/folder", "not a folder or a hub id"),
        ("", "''"),
    ],
)
def test_a_missing_model_is_named(monkeypatch, name, cause):
    def absent(*_, **__):
        raise OSError("404 Not Found\n\nA long explanation.")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", absent)
    with pytest.raises(InputError, match=cause):
        load_model(name)


def test_only_an_earlier_export_may_be_replaced(folder, tmp_path):
    with pytest.raises(InputError, match="not empty"):
        check_destination(folder)
    with pytest.raises(InputError, match="is a file"):
        check_destination(folder / "config.json")
    for version, model in enumerate([tiny_model(1), tiny_model()]):
        check_destination(tmp_path / "out")
        write_model(tmp_path / "out", read_files(folder), model.config, model.params, version)
    assert_loads(tmp_path / "out")
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == ["config.json", "model.safetensors"]


def test_exported_weights_are_as_readable_as_other_files(folder):
    assert (folder / "model.safetensors").stat().st_mode == (folder / "config.json").stat().st_mode
