"""However `nn.MoE` is created, each device gets only its own share of the parameters."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ep
import jax_ep.nn
from tests.support.nn_cases import cheap, factory, make_mesh, settings

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
W_IN = P("ep", "dp", None, None)


def assert_split(function, argument, mesh, spec):
    found = jax.jit(function).lower(argument).compile().output_shardings
    assert found.is_equivalent_to(NamedSharding(mesh, spec), len(spec)), found


@pytest.mark.parametrize("set_mesh", [False, True])
@pytest.mark.parametrize(
    "kinds", [(AUTO,) * 2, (EXPLICIT,) * 2, (AUTO, EXPLICIT), (EXPLICIT, AUTO)]
)
def test_a_layer_and_a_stack_are_split_under_jit(kinds, set_mesh):
    mesh = make_mesh(kinds)
    make = factory(mesh, kernel_init=cheap)
    keys = jax.ShapeDtypeStruct((3,), jax.random.key(0).dtype)
    with jax.set_mesh(mesh) if set_mesh else contextlib.nullcontext():
        assert_split(lambda keys: make(keys[0]).experts.w_in[...], keys, mesh, W_IN)
        assert_split(lambda k: nnx.vmap(make)(k).experts.w_in[...], keys, mesh, P(None, *W_IN))


def test_abstract_layers_know_how_they_are_split():
    mesh = make_mesh((EXPLICIT,) * 2)
    make = factory(mesh)
    with jax.set_mesh(mesh):
        assert nnx.eval_shape(lambda: make(0)).experts.w_in.get_value().sharding.spec == W_IN
        stack = nnx.eval_shape(lambda: nnx.vmap(make)(jax.random.split(jax.random.key(0))))
    assert nnx.to_pure_dict(stack.partition_specs())["experts"]["w_in"] == P(None, *W_IN)


def test_linen_splits_them_too():
    mesh = make_mesh((EXPLICIT,) * 2)
    model = nnx.bridge.to_linen(jax_ep.nn.MoE, 8, 6, 4, kernel_init=cheap, **settings(mesh))
    assert isinstance(model, linen.Module)

    def w_in(x):
        return model.init(jax.random.key(0), x)["params"]["experts"]["w_in"]

    with jax.set_mesh(mesh):
        assert_split(w_in, np.ones((4, 8), "f4"), mesh, W_IN)


def test_a_pipeline_stage_splits_them_over_the_axes_that_are_left():
    mesh = make_mesh((EXPLICIT,) * 2)
    make = factory(mesh, fsdp_axis=None, kernel_init=cheap)

    @jax.shard_map(in_specs=P(), out_specs=P("dp"), axis_names={"dp"})
    def stages(seed):
        return make(jax.random.key(seed + jax.lax.axis_index("dp"))).experts.w_in[...][None]

    with jax.set_mesh(mesh):
        assert_split(stages, 0, mesh, P("dp", "ep", None, None, None))


def test_no_device_makes_the_others_experts_on_the_way():
    mesh = make_mesh((EXPLICIT,) * 2)
    make = factory(mesh)
    with jax.set_mesh(mesh):
        text = jax.jit(lambda: make(0).experts.w_in[...]).lower().compile().as_text()
    assert "f32[2,4,2,6]" in text
    assert "[4,8,12]" not in text and "[4,8,2,6]" not in text


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"activation": "gelu"}, TypeError, "activation to be a function, found str"),
        ({"kernel_init": 0.02}, TypeError, "kernel_init to be a function, found float"),
        ({"rngs": np.zeros(2, "u4")}, TypeError, r"rngs to be .*nnx.Rngs\(0\)"),
        ({"use_bias": "no"}, TypeError, "use_bias to be a static bool"),
        ({"dtype": jnp.int8}, TypeError, "expected dtype .* found int8"),
        ({"dtype": "bf16"}, TypeError, "expected dtype .* found 'bf16'"),
        ({"param_dtype": int}, TypeError, "expected param_dtype .* found int"),
        ({"fsdp_axis": "data"}, ValueError, "fsdp_axis to be an axis .* found 'data'"),
        ({"tensor_axis": "tp"}, ValueError, "tensor_axis to be an axis .* found 'tp'"),
        ({"fsdp_axis": "ep"}, ValueError, "fsdp_axis to be none of the group's axes"),
        ({"tensor_axis": "ep"}, ValueError, "tensor_axis to be none of the group's axes"),
        ({"tensor_axis": "dp"}, ValueError, "tensor_axis and fsdp_axis to differ"),
        ({"latent": 3}, ValueError, "latent to be a multiple of the 2 ranks along fsdp_axis"),
    ],
)
def test_bad_arguments_are_refused_at_construction(change, error, message):
    given = settings(make_mesh((AUTO,) * 2)) | {"rngs": nnx.Rngs(0)}
    with pytest.raises(error, match=message):
        jax_ep.nn.MoE(8, 6, 4, **given | change)
