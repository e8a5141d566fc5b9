"""Derivatives of every kind. `contract.Exchange` checks each op's own vjp in all other files."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jax_ep
from tests.support import contract, oracle, rigs
from tests.support.contract import Exchange, assert_close, assert_same, normal, with_nan


@rigs.on()
class GradientsTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.group = self.rig.group()
        self.x, self.ids, weights = contract.layer_inputs(self.group.size)
        self.routes = contract.layer_routes(self.ids)
        self.weights = with_nan(weights, ~self.routes.kept)
        self.inputs = self.x, self.ids, self.weights
        self.tx = normal(self.x.shape, seed=1)
        self.tw = with_nan(normal(weights.shape, seed=2), ~self.routes.kept)

    def test_grad_inside_the_mapped_function(self):
        found = self.rig.run(self.group, contract.loss_gradients, *self.inputs)
        assert_close(found, oracle.loss_gradients(self.routes, self.x, self.weights))
        self.assertFalse(found[1][~self.routes.kept].any())

    @parameterized.parameters(True, False)
    def test_grad_outside_the_mapped_function(self, check_vma):
        loss = functools.partial(contract.loss, self.group)
        losses = self.rig.spmd(self.group, loss, check_vma=check_vma)
        program = jax.jit(jax.grad(lambda *args: losses(*args).sum(), (0, 2)))
        found = self.rig.call(self.group, program, *self.inputs)
        assert_close(found, oracle.loss_gradients(self.routes, self.x, self.weights))

    def test_grad_of_one_argument_at_a_time(self):
        def gradients(group, *args):
            return [jax.grad(functools.partial(contract.loss, group), i)(*args) for i in (0, 2)]

        found = self.rig.run(self.group, gradients, *self.inputs)
        assert_close(found, oracle.loss_gradients(self.routes, self.x, self.weights))

    def test_jvp_of_both_arguments_and_of_each(self):
        def tangents(group, x, ids, w, tx, tw):
            layer = functools.partial(contract.layer, group, zero_tail=False)
            return [
                jax.jvp(lambda x, w: layer(x, ids, w), (x, w), (tx, tw))[1],
                jax.jvp(lambda x: layer(x, ids, w), (x,), (tx,))[1],
                jax.jvp(lambda w: layer(x, ids, w), (w,), (tw,))[1],
            ]

        layer = functools.partial(oracle.layer, self.routes)
        directions = [(self.tx, self.tw), (self.tx, 0), (0, self.tw)]
        assert_close(
            self.rig.run(self.group, tangents, *self.inputs, self.tx, self.tw),
            [oracle.derivative(layer, (self.x, self.weights), d) for d in directions],
        )

    def test_dispatch_and_combine_are_each_others_transposes(self):
        case = Exchange(self.ids, dtype=contract.BF16, alignment=4, capacity=30)

        def transposes(group, x, ids, rows):
            plan = jax_ep.make_plan(ids, group=group, **case.options)
            (dx,) = jax.linear_transpose(lambda x: jax_ep.redispatch(x, plan), x)(rows)
            (drows,) = jax.linear_transpose(lambda r: jax_ep.combine(r, plan), rows)(x)
            return dx, drows, jax_ep.combine(rows, plan)

        dx, drows, y = self.rig.run(self.group, transposes, case.x, case.ids, case.results)
        contract.assert_combined(dx, case.routes, case.results)
        assert_same(dx, y)
        assert_same(drows, case.routes.dispatch(case.x))

    def test_linear_transpose_through_jit_remat_and_the_map_over_ranks(self):
        def weighted(x, ids, weights):
            plan = jax_ep.make_plan(ids, group=self.group, num_experts=5)
            send = jax.jit(jax.checkpoint(jax_ep.redispatch))
            return jax_ep.combine(send(x, plan), plan, weights)

        def transposed(x, ids, weights):
            def linear(x):
                return self.rig.spmd(self.group, weighted)(x, ids, weights)

            return jax.linear_transpose(linear, x)(x)[0]

        gain = np.where((self.ids >= 0) & (self.ids < 5), self.weights, 0).sum(2, keepdims=True)
        assert_close(self.rig.call(self.group, jax.jit(transposed), *self.inputs), gain * self.x)

    @parameterized.parameters(False, True)
    def test_weighted_combine_is_linear_in_each_argument(self, precise):
        case = Exchange(self.ids, alignment=4, capacity=30)

        def transposes(group, ids, rows, w, dy):
            plan = jax_ep.make_plan(ids, group=group, **case.options)
            combine = functools.partial(jax_ep.combine, precise=precise)
            return (
                jax.linear_transpose(lambda rows: combine(rows, plan, w), rows)(dy),
                jax.linear_transpose(lambda w: combine(rows, plan, w), w)(dy),
            )

        found = self.rig.run(self.group, transposes, case.ids, case.results, case.weights, case.dy)
        assert_close(found, case.routes.combine_vjp(case.results, case.weights, case.dy))

    def test_dispatch_slots_is_differentiable(self):
        case = Exchange(self.ids, alignment=4, capacity=30)
        cotangent = case.results[..., 0]

        def derivatives(group, ids, w, cotangent):
            plan = jax_ep.make_plan(ids, group=group, **case.options)
            send = functools.partial(jax_ep.dispatch_slots, plan=plan)
            return jax.jvp(send, (w,), (2 * w,))[1], jax.vjp(send, w)[1](cotangent)[0]

        tangent, dw = self.rig.run(self.group, derivatives, case.ids, case.weights, cotangent)
        assert_same(tangent, case.routes.dispatch_slots(2 * case.weights))
        assert_same(dw, case.routes.collect(cotangent))

    @parameterized.parameters(
        "forward_over_reverse", "reverse_over_reverse", "reverse_over_forward"
    )
    def test_second_derivatives(self, order):
        def hessian_times(group, x, ids, w, tx, tw):
            def gradients(x, w):
                return contract.loss_gradients(group, x, ids, w)

            def slope(x, w):
                return jax.jvp(lambda x, w: contract.loss(group, x, ids, w), (x, w), (tx, tw))[1]

            if order == "forward_over_reverse":
                return jax.jvp(gradients, (x, w), (tx, tw))[1]
            if order == "reverse_over_reverse":
                return jax.vjp(gradients, x, w)[1]((tx, tw))
            return jax.grad(slope, (0, 1))(x, w)

        gradients = functools.partial(oracle.loss_gradients, self.routes)
        assert_close(
            self.rig.run(self.group, hessian_times, *self.inputs, self.tx, self.tw),
            oracle.derivative(gradients, (self.x, self.weights), (self.tx, self.tw)),
        )

    def test_the_backward_pass_makes_one_exchange_for_each_forward_one(self):
        program = self.rig.spmd(self.group, functools.partial(contract.loss_gradients, self.group))
        counts = contract.count_primitives(jax.make_jaxpr(program)(*self.inputs))
        self.assertEqual(
            {name: n for name, n in counts.items() if name.startswith("ep_")},
            {"ep_plan": 1, "ep_dispatch": 1, "ep_combine": 2, "ep_combine_vjp": 1},
        )

    def test_an_moe_layer_matches_a_dense_one(self):
        ranks, hidden = self.group.size, contract.HIDDEN
        experts = contract.num_experts(ranks)
        w = normal((ranks, oracle.local_experts(experts, ranks), hidden, hidden), seed=3) / 5
        dy = self.tx

        def forward_and_backward(group, x, ids, weights, w, dy):
            def layer(x, weights, w):
                options = {"num_experts": experts, "alignment": 4, "zero_tail": False}
                rows, plan = jax_ep.dispatch(x, ids, group=group, **options)
                rows = jax_ep.grouped_matmul(rows, w, plan.group_sizes, zero_tail=False)
                return jax_ep.combine(jnp.tanh(rows), plan, weights)

            y, vjp = jax.vjp(layer, x, weights, w)
            return y, *vjp(dy)

        with jax.default_matmul_precision("highest"):
            found = self.rig.run(self.group, forward_and_backward, *self.inputs, w, dy)

        x, valid = oracle.widen(self.x), self.ids >= 0
        weights = np.where(valid, self.weights, 0)[..., None]
        chosen = w.reshape(-1, hidden, hidden)[self.ids]
        out = np.tanh(np.einsum("rta,rtkab->rtkb", x, chosen))
        dz = weights * dy[:, :, None] * (1 - out**2)
        dw = np.zeros(w.shape).reshape(-1, hidden, hidden)
        np.add.at(dw, self.ids, np.einsum("rta,rtkb->rtkab", x, dz))
        dx = np.einsum("rtkb,rtkab->rta", dz, chosen)
        dweights = valid * np.einsum("rtkb,rtb->rtk", out, dy)
        assert_close(found, ((weights * out).sum(axis=2), dx, dweights, dw.reshape(w.shape)))
