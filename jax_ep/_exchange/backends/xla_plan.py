"""Planning in plain JAX. Only counts cross between ranks."""

import jax
import jax.numpy as jnp

from jax_ep._exchange.spec import Spec, worst_case_rows


def plan(spec: Spec, ids: jax.Array, rank: jax.Array) -> list[jax.Array]:
    ranks, local = spec.group.size, spec.local_experts
    valid = (ids >= 0) & (ids < spec.num_experts)
    # Masked slots are sorted behind every expert.
    experts = jnp.where(valid, ids, ranks * local).reshape(-1)
    own = jnp.zeros(ranks * local + 1, jnp.int32).at[experts].add(1)
    order = jnp.argsort(experts, stable=True)
    position = (
        jnp.zeros_like(experts)
        .at[order]
        .set(jnp.arange(experts.size, dtype=jnp.int32), unique_indices=True)
    )

    by_source = jax.lax.all_gather(own, spec.group._axis)
    earlier = jnp.where(jnp.arange(ranks)[:, None] < rank, by_source, 0).sum(0, dtype=jnp.int32)
    counts = by_source.sum(0, dtype=jnp.int32)[:-1].reshape(ranks, local)
    if spec.capacity < worst_case_rows(ranks * ids.shape[0], ids.shape[1], local, spec.alignment):
        counts = _fit(counts, spec.capacity, spec.alignment)
    sizes = _pad(counts, spec.alignment)
    starts = _sums_before(sizes)

    within = (position + (earlier - _sums_before(own))[experts]).reshape(ids.shape)
    expert = jnp.where(valid, ids, 0)
    kept = valid & (within < counts.reshape(-1)[expert])
    tail = sizes[rank].sum(dtype=jnp.int32, keepdims=True)
    return [
        counts[rank],
        sizes[rank],
        kept,
        (valid & ~kept).sum(dtype=jnp.int32),
        jnp.where(kept, expert // local, -1),
        jnp.where(kept, starts.reshape(-1)[expert] + within, -1),
        jnp.concatenate([starts[rank], tail, counts[rank], jnp.zeros_like(tail)]),
    ]


def _sums_before(values: jax.Array) -> jax.Array:
    return jnp.cumsum(values, axis=-1, dtype=jnp.int32) - values


def _pad(counts: jax.Array, alignment: int) -> jax.Array:
    return (counts + (alignment - 1)) // alignment * alignment


def _fit(counts: jax.Array, capacity: int, alignment: int) -> jax.Array:
    """Drops rows from the fullest experts of each rank in int32[R, L] until its groups fit.

    Removing them one at a time cuts every expert down to the highest level that fits. The first
    few of those cut keep one row more, as far as the room left can pad it.
    """

    def rows_at(level: jax.Array) -> jax.Array:
        return _pad(jnp.minimum(counts, level), alignment).sum(1, dtype=jnp.int32, keepdims=True)

    bits = capacity.bit_length()

    def try_bit(i: jax.Array, level: jax.Array) -> jax.Array:
        higher = level | (1 << (bits - 1 - i)).astype(jnp.int32)
        return jnp.where(rows_at(higher) <= capacity, higher, level)

    level = jax.lax.fori_loop(0, bits, try_bit, jnp.zeros_like(counts[:, :1]))
    cut = counts > level
    spare = (capacity - rows_at(level)) // alignment
    one_more = cut & (_sums_before(cut.astype(jnp.int32)) < spare)
    return jnp.minimum(counts, level) + one_more.astype(jnp.int32)
