import jax
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict

from swe17_jax.model.transformer import muon_matrices
from swe17_jax.recipe import muon
from tests.support.checkpoints import tiny_model

SHAPES = {"wide": (6, 20), "tall": (20, 6), "square": (9, 9), "stacked": (3, 12, 5), "experts": (2, 3, 4, 7)}


def noise(seed, shapes=SHAPES):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def train(optimizer, params, gradients):
    @jax.jit
    def step(params, state, gradient):
        updates, state = optimizer.update(gradient, state, params)
        return optax.apply_updates(params, updates), state

    state = jax.jit(optimizer.init)(params)
    for gradient in gradients:
        params, state = step(params, state, gradient)
    return jax.device_get(params)


def assert_close(actual, expected, atol=1e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=atol, rtol=0), actual, expected)


def reference_muon(weight, gradients, rates, beta, decay, iterations):
    """In float64, and by another route: Newton-Schulz is a polynomial in the singular values."""
    weight, momentum = np.float64(weight), 0
    for gradient, rate in zip(np.float64(gradients), rates, strict=True):
        momentum = beta * momentum + gradient
        u, s, vt = np.linalg.svd(gradient + beta * momentum, full_matrices=False)
        s /= np.linalg.norm(s, axis=-1, keepdims=True)
        for _ in range(iterations):
            s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
        weight -= rate * (0.2 * max(weight.shape[-2:]) ** 0.5 * (u * s[..., None, :]) @ vt + decay * weight)
    return weight


@pytest.mark.parametrize(
    ("rate", "options"),
    [(0.1, {}), (lambda step: 0.2 / (1 + step), {"momentum": 0.8, "weight_decay": 0.3, "ns_steps": 3})],
)
def test_several_steps_equal_a_float64_reference(rate, options):
    params, gradients = noise(0), [noise(step) for step in range(1, 7)]
    rates = [rate(step) if callable(rate) else rate for step in range(6)]
    constants = options.values() or (0.95, 0, 5)
    expected = {n: reference_muon(params[n], [g[n] for g in gradients], rates, *constants) for n in params}
    assert_close(train(muon(rate, **options), params, gradients), expected)


@pytest.mark.parametrize("shape", [(2, 300, 700), (700, 300), (260, 300)])
@pytest.mark.parametrize("decay", [0, 2])
def test_large_matrices_do_too_whatever_their_spectrum(shape, decay):
    """Real gradients are of low rank."""
    u, s, vt = np.linalg.svd(noise(0, {"": shape})[""], full_matrices=False)
    gradient, zeros = (
        np.float32((u * (s / np.arange(1, s.shape[-1] + 1) ** decay)[..., None, :]) @ vt),
        np.zeros(shape, np.float32),
    )
    expected = reference_muon(zeros, [gradient], [0.1], 0.95, 0, 5)
    assert_close(train(muon(0.1), zeros, [gradient]), expected)


@pytest.mark.parametrize("shape", [(128, 512), (256, 256)])
@pytest.mark.parametrize("spectrum", ["flat", "decaying", "rank 4"])
def test_bfloat16_products_change_the_update_by_under_3_percent(monkeypatch, shape, spectrum):
    """A TPU rounds the operands of a float32 product to bfloat16, and a GPU to a little more than that."""
    u, s, vt = np.linalg.svd(noise(0, {"": shape})[""], full_matrices=False)
    ranks = np.arange(1, len(s) + 1)
    s = {"flat": s, "decaying": ranks**-2.0, "rank 4": ranks <= 4}[spectrum]
    gradient, product = np.float32((u * s) @ vt), jax.lax.dot_general_p.bind

    def update():
        with jax.disable_jit():  # so that every product is bound anew
            optimizer = muon(0.1)
            return optimizer.update(gradient, optimizer.init(gradient))[0]

    def rounded(*operands, **options):
        return product(*(jax.lax.reduce_precision(x, 8, 7) for x in operands), **options)

    exact = update()
    monkeypatch.setattr(jax.lax.dot_general_p, "bind", rounded)
    error = np.linalg.norm(update() - exact) / np.linalg.norm(exact)
    assert 1e-4 < error < 0.03


def test_it_equals_optaxs_muon():
    # optax corrects the bias of its two Nesterov terms unequally, so its direction is ours only with no
    # momentum, or while the gradient stays the same.
    params = noise(0)
    axes = {n: optax.contrib.MuonDimensionNumbers(len(s) - 2, len(s) - 1) for n, s in SHAPES.items()}
    for beta, gradients in [(0.0, [noise(1), noise(2), noise(3)]), (0.95, [noise(1)] * 3)]:
        theirs = optax.contrib.muon(
            0.1, beta=beta, weight_decay=0.1, consistent_rms=0.2, muon_weight_dimension_numbers=axes
        )
        ours = muon(0.1, momentum=beta, weight_decay=0.1)
        assert_close(train(ours, params, gradients), train(theirs, params, gradients))


def test_vectors_get_adamw_by_default():
    shapes = {"vector": (7,), "scalar": ()}
    params, gradients = noise(0, shapes), [noise(step, shapes) for step in range(1, 6)]
    ours = muon(0.1, weight_decay=0.2, adam_b1=0.8, adam_b2=0.9)
    assert_close(
        train(ours, params, gradients), train(optax.adamw(0.1, 0.8, 0.9, weight_decay=0.2), params, gradients)
    )


def test_a_stack_equals_separate_updates():
    scales = np.float32([1e-4, 1, 1e3])[:, None, None]
    gradients = [noise(step)["stacked"] * scales for step in range(1, 4)]
    stack = noise(0)["stacked"]
    separate = train(muon(0.1), list(stack), [list(gradient) for gradient in gradients])
    assert_close(train(muon(0.1), stack, gradients), np.stack(separate))


def test_an_expert_with_no_gradient_stays_where_it_is():
    params, gradient = noise(0)["experts"], noise(1)["experts"]
    gradient[1, 2] = 0
    moved = train(muon(0.1), params, [gradient] * 2) - params
    assert np.isfinite(moved).all() and not moved[1, 2].any() and moved[1, 1].all()


@pytest.mark.parametrize(
    "changes",
    [
        {"attention_bias": True, "mlp_bias": True},
        {"model_type": "qwen3", "head_dim": 16, "tie_word_embeddings": True},
    ],
)
def test_a_models_projections_get_muon_and_all_else_adamw(changes):
    model, gradients = tiny_model(**changes), [tiny_model(seed, **changes).params for seed in (1, 2)]
    ours = train(muon(0.1, weight_decay=0.1, matrices=muon_matrices(model.config)), model.params, gradients)
    adamw = flatten_dict(train(optax.adamw(0.1, b2=0.95, weight_decay=0.1), model.params, gradients))
    assert adamw["layers", "mlp_norm"].ndim == adamw["embedding",].ndim == 2
    for path, weight in flatten_dict(model.params).items():
        expected = adamw[path]
        if path[-1] in ("q", "k", "v", "o", "gate", "up", "down"):
            expected = reference_muon(
                weight, [flatten_dict(g)[path] for g in gradients], [0.1] * 2, 0.95, 0.1, 5
            )
        assert_close(flatten_dict(ours)[path], expected)


def test_the_up_projections_gradient_does_not_reach_the_gates_update():
    model, gradient = tiny_model(), tiny_model(1).params
    louder = gradient | {"layers": gradient["layers"] | {"up": 100 * gradient["layers"]["up"]}}
    optimizer = muon(0.1, matrices=muon_matrices(model.config))
    plain, loud = (train(optimizer, model.params, [g])["layers"] for g in (gradient, louder))
    np.testing.assert_array_equal(plain["gate"], loud["gate"])
    assert_close(plain["up"], loud["up"])
