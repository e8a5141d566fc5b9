"""`nn.MoE`'s variables: their types, their low-rank terms, their metadata and their checkpoints."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.interpreters import partial_eval as pe
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_ep
import jax_ep.nn
from tests.support import moe_oracle
from tests.support.nn_cases import (
    HIDDEN,
    Model,
    cheap,
    cpu_group,
    equations,
    factory,
    local_group,
    make_mesh,
    small,
)

X = jax.ShapeDtypeStruct((4, HIDDEN), jnp.float32)
EVERYTHING = {
    "use_bias": True,
    "selection_bias": True,
    "shared_intermediate": 4,
    "shared_gate": True,
    "latent": 4,
    "lora_rank": 2,
}


class Frozen(nnx.Variable):
    pass


def abstract(**settings):
    return nnx.eval_shape(lambda: small(local_group(), **settings))


def traced(layer, x=X, **keywords):
    graph, state = nnx.split(layer)
    return jax.make_jaxpr(lambda state, x: nnx.merge(graph, state)(x, **keywords))(state, x)


def variables(layer):
    for _, module in nnx.iter_modules(layer):
        for name, value in list(vars(module).items()):
            if isinstance(value, nnx.Variable):
                yield module, name, value.get_value()


def test_variables_of_any_type_give_the_same_program():
    layer = abstract(**EVERYTHING)
    before = str(traced(layer))
    for module, name, value in variables(layer):
        setattr(module, name, Frozen(value))
    assert not nnx.state(layer, nnx.Param)
    assert str(traced(layer)) == before


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "int8", "uint8", "int32"])
def test_quantised_arrays_are_refused(dtype):
    layer = abstract(**EVERYTHING)
    for module, name, value in variables(layer):
        getattr(module, name).set_value(jax.ShapeDtypeStruct(value.shape, dtype))
        with pytest.raises(TypeError, match=f"{name} to be an array of .* found {dtype}"):
            traced(layer)
        getattr(module, name).set_value(value)


def test_under_checking_flags():
    router = jax_ep.Router(top_k=2, balance="sequence")
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        layer = abstract(**EVERYTHING, router=router, dtype=jnp.bfloat16)
        y = traced(layer, segment_ids=np.ones(4, "i2")).out_avals[0]
    assert (y.shape, y.dtype) == (X.shape, jnp.bfloat16)


def test_a_layer_is_made_without_jit():
    mesh = make_mesh((AxisType.Auto,) * 2)
    with jax.disable_jit():
        layer = factory(mesh, kernel_init=cheap)(0)
    assert layer.experts.w_out[...].addressable_shards[0].data.shape == (2, 6, 4)


def test_a_selection_bias_that_was_cast_keeps_its_small_steps():
    layer = small(local_group(), selection_bias=True, kernel_init=cheap)
    layer.selection_bias.set_value(jnp.full(6, 0.5, jnp.bfloat16))
    for _ in range(10):
        layer.update_bias(np.array([0, 0, 0, 9, 9, 9]))
    np.testing.assert_allclose(layer.selection_bias[...], [0.51] * 3 + [0.49] * 3, rtol=1e-5)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"routing": (1, 2)}, TypeError, "routing to be a Routing"),
        ({"routing": jax_ep.Routing(np.ones((3, 2), int), np.ones((3, 2)))}, ValueError, r"\(3, 2"),
        ({"routing": jax_ep.Routing(0, 0), "expert_ids": np.ones((4, 2), int)}, ValueError, "both"),
        ({"expert_ids": np.ones((4, 3), int)}, ValueError, r"shape \(4, 2\), found \(4, 3\)"),
        ({"return_routing": "no"}, TypeError, "return_routing to be a static bool"),
    ],
)
def test_bad_routing(keywords, error, message):
    with pytest.raises(error, match=message):
        traced(abstract(), **keywords)


@pytest.mark.once
def test_a_replay_may_name_one_expert_in_every_slot():
    model = Model(local_group(4), "qwen3_next", (8,), num_experts=4, options={"dropless": False})
    ids = np.full((8, 3), 2)
    y, stats = jax.jit(model.apply)(model.state, model.x, model.mask, expert_ids=ids)
    router = model.router | {"expert_ids": ids[model.mask]}
    expected = moe_oracle.layer(nnx.to_pure_dict(model.state), model.x, model.mask, router)
    moe_oracle.assert_close(y, expected[0], 1e-2)
    assert stats.dropped == 0


@pytest.mark.once
def test_sequences_inside_a_map():
    mesh = jax.make_mesh((2,), ("ep",), devices=jax.devices("cpu")[:2])

    def program(spec):
        options, routed = {"token_spec": spec}, {"balance": "sequence"}
        model = Model(jax_ep.Group(mesh, "ep"), "llama4", (2, 4), options=options, routed=routed)
        in_specs = model.layer.partition_specs(), spec, spec

        @jax.shard_map(mesh=mesh, in_specs=in_specs, out_specs=P())
        def balance(*arrays):
            return model.apply(*arrays)[1].balance_loss

        shardings = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), in_specs)
        return model, jax.jit(balance)(
            *jax.device_put((model.state, model.x, model.mask), shardings)
        )

    model, found = program(P("ep"))
    router = model.router | {"sequences": model.mask.nonzero()[0]}
    expected = moe_oracle.layer(nnx.to_pure_dict(model.state), model.x, model.mask, router)[2]
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    with pytest.raises(ValueError, match="whole sequences"):
        program(P(None, "ep"))


@pytest.mark.once
def test_lora_starts_as_nothing_and_merges_into_the_weights():
    layer = small(cpu_group(4), shared_intermediate=4, param_dtype=jnp.bfloat16, kernel_init=cheap)
    plain = jax.tree.structure(nnx.state(layer))
    with pytest.raises(ValueError, match="with LoRA, found none"):
        layer.merge_lora()
    layer.add_lora(2, 3, rngs=nnx.Rngs(1))
    with pytest.raises(ValueError, match="merge_lora first"):
        layer.add_lora(2, rngs=nnx.Rngs(1))
    factors = nnx.state(layer, nnx.LoRAParam)
    assert {leaf.dtype for leaf in jax.tree.leaves(factors)} == {np.dtype("f4")}
    for network in jax.device_get(nnx.to_pure_dict(factors)).values():
        assert network["lora_in_a"].any() and network["lora_out_a"].any()
        assert not network["lora_in_b"].any() and not network["lora_out_b"].any()

    rng = np.random.default_rng(0)

    def randomised(a):
        return jax.device_put(rng.standard_normal(a.shape).astype(a.dtype), a.sharding)

    nnx.update(layer, jax.tree.map(randomised, nnx.state(layer)))
    before = jax.tree.map(lambda a: np.asarray(a, "f4"), nnx.to_pure_dict(nnx.state(layer)))
    layer.merge_lora()
    assert jax.tree.structure(nnx.state(layer)) == plain
    assert layer.experts.w_in.dtype == jnp.bfloat16 and layer.experts.w_in.sharding.spec[0] == "ep"
    for name in "experts", "shared":
        for key, expected in moe_oracle.merged(before[name], 1.5).items():
            moe_oracle.assert_close(getattr(getattr(layer, name), key)[...], expected, 2**-8)


@pytest.mark.parametrize("capacity_factor", [None, 0.5])
def test_a_lora_step_makes_nothing_of_the_frozen_weights_size(capacity_factor):
    options = jax_ep.MoEOptions(capacity_factor=capacity_factor)
    settings = {"router": jax_ep.Router(top_k=2), "group": cpu_group(2), "options": options}
    layer = nnx.eval_shape(
        lambda: jax_ep.nn.MoE(14, 22, 6, rngs=nnx.Rngs(0), lora_rank=2, **settings)
    )
    graph, factors, frozen = nnx.split(layer, nnx.LoRAParam, ...)

    identities = {"reshape", "reshard", "pvary", "stop_gradient", "jax_ep_rounds_input"}

    def made(argnums):
        def loss(factors, frozen, x):
            return (nnx.merge(graph, factors, frozen)(x)[0] ** 2).sum()

        x = jax.ShapeDtypeStruct((8, 14), jnp.float32)
        jaxpr = jax.make_jaxpr(jax.grad(loss, argnums))(factors, frozen, x).jaxpr
        used = pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]
        sizes = 3 * 14 * 22, 3 * 14 * 44
        return {
            e.primitive.name
            for e in equations(used)
            if any(v.aval.size in sizes for v in e.outvars)
        } - identities

    assert not made((0, 2))
    assert made((1,))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("stacked", ["no", "plainly", "with metadata"])
def test_flax_finds_the_specs(stacked, kind):
    mesh = make_mesh((kind,) * 2)
    one = factory(mesh, kernel_init=cheap, **EVERYTHING)
    metadata = {"transform_metadata": {nnx.PARTITION_NAME: None}} if "with" in stacked else {}

    def make():
        keys = jax.random.split(jax.random.key(0), 3)
        layer = one(keys[0]) if stacked == "no" else nnx.vmap(one, **metadata)(keys)
        return layer, nnx.Optimizer(layer, optax.adam(1), wrt=nnx.Param)

    with jax.set_mesh(mesh):
        layer, optimizer = nnx.eval_shape(make)
    stack = () if stacked == "no" else (None,)
    moments = nnx.get_partition_spec(nnx.state(optimizer))["opt_state"][0]["mu"]
    for specs in nnx.get_partition_spec(nnx.state(layer)), moments, layer.partition_specs():
        specs = nnx.to_pure_dict(specs)
        assert specs["experts"]["w_in"] == P(*stack, "ep", "dp", None, None)
        assert specs["experts"]["lora_out_b"] == P(*stack, "ep", None, "dp")
        assert specs["shared"]["w_out"] == P(*stack, None, "dp")
        assert not any(specs["router_kernel"])


@pytest.mark.parametrize("stacked", [{}, {"transform_metadata": {nnx.PARTITION_NAME: None}}])
def test_scan_takes_its_axis_from_any_stack(stacked):
    mesh = make_mesh((AxisType.Auto,) * 2)
    one = factory(mesh, kernel_init=cheap)

    @nnx.scan(
        in_axes=(nnx.Carry, 0), out_axes=nnx.Carry, transform_metadata={nnx.PARTITION_NAME: None}
    )
    def visit(total, layer):
        spec = nnx.get_partition_spec(nnx.state(layer))["experts"]["w_out"].get_value()
        assert spec[0] == "ep" and len(spec) == 3
        return total + layer.experts.w_out[...].sum()

    def run():
        return visit(
            jnp.float32(0), nnx.vmap(one, **stacked)(jax.random.split(jax.random.key(0), 3))
        )

    with jax.set_mesh(mesh):
        assert nnx.eval_shape(run).shape == ()


def checkpoint_target(ranks, optimizer, sizes=(4, 6, 7)):
    mesh = jax.make_mesh((ranks,), ("ep",), devices=jax.devices("cpu")[:ranks])
    settings = {"router": jax_ep.Router(top_k=2), "group": jax_ep.Group(mesh, "ep")}

    def make():
        layer = jax_ep.nn.MoE(*sizes, rngs=nnx.Rngs(0), use_bias=True, lora_rank=2, **settings)
        return layer, nnx.Optimizer(layer, optimizer, wrt=nnx.Param)

    state = nnx.state(nnx.eval_shape(make))
    return jax.tree.map(
        lambda a, sharding: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding),
        state,
        nnx.get_named_sharding(state, mesh),
    )


@pytest.mark.once
def test_a_checkpoint_restores_on_any_number_of_ranks(tmp_path):
    optimizer = optax.chain(optax.scale_by_adam(), optax.adafactor(1, min_dim_size_to_factor=2))
    rng = np.random.default_rng(0)
    saved = jax.tree.map(
        lambda a: jax.device_put(rng.uniform(1, 9, a.shape).astype(a.dtype), a.sharding),
        checkpoint_target(4, optimizer),
    )
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", saved)
    for ranks in 1, 6:  # 7 and 12 rows, for the 8 that were saved.
        target = checkpoint_target(ranks, optimizer)
        restored = jax_ep.nn.restore(tmp_path / "step", target)
        for found, wanted, old in zip(
            *map(jax.tree.leaves, (restored, target, saved)), strict=True
        ):
            assert found.sharding.is_equivalent_to(wanted.sharding, found.ndim)
            expected, common = np.zeros(wanted.shape), tuple(map(slice, wanted.shape))
            expected[tuple(map(slice, old.shape))] = np.asarray(old)[common]
            np.testing.assert_array_equal(found, expected)
    for sizes in (3, 6, 7), (4, 5, 7), (4, 6, 8):
        with pytest.raises(ValueError, match="sizes that were saved"):
            jax_ep.nn.restore(tmp_path / "step", checkpoint_target(1, optimizer, sizes))
    with pytest.raises(FileNotFoundError, match="found none"):
        jax_ep.nn.restore(tmp_path / "other", target)
