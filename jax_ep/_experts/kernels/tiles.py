"""Where each group and each tile lies once the batch axes are folded into the rows.

Operands have the same number of leading batch axes as `sizes`. Each is of full length, or of
length 1 if the operand is shared along it: a shared operand is indexed, never copied.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Groups(NamedTuple):
    """int32 vectors with one entry for each group of each batch element."""

    size: jax.Array
    left: jax.Array  # The first row in the first operand.
    right: jax.Array  # The first row in the product's result, or the outer product's other operand.
    matrix: jax.Array  # Which matrix goes with it. -1 marks a tail, which is to be filled with 0.


class Tiles(NamedTuple):
    """int32 vectors with one entry for each tile. Only its rows `[low, high)` are its group's."""

    left: jax.Array
    right: jax.Array
    matrix: jax.Array
    low: jax.Array
    high: jax.Array
    place: jax.Array  # Among the tiles of its group,
    total: jax.Array  # which are this many.


def fold(array: jax.Array, kept: int) -> jax.Array:
    """Merges all axes but the last `kept` into one."""
    return array.reshape(math.prod(array.shape[:-kept]), *array.shape[-kept:])


def clipped_sizes(sizes: jax.Array, num_rows: int) -> jax.Array:
    """Counts negative sizes as zero, and cuts the groups off at the end of the rows."""
    sizes = jnp.clip(sizes, 0, num_rows)
    starts = jnp.cumsum(sizes, axis=-1, dtype=sizes.dtype) - sizes
    return jnp.clip(num_rows - starts, 0, sizes)


def product_groups(rows: jax.Array, w: jax.Array, sizes: jax.Array, *, tails: bool) -> Groups:
    """The groups of a product, and after all of them the tails if asked for."""
    batch, num_rows, per_element = sizes.shape[:-1], rows.shape[-2], sizes.shape[-1]
    sizes = fold(sizes, 1)
    ends = jnp.cumsum(sizes, axis=1, dtype=sizes.dtype)
    left = _elements(rows.shape[:-2], batch) * num_rows
    right = _elements(batch, batch) * num_rows
    matrix = _elements(w.shape[:-3], batch) * per_element + np.arange(per_element, dtype=np.int32)
    parts = [(sizes, left + (ends - sizes), right + (ends - sizes), matrix)]
    if tails:
        end = ends[:, -1:]
        parts.append((num_rows - end, left + end, right + end, np.full_like(left, -1)))
    return Groups(*(jnp.concatenate([x.ravel() for x in xs]) for xs in zip(*parts, strict=True)))


def outer_groups(left: jax.Array, right: jax.Array, sizes: jax.Array) -> Groups:
    """The groups of a sum of outer products."""
    batch = sizes.shape[:-1]
    sizes = fold(sizes, 1)
    starts = jnp.cumsum(sizes, axis=1, dtype=sizes.dtype) - sizes
    first, second = (starts + _elements(x.shape[:-2], batch) * x.shape[-2] for x in (left, right))
    return Groups(sizes.ravel(), first.ravel(), second.ravel(), jnp.arange(sizes.size, dtype="i4"))


def row_tiles(groups: Groups, num_rows: int, height: int, align: int) -> tuple[Tiles, jax.Array]:
    """Covers each group with tiles of its own, which start at multiples of `align`.

    Returns the tiles and their number. The tiles after that number have no rows.
    """
    num_groups = groups.size.size
    most = (num_rows + min(num_groups, num_rows) * (align + height - 2)) // height
    lead = groups.left % align
    counts = jnp.where(groups.size > 0, (lead + groups.size + height - 1) // height, 0)
    ends = jnp.cumsum(counts, dtype=counts.dtype)
    index = jnp.arange(most, dtype=ends.dtype)
    # The default method is a loop, with kernel launches for each step.
    group = jnp.searchsorted(ends[:-1], index, side="right", method="compare_all")
    columns = jnp.stack([*groups, lead, counts, ends - counts])
    # Fused into what reads them, the search and the sums would be repeated for every element.
    columns, group = jax.lax.optimization_barrier((columns, group))
    size, left, right, matrix, lead, count, first = columns[:, group]
    offset = (index - first) * height - lead
    high = jnp.where(index < ends[-1], jnp.minimum(size - offset, height), 0)
    low = jnp.maximum(-offset, 0)
    return Tiles(left + offset, right + offset, matrix, low, high, index - first, count), ends[-1]


def _elements(own: tuple[int, ...], batch: tuple[int, ...]) -> np.ndarray:
    """A column that gives, for each batch element, its index in an operand with axes `own`."""
    index = np.arange(math.prod(own), dtype=np.int32).reshape(own)
    return np.broadcast_to(index, batch).reshape(-1, 1)


def folded_index(index: jax.Array, source: jax.Array) -> jax.Array:
    """[..., N] rows of `source`, or -1, as one vector of rows of `fold(source, 1)`."""
    start = _elements(source.shape[:-2], index.shape[:-1]) * source.shape[-2]
    index = fold(index, 1)
    return jnp.where(index < 0, -1, index + start).ravel()
