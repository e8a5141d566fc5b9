"""How evenly the experts are used: the balance losses, and the selection bias's direction."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ep._common import axes
from jax_ep._moe.top_k import one_hot


def loss(load: jax.Array, score_sums: jax.Array, tokens: jax.Array) -> jax.Array:
    """From the [..., E] slots and shares of scores of [...] tokens. It is 0 for no tokens."""
    load = load.astype(jnp.float32)
    pairs = jnp.maximum(load.sum(-1), 1) * jnp.maximum(tokens.astype(jnp.float32), 1)
    return load.shape[-1] * (load * score_sums).sum(-1) / pairs


def sequence_loss(
    shares: jax.Array, ids: jax.Array, real: jax.Array, segments: jax.Array | None, axis_name: Any
) -> jax.Array:
    """The mean of `loss` over the sequences that have tokens.

    `shares` is [..., S, E], `ids` [..., S, K], and `real` and `segments` [..., S].
    """
    shares = jnp.where(real[..., None], shares, 0)
    if segments is None or not real.size:
        load = one_hot(ids, shares.shape[-1]).sum((-3, -2), dtype=jnp.int32)
        losses = loss(load, shares.sum(-2), real.sum(-1))
        sums = losses.sum(), real.any(-1).sum(dtype=jnp.int32)
    elif explicit := (mesh := jax.typeof(shares).sharding.mesh).explicit_axes:
        # Sorts and scatters have no rules for types that are split.
        with jax.sharding.use_abstract_mesh(mesh):
            auto = jax.sharding.auto_axes(_packed_sums, axes=explicit, out_sharding=jax.P())
            sums = auto(shares, ids, real, segments)
    else:
        sums = _packed_sums(shares, ids, real, segments)
    total, sequences = axes.total(sums, axis_name)
    return total / jnp.maximum(sequences, 1).astype(jnp.float32)


def _packed_sums(
    shares: jax.Array, ids: jax.Array, real: jax.Array, segments: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The sum of the segments' losses, and their number."""
    if real.ndim > 1:
        losses, counts = jax.vmap(_packed_sums)(shares, ids, real, segments)
        return losses.sum(), counts.sum()
    length, experts = shares.shape
    # Whatever numbers the segments have, these are below S.
    index = jnp.searchsorted(jnp.sort(segments), segments, method="sort")
    # The loss is linear in the shares, so only integers are scattered, and their order is free.
    slots = (ids >= 0).astype(jnp.int32)
    load = jnp.zeros((length, experts), jnp.int32).at[index[:, None], ids].add(slots)
    tokens = jnp.zeros(length, jnp.int32).at[index].add(real.astype(jnp.int32))
    return loss(load[index], shares, tokens[index]).sum(), (tokens > 0).sum(dtype=jnp.int32)


def below_mean(load: ArrayLike) -> jax.Array:
    """float32 sign(mean - load) over the last axis. A float mean of large counts is inexact."""
    # NumPy keeps the 64 bits that JAX would cut from a host array.
    xp: Any = jnp if any(isinstance(a, jax.Array) for a in jax.tree.leaves(load)) else np
    counts = xp.asarray(load)
    if counts.dtype.itemsize < 4:
        counts = counts.astype("int32" if counts.dtype.kind in "biu" else "float32")
    experts = counts.shape[-1]
    counts = counts - counts.min(-1, keepdims=True)
    # The mean is whole + rest / E. Dividing first keeps the sums from overflowing.
    wide = counts.dtype if experts <= 2**15 else "float32"
    carry, rest = divmod((counts % experts).sum(-1, keepdims=True, dtype=wide), experts)
    whole = (counts // experts).sum(-1, keepdims=True) + carry.astype(counts.dtype)
    above = (xp.maximum(counts, whole) - whole).astype("float32") * experts
    sign = xp.where(counts < whole, 1, xp.sign(rest.astype("float32") - above))
    return jnp.asarray(sign, jnp.float32)
