"""Mistakes are refused at trace time, with what was expected, what was found and what to do."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax.sharding import AbstractMesh, AxisType, Mesh
from jax.sharding import PartitionSpec as P

import jax_ep
from tests.support import rigs
from tests.support.contract import refused

f32 = functools.partial(np.zeros, dtype=np.float32)
i32 = functools.partial(np.zeros, dtype=np.int32)
X, IDS, ROWS = f32((5, 7)), i32((5, 2)), f32((11, 7))
OPTIONS = {"num_experts": 8, "capacity": 11}

BAD_ROUTING = [
    ("float_ids", {"expert_ids": f32((5, 2))}, TypeError, "integer", "float32"),
    ("bool_ids", {"expert_ids": IDS > 0}, TypeError, "integer", "bool"),
    ("flat_ids", {"expert_ids": i32(5)}, ValueError, "[T, K]", "(5,)"),
    ("no_slots", {"expert_ids": i32((5, 0))}, ValueError, "K >= 1", "(5, 0)"),
    ("axis_as_group", {"group": "ep"}, TypeError, "Group", "str"),
    ("no_experts", {"num_experts": 0}, ValueError, "num_experts", "0"),
    ("float_experts", {"num_experts": 8.0}, TypeError, "num_experts", "8.0"),
    ("negative_capacity", {"capacity": -1}, ValueError, "capacity", "-1"),
    ("capacity_factor", {"capacity": 1.25}, TypeError, "capacity", "1.25"),
    ("huge_capacity", {"capacity": 2**31}, ValueError, "capacity", "2147483648"),
    ("zero_alignment", {"alignment": 0}, ValueError, "alignment", "0"),
    ("unknown_mode", {"mode": "fast"}, ValueError, "'latency'", "'fast'"),
    ("zero_tail_as_text", {"zero_tail": "no"}, TypeError, "zero_tail", "str"),
    ("unique_ids_as_text", {"unique_ids": "no"}, TypeError, "unique_ids", "str"),
]
BAD_TOKENS = [
    ("flat_x", {"x": f32(5)}, ValueError, "[T, H]", "(5,)"),
    ("batched_x", {"x": f32((1, 5, 7))}, ValueError, "[T, H]", "(1, 5, 7)"),
    ("more_tokens_than_ids", {"x": f32((6, 7))}, ValueError, "T = 5", "(6, 7)"),
    ("no_columns", {"x": f32((5, 0))}, ValueError, "H from 1", "(5, 0)"),
    ("integer_x", {"x": i32((5, 7))}, TypeError, "bfloat16", "int32"),
    ("complex_x", {"x": X.astype(np.complex64)}, TypeError, "bfloat16", "complex64"),
]


@rigs.on()
class ErrorsTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.group = self.rig.group()

    def make_plan(self, ids=IDS, **changes):
        arguments = {"expert_ids": ids, "group": self.group, **OPTIONS, **changes}
        return jax_ep.make_plan(**arguments)

    def trace(self, fn):
        return self.rig.trace(self.group, lambda _: fn(), f32(self.group.size))

    def test_the_unchanged_arguments_are_accepted(self):
        y = self.trace(lambda: jax_ep.combine(ROWS, self.make_plan(), f32((5, 2))))
        self.assertEqual(y.shape, (self.group.size, 5, 7))

    @parameterized.named_parameters(BAD_ROUTING + BAD_TOKENS)
    def test_dispatch(self, changes, *error):
        arguments = {"x": X, "expert_ids": IDS, "group": self.group, **OPTIONS, **changes}
        with refused(*error):
            self.trace(lambda: jax_ep.dispatch(**arguments))

    @parameterized.named_parameters(BAD_ROUTING)
    def test_make_plan(self, changes, *error):
        with refused(*error):
            self.trace(lambda: self.make_plan(**changes))

    @parameterized.named_parameters(BAD_TOKENS)
    def test_redispatch(self, changes, *error):
        with refused(*error):
            self.trace(lambda: jax_ep.redispatch(changes["x"], self.make_plan()))

    @parameterized.named_parameters(
        ("wrong_shape", f32((5, 3)), ValueError, "(5, 2)", "(5, 3)"),
        ("transposed", f32((2, 5)), ValueError, "(5, 2)", "(2, 5)"),
        ("bool", IDS > 0, TypeError, "integer", "bool"),
        ("int64", IDS.astype(np.int64), TypeError, "32 bits", "int64"),
    )
    def test_dispatch_slots(self, values, *error):
        with jax.enable_x64(values.dtype == np.int64), refused(*error):
            self.trace(lambda: jax_ep.dispatch_slots(values, self.make_plan()))

    @parameterized.named_parameters(
        ("too_few_rows", {"rows": f32((10, 7))}, ValueError, "11", "(10, 7)"),
        ("flat_rows", {"rows": f32(11)}, ValueError, "[capacity, H]", "(11,)"),
        ("integer_rows", {"rows": i32((11, 7))}, TypeError, "bfloat16", "int32"),
        ("weights_to_broadcast", {"weights": f32((5, 1))}, ValueError, "(5, 2)", "(5, 1)"),
        ("ids_as_weights", {"weights": IDS}, TypeError, "float", "int32"),
        ("weights_as_plan", {"plan": f32((5, 2))}, TypeError, "Plan", "ndarray"),
        ("precise_as_text", {"precise": "yes"}, TypeError, "precise", "str"),
    )
    def test_combine(self, changes, *error):
        with refused(*error):
            self.trace(
                lambda: jax_ep.combine(**{"rows": ROWS, "plan": self.make_plan(), **changes})
            )

    def test_float64_tokens(self):
        with jax.enable_x64(True), refused(TypeError, "float32", "float64"):
            self.trace(lambda: jax_ep.redispatch(X.astype(np.float64), self.make_plan()))

    def test_a_traced_capacity(self):
        with refused(TypeError, "capacity to be a static integer", "Tracer"):
            self.rig.trace(self.group, lambda n: self.make_plan(capacity=n), i32(self.group.size))

    def test_more_slots_than_int32_counts(self):
        ids = jax.ShapeDtypeStruct((self.group.size, 2**28, 8), jnp.int32)
        with refused(ValueError, "2**31", str(ids.size)):
            self.rig.trace(self.group, self.make_plan, ids)

    def test_a_stack_of_plans_as_one(self):
        def stacked():
            return jax_ep.combine(ROWS, jax.tree.map(lambda a: a[None], self.make_plan()))

        with refused(ValueError, "one rank's plan", "(1, "):
            self.trace(stacked)

    @parameterized.parameters("dispatch", "make_plan", "redispatch", "dispatch_slots", "combine")
    def test_a_call_outside_the_map(self, op):
        plan = jax.tree.map(lambda a: np.zeros(a.shape[1:], a.dtype), self.trace(self.make_plan))
        call = {
            "dispatch": lambda: jax_ep.dispatch(X, IDS, group=self.group, **OPTIONS),
            "make_plan": self.make_plan,
            "redispatch": lambda: jax_ep.redispatch(X, plan),
            "dispatch_slots": lambda: jax_ep.dispatch_slots(IDS, plan),
            "combine": lambda: jax_ep.combine(ROWS, plan),
        }[op]
        advice = "inside jax.shard_map" if self.rig.on_mesh else "inside jax.vmap"
        for program in (call, jax.jit(call)):
            with self.assertRaisesRegex(ValueError, f"{op} expected .*'ep'.*found .*{advice}"):
                program()

    def trace_under(self, on_mesh, axis, size):
        if on_mesh:
            mesh = AbstractMesh((size,), (axis,), (AxisType.Auto,))
            mapped = jax.shard_map(
                lambda _: self.make_plan().counts, mesh=mesh, in_specs=P(axis), out_specs=P(axis)
            )
        else:
            mapped = jax.vmap(lambda _: self.make_plan(), axis_name=axis)
        jax.eval_shape(mapped, f32(size))

    def test_another_axis_name(self):
        with refused(ValueError, "'ep'", "axis name"):
            self.trace_under(self.rig.on_mesh, "experts", self.group.size)

    def test_another_axis_size(self):
        with refused(ValueError, f"{self.group.size} ranks", str(self.group.size + 1)):
            self.trace_under(self.rig.on_mesh, "ep", self.group.size + 1)

    def test_the_other_kind_of_map(self):
        kinds = ("shard_map", "vmap") if self.rig.on_mesh else ("vmap", "shard_map")
        with refused(ValueError, *kinds):
            self.trace_under(not self.rig.on_mesh, "ep", self.group.size)

    def test_a_closed_group(self):
        with self.rig.new_group(self.group.size, heap_bytes=2**16) as self.group:
            plan = self.trace(self.make_plan)
        with refused(ValueError, "open group", "closed"):
            self.trace(self.make_plan)
        with refused(ValueError, "open group", "closed"):
            self.rig.trace(self.group, lambda plan: jax_ep.combine(ROWS, plan), plan)

    @parameterized.named_parameters(
        ("tiny_heap", {"heap_bytes": 1024}, ValueError, "65536", "1024"),
        ("heap_as_text", {"heap_bytes": "1GB"}, TypeError, "heap_bytes", "1GB"),
        ("zero_timeout", {"timeout": 0}, ValueError, "timeout", "0"),
        ("nan_timeout", {"timeout": float("nan")}, ValueError, "timeout", "nan"),
        ("timeout_as_text", {"timeout": "10m"}, TypeError, "seconds", "10m"),
    )
    def test_group_options(self, options, *error):
        with refused(*error):
            self.rig.new_group(self.group.size, **options)


class GroupErrorsTest(parameterized.TestCase):
    @parameterized.parameters(("ep",), (("a", "ep"),), (("a", "a"),), ((),))
    def test_axes_that_the_mesh_lacks(self, axis):
        mesh = Mesh(np.array(jax.devices("cpu")).reshape(2, -1), ("a", "b"))
        with refused(ValueError, "('a', 'b')", repr(axis)):
            jax_ep.Group(mesh, axis)

    def test_devices_in_place_of_a_mesh(self):
        with refused(TypeError, "Mesh", "list"):
            jax_ep.Group(jax.devices("cpu"), "ep")

    @parameterized.named_parameters(
        ("no_ranks", {"num_ranks": 0}, ValueError, "num_ranks", "0"),
        ("axis_number", {"axis": 0}, TypeError, "string", "0"),
        ("unknown_backend", {"backend": "nccl"}, ValueError, "'xla'", "'nccl'"),
    )
    def test_local_group_arguments(self, changes, *error):
        with refused(*error):
            jax_ep.Group.local(**{"num_ranks": 2, "axis": "ep", **changes})
