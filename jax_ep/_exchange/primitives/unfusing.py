"""Rules that take a fused primitive apart when a transformation needs only one of its halves."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import Primitive

from jax_ep._common import compat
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


def _plan_first(known: list[bool], *operands: Any, **params: Any) -> Any:
    """Plans at once if only the ids are known, as in `jax.linear_transpose`."""
    if all(known) or not all(known[-2:]):
        return None
    plan = bind(plan_p, *operands[-2:], **_without_payload(params))
    return bind(dispatch_p, *operands[:-2], *plan[-len(Routes._fields) :], **params) + plan


def _without_payload(params: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in params.items() if name != "payload"}


def _only(
    eqn: Any, primitive: Primitive, inputs: Sequence[bool], outputs: slice
) -> tuple[list[bool], Any]:
    return list(inputs), eqn.replace(
        primitive=primitive,
        invars=[var for var, used in zip(eqn.invars, inputs, strict=True) if used],
        outvars=eqn.outvars[outputs],
        params=_without_payload(eqn.params),
    )


def _prune(used: list[bool], eqn: Any) -> tuple[list[bool], Any]:
    """Dead code elimination: a half whose results nobody reads moves no payload."""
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


compat.register_partial_eval(plan_dispatch_p, _plan_first)
compat.register_dce(plan_dispatch_p, _prune)
compat.register_dce(combine_vjp_p, _prune)
