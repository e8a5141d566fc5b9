"""A placement on the devices: routing, replicas' gradients, and moving."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding

import jax_ep
import jax_ep.nn
from jax_ep import Placement
from jax_ep._placement import moving
from tests.support import rigs

TOKENS, HIDDEN, WIDTH, SLOTS = 12, 5, 3, 3
move_experts = functools.partial(jax_ep.move_experts, where=lambda path: True)


def step(group, x, ids, weights, w, cotangent, placement):
    def layer(x, weights, w):
        routed = placement.route(ids, group=group)
        rows, plan = jax_ep.dispatch(x, routed, group=group, num_experts=placement.num_replicas)
        replicas = placement.replicate(w, group=group)
        rows = jax_ep.grouped_matmul(rows, replicas, plan.group_sizes, precision="highest")
        return jax_ep.combine(rows, plan, weights), (routed, plan.counts)

    y, pull, seen = jax.vjp(layer, x, weights, w, has_aux=True)
    return y, *pull(cotangent), *seen


def dense(x, ids, weights, w, cotangent, experts):
    """The output and the three gradients, in float64 with no placement."""
    valid = (ids >= 0) & (ids < experts)
    chosen = (ids[..., None] == np.arange(len(w))) & valid[..., None]
    weights = np.where(valid, weights, 0).astype(np.float64)
    return (
        np.einsum("rtk,rtke,rth,ehf->rtf", weights, chosen, x, w),
        np.einsum("rtk,rtke,rtf,ehf->rth", weights, chosen, cotangent, w),
        np.einsum("rtke,rth,ehf,rtf->rtk", chosen, x, w, cotangent),
        np.einsum("rtk,rtke,rth,rtf->ehf", weights, chosen, x, cotangent),
    )


@rigs.on()
class TestLayer:
    def test_one_program_gives_the_same_results_under_every_placement(self):
        ranks = self.rig.ranks(6)
        group, experts, rng = self.rig.group(ranks), 3 * ranks - 1, np.random.default_rng(0)
        normal = functools.partial(rng.standard_normal, dtype=np.float32)
        x, cotangent = normal((ranks, TOKENS, HIDDEN)), normal((ranks, TOKENS, WIDTH))
        w = normal((ranks * -(-experts // ranks), HIDDEN, WIDTH))
        ids = rng.integers(-1, experts + 2, (ranks, TOKENS, SLOTS), np.int32)
        ids[..., 0] = 1
        valid = (ids >= 0) & (ids < experts)
        weights = np.where(valid, normal(ids.shape), np.nan)
        expected = dense(x, ids, weights, w, cotangent, experts)
        traces = []

        @jax.jit
        def program(*args):
            traces.append(None)
            return self.rig.spmd(group, functools.partial(step, group), replicated=(5,))(*args)

        measured = np.bincount(ids[valid], minlength=experts)
        for loads, nodes in [
            (measured, None),
            (measured[::-1], np.arange(ranks) % 4 // 3),
            (np.arange(experts) == 1, None),  # On every rank, beside unused spares.
        ]:
            placement = Placement.plan(loads * 1, ranks, spare=2, nodes=nodes)
            homes = move_experts(w, None, placement).reshape(ranks, -1, HIDDEN, WIDTH)
            args = self.rig.put(group, (x, ids, weights, homes, cotangent))
            *found, dw, routed, counts = rigs.get(program(*args, placement))
            group.check()
            found.append(move_experts(dw.reshape(w.shape), placement, None))
            for actual, wanted in zip(found, expected, strict=True):
                np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=2e-5)
            np.testing.assert_array_equal(placement.experts.ravel()[routed[valid]], ids[valid])
            assert (routed[~valid] == -1).all()
        assert (counts[placement.experts == 1] > 0).sum() == ranks
        assert len(traces) == 1


@pytest.fixture(scope="module")
def group():
    with jax_ep.Group.local(8, "ep", backend="xla") as group:
        yield group


def on_ranks(function, *args):
    return jax.vmap(function, axis_name="ep")(*args)


def test_tokens_follow_the_shares_and_stay_in_their_node(group):
    nodes = np.array([0, 1, 1, 0, 1, 1, 2, 1])
    placement = Placement.plan([30, 9, 1, 2, 5, 1, 1, 3] * 2, 8, nodes=nodes)
    ids = np.broadcast_to(np.arange(16, dtype=np.uint8), (8, 1000, 16))
    routed = np.asarray(jax.jit(lambda: on_ranks(lambda i: placement.route(i, group=group), ids))())
    found = np.bincount(routed.ravel(), minlength=placement.num_replicas) / 8000
    np.testing.assert_allclose(found, placement.shares.ravel(), atol=2e-3)
    assert np.sum(placement.experts == 0) > 2
    for node in range(3):
        stayed = (nodes[routed[nodes == node] // 3] == node).sum(axis=(0, 1)) / 8000
        held = (placement.experts[nodes == node].ravel(), placement.shares[nodes == node].ravel())
        most = np.minimum(np.bincount(*held, minlength=16), np.mean(nodes == node))
        np.testing.assert_allclose(stayed, most, atol=2e-3)


def test_replicas_are_exact_copies_and_nan_stays_in_its_expert(group):
    placement = Placement.plan([40, 9, 7, 1, 1, 1, 1, 1], 8, spare=2)
    w = np.random.default_rng(0).standard_normal((8, 3)).astype(jnp.bfloat16)
    w[1] = np.nan
    tree = move_experts({"w": w, "index": np.arange(8, dtype=np.int32)}, None, placement)
    once = functools.partial(placement.replicate, group=group)
    own = jax.tree.map(lambda a: a[:, None], tree)
    found = jax.jit(lambda: on_ranks(lambda t: once(once(t)), own))()
    used = placement.experts >= 0
    np.testing.assert_array_equal(np.asarray(found["index"])[used], placement.experts[used])
    assert np.asarray(found["w"])[used].tobytes() == w[placement.experts[used]].tobytes()


def test_bad_calls(group):
    placement, ids = Placement.plan(np.arange(16), 8), np.zeros((8, 2, 2), np.int32)
    stack = jax.tree.map(lambda a: a[None], placement)
    for call, error, message in [
        (lambda i: placement.route(i, group=8), TypeError, "jax_ep.Group, found int"),
        (lambda i: placement.route(i * 1.0, group=group), TypeError, "integer dtype"),
        (lambda i: Placement.plan([1, 2], 2).route(i, group=group), ValueError, "one for 2"),
        (lambda i: stack.route(i, group=group), ValueError, "found a stack"),
        (lambda i: placement.replicate(i[:1], group=group), ValueError, r"\[2, ...\], found \(1,"),
        (lambda i: Placement.plan(i, 8), TypeError, "outside jit"),
        (lambda i: move_experts(i, None, placement), TypeError, "outside jit"),
    ]:
        with pytest.raises(error, match=message):
            jax.eval_shape(functools.partial(on_ranks, call), ids)
    with pytest.raises(ValueError, match="to be bound"):
        placement.route(ids[0], group=group)


def random_placement(seed, ranks=4, experts=8):
    return Placement.plan(np.random.default_rng(seed).random(experts) ** 3, ranks)


def in_order_of(placement, array):
    return array[placement.experts[:, : -placement.spare].ravel()]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_move_keeps_bits_and_shardings(kind):
    mesh = jax.make_mesh((2, 4), ("tp", "ep"), (kind,) * 2, devices=jax.devices("cpu"))
    old, new = random_placement(0), random_placement(1)
    w = np.random.default_rng(0).standard_normal((8, 3, 6), np.float32)
    places = [NamedSharding(mesh, s) for s in (jax.P("ep", None, "tp"), jax.P(("tp", "ep")))]
    places += [NamedSharding(mesh, jax.P()), jax.devices("cpu")[3]]
    arrays = [jax.device_put(in_order_of(old, w), place) for place in places]
    tree = {"experts": {"w": arrays, "count": 3}, "bias": np.arange(8)}
    moved = move_experts(tree, old, new, where=lambda path: path.startswith("experts/"))
    assert moved["bias"] is tree["bias"] and moved["experts"]["count"] == 3
    for before, after in zip(arrays, moved["experts"]["w"], strict=True):
        assert after.sharding == before.sharding
        np.testing.assert_array_equal(after, in_order_of(new, w))
    np.testing.assert_array_equal(move_experts(moved["experts"]["w"][0], new, None), w)


def test_move_stacked_layers():
    mesh = jax.make_mesh((2, 4), ("pp", "ep"), devices=jax.devices("cpu"))
    layers = [random_placement(seed) for seed in range(4)]
    stack = jax.tree.map(lambda *arrays: np.stack(arrays), *layers)
    w = np.arange(4 * 8 * 2, dtype=np.int32).reshape(4, 8, 2)
    for array in (w, jax.device_put(w, NamedSharding(mesh, jax.P("pp", "ep")))):
        moved = move_experts(array, None, stack)
        np.testing.assert_array_equal(moved, list(map(in_order_of, layers, w)))


def test_move_gathers_nothing():
    sharding = NamedSharding(jax.make_mesh((8,), ("ep",), devices=jax.devices("cpu")), jax.P("ep"))
    shapes = jax.ShapeDtypeStruct((64, 4096), np.float32, sharding=sharding), np.arange(64)
    memory = moving._program(sharding, 0).lower(*shapes).compile().memory_analysis()
    shard = 64 * 4096 * 4 // 8
    assert 0 < memory.temp_size_in_bytes <= 3.1 * shard


@pytest.mark.parametrize(
    "optimizer", [optax.adafactor(0.1, min_dim_size_to_factor=3), optax.sm3(0.1)]
)
def test_factored_statistics_move_as_if_trained_in_the_new_order(optimizer):
    rng, new = np.random.default_rng(0), random_placement(0)
    shapes = [(8, 9, 2, 4), (8, 8, 2, 4), (8, 4, 8), (8, 4, 3), (8, 9, 9), (8, 8, 8), (8, 2)]
    gradients = {str(shape): rng.standard_normal(shape, np.float32) for shape in shapes}
    step = jax.jit(lambda g: optimizer.update(g, optimizer.init(g), g)[1])
    moved = move_experts(jax.device_get(step(gradients)), None, new)
    expected = step({name: in_order_of(new, g) for name, g in gradients.items()})
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, rtol=1e-5), moved, expected)


def test_bad_moves():
    old, w = random_placement(0), np.zeros((8, 2))
    assert move_experts(w, None, None) is w
    with pytest.raises(TypeError, match="where"):
        jax_ep.move_experts(w, old, None)
    with pytest.raises(ValueError, match=r"'bias' .* starts with \(8,\), found \(2,\)"):
        move_experts({"w": w, "bias": w[0]}, old, None)
    with pytest.raises(ValueError, match=r"found none among 1 paths such as \['a/0'\]"):
        move_experts({"a": [w]}, old, None, where=lambda path: False)
    with pytest.raises(ValueError, match=r"found 8 in \(8,\) and 7 in \(8,\)"):
        move_experts(w, old, random_placement(0, experts=7))
    with pytest.raises(TypeError, match="new to be a Placement or None, found list"):
        move_experts(w, old, [old])


def test_a_layer_and_its_optimiser_move_in_one_call():
    mesh = jax.make_mesh((4,), ("ep",), devices=jax.devices("cpu"))
    with jax_ep.Group(mesh, "ep", backend="xla") as group, jax.set_mesh(mesh):
        router = jax_ep.Router(top_k=2)
        layer = jax_ep.nn.MoE(4, 2, 8, router=router, group=group, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(layer, optax.adam(0.1), wrt=nnx.Param)
        moments = optimizer.opt_state[0].mu["experts"]["w_out"]
        moments[...] = 2 * layer.experts.w_out[...]
        x, placement = np.random.default_rng(0).random((8, 4), np.float32), random_placement(0)
        expected, before = layer(x)[0], np.asarray(moments[...])
        state = nnx.state((layer, optimizer))
        state = move_experts(state, None, placement, where=lambda path: "experts" in path)
        nnx.update((layer, optimizer), state)
        np.testing.assert_allclose(layer(x, placement=placement)[0], expected, atol=1e-6)
        np.testing.assert_array_equal(moments[...], in_order_of(placement, before))
