"""The primitives, and a function to bind each that the API needs.

A primitive ends its operands with the three arrays of `Routes`, or, if it plans, with the ids and
the rank. Weights are float32.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct as Type

from jax_ep._common import quantization
from jax_ep._exchange.primitives.base import bind, define
from jax_ep._exchange.spec import PLAN_ARRAYS, PayloadSpec, Routes, Spec, plan_types


def _plan_types(spec: Spec, ids: Type, rank: Type) -> list[Type]:
    return plan_types(ids.shape[0], ids.shape[1], spec.local_experts)


def _scaled_types(spec: Spec, x: Type, *rest: Type) -> list[Type]:
    return [Type((spec.capacity, x.shape[1]), x.dtype)]


def _dispatch_types(spec: Spec, *operands: Type, payload: PayloadSpec) -> list[Type]:
    rows = [
        Type((spec.capacity,) if per_slot else (spec.capacity, x.shape[1]), x.dtype)
        for x, per_slot in zip(operands, payload.per_slot, strict=False)
    ]
    if cast := payload.cast:
        shape = rows[0].shape
        fp8 = [
            Type(shape, quantization.E4M3),
            Type((shape[0], quantization.blocks_of(shape[1])), jnp.float32),
        ]
        rows[: cast.operands] = [Type(shape, cast.dtype)] if cast.dequantize else fp8
    return rows


def _plan_dispatch_types(spec: Spec, *operands: Type, payload: PayloadSpec) -> list[Type]:
    return _dispatch_types(spec, *operands, payload=payload) + _plan_types(spec, *operands[-2:])


def _combine_types(spec: Spec, rows: Type, *rest: Type, precise: bool) -> list[Type]:
    return [Type((rest[-2].shape[0], rows.shape[1]), rows.dtype)]


def _dots_types(spec: Spec, x: Type, *rest: Type) -> list[Type]:
    return [Type(rest[-2].shape, jnp.float32)]


def _combine_vjp_types(spec: Spec, *operands: Type) -> list[Type]:
    return _scaled_types(spec, *operands) + _dots_types(spec, *operands)


def _combine_jvp(
    rows: Any, weights: Any, d_rows: Any, d_weights: Any, *routes: Any, **params: Any
) -> list[jax.Array]:
    (first,) = bind(combine_p, d_rows, weights, *routes, **params)
    (second,) = bind(combine_p, rows, d_weights, *routes, **params)
    return [first + second]


# (ids, rank) -> (counts, group_sizes, kept, dropped, *routes)
plan_p = define("plan", _plan_types)
# (*arrays) -> (*rows), as the parameter `payload` describes them
dispatch_p = define("dispatch", _dispatch_types)
# (*arrays, ids, rank) -> (*rows, *plan): those two in one kernel; cuda only
plan_dispatch_p = define("plan_dispatch", _plan_dispatch_types)
# (rows, [weights]) -> [T, H]
combine_p = define("combine", _combine_types)
# (x, weights) -> rows, each its token times its slot's weight
scaled_p = define("scaled", _scaled_types)
# (x, rows) -> float32[T, K]: each kept slot's token times its row, and zero for the others
dots_p = define("dots", _dots_types)
# (x, rows, weights) -> (scaled(x, weights), dots(x, rows)), sending x once
combine_vjp_p = define("combine_vjp", _combine_vjp_types)
# (rows, weights, d_rows, d_weights) -> combine's tangent. It is one primitive so that its
# transpose can be combine_vjp_p.
combine_jvp_p = define("combine_jvp", _combine_types, _combine_jvp)


def plan(ids: jax.Array, spec: Spec) -> list[jax.Array]:
    return bind(plan_p, ids, jax.lax.axis_index(spec.group._axis), spec=spec, stacked=False)


def dispatch(
    arrays: list[jax.Array], payload: PayloadSpec, routes: Routes, spec: Spec
) -> list[jax.Array]:
    return bind(dispatch_p, *arrays, *routes, spec=spec, stacked=False, payload=payload)


def plan_dispatch(
    arrays: list[jax.Array], payload: PayloadSpec, ids: jax.Array, spec: Spec
) -> tuple[list[jax.Array], list[jax.Array]]:
    rank = jax.lax.axis_index(spec.group._axis)
    out = bind(plan_dispatch_p, *arrays, ids, rank, spec=spec, stacked=False, payload=payload)
    return out[:-PLAN_ARRAYS], out[-PLAN_ARRAYS:]


def combine(
    rows: jax.Array, weights: jax.Array | None, routes: Routes, spec: Spec, precise: bool
) -> jax.Array:
    operands = (rows,) if weights is None else (rows, weights)
    return bind(combine_p, *operands, *routes, spec=spec, stacked=False, precise=precise)[0]
