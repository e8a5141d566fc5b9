"""Latency mode gives the rows and the plan of throughput mode, wherever it is called."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import lax

import jax_ep
from tests.support import contract, oracle, rigs
from tests.support.contract import BF16, assert_same, normal, random_ids


def dispatch(group, x, ids, *, tokens, **options):
    # Cut here, because an empty argument has no sharding.
    return jax_ep.dispatch(x[:tokens], ids[:tokens], group=group, **options)


def shifted(ids, step, ranks):
    return (ids + step) % contract.num_experts(ranks)


def three_layers(group, x, ids, weights, *, loop):
    def layer(step, x):
        return contract.layer(group, x, shifted(ids, step, group.size), weights, mode="latency")

    if loop == "scan":
        return lax.scan(lambda x, step: (layer(step, x), None), x, jnp.arange(3))[0]
    return lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, layer(*s)), (0, x))[1]


def transposed(group, x, ids, ct, **options):
    def rows(x):
        return jax_ep.dispatch(x, ids, group=group, mode="latency", **options)[0]

    return jax.linear_transpose(rows, x)(ct)[0]


@rigs.on()
class LatencyTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.group = self.rig.group()
        self.ranks = self.group.size

    @parameterized.named_parameters(
        ("one_token", 1, 8, {"num_experts": 256}),
        ("no_tokens", 0, 2, {"num_experts": 7, "capacity": 8}),
        ("drops_and_padding", 40, 3, {"num_experts": 11, "capacity": 100, "alignment": 8}),
        ("1024_experts", 70, 10, {"num_experts": 1024, "capacity": 800, "alignment": 2}),
        ("1500_experts", 70, 10, {"num_experts": 1500}),
        ("many_chunks", 4095, 2, {"num_experts": 33}, 64 * 2**10),
    )
    def test_equal_to_throughput_mode(self, tokens, slots, options, heap_bytes=None):
        group = self.rig.group(heap_bytes=heap_bytes) if heap_bytes else self.group
        x = normal((self.ranks, tokens + 1, 24), BF16)
        uniform = random_ids(self.ranks, tokens + 1, slots, options["num_experts"])
        one_sender = np.where(np.arange(self.ranks)[:, None, None] == 0, uniform, -1)
        for ids in (uniform, np.minimum(uniform, 1), one_sender):
            (rows, plan), (other_rows, other_plan) = (
                self.rig.run(group, dispatch, x, ids, tokens=tokens, mode=mode, **options)
                for mode in ("latency", "throughput")
            )
            routes = oracle.route(ids[:, :tokens], **options)
            contract.assert_plan(plan, routes)
            assert_same(rows, routes.dispatch(x[:, :tokens]))
            assert rows.tobytes() == other_rows.tobytes()
            for a, b in zip(jax.tree.leaves(plan), jax.tree.leaves(other_plan), strict=True):
                assert_same(a, b)

    @parameterized.parameters(
        ("latency", 4096, True),
        ("throughput", 1, False),
        ("auto", 256, True),
        ("auto", 4096, False),
        ("auto", 2048, True, 1),
        ("auto", 2049, False, 1),
    )
    def test_which_modes_plan_inside_the_dispatch(self, mode, tokens, inside, slots=8):
        fn = functools.partial(dispatch, self.group, tokens=tokens, mode=mode, num_experts=256)
        args = normal((self.ranks, tokens, 1)), random_ids(self.ranks, tokens, slots)
        jaxpr = jax.make_jaxpr(self.rig.spmd(self.group, fn))(*args)
        assert ("ep_plan_dispatch" in str(jaxpr)) == (inside and self.rig.backend == "cuda")

    @parameterized.parameters("scan", "while_loop")
    def test_inside_a_loop(self, loop):
        x, ids, weights = contract.layer_inputs(self.ranks)
        found = self.rig.run(self.group, three_layers, x, ids, weights, loop=loop)
        for step in range(3):
            x = oracle.layer(contract.layer_routes(shifted(ids, step, self.ranks)), x, weights)
        contract.assert_close(found, x)

    def test_linear_transpose(self):
        case = contract.Exchange(random_ids(self.ranks), capacity=32, alignment=2)
        found = self.rig.run(self.group, transposed, case.x, case.ids, case.results, **case.options)
        contract.assert_combined(found, case.routes, case.results)
