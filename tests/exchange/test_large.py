"""Offsets beyond 32 bits. The data is made and checked on the device."""

import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import jax_ep
from tests.support import contract, oracle, rigs

SLOTS, EXPERTS = 8, 16


def _pattern(labels, hidden):
    """A row of small integers for each label; these and their eighths are exact in bf16."""
    labels, column = labels[:, None], jnp.arange(hidden)
    return ((labels * 31 + labels // 251 + column * 7) % 251 - 125).astype(jnp.bfloat16)


def _count_wrong(group, ids, token_labels, row_labels, *, hidden):
    def wrong(array, labels):
        return (array != _pattern(labels, hidden)).any(axis=1).sum()

    x = _pattern(token_labels, hidden)
    rows, plan = jax_ep.dispatch(x, ids, group=group, num_experts=EXPERTS, capacity=ids.size)
    y = jax_ep.combine(rows, plan, jnp.full(ids.shape, 1 / SLOTS))
    return plan, wrong(rows, row_labels), wrong(y, token_labels)


@rigs.on()
class LargeTest(parameterized.TestCase):
    def check(self, ranks, tokens, hidden):
        labels = np.arange(ranks * tokens, dtype=np.int32).reshape(ranks, tokens)
        # Every other expert, so each rank's T * K rows are all real.
        ids = (labels[..., None] + 2 * np.arange(SLOTS, dtype=np.int32)) % EXPERTS
        routes = oracle.route(ids, num_experts=EXPERTS, capacity=tokens * SLOTS)
        self.assertTrue(routes.real.all())
        plan, wrong_rows, wrong_tokens = self.rig.run(
            self.rig.group(ranks), _count_wrong, ids, labels, routes.dispatch(labels), hidden=hidden
        )
        contract.assert_plan(plan, routes)
        self.assertEqual((wrong_rows.tolist(), wrong_tokens.tolist()), ([0] * ranks, [0] * ranks))

    def test_the_same_check_at_a_size_for_any_device(self):
        self.check(self.rig.exactly(2), tokens=330, hidden=128)

    @pytest.mark.large
    def test_more_than_2_to_the_31_elements(self):
        # The xla backend's float32 temporaries leave room for one rank only.
        ranks = self.rig.ranks(2 if self.rig.backend == "cuda" else 1)
        if self.rig.devices[0].platform != "gpu" or ranks > 2:
            self.skipTest("needs a GPU and at most two ranks")
        self.check(ranks, tokens=33000, hidden=8192)
