"""Groups that are part of a larger mesh."""

import functools
import math

import jax
import numpy as np
from absl.testing import parameterized
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.support import contract, oracle, rigs


@rigs.on(lambda rig: rig.on_mesh, every=True)
class MeshesTest(parameterized.TestCase):
    def make_mesh(self, names, permuted=False, **options):
        """A mesh with two devices along each axis but the last, as far as they go."""
        count = self.rig.ranks(8)
        shape = []
        for _ in names[1:]:
            shape.append(2 if count // math.prod(shape) % 2 == 0 else 1)
        devices = np.array(self.rig.devices[:count])
        if permuted:
            devices = np.roll(devices[::-1], count // 2 + 1)
        return Mesh(devices.reshape(*shape, -1), names, **options)

    def run_slices(self, mesh, axis, fn, slices):
        """Runs `fn` on one tuple of stacked inputs for each slice of the mesh's other axes."""
        axes = (axis,) if isinstance(axis, str) else axis
        spec = P(tuple(name for name in mesh.axis_names if name not in axes) or None, axes)

        def shard(*blocks):
            return jax.tree.map(lambda a: a[None, None], fn(*(b[0, 0] for b in blocks)))

        inputs = [np.stack(arrays) for arrays in zip(*slices, strict=True)]
        program = jax.jit(jax.shard_map(shard, mesh=mesh, in_specs=spec, out_specs=spec))
        out = rigs.get(program(*rigs.put(inputs, NamedSharding(mesh, spec))))
        return [jax.tree.map(lambda a, i=i: a[i], out) for i in range(len(slices))]

    def check_exchange(self, mesh, axis):
        ranks = math.prod(mesh.shape[name] for name in np.atleast_1d(axis))
        cases = [
            contract.Exchange(contract.random_ids(ranks, seed=seed), seed=seed, capacity=30)
            for seed in range(mesh.size // ranks)
        ]
        with self.rig.new_group_on(mesh, axis) as group:
            self.assertEqual(group.size, ranks)
            fn = functools.partial(contract.exchange, group, full=True, **cases[0].options)
            outputs = self.run_slices(mesh, axis, fn, [case.inputs for case in cases])
            group.check()
        for case, out in zip(cases, outputs, strict=True):
            case.verify(out)

    @parameterized.named_parameters(
        ("ep_last", ("dp", "ep"), "ep", False),
        ("ep_first", ("ep", "dp"), "ep", False),
        ("permuted_devices", ("dp", "ep"), "ep", True),
        ("two_axes", ("a", "b"), ("a", "b"), False),
        ("two_of_three_axes_in_reverse", ("a", "dp", "b"), ("b", "a"), True),
    )
    def test_each_slice_is_an_independent_group(self, names, axis, permuted):
        self.check_exchange(self.make_mesh(names, permuted), axis)

    def test_explicit_axes(self):
        self.check_exchange(self.make_mesh(("dp", "ep"), axis_types=(AxisType.Explicit,) * 2), "ep")

    def test_routing_shared_between_slices(self):
        mesh = self.make_mesh(("dp", "ep"))
        slices, ranks = mesh.devices.shape
        _, ids, weights = contract.layer_inputs(ranks)
        x = contract.normal((slices, ranks, contract.TOKENS, contract.HIDDEN))
        specs = P("dp", "ep"), P("ep"), P("ep")
        pairs = zip((x, ids, weights), specs, strict=True)
        inputs = [rigs.put(a, NamedSharding(mesh, spec)) for a, spec in pairs]

        with self.rig.new_group_on(mesh, "ep") as group:

            @jax.shard_map(mesh=mesh, in_specs=specs, out_specs=P())
            def loss(x, ids, weights):
                return jax.lax.psum(contract.loss(group, x[0, 0], ids[0], weights[0]), ("dp", "ep"))

            found = rigs.get(jax.jit(jax.grad(loss, (0, 2)))(*inputs))

        routes = contract.layer_routes(ids)
        dx, dw = zip(*(oracle.loss_gradients(routes, block, weights) for block in x), strict=True)
        contract.assert_close(found, (np.stack(dx), sum(dw)))
