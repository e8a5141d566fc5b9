"""Where rows go, and what the plan says about them."""

import pathlib

import jax
import numpy as np
from absl.testing import parameterized

import jax_ep
from tests.support import contract, oracle, rigs
from tests.support.contract import BF16, F16, F32, Exchange, assert_plan, assert_same


def _routings(ranks):
    ids, experts = contract.random_ids(ranks), contract.num_experts(ranks)
    rank = np.arange(ranks, dtype=np.int32)[:, None, None]
    local = oracle.local_experts(experts, ranks)
    invalid = np.array([experts, -7, experts + 1, 2**16, 2**31 - 1, -(2**31)], np.int32)
    return {
        "uniform": ids,
        "all_masked": np.full_like(ids, -1),
        "a_rank_sends_nothing": np.where(rank == ranks - 1, -1, ids),
        "a_rank_receives_nothing": np.where(ids < local, -1, ids),
        "all_to_the_first_expert": np.zeros_like(ids),
        "all_to_the_last_expert": np.full_like(ids, experts - 1),
        "all_stay_at_home": np.zeros_like(ids) + rank * local,
        "repeated_ids": np.repeat(ids[..., :1], ids.shape[2], axis=2),
        "ids_out_of_range": np.where(ids % 2 == 0, ids, np.resize(invalid, ids.shape)),
    }


def _plan_and_slots(group, ids, values, **options):
    plan = jax_ep.make_plan(ids, group=group, **options)
    return plan, [jax_ep.dispatch_slots(v, plan) for v in values]


@rigs.on()
class DispatchTest(parameterized.TestCase):
    @parameterized.parameters(*_routings(1))
    def test_routing(self, name):
        group = self.rig.group()
        out = Exchange(_routings(group.size)[name], alignment=4).check(self.rig, group)
        self.assertFalse(out["plan"].dropped.any())

    def test_padding_is_zero_without_zero_tail(self):
        group = self.rig.group()
        for ids in _routings(group.size).values():
            Exchange(ids, alignment=4, zero_tail=False).check(self.rig, group)

    def test_alignment_rounds_group_sizes_up(self):
        group = self.rig.group()
        tokens = -(-257 // group.size)
        ids = np.full(group.size * tokens, -1, np.int32)
        ids[:257] = np.repeat([1, 2, 3], [1, 127, 129])
        ids = np.random.default_rng(0).permutation(ids).reshape(group.size, tokens, 1)
        case = Exchange(ids, num_experts=4 * group.size, alignment=128)
        plan = case.check(self.rig, group, full=False)["plan"]
        self.assertEqual(plan.counts[0].tolist(), [0, 1, 127, 129])
        self.assertEqual(plan.group_sizes[0].tolist(), [0, 128, 128, 256])

    def test_values_that_are_not_finite_stay_in_their_own_rows(self):
        group = self.rig.group()
        case = Exchange(contract.random_ids(group.size), alignment=4)
        case.x[:, ::3, :4] = [np.inf, -np.inf, np.nan, -0.0]
        rows = case.check(self.rig, group)["rows"]
        assert_same(np.signbit(rows[..., 3]), np.signbit(case.routes.dispatch(case.x)[..., 3]))

    @parameterized.parameters("int8", "uint8", "int16", "uint32", "int64", "uint64")
    def test_ids_of_any_integer_dtype(self, dtype):
        group, info = self.rig.group(), np.iinfo(dtype)
        # The larger ones become valid ids if they are narrowed before they are compared.
        values = [0, 3, 127, 128, 255, 256, -1, -128, 2**31 + 3, 2**32 + 3, 3 - 2**32, info.max]
        values = np.array([v for v in values if info.min <= v <= info.max], dtype)
        ids = np.resize(values, (group.size, contract.TOKENS, contract.SLOTS))
        slots = contract.normal(ids.shape)
        with jax.enable_x64(info.bits == 64):
            plan, (rows,) = self.rig.run(group, _plan_and_slots, ids, [slots], num_experts=256)
        routes = oracle.route(ids, num_experts=256)
        assert_plan(plan, routes)
        assert_same(rows, routes.dispatch_slots(slots))

    def test_dispatch_slots_keeps_every_bit_of_every_dtype(self):
        group = self.rig.group()
        ids = contract.random_ids(group.size)
        bits = np.random.default_rng(0).integers(2**32, size=ids.shape)
        values = [bits.astype(t) for t in ("int8", "uint8", "int16", "uint16", "int32", "uint32")]
        values += [contract.normal(ids.shape, t) for t in (BF16, F16, F32)]
        options = {"num_experts": contract.num_experts(group.size), "alignment": 3}
        _, rows = self.rig.run(group, _plan_and_slots, ids, values, **options)
        routes = oracle.route(ids, **options)
        for found, sent in zip(rows, values, strict=True):
            assert_same(found, routes.dispatch_slots(sent), str(sent.dtype))

    def test_redispatch_follows_the_plan_with_any_width_and_dtype(self):
        group = self.rig.group()
        ids = contract.random_ids(group.size)
        options = {"num_experts": contract.num_experts(group.size), "alignment": 4, "capacity": 22}
        arrays = [contract.normal((*ids.shape[:2], h), t) for h, t in [(7, BF16), (64, F32)]]

        def send(group, ids, arrays):
            plan = jax_ep.make_plan(ids, group=group, **options)
            return plan, [jax_ep.redispatch(x, plan) for x in arrays]

        plan, rows = self.rig.run(group, send, ids, arrays)
        routes = oracle.route(ids, **options)
        assert_plan(plan, routes)
        for found, sent in zip(rows, arrays, strict=True):
            assert_same(found, routes.dispatch(sent))

    def test_make_plan_sends_no_payload_and_redispatch_no_counts(self):
        group = self.rig.group()
        x, ids, _ = contract.layer_inputs(group.size)

        def exchanges(fn, *args):
            counts = contract.count_primitives(jax.make_jaxpr(self.rig.spmd(group, fn))(*args))
            return {name: n for name, n in counts.items() if name.startswith("ep_")}

        def make_plan(ids):
            return jax_ep.make_plan(ids, group=group, num_experts=8)

        plan = self.rig.trace(group, make_plan, ids)
        self.assertIsInstance(plan, jax_ep.Plan)
        self.assertEqual(exchanges(make_plan, ids), {"ep_plan": 1})
        self.assertEqual(exchanges(jax_ep.redispatch, x, plan), {"ep_dispatch": 1})

    def test_recorded_routing(self):
        group = self.rig.group(self.rig.ranks(8))
        with np.load(pathlib.Path(__file__).parents[1] / "data" / "granite_routing.npz") as data:
            pages = np.arange(group.size) % 8
            layers = list(zip(data["expert_ids"][:, pages], data["weights"][:, pages], strict=True))
        # Real routing is skewed, so a capacity near the mean load drops slots on some ranks.
        options = {"num_experts": 32, "alignment": 16, "capacity": 8000, "unique_ids": True}
        for ids, weights in layers:
            case = Exchange(ids, weights=weights, hidden=8, dtype=BF16, **options)
            self.assertTrue(case.check(self.rig, group)["plan"].dropped.any())
