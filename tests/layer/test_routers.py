"""`Router`, against the NumPy oracle and worked examples."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding

from jax_ep import Router
from tests.support import moe_oracle

SIGMOID = {"score": "sigmoid", "top_k": 8}
# E, whether there is a selection bias, and the settings of docs/layer.md.
MODELS = {
    "deepseek-v3": (256, True, {**SIGMOID, "scale": 2.5, "groups": 8, "top_groups": 4}),
    "kimi-k2": (384, True, {**SIGMOID, "scale": 2.827}),
    "qwen3": (128, False, {"top_k": 8}),
    "olmoe": (64, False, {"top_k": 8, "normalize": False}),
    "llama4": (16, False, {"top_k": 1, "score": "sigmoid", "normalize": False}),
}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.once
def test_models(model):
    experts, biased, settings = MODELS[model]
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((2, 5, experts), "f4")
    # Negative, so that an expert outside the chosen groups would win if it were given zero.
    bias = rng.normal(-2, 0.1, experts).astype("f4") if biased else None
    mask = np.arange(10).reshape(2, 5) % 4 != 1
    logits[~mask] = np.nan
    cotangent = rng.standard_normal((2, 5, settings["top_k"]))

    def loss(logits):
        out = Router(**settings)(logits, bias=bias, mask=mask)
        return (out.weights * cotangent).sum() + out.balance_loss + out.z_loss, out

    def reference(logits):
        return moe_oracle.route_all(logits[mask], **settings, bias=bias if biased else 0)

    def reference_loss(logits):
        _, weights, _, balance, z = reference(logits)
        return (weights * cotangent[mask]).sum() + balance + z

    gradient, out = jax.device_get(jax.jit(jax.grad(loss, has_aux=True))(logits))
    ids, weights, _, balance, z = reference(logits.astype("f8"))
    np.testing.assert_array_equal(out.expert_ids[mask], ids)
    assert (out.expert_ids[~mask] == -1).all() and (out.weights[~mask] == 0).all()
    np.testing.assert_allclose(out.weights[mask], weights, rtol=1e-5)
    np.testing.assert_allclose([out.balance_loss, out.z_loss], [balance, z], rtol=1e-5)
    moe_oracle.assert_gradients(reference_loss, logits, gradient)


def test_extreme_logits_and_ties():
    logits = jnp.array([[-200, -201, -300], [30, 40, 50], [-0.0, 0.0, 0.0]], jnp.bfloat16)
    out = jax.jit(Router(top_k=2, score="sigmoid"))(logits)
    np.testing.assert_array_equal(out.expert_ids, [[0, 1], [2, 1], [0, 1]])
    first = moe_oracle.sigmoid(1)
    np.testing.assert_allclose(out.weights, [[first, 1 - first], [0.5] * 2, [0.5] * 2], rtol=1e-6)
    assert out.weights.dtype == jnp.float32


def test_losses_of_uniform_scores_and_of_no_tokens():
    route = jax.jit(lambda mask: Router(top_k=2)(jnp.zeros((3, 4)), mask=mask))
    out = route(np.ones(3, bool))
    np.testing.assert_allclose([out.balance_loss, out.z_loss], [1, np.log(4) ** 2], rtol=1e-6)
    out = route(np.zeros(3, bool))
    assert out.balance_loss == out.z_loss == 0


def test_the_update_rule_balances_the_load():
    router = Router(top_k=2, score="sigmoid")
    logits = np.random.default_rng(0).standard_normal((256, 8), "f4") + np.arange(8) / 3

    def step(bias, _):
        load = jnp.bincount(router(logits, bias=bias).expert_ids.ravel(), length=8)
        return router.update_bias(bias, load, 0.005), load

    _, loads = jax.device_get(jax.lax.scan(step, np.zeros(8, "f4"), length=150))
    assert loads[0].max() > 2 * 64 and loads[-1].max() < 1.25 * 64


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_split_logits_are_not_gathered(kind):
    types, devices = (jax.sharding.AxisType[kind],), jax.devices("cpu")[:2]
    mesh = jax.make_mesh((2,), ("ep",), types, devices=devices)
    logits = np.random.default_rng(0).standard_normal((6, 8), "f4")
    split = jax.device_put(logits, NamedSharding(mesh, jax.P("ep")))
    settings = {"top_k": 2, "groups": 2}
    program = jax.jit(Router(**settings)).lower(split).compile()
    assert "all-gather" not in program.as_text()
    expected = moe_oracle.route_all(logits, **settings)[0]
    np.testing.assert_array_equal(program(split).expert_ids, expected)


@pytest.mark.parametrize(
    ("settings", "call", "error", "message"),
    [
        ({"top_k": 0}, {}, ValueError, "top_k from 1"),
        ({"score": "tanh"}, {}, ValueError, "found 'tanh'"),
        ({"scale": 0}, {}, ValueError, "scale above 0"),
        ({"groups": 2, "top_groups": 3}, {}, ValueError, "top_groups from 1 to 2"),
        ({"groups": 4}, {}, ValueError, "divide the 6 experts"),
        ({"groups": 3, "top_k": 3}, {}, ValueError, "up to the 2 experts"),
        ({}, {"bias": np.ones(5)}, ValueError, r"bias of shape \(6,\)"),
        ({}, {"mask": np.ones(3)}, TypeError, "a bool mask"),
        ({}, {"mask": np.ones(2, bool)}, ValueError, r"mask of shape \(3,\)"),
    ],
)
def test_bad_input(settings, call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: Router(**{"top_k": 2} | settings)(jnp.ones((3, 6)), **call))
