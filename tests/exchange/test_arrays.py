"""Several arrays along one plan, in one exchange."""

import functools

import jax
import numpy as np
from absl.testing import parameterized

import jax_ep
from jax_ep import FP8, PerSlot, Quantized
from tests.support import contract, oracle, rigs
from tests.support.contract import BF16, F16, F32, TOKENS, assert_same, normal, random_ids, refused
from tests.support.fp8 import E4M3, SMALLEST_HEAP, options, rounded, send


def mixed(ranks, ids, hidden):
    """As many arrays as one dispatch takes."""
    rng = np.random.default_rng(0)
    return (
        normal((ranks, TOKENS, hidden), BF16),
        PerSlot(normal(ids.shape, F32, 1)),
        normal((ranks, TOKENS, 1), F16, 2),
        PerSlot(rng.integers(2**32, size=ids.shape, dtype=np.uint32)),
        normal((ranks, TOKENS, 33), F32, 3),
        PerSlot(normal(ids.shape, BF16, 4)),
    )


def expected_rows(routes, item):
    if isinstance(item, PerSlot):
        return routes.dispatch_slots(item.values)
    return jax.tree.map(routes.dispatch, item)


def pullback(group, arrays, ids, cts, *, mode, fp8):
    return jax.vjp(lambda a: send(group, a, ids, mode=mode, fp8=fp8), arrays)[1](cts)[0]


def weighted_before_the_experts(group, x, ids, weights):
    def loss(weights):
        sent = (x, PerSlot(weights))
        (rows, scale), plan = jax_ep.dispatch(sent, ids, group=group, **options(group.size))
        return jax_ep.combine(contract.experts(rows * scale[:, None]), plan).sum()

    return jax.grad(loss)(weights)


@rigs.on()
class ArraysTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.group = self.rig.group()
        self.ranks = self.group.size
        self.ids = random_ids(self.ranks)
        self.routes = oracle.route(self.ids, **options(self.ranks))

    def check(self, group, arrays, arriving, **static):
        for ids in (self.ids, np.zeros_like(self.ids)):
            routes = oracle.route(ids, **options(self.ranks))
            found = self.rig.run(group, send, arrays, ids, **static)
            assert isinstance(found, tuple)
            for rows, item in zip(found, arriving, strict=True):
                jax.tree.map(assert_same, rows, expected_rows(routes, item))

    @parameterized.parameters("latency", "throughput")
    def test_widths_and_dtypes(self, mode):
        arrays = mixed(self.ranks, self.ids, 100)
        self.check(self.group, arrays, arrays, mode=mode)

    @parameterized.parameters("latency", "throughput")
    def test_fp8_applies_to_the_first_only(self, mode):
        x, *others = mixed(self.ranks, self.ids, 33001)[:5]
        group, fp8 = self.rig.group(heap_bytes=SMALLEST_HEAP), FP8(power_of_two=True)
        self.check(group, (x, *others), (rounded(x).astype(BF16), *others), mode=mode, fp8=fp8)

    def test_quantised_tokens_after_narrow_integers(self):
        x = normal((self.ranks, TOKENS, 130))
        arrays = (PerSlot(-self.ids.astype(np.int8)), Quantized(x.astype(E4M3), x[..., :2]), x)
        self.check(self.group, arrays, arrays, mode="auto")

    @parameterized.parameters("latency", "throughput")
    def test_one_exchange(self, mode):
        fn = functools.partial(send, self.group, mode=mode, fp8=FP8())
        arrays = mixed(self.ranks, self.ids, 100)[:5]
        jaxpr = jax.make_jaxpr(self.rig.spmd(self.group, fn))(arrays, self.ids)
        counts = contract.count_primitives(jaxpr)
        assert (counts["ep_plan"], counts["ep_dispatch"]) == (1, 1)

    @parameterized.parameters(("latency", None), ("throughput", FP8()), ("latency", FP8()))
    def test_gradients(self, mode, fp8):
        x, weights, _, _, y, _ = mixed(self.ranks, self.ids, 100)
        routes, shape = self.routes, self.routes.real.shape
        cts = (normal((*shape, 100), BF16), normal(shape, F32, 1), normal((*shape, 33), F32, 2))
        cts = tuple(contract.with_nan(ct, ~routes.real) for ct in cts)
        dx, dweights, dy = self.rig.run(
            self.group, pullback, (x, weights, y), self.ids, cts, mode=mode, fp8=fp8
        )
        contract.assert_combined(dx, routes, cts[0])
        assert_same(dweights.values, routes.collect(cts[1]))
        contract.assert_combined(dy, routes, cts[2])

    def test_the_gradient_of_the_weights_alone(self):
        x, ids, weights = contract.layer_inputs(self.ranks)
        found = self.rig.run(self.group, weighted_before_the_experts, x, ids, weights)
        routes = oracle.route(ids, **options(self.ranks))
        rows, scale = routes.dispatch(oracle.widen(x)), routes.dispatch_slots(weights)[..., None]
        slopes = rows * (1 - np.tanh(rows * scale) ** 2) * oracle.gain(rows.shape[1])
        contract.assert_close(found, routes.collect(slopes.sum(-1)))

    def trace(self, x, fp8=None):
        fn = functools.partial(send, self.group, x, mode="auto", fp8=fp8)
        return self.rig.trace(self.group, fn, self.ids)

    def test_mistakes(self):
        x, v = np.ones((TOKENS, 7), F32), np.ones(self.ids.shape[1:], F32)
        quantized = Quantized(x.astype(E4M3), x[:, :1])
        assert len(self.trace((x,))) == 1
        assert len(self.trace((quantized,) * 3, FP8())) == 3
        for given, fp8, *error in [
            ((), None, ValueError, "1 to 6 arrays", "0"),
            ((x,) * 7, None, ValueError, "1 to 6 arrays", "7"),
            ((x,) * 6, FP8(), ValueError, "1 to 6 arrays", "7"),
            ((quantized,) * 4, None, ValueError, "1 to 6 arrays", "8"),
            ((x, x[1:]), None, ValueError, f"T = {TOKENS}", f"({TOKENS - 1}, 7)"),
            ((x, PerSlot(x)), None, ValueError, str(v.shape), str(x.shape)),
            ((x, PerSlot(v > 0)), None, TypeError, "per-slot values", "bool"),
            ([x, x], None, TypeError, "x", "list"),
        ]:
            with refused(*error):
                self.trace(given, fp8)
