"""How parameters and tokens cross the mesh around the layer, read from the compiled program."""

import collections
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ep
from tests.support import moe_oracle, rigs
from tests.support.moe_cases import MIXED, inputs, local_group, make_layer, reference
from tests.support.moe_oracle import exact_matmuls  # noqa: F401
from tests.support.nn_cases import ROUNDS, Model, inside, place

pytestmark = pytest.mark.usefixtures("exact_matmuls")


def make(kind=AxisType.Auto, **sizes):
    devices = np.array(jax.devices("cpu")[: np.prod(list(sizes.values()))])
    mesh = Mesh(devices.reshape(*sizes.values()), tuple(sizes), (kind,) * len(sizes))
    return mesh, jax_ep.Group(mesh, "ep", backend="xla")


def collectives(compiled):
    """For each kind, the number of elements in each of its float results."""
    found = collections.defaultdict(list)
    pattern = r" = (.*?) (all-reduce|reduce-scatter|all-gather)(?:-start)?\("
    for types, kind in re.findall(pattern, compiled.as_text()):
        for shape in re.findall(r"f\d+\[([\d,]+)\]", types):
            found[kind].append(int(np.prod([int(n) for n in shape.split(",")])))
    return found


def assert_split_alike(gradients, stored):
    for found, wanted in zip(*map(jax.tree.leaves, (gradients, stored)), strict=True):
        assert found.sharding.is_equivalent_to(wanted.sharding, found.ndim)


@pytest.mark.once
def test_gradients_of_stored_experts_are_reduce_scattered():
    mesh, group = make(dp=2, ep=2)
    stored = {"fsdp_axis": "dp", "shared_fsdp_axis": ("dp", "ep"), "shared_intermediate": 10}
    model = Model(group, "llama4", (4, 3), options=ROUNDS, **stored)
    arguments = place(model, mesh, P(("dp", "ep")))
    assert arguments[0]["shared"]["w_in"][...].addressable_shards[0].data.shape == (2, 2, 10)
    program = model.gradients().lower(*arguments).compile()
    results = (d_state, _), _ = program(*arguments)
    model.verify(results)
    assert_split_alike(d_state, arguments[0])
    # A device's parts of the two matrices of the experts, and of the shared one.
    assert sorted(collectives(program)["reduce-scatter"]) == [20, 40, 96, 192]
    assert max(collectives(program)["all-reduce"]) == arguments[0]["router_kernel"][...].size


def test_sequences_split_over_the_tensor_axis():
    mesh, group = make(AxisType.Explicit, ep=2, tp=2)
    spec = P("ep", "tp")
    options = ROUNDS | {"token_spec": spec}
    settings = {"tensor_axis": "tp", "shared_intermediate": 4}
    model = Model(group, "gpt_oss", (2, 22), options=options, **settings)

    def apply(*arguments):
        return model.apply(*arguments, return_routing=True)

    with jax.set_mesh(mesh):
        arguments = place(model, mesh, spec)
        program = model.gradients(apply).lower(*arguments).compile()
        results = (_, dx), (y, _) = program(*arguments)
    ids = model.verify(results).routing.expert_ids
    state = model.state
    logits = model.x[model.mask] @ state["router_kernel"][...] + state["router_bias"][...]
    np.testing.assert_array_equal(ids[model.mask], np.argsort(-logits)[:, :2])
    assert_split_alike([y, dx], [arguments[1]] * 2)
    # y and the gradient of x, with 11 tokens of 8 on a device. Neither is summed whole.
    assert collectives(program)["reduce-scatter"] == [88, 88]
    assert 176 not in collectives(program)["all-reduce"]


@pytest.mark.parametrize(
    ("kind", "stored", "tokens", "options", "scattered", "summed"),
    [
        (AxisType.Auto, P("ep", "dp"), P(("dp", "ep", "other")), {}, [84], False),
        (AxisType.Explicit, P("ep", "dp"), P("dp"), {"gradient_dtype": "float32"}, [84], False),
        # All data ranks have the same tokens, so there is nothing to sum.
        (AxisType.Explicit, P("ep", "dp"), P("ep"), {}, [], False),
        (AxisType.Explicit, P("ep"), P("dp"), {}, [], True),
        (AxisType.Explicit, P("ep", reduced={"dp"}), P("dp"), ROUNDS, [], False),
        (AxisType.Explicit, P("ep", reduced={"dp"}), P("dp"), {"token_spec": P("dp")}, [], False),
    ],
)
def test_sums_of_the_callers_parameters(kind, stored, tokens, options, scattered, summed):
    mesh, group = make(kind, dp=2, ep=2, other=2)
    keywords = {"stored_specs": stored} if kind is AxisType.Auto else {}
    layer = make_layer(group, keywords=keywords, **options)
    x, weights, w, dy = inputs(width=7)
    gradient = jax.grad(lambda w, x, dy: (layer(MIXED, x, weights, w)[0] * dy).sum())
    with jax.set_mesh(mesh):
        arguments = jax.device_put(w, stored), *jax.device_put((x, dy), tokens)
        program = jax.jit(gradient).lower(*arguments).compile()
        dw = program(*arguments)
        if stored.reduced:
            assert dw.sharding.spec.unreduced == {"dp"}
            dw = jax.jit(lambda dw: jax.sharding.reshard(dw, P("ep")))(dw)
        else:
            assert_split_alike(dw, arguments[0])
    moe_oracle.assert_gradients(
        lambda p: (reference(MIXED, x, weights, *p) * dy).sum(), [w], [rigs.get(dw)]
    )
    assert collectives(program)["reduce-scatter"] == scattered
    assert (168 in collectives(program)["all-reduce"]) == summed


@pytest.mark.once
def test_a_modules_reduced_parameters_are_not_summed():
    mesh, group = make(AxisType.Explicit, dp=2, ep=2)
    model = Model(group, "qwen3_next", (4, 3), num_experts=8)
    with jax.set_mesh(mesh):
        state, *rest = place(model, mesh, P(("dp", "ep")))

        def reduced(array):
            spec = array.sharding.spec
            return jax.device_put(array, spec.update(reduced={"dp", "ep"} - set(spec)))

        arguments = jax.tree.map(reduced, state), *rest
        program = model.gradients().lower(*arguments).compile()
        (d_state, dx), aux = program(*arguments)
        d_state = jax.jit(jax.sharding.reshard, static_argnums=1)(d_state, P())
    model.verify(((d_state, dx), aux))
    assert max(collectives(program)["all-reduce"]) == 8  # The router's sums for each expert.


@pytest.mark.parametrize(("fsdp_axis", "kind"), [(None, "all_reduce"), ("dp", "reduce_scatter")])
@pytest.mark.parametrize(("gradient_dtype", "dtype"), [(None, "bf16"), (jnp.float32, "f32")])
@pytest.mark.once
def test_the_dtype_that_gradients_are_summed_in(fsdp_axis, kind, gradient_dtype, dtype):
    mesh, group = make(dp=2, ep=2)
    settings = {"fsdp_axis": fsdp_axis, "dtype": jnp.bfloat16}
    model = Model(group, "gpt_oss", (4,), options={"gradient_dtype": gradient_dtype}, **settings)
    # Before XLA, which widens every collective on a CPU.
    text = model.gradients().lower(*place(model, mesh, P(("dp", "ep")))).as_text()

    def dtypes(op):
        """Of the collectives whose result is a part of w_in."""
        results = re.findall(rf"(?s)stablehlo\.{op}.*?\) -> tensor<(\w+)>", text)
        return {found[1] for r in results if (found := re.fullmatch(r"4x.x2x6x(\w+)", r))}

    assert dtypes(kind) == {dtype}
    assert dtypes("all_gather") == ({"bf16"} if fsdp_axis else set())


def test_a_layout_that_xla_cannot_reach_directly():
    mesh, group = make(dp=2, ep=3)
    layer = make_layer(group, count=6)
    x, weights, w, dy = inputs(count=6)
    sharding = NamedSharding(mesh, P(None, ("dp", "ep")))
    shaped = [jax.device_put(a.reshape(2, 12, -1), sharding) for a in (MIXED, x, weights, dy)]

    def loss(x, ids, weights, dy):
        return ((x + layer(ids, x, weights, w)[0]) * dy).sum()

    dx = jax.jit(jax.grad(loss), out_shardings=sharding)(shaped[1], shaped[0], *shaped[2:])
    moe_oracle.assert_gradients(
        lambda p: ((p[0] + reference(MIXED, *p, weights, w)) * dy).sum(),
        [x],
        [np.reshape(dx, x.shape)],
    )


def test_a_local_group_takes_arrays_that_are_split():
    mesh, _ = make(AxisType.Explicit, dp=2, ep=1)
    x, weights, w, _ = inputs()
    with jax.set_mesh(mesh):
        arguments = jax.device_put((MIXED, x, weights, w), P("dp"))
        y, _ = jax.jit(make_layer(local_group()))(*arguments)
    assert_split_alike(y, arguments[1])
    moe_oracle.assert_close(y, reference(MIXED, x, weights, w))


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.once
def test_sequences_split_over_the_tensor_axis_of_the_callers_map(check_vma):
    mesh, group = make(ep=2, tp=2)
    spec = P(("ep", "tp"))
    model = Model(group, "llama4", (8,), options={"token_spec": spec}, tensor_axis="tp")
    apply = inside(model, mesh, spec, check_vma=check_vma)
    model.verify(model.gradients(apply)(*place(model, mesh, spec)))
