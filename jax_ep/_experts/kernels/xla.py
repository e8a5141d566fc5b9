"""The grouped products as loops over row tiles, in plain `lax` operations.

Each tile serves one expert, and the loops visit only groups and tiles that have rows, so the work
follows the rows that arrived and not the capacity or the number of experts. `lax.ragged_dot` on
CPU multiplies every row by every expert.

On CPUs, XLA slices and updates bfloat16 by way of a float32 copy of the whole array. So results are
built as bits, and a barrier keeps an operand's conversion in the loop, to fuse with the slice.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jax_ep._experts.kernels import tiles

_MIN_TILE = 16
_MAX_TILE = 256


def product(
    rows: jax.Array,
    w: jax.Array,
    sizes: jax.Array,
    *,
    dtype: jnp.dtype,
    precision: lax.PrecisionLike,
    transposed: bool,
    zero_tail: bool,
) -> jax.Array:
    """Each group times its matrix, or the matrix's transpose."""
    del zero_tail  # The loop has to start from some value.
    num_rows = rows.shape[-2]
    shape = (*sizes.shape[:-1], num_rows, w.shape[-2 if transposed else -1])
    tile = _tile_rows(num_rows, sizes.shape[-1])
    groups = tiles.product_groups(rows, w, sizes, tails=False)
    rows, w = tiles.fold(rows, 1), tiles.fold(w, 2)

    def apply_expert(out: jax.Array, group: tiles.Groups) -> jax.Array:
        matrix = _take(w, group.matrix)

        def write(out: jax.Array, i: jax.Array, j: jax.Array, mine: jax.Array) -> jax.Array:
            new = _dot(_rows(rows, i, tile), matrix, (1, int(transposed)), precision)
            merged = jnp.where(mine, _bits(new.astype(dtype)), _rows(out, j, tile))
            return lax.dynamic_update_slice_in_dim(out, merged, j, 0, allow_negative_indices=False)

        return _fold_tiles(write, out, group, tile, num_rows)

    out = _fold_groups(apply_expert, _bits(tiles.fold(jnp.zeros(shape, dtype), 1)), groups)
    return out.view(dtype).reshape(shape)


def outer(
    left: jax.Array,
    right: jax.Array,
    sizes: jax.Array,
    *,
    dtype: jnp.dtype,
    precision: lax.PrecisionLike,
) -> jax.Array:
    """`left.T @ right` over the rows of each group."""
    num_rows, shape = left.shape[-2], (left.shape[-1], right.shape[-1])
    tile = _tile_rows(num_rows, sizes.shape[-1])
    groups = tiles.outer_groups(left, right, sizes)
    left, right = tiles.fold(left, 1), tiles.fold(right, 1)

    def add(total: jax.Array, i: jax.Array, j: jax.Array, mine: jax.Array) -> jax.Array:
        # Both sides are masked: a zero on one side would not cancel a NaN on the other.
        a, b = (jnp.where(mine, _rows(x, first, tile), 0) for x, first in ((left, i), (right, j)))
        return total + _dot(a, b, (0, 0), precision)

    def sum_group(out: jax.Array, group: tiles.Groups) -> jax.Array:
        total = _fold_tiles(add, jnp.zeros(shape, _accumulator(left, right)), group, tile, num_rows)
        return lax.dynamic_update_index_in_dim(out, _bits(total.astype(dtype)), group.matrix, 0)

    out = _fold_groups(sum_group, _bits(jnp.zeros((sizes.size, *shape), dtype)), groups)
    return out.view(dtype).reshape(*sizes.shape, *shape)


def _tile_rows(num_rows: int, num_groups: int) -> int:
    """About half the mean group, since each group wastes up to one tile."""
    tile = 1 << (num_rows // (4 * num_groups)).bit_length()
    return min(max(tile, _MIN_TILE), _MAX_TILE, num_rows)


def _fold_groups(
    visit: Callable[[jax.Array, tiles.Groups], jax.Array], value: jax.Array, groups: tiles.Groups
) -> jax.Array:
    """Folds `visit(value, group)` over the groups that have rows."""
    table, count = jnp.stack(groups, axis=1), groups.size.size
    index = jnp.arange(count)

    def after(previous: jax.Array | int) -> jax.Array:
        return jnp.where((index > previous) & (groups.size > 0), index, count).min()

    def step(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        current, value = state
        return after(current), visit(value, tiles.Groups(*_take(table, current)))

    return lax.while_loop(lambda state: state[0] < count, step, (after(-1), value))[1]


def _fold_tiles(
    visit: Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array],
    value: jax.Array,
    group: tiles.Groups,
    tile: int,
    num_rows: int,
) -> jax.Array:
    """Folds `visit(value, left_row, right_row, mine)` over tiles that cover a group.

    `mine` is bool[tile,1], and is true exactly once for each of its rows.
    """
    # A tile moves back rather than cross the end of its batch element.
    last = num_rows - tile - lax.rem(group.left, jnp.int32(num_rows))

    def step(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        done, value = state
        first = jnp.minimum(done, last)
        index = first + lax.broadcasted_iota(first.dtype, (tile, 1), 0)
        mine = (index >= done) & (index < group.size)
        return first + tile, visit(value, group.left + first, group.right + first, mine)

    return lax.while_loop(lambda state: state[0] < group.size, step, (jnp.int32(0), value))[1]


def _bits(array: jax.Array) -> jax.Array:
    return array.view(jnp.uint16) if array.dtype == jnp.bfloat16 else array


def _take(array: jax.Array, index: jax.Array) -> jax.Array:
    return _rows(array, index, 1)[0]


def _rows(array: jax.Array, first: jax.Array, count: int) -> jax.Array:
    if array.dtype == jnp.bfloat16:
        array, first = lax.optimization_barrier((array, first))
    return lax.dynamic_slice_in_dim(array, first, count, allow_negative_indices=False)


def _accumulator(a: jax.Array, b: jax.Array) -> jnp.dtype:
    return jnp.dtype("float64" if jnp.float64 in (a.dtype, b.dtype) else "float32")


def _dot(
    a: jax.Array, b: jax.Array, axes: tuple[int, int], precision: lax.PrecisionLike
) -> jax.Array:
    """Contracts an axis of each, in at least float32."""
    wide = _accumulator(a, b)
    if a.dtype != b.dtype:
        a, b = a.astype(wide), b.astype(wide)
    return lax.dot_general(a, b, ((axes[:1], axes[1:]), ((), ())), precision, wide)
