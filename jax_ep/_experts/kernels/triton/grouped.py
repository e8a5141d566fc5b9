"""The two kinds of grouped product. A program computes one tile."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from jax_ep._experts.kernels import tiles as layout
from jax_ep._experts.kernels.terms import Rows, Term
from jax_ep._experts.kernels.triton.memory import Gathered, Ref, Span, load, store

_WIDEST = 128


class Tile(NamedTuple):
    """With two parts, it has the same columns of each half of the result."""

    sums: list[jax.Array]  # float32, for each part
    rows: Span
    columns: Span
    matrix: jax.Array  # The expert.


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

    def finish(tile: Tile, out: Ref) -> None:
        store(tile.sums[0], out, tile.rows, tile.columns)

    shape = (*sizes.shape[:-1], rows.shape[-2], w.shape[-2 if transposed else -1])
    results, terms = [jax.ShapeDtypeStruct(shape, dtype)], [Term(Rows(rows), [w])]
    options: Any = {"transposed": transposed, "precision": precision, "tails": zero_tail}
    return sum_of_products("grouped_matmul_triton", sizes, terms, finish, [], results, **options)[0]


def sum_of_products(
    name: str,
    sizes: jax.Array,
    terms: Sequence[Term],
    finish: Callable[..., None],
    inputs: Sequence[jax.Array | None],
    results: Sequence[Any],
    *,
    transposed: bool = False,
    precision: lax.PrecisionLike = None,
    parts: int = 1,
    tails: bool = False,
    in_place: bool = False,
    width: int = _WIDEST,
    warps: int = 4,
) -> list[jax.Array]:
    """`finish(tile, *inputs, *results)` stores a tile. It sees the results as matrices.

    `in_place` gives the first input's memory to the first result.
    """
    first, matrices = terms[0]
    columns = sum(w.shape[-2 if transposed else -1] for w in matrices) // parts
    all_rows = math.prod(sizes.shape[:-1]) * first.ordered.shape[-2]
    height, width, depth = _tile_shape(
        first.array, matrices[0], all_rows // sizes.size, min(columns, width)
    )
    across, depth = pl.cdiv(columns, width), depth // parts
    groups = layout.product_groups(first.ordered, matrices[0], sizes, tails=tails)
    tiles, _ = layout.row_tiles(groups, all_rows, height, 1)

    def kernel(given: Sequence[Ref], table: Ref, operands: Any, *outs: Ref) -> None:
        i, j = lax.div(pl.program_id(0), across), lax.rem(pl.program_id(0), across)
        left, right, matrix, _, high = (table[field, i] for field in range(5))
        span = Span.block(j, width, columns)

        def step(refs: Any, rows: Any, inner: range, number: jax.Array, sums: Any) -> Any:
            (array, _), weights = refs
            k = Span.block(number, depth, len(inner))
            a, new = load(array, rows, k.moved(inner.start)), []
            for part, total in enumerate(sums):
                w, own = (
                    (weights[part], span) if weights[1:] else (*weights, span.moved(part * columns))
                )
                b = load(w, own, k, matrix).T if transposed else load(w, k, own, matrix)
                new.append(total + _dot(a, b, precision))
            return new

        def compute(pairs: Iterable[tuple[Term, Any]]) -> None:
            sums = [jnp.zeros((height, width), jnp.float32)] * parts
            for term, refs in pairs:
                rows, inner = Gathered.of(refs[0][1], Span(left, height, high)), term.rows.span
                steps = pl.cdiv(len(inner), depth)
                sums = lax.fori_loop(0, steps, functools.partial(step, refs, rows, inner), sums)
            finish(Tile(sums, Span(right, height, high), span, matrix), *given, *outs)

        # Not one loop that a tail skips: ptxas 13.0 unrolls it, and then reads the sums before the
        # tensor cores have finished them.
        pl.when((high > 0) & (matrix >= 0))(lambda: compute(zip(terms, operands, strict=True)))
        if tails:
            pl.when((high > 0) & (matrix < 0))(lambda: compute([]))

    operands = [(_folded(rows), [layout.fold(w, 2) for w in each]) for rows, each in terms]
    flat = [jax.ShapeDtypeStruct((all_rows, out.shape[-1]), out.dtype) for out in results]
    call = _call(name, kernel, flat, tiles.left.size * across, warps * parts, in_place)
    found = call(inputs, jnp.stack(tiles[:5]), operands)
    return [array.reshape(out.shape) for array, out in zip(found, results, strict=True)]


def outer(
    left: jax.Array,
    right: jax.Array,
    sizes: jax.Array,
    *,
    dtype: jnp.dtype,
    precision: lax.PrecisionLike,
) -> jax.Array:
    """`left.T @ right` over the rows of each group."""
    return outer_product(sizes, Rows(left), Rows(right), dtype, precision)


def outer_product(
    sizes: jax.Array, left: Rows, right: Rows, dtype: jnp.dtype, precision: lax.PrecisionLike = None
) -> jax.Array:
    shape = (len(left.span), len(right.span))
    height, width, depth = _tile_shape(left.array, right.array, *shape)
    down, across = pl.cdiv(shape[0], height), pl.cdiv(shape[1], width)

    def kernel(table: Ref, of_left: Any, of_right: Any, out: Ref) -> None:
        index = pl.program_id(0)
        group = lax.div(index, down * across)
        i = Span.block(lax.rem(lax.div(index, across), down), height, shape[0])
        j = Span.block(lax.rem(index, across), width, shape[1])
        size, first, second = (table[field, group] for field in range(3))

        def step(number: jax.Array, total: jax.Array) -> jax.Array:
            def read(refs: Any, start: jax.Array, columns: Span) -> jax.Array:
                rows = Span(start + number * depth, depth, size - number * depth)
                return load(refs[0], Gathered.of(refs[1], rows), columns)

            a = read(of_left, first, i.moved(left.span.start))
            return total + _dot(a.T, read(of_right, second, j.moved(right.span.start)), precision)

        steps = lax.div(size + (depth - 1), depth)
        total = lax.fori_loop(0, steps, step, jnp.zeros((height, width), jnp.float32))
        store(total, out, i, j, group)

    table = jnp.stack(layout.outer_groups(left.ordered, right.ordered, sizes)[:3])
    out = jax.ShapeDtypeStruct((sizes.size, *shape), dtype)
    call = _call("grouped_outer_product_triton", kernel, out, sizes.size * down * across)
    return call(table, _folded(left), _folded(right)).reshape(*sizes.shape, *shape)


def tile_length(total: int) -> int:
    return min(max(pl.next_power_of_2(max(total, 1)), 32), _WIDEST)


def _tile_shape(a: jax.Array, b: jax.Array, rows: int, columns: int) -> tuple[int, int, int]:
    """Height, width and depth. Three stages fit the 99 KB of shared memory that all GPUs have."""
    narrow = a.dtype == b.dtype and a.dtype.itemsize == 2
    height, width = tile_length(rows), tile_length(columns)
    return (height, width, 64) if narrow else (height, min(width, 64), 32)


def _folded(rows: Rows) -> tuple[jax.Array, jax.Array | None]:
    index = None if rows.index is None else layout.folded_index(rows.index, rows.array)
    return layout.fold(rows.array, 1), index


def _call(
    name: str, kernel: Any, out: Any, tiles: int, warps: int = 4, in_place: bool = False
) -> Any:
    return pl.pallas_call(
        kernel,
        out,
        grid=(tiles,),
        name=name,
        input_output_aliases={0: 0} if in_place else {},
        compiler_params=plt.CompilerParams(num_warps=warps, num_stages=3),
    )


def _dot(a: jax.Array, b: jax.Array, precision: lax.PrecisionLike) -> jax.Array:
    if a.dtype != b.dtype:
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
    precision = precision if a.dtype == jnp.float32 else lax.Precision.DEFAULT
    return lax.dot(a, b, precision=precision, preferred_element_type=jnp.float32)
