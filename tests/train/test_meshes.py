"""A Kimi-shaped model's step: on every kind of mesh, twice over, and with its routing replayed."""

import dataclasses
import functools

import jax
import ml_dtypes
import numpy as np
import optax
import pytest
from jax.extend.core import jaxprs_in_params

from swe17_jax.config import OptimizerConfig
from swe17_jax.distributed.sharding import make_mesh
from swe17_jax.errors import InputError
from swe17_jax.model.transformer import Transformer, param_shardings
from swe17_jax.recipe.objective import LossConfig, Objective
from swe17_jax.recipe.sampling import SamplingConfig
from swe17_jax.store.groups import decode_group, encode_group
from swe17_jax.train.learner import Learner, compiler_options
from swe17_jax.train.losses import RlLoss, sft_loss
from swe17_jax.train.packing import Example, pack
from swe17_jax.train.qk_clip import clip_logits
from swe17_jax.train.step import make_examples
from tests.support.checkpoints import KIMI, QWEN3_MOE, tiny_model
from tests.support.groups import one_device, sampled_groups
from tests.train.test_step import assert_close, gradient

VOCABULARY = 2056  # the size of nothing else
MODEL = tiny_model(**KIMI | {"num_hidden_layers": 2, "first_k_dense_replace": 0}, vocab_size=VOCABULARY)
ROUNDED = jax.tree.map(lambda x: x.astype(ml_dtypes.bfloat16).astype(np.float32), MODEL.params)
SAMPLING = SamplingConfig(top_p=0.8, temperature=0.7, max_kept=6)
LOSS = RlLoss(SAMPLING, Objective())
OPTIMIZER = OptimizerConfig(learning_rate=1e-3, microbatch_tokens=1, weight_decay=0.1, remat="on", qk_clip=10)


@functools.cache
def examples():
    """Enough to give eight devices a row each."""
    groups = [decode_group(encode_group(g), "it") for g in sampled_groups(MODEL, ROUNDED, SAMPLING, 5, 4)]
    found, count = make_examples(groups, [group.scores for group in groups], Objective(), True)
    return [
        dataclasses.replace(e, advantage=e.advantage + 0.1 * i) for i in range(8) for e in found
    ], 8 * count


@functools.cache
def learner_on(devices=1, **ways):
    return Learner(OPTIMIZER, MODEL.config, LOSS, 64, "float32", make_mesh(jax.devices()[:devices], **ways))


def steps(learner, count):
    learner.start(MODEL.params)
    before, batch = jax.device_get(learner.state.params), learner.pack(*examples())
    before = jax.tree.map(np.array, before)
    metrics = [learner.step(batch) for _ in range(count)]
    moments = [np.array(x) for x in jax.tree.leaves(learner.state.optimizer) if x.ndim]
    return metrics, dict(enumerate(moments)), jax.tree.map(np.subtract, learner.state.params, before)


@functools.cache
def alone():
    return steps(learner_on(), 1)


MESHES = {
    "data": {"devices": 2, "data": 2},
    "fsdp": {"devices": 2},
    "expert": {"devices": 4, "expert": 4},
    "tensor": {"devices": 2, "tensor": 2},
    "context": {"devices": 4, "context": 2},
    "mixed": {"devices": 8, "expert": 2, "context": 2, "tensor": 2},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MESHES)
def test_gradients_and_updates_agree_across_meshes(name):
    """After one step the optimizer's moments are the gradient."""
    (metrics,), moments, moved = steps(learner := learner_on(**MESHES[name]), 1)
    assert metrics == pytest.approx(alone()[0][0], abs=1e-4)
    assert_close(moments, alone()[1], 1e-4)
    assert_close(moved, alone()[2], 5e-3)
    held = learner.state.params["layers"]["expert_up"]
    assert held.size // held.addressable_shards[0].data.size == (1 if name == "data" else len(held.devices()))


@pytest.mark.slow
def test_devices_that_share_a_row_give_one_devices_gradient_with_few_key_value_heads():
    """Eight devices share one row and two key-value heads. The loss scores its targets in both ways."""
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 8}
    model, rng = tiny_model(model_type="qwen3", **sizes), np.random.default_rng(0)
    prompt, made = rng.integers(90, size=9), []
    for length in (20, 7, 30):
        tokens = np.append(prompt, rng.integers(90, size=length))
        kept = (tokens[9:, None] + np.arange(3)).ravel()
        made.append(
            Example(tokens, 9 + np.arange(length), 1.0, np.full(length, -1), np.full(length, 3), kept)
        )

    def loss(*arguments):
        value, metrics = LOSS(*arguments)
        return value + 0.1 * sft_loss(*arguments)[0], metrics

    run = jax.jit(functools.partial(gradient, model=Transformer(model.config, peaks=True), loss=loss))
    expected = run(model.params, batch := pack(made, 57, 64, 1))
    with jax.set_mesh(mesh := make_mesh(context=2, tensor=4)):
        grads, metrics = run(jax.device_put(model.params, param_shardings(model.config, mesh)), batch)
    assert_close(grads, expected[0], 1e-5)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5), metrics, expected[1])


@pytest.mark.slow
def test_twenty_steps_twice_give_the_same_bits():
    first, second = (steps(learner_on(**MESHES["mixed"]), 20) for _ in range(2))
    jax.tree.map(np.testing.assert_array_equal, first, second)
    metrics, _, moved = first
    assert metrics[0]["routing/mismatch_frac"] == 0 < metrics[-1]["routing/mismatch_frac"] < 0.5
    assert metrics[0]["mismatch_max"] < 1e-3
    assert metrics[0]["attention/logit_max"] > 20 and metrics[-1]["attention/logit_max"] < 14
    assert moved["layers"]["router"].any() and not moved["layers"]["router_bias"].any()


@pytest.mark.slow
def test_replayed_routing_keeps_the_trainer_with_a_sampler_that_chose_otherwise():
    """The bias changes the choice alone, so with the choice replayed nothing at all may differ."""
    stack = ROUNDED["layers"]
    other = ROUNDED | {"layers": stack | {"router_bias": stack["router_bias"][..., ::-1]}}
    found, count = examples()[0][:20], examples()[1] / 8
    batch = pack(found, count, 256, 1, MODEL.config.routing_shape)
    run = jax.jit(
        functools.partial(gradient, model=Transformer(MODEL.config), loss=LOSS),
        static_argnames="replay_routing",
    )
    (expected, _), (grads, replayed) = run(ROUNDED, batch), run(other, batch)
    assert (
        replayed["mismatch_max"] < 1e-3 and run(other, batch, replay_routing=False)[1]["mismatch_max"] > 0.5
    )
    jax.tree.map(np.testing.assert_array_equal, grads, expected)

    unrecorded = pack([dataclasses.replace(e, routing=None) for e in found], count, 256, 1, (2, 2))
    grads, free = run(ROUNDED, unrecorded)
    assert_close(grads, expected, 1e-5)
    assert (replayed["routing/recorded_frac"], free["routing/recorded_frac"]) == (1, 0)

    # This random model's rounding errors push ratios past PPO's bounds, which would drop whole tokens.
    model = Transformer(MODEL.config, dtype="bfloat16")
    unclipped = RlLoss(SAMPLING, Objective(LossConfig(clip_low=1, clip_high=100)))
    narrow = jax.jit(functools.partial(gradient, model=model, loss=unclipped))(ROUNDED, batch)[0]
    assert 0.01 < optax.tree.norm(optax.tree.sub(narrow, expected)) / optax.tree.norm(expected) < 0.3

    rows = jax.tree.map(lambda x: x[: batch.microbatches, 0], batch.rows)
    own = (
        Transformer(MODEL.config)
        .run(other, rows.tokens, rows.positions, ends_BT=rows.ends, routing=rows.routing)
        .routing
    )
    pairs = zip(
        *(np.asarray(x)[rows.positions >= 0].reshape(-1, 2) for x in (rows.routing, own)), strict=True
    )
    share = np.mean([len(set(theirs) - set(ours)) / 2 for theirs, ours in pairs])
    assert replayed["routing/mismatch_frac"] == pytest.approx(share) and share > 0.1


@pytest.mark.parametrize("changes", [KIMI | {"first_k_dense_replace": 0}, {"attention_bias": True}])
def test_clipping_brings_exactly_the_heads_over_the_limit_down_to_it(changes):
    model, tokens = tiny_model(**changes | {"num_hidden_layers": 1}), np.arange(40)[None]
    peaks = jax.jit(lambda params: Transformer(model.config, peaks=True).run(params, tokens, tokens).peaks)
    before = peaks(model.params)
    limit = np.median(before["layers"])
    after = peaks(clip_logits(model.config, model.params, before, limit))
    np.testing.assert_allclose(after["layers"], np.minimum(before["layers"], limit), rtol=1e-5)


def test_clipping_is_refused_where_it_would_do_nothing():
    with pytest.raises(InputError, match="qk_clip"):
        Learner(OPTIMIZER, tiny_model(**QWEN3_MOE).config, LOSS, 64, "float32", make_mesh())


def equations(loss):
    def walk(jaxpr):
        for equation in jaxpr.eqns:
            yield equation
            for inner in jaxprs_in_params(equation.params):
                yield from walk(inner)

    learner = Learner(OPTIMIZER, MODEL.config, loss, 2048, "bfloat16", one_device())
    return [equation for traced in learner.trace().values() for equation in walk(traced.jaxpr.jaxpr)]


@pytest.mark.parametrize("loss", [LOSS, sft_loss])
def test_no_step_holds_tokens_by_vocabulary(loss):
    shapes = {x.aval.shape for equation in equations(loss) for x in equation.outvars}
    assert max(np.prod(shape) for shape in shapes if VOCABULARY in shape) <= 256 * VOCABULARY


def test_the_scatters_that_a_gpu_could_reorder_are_those_that_the_docs_list():
    unordered = {
        (equation.outvars[0].aval.shape)
        for equation in equations(LOSS)
        if equation.primitive.name == "scatter-add" and not equation.params["unique_indices"]
    }
    # The gradients of the embedding, the head and the hidden states, and the sums over kept-sets.
    assert unordered == {(VOCABULARY, 32), (2048, 32), (2048,)}
    # XLA refuses an option that it does not know, on any back end.
    assert jax.jit(lambda x: x + 1, compiler_options=compiler_options("gpu"))(1) == 2
