"""As many rounds as the routing needs, forward and backward, in the memory of one.

The first round keeps its residuals, as any JAX function does. The others run in a loop, and the
backward pass runs that loop again, differentiating one round at a time. It gets the same plans,
since they depend on nothing but the ids.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jax_ep._common import compat
from jax_ep._common.axes import Axes, ordered, total, varying
from jax_ep._moe import first_order

# (ids, *arguments) -> (y, the ids that are left). Masked ids are -1.
Step = Callable[..., tuple[jax.Array, jax.Array]]


@dataclasses.dataclass(frozen=True)
class _Steps:
    """Steps that take a flat list of arrays, and close over no tracer."""

    first: Step
    later: Step
    axes: Axes  # All ranks along these run the same number of rounds.
    sizes: tuple[int, ...]

    def bound(self) -> Any:
        return compat.binding_axes(dict(zip(self.axes, self.sizes, strict=True)))


@jax.tree_util.register_static
class _Positions(tuple[int, ...]):
    """Which arguments need a gradient."""


def run(first: Step, later: Step, ids: jax.Array, *arguments: Any) -> tuple[jax.Array, jax.Array]:
    """Returns the sum of `first` and enough `later` steps to leave no id, and their number."""
    leaves, tree = jax.tree.flatten(arguments)
    arrays = list(leaves)

    def hoisted(step: Step) -> tuple[Step, Axes]:
        """The step, with its tracers moved to `arrays`, and the axes that it communicates over."""
        traced = jax.make_jaxpr(lambda i, a: step(i, *jax.tree.unflatten(tree, a)))(ids, leaves)
        jaxpr, constants = traced.jaxpr, list(traced.consts)
        axes = {e.name for e in jaxpr.effects if isinstance(e, compat.NamedAxisEffect)}
        places = {}
        for i, constant in enumerate(constants):
            if isinstance(constant, jax.core.Tracer):
                # Its gradient is summed over the ranks that share it.
                axes.update(varying(ids) - varying(constant))
                places[i], constants[i] = len(arrays), None
                arrays.append(constant)

        def pure(ids: jax.Array, given: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
            closed = [given[places[i]] if i in places else c for i, c in enumerate(constants)]
            y, left = jax.core.eval_jaxpr(jaxpr, closed, ids, *given[: len(leaves)])
            return y, left

        return pure, ordered(axes)

    (first, _), (later, axes) = hoisted(first), hoisted(later)
    steps = _Steps(first, later, axes, tuple(map(lax.axis_size, axes)))
    return _rounds(steps, ids, first_order.inputs(arrays))


def _count(steps: _Steps, ids: jax.Array) -> jax.Array:
    return total((ids >= 0).sum(dtype=jnp.uint32), steps.axes)


def _add_later(
    steps: _Steps, terms: Callable[..., Any], totals: Any, ids: jax.Array, count: jax.Array
) -> tuple[Any, jax.Array]:
    """Adds `terms(ids)` to `totals` in float32 while any of `count` slots is left."""

    def add(state: tuple[Any, ...]) -> tuple[Any, ...]:
        _, rounds, sums, ids, before = state
        new, ids = terms(ids)
        after = _count(steps, ids)
        # A failed exchange may keep nothing, and must not loop for ever.
        more = (after > 0) & (after < before)
        return more, rounds + 1, jax.tree.map(_wide_add, sums, new), ids, after

    def add_all(state: tuple[Any, ...]) -> tuple[Any, ...]:
        more, rounds, totals = state
        start = more, rounds, jax.tree.map(_wide, totals), ids, count
        more, rounds, sums, _, _ = lax.while_loop(lambda state: state[0], add, start)
        return more, rounds, jax.tree.map(lambda s, t: s.astype(t.dtype), sums, totals)

    # This loop runs at most once. Unlike a cond, it leaves `totals` in place when it is skipped.
    start = count > 0, jnp.ones_like(count, jnp.int32), totals
    with jax.named_scope("later_rounds"):
        _, rounds, totals = lax.while_loop(lambda state: state[0], add_all, start)
    return first_order.sums(totals), rounds


def _wide(array: jax.Array) -> jax.Array:
    return array.astype(jnp.float32) if array.dtype.itemsize < 4 else array


def _wide_add(so_far: jax.Array, term: jax.Array) -> jax.Array:
    return so_far + _wide(term)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _rounds(steps: _Steps, ids: jax.Array, arrays: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
    with steps.bound():
        y, left = steps.first(ids, arrays)
        return _add_later(steps, lambda ids: steps.later(ids, arrays), y, left, _count(steps, left))


def _vjp(step: Step, ids: jax.Array, arrays: list[jax.Array], moving: _Positions) -> Any:
    def of_moving(*values: jax.Array) -> tuple[jax.Array, jax.Array]:
        given = dict(zip(moving, values, strict=True))
        return step(ids, [given.get(i, array) for i, array in enumerate(arrays)])

    return jax.vjp(of_moving, *(arrays[i] for i in moving), has_aux=True)


def _forward(steps: _Steps, ids: Any, primals: list[Any]) -> tuple[Any, Any]:
    arrays = [primal.value for primal in primals]
    moving = _Positions(
        i
        for i, primal in enumerate(primals)
        if primal.perturbed and jnp.issubdtype(primal.value.dtype, jnp.inexact)
    )
    with steps.bound():
        y, pull_back, left = _vjp(steps.first, ids.value, arrays, moving)
        count = _count(steps, left)
        results = _add_later(steps, lambda ids: steps.later(ids, arrays), y, left, count)
    return results, (pull_back, moving, arrays, left, count)


def _backward(steps: _Steps, residuals: Any, cotangents: Any) -> tuple[None, list[Any]]:
    pull_back, moving, arrays, left, count = residuals
    dy = cotangents[0]
    if isinstance(dy, SymbolicZero):
        return None, [None] * len(arrays)

    def terms(ids: jax.Array) -> tuple[Any, jax.Array]:
        _, pull_back, left = _vjp(steps.later, ids, arrays, moving)
        return pull_back(dy), left

    with steps.bound():
        totals, _ = _add_later(steps, terms, pull_back(dy), left, count)
    gradients = dict(zip(moving, totals, strict=True))
    return None, [gradients.get(i) for i in range(len(arrays))]


_rounds.defvjp(_forward, _backward, symbolic_zeros=True)
