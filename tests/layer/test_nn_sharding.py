"""`nn.MoE` beside other kinds of parallelism, and inside the caller's own maps."""

import functools
import unittest

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

from tests.support import moe_oracle, rigs
from tests.support.moe_oracle import exact_matmuls  # noqa: F401
from tests.support.nn_cases import HIDDEN, ROUNDS, Model, inside, place

pytestmark = pytest.mark.usefixtures("exact_matmuls")


@rigs.on(lambda rig: rig.on_mesh)
class MeshTest(unittest.TestCase):
    def make(self, axis="ep", kind=AxisType.Auto, overlap=False, **sizes):
        count = int(np.prod(list(sizes.values())))
        devices = np.array(self.rig.devices[: self.rig.exactly(count)])
        mesh = Mesh(devices.reshape(*sizes.values()), tuple(sizes), (kind,) * len(sizes))
        return mesh, self.enterContext(self.rig.new_group_on(mesh, axis, overlap=overlap))

    def test_fsdp_and_tensor_axes_in_several_rounds(self):
        mesh, group = self.make(dp=2, ep=2, tp=2, overlap=True)
        axes = {"tensor_axis": "tp", "fsdp_axis": "dp"}
        model = Model(group, "gpt_oss", (4, 5), options=ROUNDS, shared_intermediate=4, **axes)
        arguments = place(model, mesh, P(("dp", "ep")))
        self.assertGreater(model.verify(model.gradients()(*arguments)).rounds, 1)

    def test_explicit_axes_keep_their_sharding(self):
        mesh, group = self.make(kind=AxisType.Explicit, dp=2, ep=2, tp=2)
        model = Model(group, "qwen3_next", (2, 6), tensor_axis="tp", fsdp_axis="dp")
        arguments = place(model, mesh, P("dp", "ep"))
        with jax.set_mesh(mesh):
            results = (d_state, _), (y, _) = model.gradients()(*arguments)
        model.verify(results)
        self.assertEqual(y.sharding, arguments[1].sharding.update(spec=P("dp", "ep", None)))
        for found, stored in zip(*map(jax.tree.leaves, (d_state, arguments[0])), strict=True):
            self.assertTrue(found.sharding.is_equivalent_to(stored.sharding, found.ndim))

    def test_one_token_on_a_group_of_two_axes(self):
        mesh, group = self.make(("b", "a"), AxisType.Explicit, a=2, b=2)
        model = Model(group, "llama4", (1,))
        model.verify(model.gradients()(*place(model, mesh, P())))

    def test_replicated_tokens_inside_a_shard_map_are_shared_out(self):
        mesh, group = self.make(ep=4)
        model = Model(group, "gpt_oss", (7,))
        # The load would be four times the oracle's if every rank sent every token.
        model.verify(model.gradients(inside(model, mesh, P()))(*place(model, mesh, P())))

    def test_inside_a_shard_map_without_check_vma(self):
        mesh, group = self.make(ep=2, tp=2)
        model = Model(group, "qwen3_next", (7,), options={"token_spec": P()}, tensor_axis="tp")
        apply = inside(model, mesh, P(), check_vma=False)
        model.verify(model.gradients(apply)(*place(model, mesh, P())))

    def test_inside_a_shard_map_over_the_group_alone(self):
        mesh, group = self.make(ep=2, dp=2)
        model = Model(group, "llama4", (4, 5), options=ROUNDS)
        apply = inside(model, mesh, P("ep"), axis_names={"ep"})
        model.verify(model.gradients(apply)(*place(model, mesh, P(("ep", "dp")))))

    def test_pipeline_stages(self):
        mesh, group = self.make(pp=2, ep=2)
        model = Model(group, "gpt_oss", (6,), options=ROUNDS)
        x, mask = np.nan_to_num(model.x), np.ones(6, bool)
        stages = jax.tree.map(lambda a: np.stack([a, -a[::-1]]), model.state)

        @jax.shard_map(mesh=mesh, in_specs=(P("pp"), P()), out_specs=P("pp"), axis_names={"pp"})
        def pipeline(stages, x):
            def tick(x, _):
                y, _ = model.apply(jax.tree.map(lambda a: a[0], stages), x, None)
                return jax.lax.ppermute(y, "pp", [(0, 1), (1, 0)]), None

            return jax.lax.scan(tick, jax.lax.pcast(x, "pp", to="varying"), length=2)[0][None]

        def reference(primals):
            stages, y = primals
            for i in range(2):
                state = jax.tree.map(lambda a, i=i: a[i], stages)
                y = moe_oracle.layer(state, y, mask, model.router, **model.reference)[0]
            return (y * model.dy).sum()

        program = jax.jit(jax.value_and_grad(lambda *a: (pipeline(*a)[0] * model.dy).sum(), (0, 1)))
        value, (d_stages, dx) = rigs.get(program(stages, x))
        primals = nnx.to_pure_dict(stages), x
        moe_oracle.assert_close(value, reference(primals))
        moe_oracle.assert_gradients(reference, primals, (nnx.to_pure_dict(d_stages), dx))

    def test_no_tokens(self):
        model = Model(self.make(dp=2, ep=2)[1], "gpt_oss", (0, 3))
        (d_state, _), (y, stats) = rigs.get(model.run())
        self.assertEqual(y.shape, (0, 3, HIDDEN))
        self.assertFalse(any(a.any() for a in jax.tree.leaves((d_state, stats.load, stats.z_loss))))

    def test_auto_axes_split_the_first_axis_that_they_divide(self):
        _, group = self.make(dp=2, ep=2)
        for shape, own in ((4, 5), "1,5"), ((2, 6), "1,3"), ((3, 2), "3,1"):
            model = Model(group, "llama4", shape)
            jaxpr = jax.make_jaxpr(model.apply)(model.state, model.x, model.mask)
            self.assertIn(f"f32[{own},{HIDDEN}]", str(jaxpr))


@rigs.on(lambda rig: rig.name in ("xla_local", "cuda_local"))
class VmapTest(unittest.TestCase):
    def test_replicated_tokens_inside_a_vmap(self):
        model = Model(self.rig.group(), "gpt_oss", (3,), options={"token_spec": P()})
        specs = model.layer.partition_specs()

        def apply(state, x, mask):
            stacked = jax.tree.map(
                lambda a, s: jnp.stack(jnp.split(a, 4) if s else [a] * 4), state, specs
            )
            one = functools.partial(model.apply, x=x, mask=mask)
            return jax.vmap(one, out_axes=None, axis_name=rigs.AXIS)(stacked)

        model.verify(model.run(apply))
