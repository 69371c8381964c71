"""The checks for an accelerator, at a CPU's toy sizes. Each must be able to fail."""

import json
import re

import jax
import pytest

from swe17_jax.checkup import kernels, step
from swe17_jax.checkup.__main__ import main
from swe17_jax.kernels import attention, paged_attention
from swe17_jax.kernels.paged.plain import PlainKernel
from swe17_jax.train.learner import Learner


@pytest.mark.slow
def test_the_checks_pass_and_write_their_figures(tmp_path):
    names = ["kernels", "step", "training_speed", "decoding_speed"]
    assert main(["cpu", f"--out={tmp_path / 'out.json'}", "--minutes=30", "--only", *names]) == 0
    results = json.loads((tmp_path / "out.json").read_text())
    assert list(results) == ["device", *names] and results["step"]["same_bits"]
    assert 0 < results["kernels"]["attention"] < 0.02 and results["decoding_speed"]["tokens_per_s"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "cause"), [(["gpu"], "no GPU|cuda"), (["cpu", "--minutes=0"], "raise --minutes")]
)
def test_without_a_device_or_time_it_stops_and_says_why(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert main([*arguments, f"--out={tmp_path / 'out.json'}"]) == 1
    (result,) = json.loads((tmp_path / "out.json").read_text()).values()
    assert re.search(cause, result["error"])


def test_a_wrong_kernel_and_a_broken_one_are_both_reported(monkeypatch):
    class Broken(PlainKernel):
        def prepare(self, runs, tokens):
            raise ValueError("too many warps")

    def ignores_the_tree(q, k, v, ends):
        return attention.plain_attention(q, k, v, 0 * ends + ends.shape[1])

    monkeypatch.setitem(attention.KERNELS, "wrong", ignores_the_tree)
    monkeypatch.setattr(attention, "kernel_for", lambda device: "wrong")
    monkeypatch.setattr(paged_attention, "kernel_for", lambda *_: Broken)
    result = kernels.check_kernels()
    assert not result["ok"] and result["attention"] > 0.1 > result["grouped_matmul"]
    assert "too many warps" in result["paged_attention"]


@pytest.mark.slow
def test_an_engine_that_misreads_its_pages_and_a_step_that_varies_are_noticed(monkeypatch):
    attend, start, scales = PlainKernel.attend, Learner.start, iter([1, 1 + 2**-20])

    def start_nearby(self, params):
        start(self, params | {"embedding": params["embedding"] * next(scales)})

    monkeypatch.setattr(
        PlainKernel, "attend", lambda self, pages, first, *x: attend(self, pages, first + 1, *x)
    )
    monkeypatch.setattr(Learner, "start", start_nearby)
    result = step.check_step()
    jax.clear_caches()
    assert not result["ok"] and not result["same_bits"] and result["mismatch_kl"] > 0.01
