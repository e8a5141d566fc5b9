"""Moves experts between ranks along routes that are data.

A collective's routes are static. So each expert is cut into R pieces, and rank i gets piece i of
them all, reorders those locally and sends them on. No rank ever holds more than its share.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_ep._common.tracing import on_bits


def rearranged(experts: jax.Array, axis: Any, pick: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """This rank's part of `pick(all ranks' experts)`, where `pick` only selects whole rows."""
    return on_bits(lambda numbers: _rearranged(numbers, axis, pick), experts)


def _rearranged(experts: jax.Array, axis: Any, pick: Callable[[jax.Array], jax.Array]) -> jax.Array:
    ranks, shape = jax.lax.axis_size(axis), experts.shape[1:]
    size = math.prod(shape)
    flat = jnp.pad(experts.reshape(len(experts), size), ((0, 0), (0, -size % ranks)))
    pieces = jax.lax.all_to_all(flat, axis, 1, 0, tiled=True)
    flat = jax.lax.all_to_all(pick(pieces), axis, 0, 1, tiled=True)
    return flat[:, :size].reshape(len(flat), *shape)


def copied(pieces: jax.Array, copies: jax.Array, longest: int) -> jax.Array:
    """Repeats rows as `tables.copies` says, each up to `longest` times.

    The transpose of a gather that repeats an index is a scatter-add, which has no fixed order on
    a GPU. Runs that double in length transpose to a fixed tree of sums.
    """
    source, depth, position = copies
    rows = pieces.at[source].get(mode="fill", fill_value=0)
    step = 1
    while step < longest:
        reached = (step <= depth) & (depth < 2 * step)
        rows = jnp.where(reached[:, None], jnp.roll(rows, step, axis=0), rows)
        step *= 2
    return rows[position]
