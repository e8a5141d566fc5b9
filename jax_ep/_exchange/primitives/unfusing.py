"""Rules that take a fused primitive apart when a transformation needs only one of its halves."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Primitive, set_current_trace
from jax.interpreters import partial_eval

from jax_ep._exchange.primitives.base import bind
from jax_ep._exchange.primitives.exchanges import (
    combine_vjp_p,
    dispatch_p,
    dots_p,
    plan_dispatch_p,
    plan_p,
    scaled_p,
)
from jax_ep._exchange.spec import PLAN_ARRAYS, Routes


def _plan_first(trace: Any, *tracers: Any, **params: Any) -> Any:
    """Plans at once if only the ids are known, as in `jax.linear_transpose`."""
    known = [trace.to_jaxpr_tracer(tracer).is_known() for tracer in tracers]
    if all(known) or not all(known[-2:]):
        return trace.default_process_primitive(plan_dispatch_p, tracers, params)
    with set_current_trace(trace):
        plan = bind(plan_p, *tracers[-2:], **_without_payload_spec(params))
        return bind(dispatch_p, *tracers[:-2], *plan[-len(Routes._fields) :], **params) + plan


def _without_payload_spec(params: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in params.items() if name != "payload_spec"}


def _only(
    eqn: Any, primitive: Primitive, inputs: Sequence[bool], outputs: slice
) -> tuple[list[bool], Any]:
    return list(inputs), eqn.replace(
        primitive=primitive,
        invars=[var for var, used in zip(eqn.invars, inputs, strict=True) if used],
        outvars=eqn.outvars[outputs],
        params=_without_payload_spec(eqn.params),
    )


def _prune(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """Dead code elimination: a half whose results nobody reads moves no payload."""
    # JAX 0.12 passes one more argument, which matters only to primitives that take references.
    (eqn,) = (argument for argument in rest if isinstance(argument, JaxprEqn))
    count = len(eqn.invars)
    if not any(used):
        return [False] * count, None
    if eqn.primitive is plan_dispatch_p:
        if not any(used[:-PLAN_ARRAYS]):
            inputs = [i >= count - 2 for i in range(count)]
            return _only(eqn, plan_p, inputs, slice(-PLAN_ARRAYS, None))
    elif not used[1]:
        return _only(eqn, scaled_p, [i != 1 for i in range(count)], slice(1))
    elif not used[0]:
        return _only(eqn, dots_p, [i != 2 for i in range(count)], slice(1, None))
    return [True] * count, eqn


partial_eval.custom_partial_eval_rules[plan_dispatch_p] = _plan_first
partial_eval.dce_rules[plan_dispatch_p] = _prune
partial_eval.dce_rules[combine_vjp_p] = _prune
