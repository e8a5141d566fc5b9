"""JAX's checking flags change no result, and no valid program trips them."""

import contextlib
import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from flax import nnx
from jax.sharding import AxisType

import jax_ep
import jax_ep.nn
from jax_ep import FP8, MoEOptions, PerSlot, Router
from tests.support import contract, rigs
from tests.support.contract import BF16, F16, F32

HIDDEN, EXPERTS = 8, 4


@pytest.fixture(autouse=True)
def _few_objects():
    """The check for leaks walks all objects after every trace. Older ones hold no new tracer."""
    gc.freeze()
    yield
    gc.unfreeze()


@contextlib.contextmanager
def tracing_checks(leaks=True):
    """JAX itself leaks tracers when it differentiates any shard_map with an all_to_all in it."""
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.check_tracer_leaks(leaks),
    ):
        yield


@contextlib.contextmanager
def all_checks(leaks):
    with (
        tracing_checks(leaks),
        jax.transfer_guard("disallow"),
        # JAX's own search for infinities copies a GPU's results to the host.
        jax.transfer_guard_device_to_host("allow"),
        jax.debug_infs(True),
        jax.debug_nans(True),
    ):
        yield


def assert_same_under_checks(make_program, *args, leaks=True):
    """`make_program` gives a new function each time, so that nothing comes from a cache."""
    expected = make_program()(*args)
    with all_checks(leaks):
        found = make_program()(*args)
    jax.tree.map(contract.assert_same, rigs.get(found), rigs.get(expected))


def _every_exchange(group, x, ids, weights):
    options = {"group": group, "num_experts": 5, "capacity_factor": 0.5, "alignment": 2}

    def loss(x, weights):
        (rows, scale, _), plan = jax_ep.dispatch(
            (x, PerSlot(weights), PerSlot(ids.astype(jnp.int8))), ids, fp8=FP8(), **options
        )
        cast = jax_ep.redispatch(x, plan, fp8=FP8(dequantize=False, power_of_two=True))
        y = jax_ep.combine(rows * scale[:, None], plan, weights)
        z = jax_ep.combine(cast.dequantize() + jax_ep.redispatch(x, plan), plan, precise=True)
        return (y * z).astype(F32).sum(), plan.dropped

    gradients = jax.grad(loss, (0, 1), has_aux=True)(x, weights)
    return gradients, jax_ep.dispatch_layout(ids, 5, group.size)


@rigs.on(lambda rig: rig.name != "xla_local")
class ExchangeTest(parameterized.TestCase):
    def program(self, dtype):
        group = self.rig.group(self.rig.ranks(2))
        x, ids, weights = contract.layer_inputs(group.size)
        inputs = self.rig.put(group, (x.astype(dtype), ids, weights.astype(dtype)))
        function = functools.partial(_every_exchange, group)
        return lambda: jax.jit(self.rig.spmd(group, function)), *inputs

    def test_results_do_not_change(self):
        assert_same_under_checks(*self.program(BF16))

    @parameterized.parameters(F16, F32)
    def test_other_dtypes_lower(self, dtype):
        make_program, *inputs = self.program(dtype)
        with tracing_checks():
            (dx, _), _ = make_program().lower(*inputs).out_info[0]
        self.assertEqual(dx.dtype, dtype)


LAYERS = {
    "plain": {},
    "rounds": {
        "options": MoEOptions(capacity_factor=0.5),
        "router": Router(top_k=2, score="sigmoid", groups=2, top_groups=1, balance="sequence"),
        "selection_bias": True,
        "use_bias": True,
        "shared_intermediate": 4,
        "shared_gate": True,
        "dtype": BF16,
    },
    "precise": {
        "options": MoEOptions(capacity_factor=0.5, precise=True, weights_first=True, fp8=FP8()),
        "router": Router(top_k=2, score="sqrt_softplus", normalize=False, score_sums=True),
        "latent": 4,
        "gated": False,
        "lora_rank": 2,
        "param_dtype": BF16,
    },
    "overlapped": {
        "options": MoEOptions(capacity_factor=0.5, dropless=False, overlap=True),
        "shared_intermediate": 4,
        "dtype": F16,
    },
}


def make_group(place):
    if place == "local":
        return jax_ep.Group.local(2, "ep", backend="xla")
    mesh = jax.make_mesh((2,), ("ep",), (place,), devices=jax.devices("cpu"))
    return jax_ep.Group(mesh, "ep", backend="xla")


def make_layer(group, name):
    settings = {"router": Router(top_k=2), **LAYERS[name]}
    return jax_ep.nn.MoE(HIDDEN, 4, EXPERTS, group=group, rngs=nnx.Rngs(0), **settings)


def training_step(layer, dtype):
    graph, params, rest = nnx.split(layer, nnx.Param, ...)

    def step(params, rest, x, mask):
        def loss(params, x):
            y, stats = nnx.merge(graph, params, rest, copy=True)(x, mask=mask)
            return y.astype(F32).sum() + stats.balance_loss + stats.z_loss, stats

        gradients, stats = jax.grad(loss, (0, 1), has_aux=True)(params, x)
        trained = nnx.merge(graph, params, rest, copy=True)
        if hasattr(layer, "selection_bias"):
            trained.update_bias(stats.load, 0.01)
        return gradients, stats, nnx.state(trained, nnx.Not(nnx.Param))

    tokens = contract.normal((2, 6, HIDDEN), dtype), np.arange(12).reshape(2, 6) < 10
    mesh = layer.group._mesh
    inputs = jax.device_put((rest, *tokens), mesh and jax.NamedSharding(mesh, jax.P()))
    return lambda: jax.jit(lambda *args: step(*args)), params, *inputs


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    ("place", "dtype"),
    [("local", F32), pytest.param(AxisType.Auto, BF16, marks=pytest.mark.once)],
    ids=str,
)
def test_layers_are_made_and_lowered(name, place, dtype):
    with tracing_checks(leaks=place == "local"):
        make_program, *inputs = training_step(make_layer(make_group(place), name), dtype)
        (_, dx), *_ = make_program().lower(*inputs).out_info
    assert dx.dtype == dtype


@pytest.mark.once
def test_a_training_step_gives_the_same_results():
    layer = make_layer(make_group(AxisType.Auto), "rounds")
    assert_same_under_checks(*training_step(layer, F32), leaks=False)


@pytest.mark.parametrize("place", ["local", AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.once
def test_a_layer_is_made_with_jit_disabled(place):
    group = make_group(place)
    expected = nnx.state(make_layer(group, "plain"))
    with jax.disable_jit():
        found = nnx.state(make_layer(group, "plain"))
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5)
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim)


def _dispatch(group, x, ids):
    function = functools.partial(jax_ep.dispatch, group=group, num_experts=EXPERTS)
    return jax.vmap(function, axis_name="ep")(x, ids)[0]


def _moe(group, x, ids):
    weights = ids.astype(F32)
    return jax_ep.moe(x, ids, weights, lambda _, r, s: r, (), group=group, num_experts=EXPERTS)[0]


@pytest.mark.parametrize("call", [_dispatch, _moe, lambda g, x, _: make_layer(g, "plain")(x)[0]])
def test_a_symbolic_number_of_tokens_is_refused(call):
    (tokens,) = jax.export.symbolic_shape("4*b")
    x, ids = (jax.ShapeDtypeStruct((2, tokens, n), t) for n, t in [(HIDDEN, F32), (2, jnp.int32)])
    with contract.refused(TypeError, "a static shape", "4*b"):
        jax.export.export(jax.jit(functools.partial(call, make_group("local"))))(x, ids)
