"""The default capacity, and which slots drop when there is less."""

import math
import threading
from unittest import mock

import jax
import numpy as np
import pytest
from absl.testing import parameterized

import jax_ep
from jax_ep._exchange import tail
from tests.support import contract, oracle, rigs
from tests.support.contract import Exchange

CAPACITY = 12


def _ids_with_counts(ranks, counts):
    """Ids that give rank 0's three experts these counts, from slots spread over all ranks."""
    ids = np.full(ranks * contract.TOKENS * contract.SLOTS, -1, np.int32)
    ids[: sum(counts)] = np.repeat(np.arange(3), counts)
    return np.random.default_rng(0).permutation(ids).reshape(ranks, contract.TOKENS, -1)


@rigs.on()
class CapacityTest(parameterized.TestCase):
    @parameterized.product(
        [{"tokens": 0, "slots": 2}, {"tokens": 5, "slots": 1}, {"tokens": 7, "slots": 9}],
        alignment=[1, 6, 128],
        unique_ids=[False, True],
    )
    def test_default_capacity(self, tokens, slots, **options):
        group = self.rig.group()
        options["num_experts"] = contract.num_experts(group.size)
        x = np.zeros((group.size, tokens, 5), contract.BF16)
        ids = np.zeros((group.size, tokens, slots), np.int32)
        rows, _ = self.rig.trace(
            group, lambda x, ids: jax_ep.dispatch(x, ids, group=group, **options), x, ids
        )
        capacity = oracle.default_capacity(group.size, tokens, slots, **options)
        self.assertEqual((rows.shape, rows.dtype), ((group.size, capacity, 5), x.dtype))

    def test_unique_ids_hold_their_worst_case(self):
        group = self.rig.group()
        ids = np.broadcast_to(np.int32([4, 1, 3, 0, 2]), (group.size, contract.TOKENS, 5))
        case = Exchange(ids, num_experts=2 * group.size, unique_ids=True)
        out = case.check(self.rig, group)
        self.assertEqual(out["plan"].counts[0].sum(), out["rows"].shape[1])
        self.assertFalse(out["plan"].dropped.any())

    @parameterized.named_parameters(
        ("exact_fit", 1, [5, 4, 3], [5, 4, 3]),
        ("one_row_short", 1, [3, 6, 4], [3, 5, 4]),
        ("a_tie_costs_the_highest_index", 1, [5, 5, 3], [5, 4, 3]),
        ("small_experts_are_spared", 1, [20, 1, 15], [6, 1, 5]),
        ("one_expert", 1, [0, 30, 0], [0, 12, 0]),
        ("padding_takes_room", 5, [6, 1, 0], [5, 1, 0]),
        ("aligned_and_tied", 5, [7, 7, 0], [5, 5, 0]),
        ("a_whole_group_has_to_go", 5, [4, 3, 2], [1, 1, 0]),
    )
    def test_drops(self, alignment, wanted, counts):
        group = self.rig.group()
        ids = _ids_with_counts(group.size, wanted)
        case = Exchange(ids, num_experts=3 * group.size, capacity=CAPACITY, alignment=alignment)
        plan = case.check(self.rig, group)["plan"]
        self.assertEqual(plan.counts[0].tolist(), counts)
        self.assertEqual(plan.dropped.sum(), sum(wanted) - sum(counts))

    @parameterized.named_parameters(("zero", 0, 1), ("below_the_alignment", 7, 8))
    def test_no_room_drops_every_valid_slot(self, capacity, alignment):
        group = self.rig.group()
        ids = contract.random_ids(group.size)
        out = Exchange(ids, capacity=capacity, alignment=alignment).check(self.rig, group)
        self.assertEqual(out["plan"].dropped.tolist(), (ids >= 0).sum(axis=(1, 2)).tolist())

    def test_capacity_above_the_worst_case(self):
        group = self.rig.group()
        case = Exchange(contract.random_ids(group.size), capacity=1001)
        self.assertEqual(case.check(self.rig, group, full=False)["rows"].shape[1], 1001)


def _rows(call="dispatch", tokens=100, hidden=8, num_experts=64, **options):
    """The rows that each of eight ranks gets, with K = 4."""

    def rank(x, ids):
        if call == "dispatch":
            return jax_ep.dispatch(x, ids, group=group, num_experts=num_experts, **options)[0]
        plan = jax_ep.make_plan(ids, group=group, num_experts=num_experts, **options)
        return jax_ep.redispatch(x, plan)

    x = jax.ShapeDtypeStruct((8, tokens, hidden), contract.BF16)
    ids = jax.ShapeDtypeStruct((8, tokens, 4), np.int32)
    with jax_ep.Group.local(8, "ep", backend="xla") as group:
        return jax.eval_shape(jax.vmap(rank, axis_name="ep"), x, ids).shape[1]


@pytest.mark.parametrize("call", ["dispatch", "make_plan"])
@pytest.mark.parametrize(
    "options, rows",
    [
        ({"capacity_factor": 1.25}, 500),
        ({"capacity_factor": 1, "alignment": 16}, 528),  # 8 groups may each need 15 rows more
        ({"capacity_factor": 1, "num_experts": 4}, 800),  # half of the ranks hold all experts
        ({"capacity_factor": 1.25, "tokens": 1000}, 5120),
        ({"capacity_factor": 1.25, "tokens": 0}, 0),
        ({"capacity_factor": 1e308}, 3200),
        ({"capacity_factor": math.inf}, 3200),
        ({"capacity_factor": 7, "num_experts": 8, "unique_ids": True}, 800),
    ],
)
def test_capacity_factor(call, options, rows):
    assert _rows(call, **options) == rows


@pytest.mark.parametrize(
    "options, message",
    [
        ({"capacity_factor": 1.5, "capacity": 9}, "found both"),
        ({"capacity_factor": 0}, "above 0"),
        ({"capacity_factor": math.nan}, "above 0"),
        ({"capacity_factor": "1.5"}, "static number"),
    ],
)
def test_bad_capacity_factor(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        _rows(**options)


@pytest.mark.parametrize("call", ["dispatch", "make_plan"])
def test_a_large_default_tail_is_warned_of_once(call):
    large = {"tokens": 4096, "hidden": 7168}
    with mock.patch.object(tail, "_warned", threading.Event()):
        # Warnings are errors here.
        _rows(call, tokens=4096, hidden=4096)  # 0.875 GiB
        _rows(call, **large, capacity_factor=math.inf)
        _rows(call, **large, capacity=8 * 4096 * 4)
        with pytest.warns(UserWarning, match=r"1\.5 GiB on each rank.*capacity_factor=1\.25"):
            _rows(call, **large)
        _rows(call, **large)
