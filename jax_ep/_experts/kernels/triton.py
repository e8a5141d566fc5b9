"""The grouped products in Pallas Triton, for any shape, on CUDA GPUs from Ampere on."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from jax_ep._experts.kernels import tiles as layout

Ref = Any
# The first index, the static length, and how much of that may be touched (None for all).
_Span = tuple[jax.Array, int, jax.Array | None]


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
    shape = (*sizes.shape[:-1], rows.shape[-2], w.shape[-2 if transposed else -1])
    all_rows, inner, columns = math.prod(shape[:-1]), rows.shape[-1], shape[-1]
    height, width, depth = _tile_shape(rows, w, all_rows // sizes.size, columns)
    across = pl.cdiv(columns, width)
    groups = layout.product_groups(rows, w, sizes, tails=zero_tail)
    tiles, _ = layout.row_tiles(groups, all_rows, height, 1)

    def grouped_matmul_triton(table: Ref, rows: Ref, w: Ref, out: Ref) -> None:
        i, j = lax.div(pl.program_id(0), across), lax.rem(pl.program_id(0), across)
        left, right, matrix, _, high = (table[field, i] for field in range(5))
        span = _block(j, width, columns)

        def step(index: jax.Array, total: jax.Array) -> jax.Array:
            k = _block(index, depth, inner)
            a = _load(rows, (left, height, high), k)
            b = _load(w, span, k, matrix).T if transposed else _load(w, k, span, matrix)
            return total + _dot(a, b, precision)

        @pl.when(high > 0)
        def compute() -> None:
            # Not jnp.where: Pallas Triton gives its Python scalars the condition's type.
            steps = (matrix >= 0).astype(jnp.int32) * pl.cdiv(inner, depth)
            total = lax.fori_loop(0, steps, step, jnp.zeros((height, width), jnp.float32))
            _store(total, out, (right, height, high), span)

    out = jax.ShapeDtypeStruct((all_rows, columns), dtype)
    call = _call(grouped_matmul_triton, out, tiles.left.size * across)
    return call(jnp.stack(tiles[:5]), layout.fold(rows, 1), layout.fold(w, 2)).reshape(shape)


def outer(
    left: jax.Array,
    right: jax.Array,
    sizes: jax.Array,
    *,
    dtype: jnp.dtype,
    precision: lax.PrecisionLike,
) -> jax.Array:
    """`left.T @ right` over the rows of each group."""
    shape = (left.shape[-1], right.shape[-1])
    height, width, depth = _tile_shape(left, right, *shape)
    down, across = pl.cdiv(shape[0], height), pl.cdiv(shape[1], width)

    def grouped_outer_product_triton(table: Ref, left: Ref, right: Ref, out: Ref) -> None:
        index = pl.program_id(0)
        group = lax.div(index, down * across)
        i = _block(lax.rem(lax.div(index, across), down), height, shape[0])
        j = _block(lax.rem(index, across), width, shape[1])
        size, first, second = (table[field, group] for field in range(3))

        def step(index: jax.Array, total: jax.Array) -> jax.Array:
            done = index * depth
            a = _load(left, (first + done, depth, size - done), i)
            b = _load(right, (second + done, depth, size - done), j)
            return total + _dot(a.T, b, precision)

        steps = lax.div(size + (depth - 1), depth)
        total = lax.fori_loop(0, steps, step, jnp.zeros((height, width), jnp.float32))
        _store(total, out, i, j, group)

    table = jnp.stack(layout.outer_groups(left, right, sizes)[:3])
    out = jax.ShapeDtypeStruct((sizes.size, *shape), dtype)
    call = _call(grouped_outer_product_triton, out, sizes.size * down * across)
    return call(table, layout.fold(left, 1), layout.fold(right, 1)).reshape(*sizes.shape, *shape)


def _tile_shape(a: jax.Array, b: jax.Array, rows: int, columns: int) -> tuple[int, int, int]:
    """Height, width and depth. Three stages fit the 99 KB of shared memory that all GPUs have."""
    narrow = a.dtype == b.dtype and a.dtype.itemsize == 2
    height, width = (min(max(pl.next_power_of_2(max(n, 1)), 32), 128) for n in (rows, columns))
    return (height, width, 64) if narrow else (height, min(width, 64), 32)


def _call(kernel: Callable[..., None], out: jax.ShapeDtypeStruct, tiles: int) -> Any:
    options = plt.CompilerParams(num_warps=4, num_stages=3)
    return pl.pallas_call(kernel, out, grid=(tiles,), compiler_params=options)


def _block(index: jax.Array, length: int, total: int) -> _Span:
    return index * length, length, None if total % length == 0 else total - index * length


def _window(ref: Ref, rows: _Span, columns: _Span, *leading: jax.Array) -> tuple[Ref, jax.Array]:
    mask = jnp.ones((rows[1], columns[1]), bool)
    for axis, (_, length, limit) in enumerate((rows, columns)):
        if limit is not None:
            mask &= jnp.expand_dims(jnp.arange(length) < limit, 1 - axis)
    return ref.at[(*leading, pl.ds(*rows[:2]), pl.ds(*columns[:2]))], mask


def _load(ref: Ref, *where: Any) -> jax.Array:
    window, mask = _window(ref, *where)
    return plt.load(window, mask=mask, other=0)


def _store(values: jax.Array, ref: Ref, *where: Any) -> None:
    window, mask = _window(ref, *where)
    plt.store(window, values.astype(ref.dtype), mask=mask)


def _dot(a: jax.Array, b: jax.Array, precision: lax.PrecisionLike) -> jax.Array:
    if a.dtype != b.dtype:
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
    precision = precision if a.dtype == jnp.float32 else lax.Precision.DEFAULT
    return lax.dot(a, b, precision=precision, preferred_element_type=jnp.float32)
