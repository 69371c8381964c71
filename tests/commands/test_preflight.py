import json
import math
import socket
import subprocess

import jax
import pytest

from swe17_jax.store.folder import FolderStore
from swe17_jax.store.gcs import GcsStore
from tests.support.commands import call, start


def verdicts(out):
    lines = [line.partition(":")[0].split() for line in out.splitlines()]
    return {words[1]: words[0] for words in lines if words[0] in ("ok", "FAILED", "skipped")}


@pytest.fixture
def model(tmp_path):
    """It has no weights and no tokenizer."""
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **sizes, **heads}))
    return f"--model={tmp_path}"


def test_all_passes_and_a_run_is_left_as_it_was(capsys, tmp_path, model):
    run = tmp_path / "run"
    FolderStore(run).put("run.json", b"ours")
    status, out, _ = call(capsys, "preflight", f"--run_dir={run}", model, "--devices.tensor_parallel=2")
    assert (status, verdicts(out)) == (0, dict.fromkeys(["store", "sandbox", "devices", "model"], "ok"))
    assert "8 × cpu" in out and "fsdp 4 × expert 1 × context 1 × tensor 2" in out
    assert {file.name: file.read_bytes() for file in run.iterdir()} == {"run.json": b"ours"}


def test_it_takes_either_roles_flags_and_no_others(capsys, tmp_path):
    flags = ("preflight", f"--run_dir={tmp_path}", "--preset=long", "--steps=3", "--cache_gb=1")
    status, out, _ = call(capsys, *flags)
    assert (status, list(verdicts(out))) == (0, ["store", "sandbox", "devices"])
    status, out, err = call(capsys, *flags, "--stepz=3")
    assert (status, out) == (1, "") and "stepz" in err


def test_a_failure_does_not_hide_the_next(capsys, tmp_path, model):
    flags = (f"--run_dir={tmp_path}/config.json", "--sandbox.packages=missing", "--devices.data_parallel=3")
    status, out, err = call(capsys, "preflight", model, *flags)
    assert list(verdicts(out).values()) == ["FAILED", "FAILED", "FAILED", "skipped"]
    assert (status, err) == (1, "swe17: preflight failed: store, sandbox, devices\n")


def test_a_mesh_that_does_not_divide_the_model_fails(capsys, tmp_path, model):
    status, out, _ = call(capsys, "preflight", f"--run_dir={tmp_path}", model, "--devices.tensor_parallel=8")
    assert (status, verdicts(out)["model"]) == (1, "FAILED") and "4 attention heads" in out


def test_a_wrong_sum_fails(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(jax.lax, "psum", jax.lax.pmax)
    status, out, _ = call(capsys, "preflight", f"--run_dir={tmp_path}")
    assert status == 1 and "an all-reduce gave 8" in out and "not 36" in out


@pytest.mark.parametrize(
    "method, broken, cause",
    [
        ("create", lambda self, key, data: self.put(key, data) or True, "let a create-only write replace"),
        ("create", lambda *_: False, "was refused"),
        ("get", lambda *_: b"stale", "did not give back"),
        ("list", lambda *_: [], "did not list"),
        ("delete", lambda *_: None, "still listed"),
    ],
)
def test_a_store_that_breaks_its_promise_fails(capsys, tmp_path, monkeypatch, method, broken, cause):
    monkeypatch.setattr(FolderStore, method, broken)
    status, out, _ = call(capsys, "preflight", f"--run_dir={tmp_path}")
    assert status == 1 and cause in out
    assert any(tmp_path.iterdir()) == (method == "delete")


def test_a_bucket_is_left_empty_and_a_missing_permission_is_named(capsys, bucket):
    assert call(capsys, "preflight", f"--run_dir={bucket.url}/run")[0] == 0
    assert not GcsStore(bucket.url).list("")
    bucket.proxy.inject("403", math.inf, "delete ")
    status, out, _ = call(capsys, "preflight", f"--run_dir={bucket.url}/run")
    assert (status, verdicts(out)["store"]) == (1, "FAILED") and "roles/storage.objectUser" in out


def test_two_processes_make_one_world(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        flags = [f"--world.coordinator=127.0.0.1:{free.getsockname()[1]}", "--world.processes=2"]
    options = {"environment": {"JAX_NUM_CPU_DEVICES": "2"}, "stderr": subprocess.PIPE}
    processes = [
        start("preflight", f"--run_dir={tmp_path}", *flags, f"--world.process={n}", **options) for n in (0, 1)
    ]
    try:
        outs, errs = zip(*(process.communicate(timeout=120) for process in processes), strict=True)
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], errs
    assert all("all-reduce over 4 × cpu (processes: 2" in out for out in outs)
