"""The ops under JAX's transformations and control flow."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jax_ep
from tests.support import contract, oracle, rigs
from tests.support.contract import assert_close

NAMES = ("jax_ep_plan", "jax_ep_rows", "jax_ep_output")


def _stack(trees):
    """Stacks per-rank arrays along a new axis that follows the rank axis."""
    return jax.tree.map(lambda *arrays: np.stack(arrays, axis=1), *trees)


def _remat_gradients(group, x, ids, weights, *, names):
    policy = jax.checkpoint_policies.save_only_these_names(*names)
    loss = jax.checkpoint(functools.partial(contract.loss, group), policy=policy)
    return jax.value_and_grad(loss, (0, 2))(x, ids, weights)[1]


@rigs.on()
class TransformsTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.group = self.rig.group()
        self.inputs = self.x, self.ids, self.weights = contract.layer_inputs(self.group.size)
        self.routes = contract.layer_routes(self.ids)
        self.options = {"num_experts": contract.num_experts(self.group.size), "alignment": 2}
        self.layer = functools.partial(contract.layer, self.group)

    def spmd(self, fn, **options):
        return self.rig.spmd(self.group, fn, **options)

    def call(self, program, *args):
        return self.rig.call(self.group, program, *args)

    def dispatch(self, x, ids):
        return jax_ep.dispatch(x, ids, group=self.group, **self.options)

    def test_without_jit(self):
        def round_trip(x, ids, weights):
            return jax_ep.combine(*self.dispatch(x, ids), weights)

        expected = self.routes.combine(self.routes.dispatch(self.x), self.weights)
        assert_close(self.call(self.spmd(round_trip), *self.inputs), expected)

    def test_compiled_ahead_of_time_with_an_inner_jit(self):
        program = jax.jit(self.spmd(jax.jit(self.layer), check_vma=False))
        shapes = [
            jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding)
            for a in self.rig.put(self.group, self.inputs)
        ]
        found = self.call(program.lower(*shapes).compile(), *self.inputs)
        assert_close(found, oracle.layer(self.routes, self.x, self.weights))

    @parameterized.product(
        where=["inside", "outside"], in_axes=[(0, 0, 0), (0, None, None), (None, None, 0)]
    )
    def test_an_extra_vmap(self, where, in_axes):
        self.check_vmap(where, in_axes)

    def test_an_extra_vmap_of_the_ids_alone(self):
        self.check_vmap("inside", (None, 0, None))

    def check_vmap(self, where, in_axes):
        def choose(batched, plain):
            pairs = zip(in_axes, batched, plain, strict=True)
            return [p if axis is None else b for axis, b, p in pairs]

        seeds = (1, 2)
        batch = [choose(contract.layer_inputs(self.group.size, s), self.inputs) for s in seeds]
        gradients = functools.partial(contract.loss_gradients, self.group)
        if where == "inside":
            program = self.spmd(jax.vmap(gradients, in_axes))
        else:
            program = jax.vmap(self.spmd(gradients), choose([1] * 3, [None] * 3), out_axes=1)
        found = self.call(jax.jit(program), *choose(_stack(batch), self.inputs))
        expected = [oracle.loss_gradients(contract.layer_routes(i), x, w) for x, i, w in batch]
        assert_close(found, _stack(expected))

    def test_vmap_of_a_trailing_axis(self):
        xs = [self.x, -2 * self.x]
        program = jax.jit(self.spmd(jax.vmap(self.layer, (2, None, None), out_axes=2)))
        found = self.call(program, np.stack(xs, axis=-1), self.ids, self.weights)
        assert_close(found, np.stack([oracle.layer(self.routes, x, self.weights) for x in xs], -1))

    @parameterized.named_parameters(("x_and_weights", (0, 2)), ("ids", (1,)), ("all", (0, 1, 2)))
    def test_replicated_inputs(self, replicated):
        args = [a[0] if i in replicated else a for i, a in enumerate(self.inputs)]
        losses = self.spmd(functools.partial(contract.loss, self.group), replicated=replicated)
        program = jax.jit(jax.grad(lambda *args: losses(*args).sum(), (0, 2)))
        placed = [a if i in replicated else self.rig.put(self.group, a) for i, a in enumerate(args)]
        found = rigs.get(program(*placed))

        x, ids, w = (np.broadcast_to(a, b.shape) for a, b in zip(args, self.inputs, strict=True))
        expected = oracle.loss_gradients(contract.layer_routes(ids), x, w)
        assert_close(found, [g.sum(axis=0) for g in expected] if 0 in replicated else expected)

    def test_closed_over_constants(self):
        ids, weights = self.ids[0], self.weights[0]
        found = self.call(jax.jit(self.spmd(lambda x: self.layer(x, ids, weights))), self.x)
        routes = contract.layer_routes(np.broadcast_to(ids, self.ids.shape))
        assert_close(found, oracle.layer(routes, self.x, weights))

    @parameterized.parameters(0, 1, 3)
    def test_remat_keeps_the_gradients(self, saved):
        found = self.rig.run(self.group, _remat_gradients, *self.inputs, names=NAMES[:saved])
        assert_close(found, oracle.loss_gradients(self.routes, self.x, self.weights))

    @parameterized.parameters((0, 2, 2, 3), (1, 1, 2, 3), (2, 1, 1, 3), (3, 1, 1, 2))
    def test_remat_policies_choose_what_is_sent_again(self, saved, plans, dispatches, combines):
        program = self.spmd(functools.partial(_remat_gradients, self.group, names=NAMES[:saved]))
        counts = contract.count_primitives(jax.make_jaxpr(program)(*self.inputs))
        found = [counts[name] for name in ("ep_plan", "ep_dispatch", "ep_combine")]
        # In latency mode, a dispatch that runs again plans as it goes.
        fused = self.rig.backend == "cuda"
        self.assertEqual(found, [dispatches if fused else plans, dispatches, combines])

    @parameterized.parameters("plain_loop", "scan", "scan_of_remat")
    def test_gradients_through_layers(self, form):
        layers = [contract.layer_inputs(self.group.size, seed)[1:] for seed in range(2)]

        def step(x, routing):
            return x + self.layer(x, *routing), None

        def loss(x, ids, weights):
            if form == "plain_loop":
                for routing in zip(ids, weights, strict=True):
                    x, _ = step(x, routing)
            else:
                body = jax.checkpoint(step) if form == "scan_of_remat" else step
                x, _ = jax.lax.scan(body, x, (ids, weights))
            return x.sum()

        found = self.call(jax.jit(self.spmd(jax.grad(loss, (0, 2)))), self.x, *_stack(layers))

        x, tape = self.x, []
        for ids, weights in layers:
            tape.append((contract.layer_routes(ids), x, weights))
            x = x + oracle.layer(*tape[-1])
        dx, dweights = np.ones_like(x), []
        for saved in reversed(tape):
            dinput, dw = oracle.layer_vjp(*saved, dx)
            dx, dweights = dx + dinput, [dw, *dweights]
        assert_close(found, (dx, _stack(dweights)))

    def test_while_loop_carries_a_plan(self):
        def iterate(x, ids, weights):
            def body(state):
                step, rows, plan = state
                y = jax_ep.combine(contract.experts(rows), plan, weights)
                return step + 1, *self.dispatch(y, jnp.roll(ids, step + 1, axis=0))

            state = jax.lax.while_loop(lambda s: s[0] < 2, body, (0, *self.dispatch(x, ids)))
            return state[1:]

        rows, plan = self.call(jax.jit(self.spmd(iterate)), *self.inputs)
        x, routes = self.x, self.routes
        for step in range(2):
            x = oracle.layer(routes, x, self.weights)
            routes = contract.layer_routes(np.roll(self.ids, step + 1, axis=1))
        contract.assert_plan(plan, routes)
        assert_close(rows, routes.dispatch(x))

    def test_cond_on_a_value_that_all_ranks_share(self):
        def maybe(flag, x, ids, weights):
            return jax.lax.cond(flag, self.layer, lambda x, *_: x, x, ids, weights)

        program = jax.jit(self.spmd(maybe, replicated=(0,)))
        y = oracle.layer(self.routes, self.x, self.weights)
        for flag in (True, False, True):
            found = self.call(functools.partial(program, flag), *self.inputs)
            assert_close(found, y if flag else self.x)

    def test_a_plan_outlives_its_program_and_a_trip_through_the_host(self):
        dispatch, combine = jax.jit(self.spmd(self.dispatch)), jax.jit(self.spmd(jax_ep.combine))
        rows, plan = self.call(dispatch, self.x, self.ids)
        # The group moves on to other routes, so only the plan's arrays can hold these.
        self.call(dispatch, self.x, contract.random_ids(self.group.size, seed=1))
        expected = self.routes.combine(self.routes.dispatch(self.x), self.weights)
        for _ in range(2):
            assert_close(self.call(combine, rows, plan, self.weights), expected)

    def test_plans_cross_jit_and_vmap_and_are_scanned_over(self):
        batch = [contract.random_ids(self.group.size, seed=seed) for seed in range(2)]

        def fn(x, ids):
            make_plan = functools.partial(jax_ep.make_plan, group=self.group, **self.options)
            plans = jax.jit(jax.vmap(make_plan))(ids)
            return jax.lax.map(lambda plan: jax_ep.redispatch(x, plan), plans)

        found = self.call(jax.jit(self.spmd(fn)), self.x, _stack(batch))
        expected = [contract.layer_routes(ids).dispatch(self.x) for ids in batch]
        contract.assert_same(found, _stack(expected))
