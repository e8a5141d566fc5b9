"""`dispatch_layout`, which needs no group."""

import hypothesis
import jax
import numpy as np
from absl.testing import parameterized
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import jax_ep
from tests.support import contract, oracle, rigs

_layout = jax.jit(jax_ep.dispatch_layout, static_argnums=(1, 2))


def _assert_layout(layout, ids, experts, ranks):
    fields = ("token_in_rank", "tokens_per_rank", "tokens_per_expert")
    assert layout._fields == fields
    for name, expected in zip(fields, oracle.layout(ids, experts, ranks), strict=True):
        contract.assert_same(np.asarray(getattr(layout, name)), expected, name)


class LayoutTest(parameterized.TestCase):
    def test_a_token_counts_once_per_rank(self):
        ids = np.int32([[6, 7, 8, 10, 12, 13, 14, 6]])
        layout = jax.device_get(_layout(ids, 16, 8))
        self.assertEqual(np.flatnonzero(layout.token_in_rank).tolist(), [3, 4, 5, 6, 7])
        self.assertEqual(layout.tokens_per_rank.tolist(), [0, 0, 0, 1, 1, 1, 1, 1])
        self.assertEqual(int(layout.tokens_per_expert[6]), 2)

    @parameterized.parameters((0, 8, 4), (9, 6, 4), (9, 2, 5), (9, 7, 1))
    def test_any_ids_match_the_oracle(self, tokens, experts, ranks):
        @hypothesis.given(hnp.arrays(np.int32, (tokens, 3), elements=st.integers(-8, experts + 3)))
        def check(ids):
            _assert_layout(_layout(ids, experts, ranks), ids, experts, ranks)

        check()

    @parameterized.parameters("int8", "uint8", "int16", "uint32", "int64")
    def test_ids_of_any_integer_dtype(self, dtype):
        ids = np.array([[0, 127, 255, 256], [-1, 2**31 + 3, 2**32 + 3, 3]]).astype(dtype)
        with jax.enable_x64(dtype == "int64"):
            _assert_layout(_layout(ids, 256, 8), ids, 256, 8)

    @parameterized.named_parameters(
        ("float_ids", np.zeros((4, 2), np.float32), 8, 2, TypeError, "integer", "float32"),
        ("flat_ids", np.zeros(4, np.int32), 8, 2, ValueError, "[T, K]", "(4,)"),
        ("no_experts", np.zeros((4, 2), np.int32), 0, 2, ValueError, "num_experts", "0"),
        ("no_ranks", np.zeros((4, 2), np.int32), 8, 0, ValueError, "num_ranks", "0"),
    )
    def test_bad_arguments(self, ids, experts, ranks, error, expected, found):
        with contract.refused(error, expected, found):
            jax_ep.dispatch_layout(ids, experts, ranks)


@rigs.on(lambda rig: rig.backend == "xla")
class LayoutOnRanksTest(parameterized.TestCase):
    def test_each_rank_describes_only_its_own_tokens(self):
        group = self.rig.group()
        ids, experts = contract.random_ids(group.size), contract.num_experts(group.size)
        out = self.rig.run(group, lambda g, ids: jax_ep.dispatch_layout(ids, experts, g.size), ids)
        for rank in range(group.size):
            _assert_layout(out._make(a[rank] for a in out), ids[rank], experts, group.size)
