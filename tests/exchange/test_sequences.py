"""Many calls on one group: nothing that one leaves behind may reach the next."""

import os
from unittest import mock

import jax
import numpy as np
from absl.testing import parameterized

import jax_ep
from tests.support import contract, oracle, rigs
from tests.support.contract import BF16, F32, Exchange, assert_close

TINY_HEAP = 64 * 1024


@rigs.on()
class SequencesTest(parameterized.TestCase):
    def test_sizes_and_modes_mix(self):
        group = self.rig.group()
        calls = [(8, "latency"), (4096, "throughput"), (8, "throughput"), (4096, "latency")]
        for seed, (tokens, mode) in enumerate(calls + calls[:3]):
            ids = contract.random_ids(group.size, tokens, 2, seed=seed)
            case = Exchange(ids, hidden=16, dtype=BF16, mode=mode, seed=seed)
            case.check(self.rig, group, full=False)

    def test_combines_need_not_follow_the_order_of_dispatches(self):
        group = self.rig.group()
        batches = [contract.layer_inputs(group.size, seed) for seed in range(3)]
        options = {"num_experts": contract.num_experts(group.size), "alignment": 2}

        def interleave(group, batches):
            # The barriers hold XLA to the order written here.
            sent, out = [], {}
            for i in range(3):
                sent.append(jax_ep.dispatch(*batches[i][:2], group=group, **options))
                batches, sent = jax.lax.optimization_barrier((batches, sent))
            for i in (1, 0, 2):
                out[i] = jax_ep.combine(contract.experts(sent[i][0]), sent[i][1], batches[i][2])
                out, sent = jax.lax.optimization_barrier((out, sent))
            return out

        expected = [oracle.layer(contract.layer_routes(ids), x, w) for x, ids, w in batches]
        assert_close(self.rig.run(group, interleave, batches), expected)

    @parameterized.named_parameters(("one_group", {}), ("two_groups", {"heap_bytes": TINY_HEAP}))
    def test_independent_layers_may_run_in_any_order(self, second):
        groups = self.rig.group(), self.rig.group(**second)
        batches = [contract.layer_inputs(groups[0].size, seed) for seed in range(2)]

        def both(_, batches):
            return [contract.loss_gradients(g, *b) for g, b in zip(groups, batches, strict=True)]

        expected = [oracle.loss_gradients(contract.layer_routes(i), x, w) for x, i, w in batches]
        for _ in range(3):
            assert_close(self.rig.run(groups[0], both, batches), expected)


# Heaps, epochs and signals exist only in the cuda backend.
@rigs.on(lambda rig: rig.backend == "cuda")
class HeapTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("many_chunks", 700, 136, 4, BF16, {"mode": "throughput"}),
        ("many_chunks_with_drops", 700, 33, 4, BF16, {"mode": "latency", "capacity": 2000}),
        ("wide_rows", 9, 7168, 3, BF16, {"alignment": 2}),
        ("rows_wider_than_the_heap", 3, 20011, 2, F32, {}),
        ("many_slots_and_experts", 300, 8, 33, F32, {"num_experts": 2048}),
    )
    def test_a_tiny_heap(self, tokens, hidden, slots, dtype, options):
        group = self.rig.group(heap_bytes=TINY_HEAP)
        ids = contract.random_ids(group.size, tokens, slots, options.get("num_experts"))
        # In the second routing most chunks are empty, and one rank receives all the others.
        sparse = np.where(np.arange(tokens)[:, None] >= tokens * 2 // 3, np.minimum(ids, 0), -1)
        for routing in (ids, sparse):
            Exchange(routing, hidden=hidden, dtype=dtype, **options).check(self.rig, group)

    def test_random_delays_while_the_epoch_wraps(self):
        with mock.patch.dict(os.environ, JAX_EP_JITTER_US="50"):
            group = self.rig.new_group(self.rig.ranks(), heap_bytes=TINY_HEAP)
        # The epoch starts 64 steps before its wrap-around; each round makes seven calls.
        with group:
            for seed in range(20):
                ids = contract.random_ids(group.size, tokens=50, seed=seed)
                Exchange(ids, hidden=256, seed=seed).check(self.rig, group)
