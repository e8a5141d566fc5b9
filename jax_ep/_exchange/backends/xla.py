"""The exchanges in plain JAX collectives, for any device.

Tokens are all-gathered, and sums come back by all-to-all. Nothing is scatter-added, because that
has no fixed order on a GPU. A row that is not real is replaced by select before any arithmetic
can pass its NaN on.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_ep._common import debug, quantization
from jax_ep._exchange.backends.xla_plan import plan as plan
from jax_ep._exchange.spec import PayloadSpec, Routes, Spec

# Up to this many slots are summed in one fused pass over memory.
_FUSED_SLOTS = 16


def dispatch(spec: Spec, *operands: jax.Array, payload: PayloadSpec) -> list[jax.Array]:
    count, cast = len(payload.per_slot), payload.cast
    arrays, routes = (
        list(zip(operands, payload.per_slot, strict=False)),
        Routes(*operands[count:]),
    )
    if cast and cast.quantize:
        arrays[:1] = [
            (part, False) for part in quantization.quantize(operands[0], cast.power_of_two)
        ]
    slots = _slot_of_row(spec, routes)
    rows = [
        _pull(spec, array.reshape(-1, 1), slots)[:, 0]
        if per_slot
        else _pull(spec, array, slots // routes.rows.shape[1])
        for array, per_slot in arrays
    ]
    if cast and cast.dequantize:
        rows[:2] = [quantization.dequantize(rows[0], rows[1], cast.dtype)]
    return [_fill_tail(spec, routes, array) for array in rows]


def scaled(spec: Spec, x: jax.Array, weights: jax.Array, *routes: jax.Array) -> list[jax.Array]:
    rows, scale = dispatch(spec, x, weights, *routes, payload=PayloadSpec((False, True)))
    return [(rows.astype(jnp.float32) * scale[:, None]).astype(x.dtype)]


def combine(spec: Spec, rows: jax.Array, *rest: jax.Array, precise: bool) -> list[jax.Array]:
    weights, routes = (rest[0] if len(rest) > 3 else None), Routes(*rest[-3:])
    tokens, slots = routes.rows.shape
    local_rows = _row_of_slot(spec, routes)

    def send_home(values: jax.Array) -> jax.Array:
        by_rank = values.astype(rows.dtype).reshape(spec.group.size, tokens, rows.shape[1])
        if by_rank.size and spec.capacity:
            by_rank = jax.lax.all_to_all(by_rank, spec.group._axis, 0, 0, tiled=True)
        return by_rank.astype(jnp.float32).sum(axis=0)

    def weigh(values: jax.Array, by: jax.Array | None, real: jax.Array, k: jax.Array) -> jax.Array:
        values = values.astype(jnp.float32)
        return values if by is None else jnp.where(real[:, k, None], values * by[:, k, None], 0)

    if precise:
        # One rank has each slot's row and the others send zeros, so sending rounds nothing.
        def term(k: jax.Array) -> jax.Array:
            product = weigh(send_home(_take(rows, local_rows[:, k])), weights, routes.rows >= 0, k)
            # An identity that keeps the compiler from fusing, in some programs only, the product
            # into the sum.
            return jnp.where(jnp.isnan(product), jnp.nan, product)

        out = _sum_in_order(term, slots, unroll=1)
    else:
        all_weights = None if weights is None else _gather(spec, weights)

        def term(k: jax.Array) -> jax.Array:
            return weigh(_take(rows, local_rows[:, k]), all_weights, local_rows < spec.capacity, k)

        out = send_home(_sum_in_order(term, slots, unroll=_FUSED_SLOTS))
    return [out.astype(rows.dtype)]


def dots(spec: Spec, x: jax.Array, rows: jax.Array, *rest: jax.Array) -> list[jax.Array]:
    routes = Routes(*rest)
    (tokens,) = dispatch(spec, x, *routes, payload=PayloadSpec((False,)))
    per_row = (tokens.astype(jnp.float32) * rows.astype(jnp.float32)).sum(axis=1, keepdims=True)
    (per_slot,) = combine(spec, per_row, *routes.per_slot(), precise=False)
    return [per_slot.reshape(routes.rows.shape)]


def combine_vjp(
    spec: Spec, x: jax.Array, rows: jax.Array, weights: jax.Array, *routes: jax.Array
) -> list[jax.Array]:
    return scaled(spec, x, weights, *routes) + dots(spec, x, rows, *routes)


def _fill_tail(spec: Spec, routes: Routes, rows: jax.Array) -> jax.Array:
    fill = debug.tail_value(rows.dtype, spec.zero_tail)
    if fill == 0:
        return rows
    index = jax.lax.broadcasted_iota(jnp.int32, rows.shape, 0)
    return jnp.where(index >= routes.bounds[spec.local_experts], jnp.array(fill, rows.dtype), rows)


def _pull(spec: Spec, values: jax.Array, index: jax.Array) -> jax.Array:
    """Rows of all ranks' [N, M]."""
    # As bytes, because not every collective has FP8.
    sent = values.view(jnp.uint8) if values.dtype == quantization.E4M3 else values
    return _take(_gather(spec, sent), index).view(values.dtype)


def _gather(spec: Spec, values: jax.Array) -> jax.Array:
    """All ranks' [N, M], as [R·N, M]."""
    return jax.lax.all_gather(values, spec.group._axis, tiled=True) if values.size else values


def _row_of_slot(spec: Spec, routes: Routes) -> jax.Array:
    """int32[R·T, K]: the row on this rank of every rank's slots, or the capacity if none."""
    ranks, rows = jnp.split(_gather(spec, jnp.hstack([routes.ranks, routes.rows])), 2, axis=1)
    return jnp.where(ranks == jax.lax.axis_index(spec.group._axis), rows, spec.capacity)


def _slot_of_row(spec: Spec, routes: Routes) -> jax.Array:
    """int32[capacity]: each row's index among the R·T·K slots, or R·T·K if it is not real."""
    rows = _row_of_slot(spec, routes).reshape(-1)
    nowhere = jnp.full(spec.capacity, rows.size, jnp.int32)
    return nowhere.at[rows].set(jnp.arange(rows.size, dtype=jnp.int32), mode="drop")


def _take(values: jax.Array, index: jax.Array) -> jax.Array:
    """values[index], and zeros where the index is past the end."""
    if values.shape[0] == 0:
        return jnp.zeros_like(values, shape=(index.shape[0], values.shape[1]))
    return values.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _sum_in_order(term: Callable[[jax.Array], jax.Array], count: int, unroll: int) -> jax.Array:
    first = term(jnp.int32(0))
    if count > unroll:
        return jax.lax.fori_loop(1, count, lambda k, total: total + term(k), first, unroll=unroll)
    return sum((term(jnp.int32(k)) for k in range(1, count)), first)
