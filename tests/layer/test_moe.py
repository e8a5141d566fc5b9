"""`moe` with experts of the caller's: rounds, capacity, transformations and errors."""

import math
import runpy
import unittest

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jax_ep
from tests.support import moe_oracle, oracle, rigs
from tests.support.moe_cases import (
    BALANCED,
    EXPERTS,
    HIDDEN,
    MIXED,
    SKEWED,
    SLOTS,
    experts,
    inputs,
    local_group,
    make_layer,
    reference,
)
from tests.support.moe_oracle import exact_matmuls  # noqa: F401

pytestmark = pytest.mark.usefixtures("exact_matmuls")


def with_gradients(layer):
    @jax.jit
    def program(ids, dy, *primals):
        y, pull_back, stats = jax.vjp(lambda *p: layer(ids, *p), *primals, has_aux=True)
        return y, pull_back(dy), stats

    return program


def check(program, ids, arrays, expected=reference):
    *primals, dy = arrays
    y, gradients, stats = rigs.get(program(ids, dy, *primals))
    moe_oracle.assert_close(y, expected(ids, *primals))
    moe_oracle.assert_gradients(lambda p: (expected(ids, *p) * dy).sum(), primals, gradients)
    return stats


@rigs.on(lambda rig: rig.name != "xla_local")
class RoundsTest(unittest.TestCase):
    def test_any_routing_gives_the_oracles_results(self):
        group = self.rig.group(self.rig.exactly(4))
        program = with_gradients(make_layer(group, capacity_factor=1.0))
        # A rank has 12 rows in the first round, and 6 in each later one.
        for ids, rounds in (BALANCED, 1), (SKEWED, 7), (MIXED, None), (-1 - BALANCED, 1):
            arrays = inputs(width=5)
            valid = (ids >= 0) & (ids < EXPERTS)
            arrays[0][~valid.any(1)] = arrays[1][~valid] = np.nan
            stats = check(program, ids.astype("i4"), arrays)
            load = np.bincount(ids[valid], minlength=EXPERTS)
            np.testing.assert_array_equal(stats.load, load)
            fullest = load.reshape(4, -1).sum(1).max()
            self.assertEqual(stats.rounds, rounds or 1 + math.ceil((fullest - 12) / 6))
            self.assertEqual(stats.dropped, 0)
        group.check()


@rigs.on(lambda rig: rig.name in ("xla_local", "cuda_local"))
class OptionsTest(unittest.TestCase):
    @pytest.mark.once
    def test_overlap_with_alignment_and_weights_first(self):
        group = self.rig.group(4, overlap=True)
        seen = []

        def watched(w, rows, group_sizes):
            seen.append(len(rows))
            return experts(w, rows, group_sizes)

        options = {"capacity_factor": 1.0, "weights_first": True}
        layer = make_layer(group, watched, keywords={"alignment": 4}, **options)
        check(with_gradients(layer), MIXED, inputs(), lambda *a: reference(*a, weights_first=True))
        # Two micro-batches of 6 rows and padding, and then the loop.
        self.assertEqual(seen, [12, 12, 12])

    def test_scan_over_rematerialised_layers_under_a_further_vmap(self):
        layer = make_layer(self.rig.group(4), capacity_factor=1.0)

        def stack(ids, x, weights, w):
            def chain(ids):
                step = jax.checkpoint(lambda x, w: (layer(ids, x, weights, w)[0], None))
                return jax.lax.scan(step, x, jnp.stack([w, -w]))[0]

            return jax.vmap(chain)(ids).sum(0), None

        def expected(ids, x, weights, w):
            return sum(reference(i, reference(i, x, weights, w), weights, -w) for i in ids)

        check(with_gradients(stack), np.stack([BALANCED, SKEWED]), inputs(), expected)

    def test_fixed_capacity_drops_and_has_second_derivatives(self):
        layer = make_layer(self.rig.group(4), capacity_factor=1.0, dropless=False)
        x, weights, w, dx = inputs()
        routes = oracle.route(MIXED.reshape(4, -1, SLOTS), num_experts=EXPERTS, capacity=12)
        kept = np.where(routes.kept.reshape(MIXED.shape), MIXED, -1)

        def slope(x):
            return jax.jvp(lambda x: layer(MIXED, x, weights, w), [x], [dx], has_aux=True)[1:]

        curvature, stats = jax.jit(jax.grad(lambda x: (slope(x)[0].sum(), slope(x)[1]), 0, True))(x)
        self.assertEqual(stats.dropped, routes.dropped.sum())
        self.assertGreater(stats.dropped, 0)
        expected = np.zeros(x.shape)
        for t, k in np.argwhere(kept >= 0):
            matrix = w[kept[t, k]]
            out = np.tanh(x[t] @ matrix)
            expected[t] += weights[t, k] * matrix @ (-2 * out * (1 - out**2) * (dx[t] @ matrix))
        moe_oracle.assert_close(curvature, expected)

    @pytest.mark.once
    def test_rounds_are_summed_in_float32(self):
        # One slot fits in each round. Sums in bfloat16 would stay at 256.
        layer = make_layer(self.rig.group(1), scaled, 1, capacity_factor=0.1)
        weights = np.array([[256, 1, 1, 1, 1, 1, 1, 1, 1]], "f4")
        one = jnp.ones((1, 1), jnp.bfloat16)
        y, (dx, _, dw), stats = with_gradients(layer)(np.zeros((1, 9), int), one, one, weights, one)
        self.assertEqual([a.item() for a in (y, dx, dw, stats.rounds)], [264, 264, 264, 9])

    @pytest.mark.once
    def test_fp8_rounds_the_tokens(self):
        layer = make_layer(self.rig.group(4), fp8=jax_ep.FP8(), mode="latency", precise=True)
        x, weights, w, _ = inputs()
        scale = abs(x).max(1, keepdims=True) / 448
        rounded = (x / scale).astype(jnp.float8_e4m3fn).astype("f4") * scale
        y, _ = jax.jit(layer)(MIXED, x, weights, w)
        moe_oracle.assert_close(y, reference(MIXED, rounded, weights, w))

    @pytest.mark.once
    def test_a_placement_changes_the_rounds_and_not_the_results(self):
        placement = jax_ep.Placement.plan(np.bincount(SKEWED.ravel(), minlength=EXPERTS), 4)
        layer = make_layer(
            self.rig.group(4), keywords={"placement": placement}, capacity_factor=1.5
        )

        def placed(ids, x, weights, w):
            return layer(ids, x, weights, w[placement.experts[:, :2].ravel()])

        stats = check(with_gradients(placed), SKEWED, inputs())
        self.assertEqual((stats.rounds, stats.load[5]), (1, SKEWED.size))


def scaled(w, rows, group_sizes):
    return rows * w


@rigs.on(lambda rig: rig.on_mesh)
class MeshTest(unittest.TestCase):
    def test_slices_with_different_rounds_and_collectives_in_their_experts(self):
        devices = np.array(self.rig.devices[: self.rig.exactly(4)])
        mesh, tokens = Mesh(devices.reshape(2, 2), ("dp", "ep")), P(("dp", "ep"))
        group = self.enterContext(self.rig.new_group_on(mesh, "ep"))

        def gathering(w, rows, group_sizes):
            return experts(jax.lax.all_gather(w, "dp", axis=1, tiled=True), rows, group_sizes)

        @jax.shard_map(mesh=mesh, in_specs=(*[tokens] * 3, P("ep", "dp")), out_specs=(tokens, P()))
        def layer(ids, x, weights, w):
            # The gradient of what the experts close over must come through too.
            closing = make_layer(group, lambda _, *rest: gathering(w, *rest), capacity_factor=1.0)
            y, stats = closing(ids, x, weights, ())
            return y, jax.lax.pmin(stats.rounds, "dp")

        ids = np.concatenate([BALANCED[:12], SKEWED[12:]])
        self.assertEqual(check(with_gradients(layer), ids, inputs()), 3)

    def test_pipeline_stages_under_a_vmap_with_an_spmd_axis(self):
        devices = np.array(self.rig.devices[: self.rig.exactly(4)])
        mesh = Mesh(devices.reshape(2, 2), ("pp", "ep"))
        group = self.enterContext(self.rig.new_group_on(mesh, "ep"))
        layer = make_layer(group, capacity_factor=1.0, token_spec=P("ep"))

        def stages(ids, x, weights, w):
            mapped = jax.vmap(layer, (0, None, None, 0), spmd_axis_name="pp")
            y, stats = mapped(ids, x, weights, jnp.stack([w, 2 * w]))
            return y.sum(0), stats.rounds

        def expected(ids, x, weights, w):
            return reference(ids[0], x, weights, w) + reference(ids[1], x, weights, 2 * w)

        rounds = check(with_gradients(stages), np.stack([BALANCED, SKEWED]), inputs(), expected)
        np.testing.assert_array_equal(rounds, [1, 3])


def per_rank(varying, **options):
    """Two ranks with two tokens each, which differ only in the argument `varying`."""
    mesh = Mesh(np.array(jax.devices("cpu")[:2]), ("ep",))
    layer = make_layer(jax_ep.Group(mesh, "ep", backend="xla"), scaled, 2, **options)
    arrays = [np.zeros((2, 1), "i4"), np.ones((2, 1), "f4"), np.ones((2, 1), "f4")]
    arrays[varying] = np.concatenate([arrays[varying], arrays[varying] + 1])
    specs = *(P("ep") if i == varying else P() for i in range(3)), P("ep")
    mapped = jax.shard_map(lambda *a: layer(*a)[0], mesh=mesh, in_specs=specs, out_specs=P("ep"))
    return jax.jit(mapped)(*arrays, np.array([[1], [10]], "f4"))


@pytest.mark.parametrize(("varying", "second"), [(0, 10), (2, 2)])
def test_the_same_x_with_each_ranks_own_routing(varying, second):
    np.testing.assert_array_equal(np.ravel(per_rank(varying)), [1, 1, second, second])


@pytest.mark.parametrize("varying", range(3))
def test_a_token_spec_that_the_types_contradict_is_refused(varying):
    with pytest.raises(ValueError, match=r"along \('ep',\) to hold the same tokens"):
        per_rank(varying, token_spec=P())


@pytest.mark.parametrize("varying", range(3))
def test_tokens_that_differ_along_a_tensor_axis_are_refused(varying):
    mesh = Mesh(np.array(jax.devices("cpu")[:2]).reshape(1, 2), ("ep", "tp"))
    group, stored = jax_ep.Group(mesh, "ep", backend="xla"), P("ep", "tp")
    arrays = np.zeros((2, 1), "i4"), *np.ones((2, 2, 1), "f4"), np.array([[1, 10]], "f4")

    def call(gather, **options):
        layer = make_layer(group, scaled, 1, {"param_specs": stored}, **options)

        def on_rank(*given):
            return layer(*(gather(a) if i == varying else a for i, a in enumerate(given)))[0]

        specs = *(P(("ep", "tp") if i == varying else "ep") for i in range(3)), stored
        return jax.jit(jax.shard_map(on_rank, mesh=mesh, in_specs=specs, out_specs=P("ep")))

    with pytest.raises(ValueError, match=r"tensor axes \('tp',\) to hold the same tokens"):
        call(lambda a: jnp.tile(a, (2, 1))).trace(*arrays)
    if varying == 1:  # Sequence parallelism, spelled both ways.
        typed = call(lambda a: jax.lax.all_gather(a, "tp", tiled=True, to="invarying"))
        declared = call(lambda a: jax.lax.all_gather(a, "tp", tiled=True), token_spec=P("ep"))
        np.testing.assert_array_equal([typed(*arrays), declared(*arrays)], np.full((2, 2, 1), 11))


@pytest.mark.parametrize(
    ("derivative", "found"),
    [
        (lambda f: lambda x: jax.jvp(f, [x], [x]), "forward mode"),
        (jax.jacfwd, "forward mode"),
        (lambda f: jax.grad(lambda x: jax.jvp(f, [x], [x])[1]), "forward mode"),
        (lambda f: jax.grad(lambda x: jax.grad(f)(x).sum()), "a second derivative"),
    ],
)
def test_derivatives_that_rounds_lack_name_the_option(derivative, found):
    layer = make_layer(local_group(1), lambda _, rows, sizes: rows**2, 1, capacity_factor=0.5)
    ones = np.ones((2, 1), "f4")
    function = derivative(lambda x: layer(np.zeros((2, 1), "i4"), x, ones, ())[0].sum())
    with pytest.raises(TypeError, match=f"found {found}.*dropless=False"):
        jax.jit(function).lower(ones)


def test_importing_needs_no_private_name_that_only_the_layer_uses(monkeypatch):
    for name in "config._check_vma", "core.extend_axis_env_nd", "core.ShapedArray":
        monkeypatch.delattr(f"jax._src.{name}")
    names = runpy.run_path(jax_ep._common.compat.__file__)
    with pytest.raises(ImportError, match="_check_vma"):
        names["without_vma_check"]()


def test_balanced_routing_runs_the_experts_once_in_each_direction():
    calls = []

    @jax.custom_vjp
    def counted(rows):
        jax.debug.callback(lambda: calls.append("forward"))
        return rows

    counted.defvjp(
        lambda rows: (counted(rows), None),
        lambda _, ct: (jax.debug.callback(lambda: calls.append("backward")), ct)[1:],
    )
    layer = make_layer(local_group(1), lambda w, rows, _: counted(rows), capacity_factor=0.5)
    program, (*primals, dy) = with_gradients(layer), inputs()
    # Half the slots fit in the first round, and a quarter in each later one.
    for ids, forward, backward in (BALANCED * [1, 0] - [0, 1], 1, 1), (BALANCED, 5, 3):
        calls.clear()
        jax.block_until_ready(program(ids, dy, *primals))
        jax.effects_barrier()
        assert (calls.count("forward"), calls.count("backward")) == (forward, backward)


def test_six_experts_on_four_ranks_eagerly_and_no_tokens():
    layer, (x, weights, w, _) = make_layer(local_group(), count=6), inputs(count=6)
    y, _ = layer(MIXED.astype("i8") + (MIXED == 4) * 2**32, x, weights, w)
    moe_oracle.assert_close(y, reference(np.where(MIXED == 4, -1, MIXED), x, weights, w))
    y, stats = layer(MIXED[:0], x[:0], weights[:0], w)
    assert y.shape == (0, HIDDEN)
    np.testing.assert_array_equal(stats.load, np.zeros(6))


@pytest.mark.parametrize(
    ("tokens", "options", "rows"),
    [
        (4096, {}, [7168, 3584]),
        (8, {}, [32]),
        (4096, {"dropless": False}, [16384]),
        (4096, {"capacity_factor": math.inf}, [16384]),
        (4096, {"capacity_factor": 1.25, "dropless": False}, [5120]),
        (4096, {"overlap": True}, [3584, 3584, 3584]),
    ],
)
def test_capacities(tokens, options, rows):
    seen = []
    layer = make_layer(local_group(), lambda _, r, s: (seen.append(len(r)), r)[1], **options)
    x = jax.ShapeDtypeStruct((4 * tokens, 1), "f4")
    jax.eval_shape(layer, jax.ShapeDtypeStruct(x.shape, "i4"), x, x, ())
    assert seen == rows


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"expert_ids": MIXED * 1.0}, TypeError, "expert_ids of an integer dtype"),
        ({"expert_ids": MIXED[1:]}, ValueError, r"found \(23, 2\) and \(24, 2\)"),
        ({"weights": MIXED}, TypeError, "weights of a float dtype"),
        (
            {"params": {"w": np.ones((3, 6, 6))}},
            ValueError,
            r"params\['w'\] to hold all experts, 8",
        ),
        ({"param_specs": P(None, "ep")}, ValueError, "first axis of params"),
        ({"param_specs": P("ep", "tp")}, ValueError, "found 'tp'"),
        ({"stored_specs": P("ep", "dp")}, ValueError, "found 'dp'"),
        ({"stored_specs": P("ep", None, None, None)}, ValueError, r"fit its shape, \(8, 6, 6\)"),
        ({"stored_specs": "ep"}, TypeError, "stored spec of params"),
        ({"experts": None}, TypeError, "experts to be a function"),
        ({"experts": lambda w, rows, _: rows[1:]}, ValueError, r"experts to return shape \[48, H"),
        ({"experts": lambda w, rows, _: rows[:, 0]}, ValueError, r"experts .* found \(48,\)"),
        ({"experts": lambda w, rows, _: (rows, 0)}, TypeError, "experts to return one .* tuple"),
        ({"experts": lambda w, rows, _: None}, TypeError, "experts to return one .* NoneType"),
        ({"experts": lambda w, rows, _: rows > 0}, TypeError, "experts to return .* found bool"),
        ({"group": "ep"}, TypeError, "group to be a Group"),
        ({"placement": "even"}, TypeError, "placement to be a Placement"),
        ({"placement": jax_ep.Placement.plan(np.ones(8), 2)}, ValueError, "found 8 on 2"),
        ({"options": jax_ep.MoEOptions(token_spec=P(None, "ep"))}, ValueError, "leading axes"),
    ],
)
def test_bad_arguments(change, error, message):
    x, weights, w, _ = inputs()
    given = {"x": x, "expert_ids": MIXED, "weights": weights, "experts": experts, "params": w}
    given |= {"group": local_group(), "num_experts": EXPERTS}
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: jax_ep.moe(**given | change))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"capacity_factor": 0}, ValueError),
        ({"capacity_factor": math.nan}, ValueError),
        ({"capacity_factor": "1"}, TypeError),
        ({"dropless": 1}, TypeError),
        ({"token_spec": "ep"}, TypeError),
        ({"fp8": True}, TypeError),
        ({"gradient_dtype": "int32"}, TypeError),
    ],
)
def test_bad_options(options, error):
    with pytest.raises(error, match=f"expected {next(iter(options))}"):
        jax_ep.MoEOptions(**options)
