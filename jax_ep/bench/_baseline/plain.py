"""The baseline, in plain JAX: sort by expert, exchange, sort again."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_ep.bench._baseline.links import Copy, Exchange, Padded, Ragged, Routes, starts, take
from jax_ep.bench._case import Case
from jax_ep.bench._ranks import AXIS, Ranks


class _Plan(NamedTuple):
    counts: jax.Array  # [L]
    dropped: jax.Array  # []: rows beyond the capacity
    kept: jax.Array  # bool[T,K]
    order: jax.Array  # [T·K]: the slots, sorted by expert
    inverse: jax.Array  # [T,K]: each slot's place in that order
    routes: Routes


class Plain:
    def __init__(self, case: Case, ranks: Ranks) -> None:
        self._case = case
        self._exchange: Exchange
        if ranks.mesh is None:
            self._exchange = Copy()
        elif ranks.platform == "cpu":
            self._exchange = Padded(int(case.traffic.max()))
        else:
            self._exchange = Ragged()

    def dispatch(self, x: jax.Array, expert_ids: jax.Array) -> tuple[jax.Array, _Plan]:
        plan = _make_plan(self._case, expert_ids)
        return _dispatch(self._exchange, x, plan), plan

    def combine(self, rows: jax.Array, plan: _Plan, weights: jax.Array) -> jax.Array:
        return _combine(self._exchange, rows, plan, weights)

    def check(self) -> None:
        """Nothing can fail after a call has returned."""


def _make_plan(case: Case, expert_ids: jax.Array) -> _Plan:
    ranks, local, me = case.ranks, case.local_experts, lax.axis_index(AXIS)
    kept = expert_ids >= 0
    ids = jnp.where(kept, expert_ids, ranks * local).ravel()
    slots, rows = lax.iota(jnp.int32, ids.size), lax.iota(jnp.int32, case.capacity)
    sorted_ids, order = lax.sort_key_val(ids, slots)
    inverse = jnp.zeros_like(slots).at[order].set(slots, unique_indices=True)
    mine = jnp.zeros(ranks * local, jnp.int32).at[ids].add(1, mode="drop")
    counts = lax.all_gather(mine, AXIS).reshape(ranks, ranks, local)

    # A run is what one source sends to one expert: contiguous on both sides, and only shifted.
    sent_at = starts(counts.reshape(ranks, -1), 1).reshape(counts.shape)
    runs = counts.transpose(1, 2, 0).reshape(ranks, -1)
    lands_at = starts(runs, 1).reshape(ranks, local, ranks).transpose(2, 0, 1)
    shift = lands_at - sent_at
    run = jnp.repeat(lax.iota(jnp.int32, local * ranks), runs[me], total_repeat_length=len(rows))
    total = runs[me].sum()
    real = rows < total
    routes = Routes(
        counts=counts,
        source=run % ranks,
        position=jnp.where(real, rows - take(shift[:, me].T.ravel(), run), 0),
        real=real,
        destination=sorted_ids // local,
        row=slots + take(shift[me].ravel(), sorted_ids),
    )
    dropped = jnp.maximum(total - case.capacity, 0)
    return _Plan(counts[:, me].sum(0), dropped, kept, order, inverse.reshape(kept.shape), routes)


def _by_slot(sorted_rows: jax.Array, plan: _Plan) -> jax.Array:
    """[T·K,H] -> float32[T,K,H], which XLA fuses into the sum that follows."""
    return jnp.where(plan.kept[..., None], take(sorted_rows, plan.inverse), 0).astype(jnp.float32)


def _sorted(x: jax.Array, plan: _Plan) -> jax.Array:
    return take(x, plan.order // plan.kept.shape[1])


# JAX would transpose each gather to a scatter-add. A careful user gathers through the inverse
# permutation instead, which is much faster, so the baseline does too.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _dispatch(exchange: Exchange, x: jax.Array, plan: _Plan) -> jax.Array:
    return _dispatch_forward(exchange, x, plan)[0]


def _dispatch_forward(exchange: Exchange, x: jax.Array, plan: _Plan) -> tuple[jax.Array, _Plan]:
    return exchange.send(_sorted(x, plan), plan.routes), plan


def _dispatch_backward(exchange: Exchange, plan: _Plan, cotangent: jax.Array) -> tuple[Any, ...]:
    returned = exchange.fetch(cotangent, plan.routes)
    return _by_slot(returned, plan).sum(1).astype(cotangent.dtype), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _combine(exchange: Exchange, rows: jax.Array, plan: _Plan, weights: jax.Array) -> jax.Array:
    return _combine_forward(exchange, rows, plan, weights)[0]


def _combine_forward(
    exchange: Exchange, rows: jax.Array, plan: _Plan, weights: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, _Plan, jax.Array]]:
    returned = exchange.fetch(rows, plan.routes)
    weights = jnp.where(plan.kept, weights, 0)
    output = (_by_slot(returned, plan) * weights[..., None]).sum(1)
    return output.astype(rows.dtype), (returned, plan, weights)


def _combine_backward(
    exchange: Exchange, saved: tuple[jax.Array, _Plan, jax.Array], cotangent: jax.Array
) -> tuple[Any, ...]:
    returned, plan, weights = saved
    spread = _sorted(cotangent, plan).astype(jnp.float32)
    scaled = (spread * take(weights.ravel(), plan.order)[:, None]).astype(cotangent.dtype)
    # In sorted order, so that no gather is shared with the forward pass and kept in memory.
    dots = (spread * returned.astype(jnp.float32)).sum(-1)
    weight_gradient = jnp.where(plan.kept, take(dots, plan.inverse), 0)
    return exchange.send(scaled, plan.routes), None, weight_gradient


_dispatch.defvjp(_dispatch_forward, _dispatch_backward)
_combine.defvjp(_combine_forward, _combine_backward)
