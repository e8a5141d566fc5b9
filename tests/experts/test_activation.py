"""The activation between the matmuls: its derivatives, and the GPU kernel that skips the tail."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ep._experts import activation, select
from jax_ep._experts.kernels import activation as kernel
from tests.support import contract, moe_oracle, oracle


def swiglu(gate, up):
    return jax.nn.silu(gate) * up


def gpt_oss(gate, up):
    gate = jnp.minimum(gate, 7.0)
    return gate * jax.nn.sigmoid(1.702 * gate) * (jnp.clip(up, -7.0, 7.0) + 1)


def derivatives(function, parts, rows, count, direction):
    """The value, the gradient of its sum of squares, and that gradient's directional derivative."""
    apply = functools.partial(activation.apply, function, parts, count=count)
    gradient = jax.grad(lambda rows: (apply(rows) ** 2).sum() / 2)
    return apply(rows), *jax.jvp(gradient, [rows], [direction])


@pytest.fixture(params=[pytest.param("default", marks=pytest.mark.gpu), "interpreted"])
def path(request, monkeypatch):
    if request.param == "interpreted":
        from jax.experimental import pallas

        call = functools.partial(pallas.pallas_call, interpret=True)
        monkeypatch.setattr(pallas, "pallas_call", call)
        defaults = activation._lower.__kwdefaults__
        monkeypatch.setitem(defaults, "compute", kernel.run)


@pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")
def test_two_orders_of_derivatives_ignore_the_tail(path):
    # The interpreter moves a block that crosses an array's edge, so there they all fit.
    shape = (32, 2 * 512) if jax.default_backend() == "cpu" else (37, 2 * 300)
    rows, direction = np.random.default_rng(0).standard_normal((2, 3, *shape), "f4")
    count = np.array([19, 0, shape[0]])
    real = np.arange(shape[0]) < count[:, None]
    rows[~real] = np.nan
    found = jax.jit(jax.vmap(functools.partial(derivatives, swiglu, 2)))(rows, count, direction)

    def gradient(rows):
        gate, up = np.split(rows, 2, axis=-1)
        act, sigmoid = moe_oracle.silu(gate), moe_oracle.sigmoid(gate)
        return np.hstack([act * up * up * (sigmoid + act * (1 - sigmoid)), act * up * act])

    gate, up = np.split(rows[real], 2, axis=-1)
    second = oracle.derivative(gradient, [rows[real]], [direction[real]])
    expected = moe_oracle.silu(gate) * up, gradient(rows[real]), second
    for array, wanted in zip(found, expected, strict=True):
        moe_oracle.assert_close(np.asarray(array)[real], wanted)


@pytest.mark.parametrize(
    ("function", "parts", "kernels"),
    [
        (swiglu, 2, True),
        (gpt_oss, 2, True),
        (lambda h: jax.nn.relu(h) ** 2, 1, True),
        (jax.nn.gelu, 1, True),
        (jax.nn.softmax, 1, False),
        (lambda h: h * jnp.arange(100, dtype="f4"), 1, False),
    ],
)
def test_only_elementwise_functions_become_kernels(function, parts, kernels, monkeypatch, caplog):
    caplog.set_level("INFO", "jax_ep.moe")
    monkeypatch.setattr(select, "compute_capability", lambda: 9)
    rows = jax.ShapeDtypeStruct((40, parts * 100), jnp.bfloat16)
    program = jax.jit(lambda rows, count: derivatives(function, parts, rows, count, rows)[:2])
    device = jax.sharding.AbstractDevice("NVIDIA H100", None, "cuda")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        text = program.trace(rows, 7).lower(lowering_platforms=("cuda",)).as_text()
    assert ("triton" in text) == kernels
    assert ("Not triton: it takes only simple elementwise" in caplog.text) != kernels


@jax.custom_vjp
def straight_through(h):
    return jnp.sign(h)


straight_through.defvjp(lambda h: (jnp.sign(h), None), lambda _, ct: (ct,))


def test_closures_and_custom_vjps_get_gradients_that_ignore_the_tail():
    rows = np.array([[2.0], [-3.0], [np.nan]], "f4")

    @jax.jit
    def gradients(rows, b):
        def both(rows, b):
            functions = (lambda h: b * h), jax.jit(straight_through)
            return sum(activation.apply(f, 1, rows, jnp.int32(2)) for f in functions)

        return jax.vjp(both, rows, b)[1](rows)

    d_rows, d_b = gradients(rows, np.float32(4))
    assert (d_rows[:2].ravel().tolist(), d_b) == ([10, -15], 13)


@pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")
def test_a_function_that_reads_its_width_gets_the_whole_width(path):
    apply = functools.partial(activation.apply, lambda h: h / h.shape[-1], 1)
    found = jax.jit(apply)(np.full((16, 512), 1024, "f4"), 16)
    np.testing.assert_array_equal(found, 2)


def test_a_closure_that_changes_is_right_or_refused():
    def scaled(scales):
        results = []
        for scale in scales:
            late = lambda h: h * scale  # noqa: B023, E731 (the mistake under test)
            results.append(activation.apply(late, 1, jnp.ones((1, 1)), jnp.int32(1))[0, 0])
        return results

    assert jax.jit(lambda: scaled([np.full(1, 2, "f4"), np.full(1, 3, "f4")]))() == [2, 3]
    with contract.refused(ValueError, "activation", "changed"):
        jax.jit(lambda: scaled([2.0, 3.0]))()
