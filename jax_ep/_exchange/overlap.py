"""Running an exchange beside a computation."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, Literal

from jax_ep._exchange.primitives.barriers import barrier
from jax_ep._exchange.primitives.exchanges import combine_p, dispatch_p, plan_dispatch_p
from jax_ep._exchange.spec import Routes

A = TypeVar("A")
B = TypeVar("B")


def overlap(exchange: Callable[[], A], compute: Callable[[], B]) -> tuple[A, B]:
    """Returns `(exchange(), compute())`, and runs the two at the same time, also backward.

    While one micro-batch's rows are with their experts, the next one's can travel:

    ```python
    settings = dict(group=group, num_experts=E, capacity_factor=2, zero_tail=False)
    (rows_b, plan_b), out_a = jax_ep.overlap(
        lambda: jax_ep.dispatch(x_b, ids_b, **settings),
        lambda: jax_ep.grouped_matmul(rows_a, w, plan_a.group_sizes),
    )
    ```

    Args:
      exchange: calls `dispatch`, `redispatch` or `combine`, not inside a further `jit`, on a group
        made with `overlap=True`. Its last such call is the one that is overlapped.
      compute: any pure JAX function.
    """
    sending, sent_tree = _traced("exchange", exchange)
    computing, computed_tree = _traced("compute", compute)
    jaxpr = sending.jaxpr
    index = _last_exchange(jaxpr.eqns)
    eqn, later = jaxpr.eqns[index], jaxpr.eqns[index + 1 :]

    # Whatever leads up to the exchange, its planning included, stays outside the barriers.
    known = dict(zip(jaxpr.constvars, sending.consts, strict=True))
    needed = _variables([*(v for e in (eqn, *later) for v in e.invars), *jaxpr.outvars])
    made = [v for e in jaxpr.eqns[:index] for v in e.outvars if v in needed]
    known |= zip(made, _run(jaxpr, jaxpr.eqns[:index], known, made), strict=True)

    operands = [jnp.asarray(v.val) if isinstance(v, Literal) else known[v] for v in eqn.invars]
    inputs = [c if isinstance(c, jax.core.Tracer) else None for c in computing.consts]
    operands, inputs = barrier(operands, inputs, (), opening=True)
    spec = dataclasses.replace(eqn.params["spec"], overlapped=bool(computing.jaxpr.outvars))
    sent = eqn.primitive.bind(*operands, **{**eqn.params, "spec": spec})
    consts = [c if new is None else new for c, new in zip(computing.consts, inputs, strict=True)]
    computed = jax.core.eval_jaxpr(computing.jaxpr, consts)
    sent, computed = barrier(sent, computed, _residuals(eqn, operands), opening=False)

    known |= zip(eqn.outvars, sent, strict=True)
    results = _run(jaxpr, later, known, jaxpr.outvars)
    return jax.tree.unflatten(sent_tree, results), jax.tree.unflatten(computed_tree, computed)


def _traced(name: str, function: Any) -> tuple[Any, Any]:
    """The function, with what it closes over as constants, and its result's structure."""
    if not callable(function):
        raise TypeError(
            f"overlap expected {name} to be a function of no arguments, found "
            f"{type(function).__name__}. Put `lambda:` before the call."
        )
    # A new function each time, because a cached trace would hold an earlier call's closure.
    traced, shapes = jax.make_jaxpr(lambda: function(), return_shape=True)()
    return traced, jax.tree.structure(shapes)


def _last_exchange(eqns: Sequence[Any]) -> int:
    found = [
        i for i, e in enumerate(eqns) if e.primitive in (dispatch_p, plan_dispatch_p, combine_p)
    ]
    if not found:
        raise ValueError(
            "overlap expected its first function to call dispatch, redispatch or combine, found no "
            "such call outside a jit or a loop. Call overlap(exchange, compute) in that order."
        )
    eqns[found[-1]].params["spec"].group._check_overlap()
    return found[-1]


def _residuals(eqn: Any, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """What the exchange's transpose reads besides cotangents."""
    if eqn.primitive is plan_dispatch_p:
        return []
    weighted = eqn.primitive is combine_p and len(operands) > 1 + len(Routes._fields)
    return list(operands if weighted else operands[-len(Routes._fields) :])


def _variables(atoms: Sequence[Any]) -> set[Any]:
    return {atom for atom in atoms if not isinstance(atom, Literal)}


def _run(jaxpr: Any, eqns: Sequence[Any], known: dict[Any, Any], wanted: Any) -> list[Any]:
    part = Jaxpr([], list(known), wanted, eqns, debug_info=jaxpr.debug_info.with_unknown_names())
    return jax.core.eval_jaxpr(part, [], *known.values())
