"""Pins the oracle to small examples that can be checked against the contract by eye."""

import numpy as np
from absl.testing import parameterized

from tests.support import contract, oracle

# Two ranks with two tokens each; experts 0 and 1 live on rank 0, and expert 2 on rank 1.
IDS = np.array([[[1, 0], [1, 1]], [[2, 1], [3, 0]]])
X = np.array([[[10.0], [11.0]], [[20.0], [21.0]]])


class OracleTest(parameterized.TestCase):
    def test_rows_are_ordered_by_expert_rank_token_and_slot(self):
        routes = oracle.route(IDS, num_experts=3, capacity=10, alignment=3)
        self.assertEqual(routes.counts.tolist(), [[2, 4], [1, 0]])
        self.assertEqual(routes.group_sizes.tolist(), [[3, 6], [3, 0]])
        self.assertEqual(
            routes.dispatch(X)[..., 0].tolist(),
            [[10, 21, 0, 10, 11, 11, 20, 0, 0, 0], [20, 0, 0, 0, 0, 0, 0, 0, 0, 0]],
        )
        self.assertEqual(routes.row[0, 1].tolist(), [4, 5])
        self.assertEqual(routes.combine(routes.dispatch(X))[..., 0].tolist(), [[20, 22], [40, 21]])

    @parameterized.parameters(
        (6, [2, 4], [0, 0]), (5, [2, 3], [0, 1]), (4, [2, 2], [1, 1]), (3, [2, 1], [2, 1])
    )
    def test_the_fullest_expert_loses_its_last_row(self, capacity, counts, dropped):
        routes = oracle.route(IDS, num_experts=3, capacity=capacity)
        self.assertEqual(routes.counts[0].tolist(), counts)
        self.assertEqual(routes.dropped.tolist(), dropped)

    def test_gradients_agree_with_the_derivative_of_the_layer(self):
        x, ids, weights = contract.layer_inputs(3)
        tx, _, tw = contract.layer_inputs(3, seed=1)
        routes = contract.layer_routes(ids)
        slope = oracle.derivative(
            lambda x, w: (oracle.layer(routes, x, w) ** 2).sum() / 2, (x, weights), (tx, tw)
        )
        dx, dw = oracle.loss_gradients(routes, x, weights)
        self.assertAlmostEqual((dx * tx).sum() + (dw * tw).sum(), slope, places=9)
