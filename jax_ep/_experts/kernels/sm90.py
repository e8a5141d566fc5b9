"""The grouped products on Hopper, for 16-bit operands: which tiles there are, and in what order."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jax_ep._experts.kernels import tiles as layout
from jax_ep._experts.kernels.sm90_pipeline import DEPTH, HEIGHT, STRIPE, Problem, Ref, Tile, run

_BAND = 8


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
    del precision  # Products of 16-bit numbers are exact in float32.
    num_rows, num_columns = rows.shape[-2], w.shape[-2 if transposed else -1]
    rows, w = _pad(rows, STRIPE, DEPTH), _pad(w, DEPTH, DEPTH)
    shape = (*sizes.shape[:-1], rows.shape[-2], w.shape[-2 if transposed else -1])
    all_rows, width = math.prod(shape[:-1]), _width(shape[-1])
    across, steps = pl.cdiv(shape[-1], width), rows.shape[-1] // DEPTH
    groups = layout.product_groups(rows, w, sizes, tails=zero_tail)
    tiles, down = layout.row_tiles(groups, all_rows, HEIGHT, STRIPE)
    fields = len(tiles)

    def tile(table: Ref, index: jax.Array) -> Tile:
        i, j = _in_bands(index, table[0], across)
        left, right, matrix, low, high = (table[1 + i * fields + f] for f in range(fields))
        columns = pl.ds(j * width, width)

        def w_at(w: Ref, step: jax.Array) -> Ref:
            depth = pl.ds(step * DEPTH, DEPTH)
            return w.at[matrix, columns, depth] if transposed else w.at[matrix, depth, columns]

        return Tile(
            steps=jnp.where(matrix < 0, 0, steps),
            a_at=lambda rows, step: rows.at[pl.ds(left, HEIGHT), pl.ds(step * DEPTH, DEPTH)],
            b_at=w_at,
            out_at=lambda out: out,
            row=right,
            column=j * width,
            rows=(low, high),
        )

    problem = Problem(
        name="grouped_matmul_hopper",
        out=jax.ShapeDtypeStruct((all_rows, shape[-1]), dtype),
        width=width,
        a_transposed=False,
        b_transposed=transposed,
        most_tiles=tiles.left.size * across,
        num_tiles=lambda table: table[0] * across,
        tile=tile,
    )
    table = jnp.concatenate([down[None], jnp.stack(tiles, axis=1).ravel()])
    out = run(problem, table, layout.fold(rows, 1), layout.fold(w, 2))
    return out.reshape(shape)[..., :num_rows, :num_columns]


def outer(
    left: jax.Array,
    right: jax.Array,
    sizes: jax.Array,
    *,
    dtype: jnp.dtype,
    precision: lax.PrecisionLike,
) -> jax.Array:
    """`left.T @ right` over the rows of each group."""
    del precision
    num_rows, num_columns = left.shape[-1], right.shape[-1]
    left, right = _pad(left, STRIPE, DEPTH), _pad(right, STRIPE, DEPTH)
    shape, width = (left.shape[-1], right.shape[-1]), _width(right.shape[-1])
    down, across = pl.cdiv(shape[0], HEIGHT), pl.cdiv(shape[1], width)
    groups = layout.outer_groups(left, right, sizes)

    def tile(table: Ref, index: jax.Array) -> Tile:
        group = lax.div(index, down * across)
        i, j = _in_bands(lax.rem(index, down * across), down, across)
        size, first, second = (table[group, field] for field in range(3))
        lead = lax.rem(first, STRIPE)

        def depth(start: jax.Array, step: jax.Array) -> slice | pl.Slice:
            return pl.ds(start - lead + step * DEPTH, DEPTH)

        return Tile(
            steps=jnp.where(size > 0, lax.div(lead + size + (DEPTH - 1), DEPTH), 0),
            a_at=lambda left, step: left.at[depth(first, step), pl.ds(i * HEIGHT, HEIGHT)],
            b_at=lambda right, step: right.at[depth(second, step), pl.ds(j * width, width)],
            out_at=lambda out: out.at[group],
            row=i * HEIGHT,
            column=j * width,
            depth=(lead, lead + size),
        )

    problem = Problem(
        name="grouped_outer_product_hopper",
        out=jax.ShapeDtypeStruct((sizes.size, *shape), dtype),
        width=width,
        a_transposed=True,
        b_transposed=False,
        most_tiles=sizes.size * down * across,
        num_tiles=lambda _: jnp.int32(sizes.size * down * across),
        tile=tile,
    )
    out = run(problem, jnp.stack(groups[:3], axis=1), layout.fold(left, 1), layout.fold(right, 1))
    return out.reshape(*sizes.shape, *shape)[..., :num_rows, :num_columns]


def _pad(array: jax.Array, height: int, width: int) -> jax.Array:
    """Pads the last two axes to multiples of these."""
    padding = [(0, -array.shape[-2] % height), (0, -array.shape[-1] % width)]
    return jnp.pad(array, [(0, 0)] * (array.ndim - 2) + padding)


def _width(num_columns: int) -> int:
    """The wider tile, unless it would add over a fifth to the work."""
    return 256 if 5 * pl.cdiv(num_columns, 256) * 2 <= 6 * pl.cdiv(num_columns, 128) else 128


def _in_bands(index: jax.Array, down: jax.Array | int, across: int) -> tuple[jax.Array, jax.Array]:
    """Orders tiles so that those running together share operands in the L2 cache."""
    top = lax.div(index, _BAND * across) * _BAND
    height = jnp.minimum(down - top, _BAND)
    within = index - top * across
    return top + lax.rem(within, height), lax.div(within, height)
