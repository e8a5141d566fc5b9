"""The jvp and transpose rules. None stands for a zero tangent or cotangent."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive
from jax.interpreters import ad

from jax_ep._exchange.primitives.base import bind
from jax_ep._exchange.primitives.exchanges import (
    combine_jvp_p,
    combine_p,
    combine_vjp_p,
    dispatch_p,
    dots_p,
    plan_dispatch_p,
    scaled_p,
)
from jax_ep._exchange.spec import PLAN_NAME, PayloadSpec, Routes

_ROUTES = len(Routes._fields)
_linear = ad.is_undefined_primal


class _RouteBinder:
    """Binds primitives along the routes, and with the parameters, of the one a rule is for."""

    def __init__(
        self, routes: Sequence[Any], precise: bool = False, payload: Any = None, **params: Any
    ) -> None:
        self._routes = Routes(*routes)
        self._precise = precise
        self._payload = payload
        self._params = params

    def bind(self, primitive: Primitive, *values: Any, **params: Any) -> list[Any]:
        if primitive in (combine_p, combine_jvp_p):
            params.setdefault("precise", self._precise)
        return bind(primitive, *values, *self._routes, **self._params, **params)

    def tangent(self, primitive: Primitive, values: Sequence[Any], tangents: Sequence[Any]) -> Any:
        """The product rule."""
        return _total(
            *(
                self.bind(primitive, *values[:i], tangent, *values[i + 1 :])[0]
                for i, tangent in enumerate(tangents)
                if tangent is not None
            )
        )

    def cotangents(self, primitive: Primitive, ct: Any, first: Any, second: Any) -> list[Any]:
        """Transposes a bilinear primitive in the operand that is undefined."""
        if ct is None or not (_linear(first) or _linear(second)):
            return [None, None]
        # The operands in the order that all three take them, with the cotangent for the result.
        x, rows, weights = {
            scaled_p: (first, ct, second),
            combine_p: (ct, first, second),
            dots_p: (first, second, ct),
        }[primitive]
        if _linear(x):
            (result,) = self.bind(combine_p, rows, weights)
        else:
            (result,) = (
                self.bind(scaled_p, x, weights) if _linear(rows) else self.bind(dots_p, x, rows)
            )
        return [result, None] if _linear(first) else [None, result]

    def dispatch_tangents(self, tangents: Sequence[Any]) -> list[Any]:
        """Sends all that are not zero in one call. The operands of a cast never have one."""
        cast, per_slot = self._payload.cast, self._payload.per_slot
        moving = [i for i, tangent in enumerate(tangents) if tangent is not None]
        out: list[Any] = [None] * len(tangents)
        if moving:
            payload = PayloadSpec(tuple(per_slot[i] for i in moving))
            sent = self.bind(dispatch_p, *(tangents[i] for i in moving), payload=payload)
            for i, rows in zip(moving, sent, strict=True):
                out[i] = rows
        return [None] * cast.results + out[cast.operands :] if cast else out

    def dispatch_cotangents(self, cts: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
        out: list[Any] = []
        for ct, array, per_slot in zip(cts, arrays, self._payload.per_slot, strict=True):
            if ct is None or not _linear(array):
                out.append(None)
            elif per_slot:
                column = _RouteBinder(self._routes.per_slot(), **self._params).bind(
                    combine_p, ct[..., None]
                )
                out.append(column[0].reshape(array.aval.shape))
            else:
                out.append(self.bind(combine_p, ct)[0])
        return out


def _total(*terms: Any) -> Any:
    present = [term for term in terms if term is not None]
    return functools.reduce(operator.add, present) if present else None


def _zeros_as_none(values: Sequence[Any]) -> list[Any]:
    return [None if isinstance(value, ad.Zero) else value for value in values]


def _with_zeros(results: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, list[Any]]:
    padded = [*tangents, *[None] * (len(results) - len(tangents))]
    return results, [
        ad.Zero(jax.typeof(result).to_tangent_aval()) if tangent is None else tangent
        for result, tangent in zip(results, padded, strict=True)
    ]


def _jvp(
    primitive: Primitive, primals: Sequence[Any], tangents: Sequence[Any], **params: Any
) -> Any:
    binder = _RouteBinder(primals[-_ROUTES:], **params)
    values, moves = primals[:-_ROUTES], _zeros_as_none(tangents[:-_ROUTES])
    results = bind(primitive, *primals, **params)
    if primitive is dispatch_p:
        out = binder.dispatch_tangents(moves)
    elif primitive is combine_vjp_p:
        (x, rows, weights), (dx, d_rows, d_weights) = values, moves
        out = [
            binder.tangent(scaled_p, (x, weights), (dx, d_weights)),
            binder.tangent(dots_p, (x, rows), (dx, d_rows)),
        ]
    elif primitive is combine_jvp_p:
        terms = (
            binder.tangent(combine_p, (values[r], values[w]), (moves[r], moves[w]))
            for r, w in ((2, 1), (0, 3))
        )
        out = [_total(*terms)]
    elif primitive is combine_p and sum(move is not None for move in moves) == 2:
        out = binder.bind(combine_jvp_p, *values, *moves)
    else:
        out = [binder.tangent(primitive, values, moves)]
    return _with_zeros(results, out)


def _transpose(primitive: Primitive, cts: Sequence[Any], *operands: Any, **params: Any) -> Any:
    binder = _RouteBinder(operands[-_ROUTES:], **params)
    values, cts = operands[:-_ROUTES], _zeros_as_none(cts)
    if all(ct is None for ct in cts):
        return [None] * len(operands)
    if primitive is dispatch_p:
        out = binder.dispatch_cotangents(cts, values)
    elif primitive is combine_vjp_p:
        x, rows, weights = values
        from_rows, ct_weights = binder.cotangents(scaled_p, cts[0], x, weights)
        from_dots, ct_rows = binder.cotangents(dots_p, cts[1], x, rows)
        out = [_total(from_rows, from_dots), ct_rows, ct_weights]
    elif primitive is combine_jvp_p:
        rows, weights, d_rows, d_weights = values
        # XLA may wait at once for a call with two results, so overlap takes two calls with one.
        if _linear(d_rows) and _linear(d_weights) and not params["spec"].overlapped:
            out = [None, None, *binder.bind(combine_vjp_p, cts[0], rows, weights)]
        else:
            ct_d_rows, ct_weights = binder.cotangents(combine_p, cts[0], d_rows, weights)
            ct_rows, ct_d_weights = binder.cotangents(combine_p, cts[0], rows, d_weights)
            out = [ct_rows, ct_weights, ct_d_rows, ct_d_weights]
    elif len(values) == 1:  # combine without weights
        out = binder.bind(dispatch_p, cts[0], payload=PayloadSpec((False,)))
    else:
        out = binder.cotangents(primitive, cts[0], *values)
    return out + [None] * _ROUTES


def _plan_dispatch_jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    results = bind(plan_dispatch_p, *primals, **params)
    # Named here too, or a remat policy that saves the plan would still send the tokens again.
    results[-_ROUTES:] = [checkpoint_name(array, PLAN_NAME) for array in results[-_ROUTES:]]
    binder = _RouteBinder(results[-_ROUTES:], **params)
    return _with_zeros(results, binder.dispatch_tangents(_zeros_as_none(tangents[:-2])))


for _primitive in (dispatch_p, combine_p, scaled_p, dots_p, combine_vjp_p, combine_jvp_p):
    ad.primitive_jvps[_primitive] = functools.partial(_jvp, _primitive)
    ad.primitive_transposes[_primitive] = functools.partial(_transpose, _primitive)
ad.primitive_jvps[plan_dispatch_p] = _plan_dispatch_jvp
