"""The grouped products on Hopper, for 16-bit operands: which tiles there are, and in what order."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_ep._experts.kernels import tiles
from jax_ep._experts.kernels.sm90 import low_rank, memory, ptx
from jax_ep._experts.kernels.sm90.pipeline import run
from jax_ep._experts.kernels.sm90.problem import (
    DEPTH,
    HALF,
    HEIGHT,
    STRIPE,
    WINDOW,
    Epilogue,
    Piece,
    Problem,
    Ref,
    Stage,
    Tile,
    Tiling,
    ceil_div,
)

# Tiles run in bands of rows, column by column. A band of a stays in the L2 cache while b passes.
# An outer product's is smaller, since its results stream through the cache far faster.
_BAND_BYTES, _OUTER_BAND_BYTES = 8 * 2**20, 4 * 2**20
# Loading a's block and starting a step cost about as much as this many more columns.
_STEP_COST, _OUTER_STEP_COST = 32, 128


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
    out = row_product(rows, [w], None, sizes, dtype, transposed, aligned=False, tails=zero_tail)
    return out[..., :num_rows, :num_columns]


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
    return outer_product(left, right, sizes, dtype)[..., :num_rows, :num_columns]


def row_product(
    rows: jax.Array,
    matrices: Sequence[jax.Array],
    bias: jax.Array | None,
    sizes: jax.Array,
    dtype: jnp.dtype,
    transposed: bool,
    aligned: bool = True,
    tails: bool = False,
    lora: Sequence[jax.Array | None] = (),
) -> jax.Array:
    """Several `matrices` act as one, joined along the contracted axis. Widths are whole steps."""
    shape = (*sizes.shape[:-1], rows.shape[-2], matrices[0].shape[-2 if transposed else -1])
    width, steps = tile_width(shape[-1]), rows.shape[-1] // DEPTH
    groups = tiles.product_groups(rows, matrices[0], sizes, tails=tails)
    table, tiling = row_tiling(groups, math.prod(shape[:-1]), shape[-1], width, steps)
    names, each = [f"w{i}" for i in range(len(matrices))], steps // len(matrices)

    def load(refs: Any, tile: Tile, step: jax.Array, stage: Stage) -> None:
        block = refs.rows.at[pl.ds(tile.row + tile.left, HEIGHT), pl.ds(step * DEPTH, DEPTH)]
        plgpu.copy_gmem_to_smem(block, stage.a, stage.barrier)

        def load_from(i: int) -> None:
            w, span = getattr(refs, names[i]), pl.ds(tile.column, width)
            depth = pl.ds((step - i * each) * DEPTH, DEPTH)
            block = w.at[tile.matrix, span, depth] if transposed else w.at[tile.matrix, depth, span]
            stage.load_b(block)

        if len(names) == 1:
            load_from(0)
        else:
            lax.cond(step < each, lambda: load_from(0), lambda: load_from(1))

    inputs = {"table": table, "rows": tiles.fold(rows, 1)}
    inputs |= {name: tiles.fold(w, 2) for name, w in zip(names, matrices, strict=True)}
    if bias is not None:
        inputs["bias"] = tiles.fold(bias, 1)
    out = jax.ShapeDtypeStruct((math.prod(shape[:-1]), shape[-1]), dtype)
    problem = Problem(
        name="grouped_matmul_hopper",
        inputs=inputs,
        dtype=rows.dtype,
        load=load,
        b_transposed=transposed,
        epilogue=_storing(out, rows.dtype, partial_rows=not aligned),
        tiling=tiling,
    )
    return run(low_rank.added(problem, *lora))["out"].reshape(shape)


def outer_product(
    left: jax.Array,
    right: jax.Array,
    sizes: jax.Array,
    dtype: jnp.dtype,
    index: jax.Array | None = None,
    columns: range | None = None,
    transposed: bool = False,
) -> jax.Array:
    """With an `index`, groups are aligned, and `left` is read through it.

    `columns` are those of `right` that take part. `transposed` applies to the result.
    """
    columns = columns or range(right.shape[-1])
    shape, width = (left.shape[-1], len(columns)), tile_width(len(columns), _OUTER_STEP_COST)
    # Masking edits a stage, which the other block of a pair may still be loading.
    paired = index is not None and shape[0] > HEIGHT
    groups = tiles.outer_groups(left if index is None else index[..., None], right, sizes)
    table, tiling = outer_tiling(groups, right.shape[-2] // sizes.shape[-1], shape, width, paired)

    def load(refs: Any, tile: Tile, step: jax.Array, stage: Stage) -> None:
        done = step * DEPTH - lax.rem(tile.left, STRIPE)
        b = refs.right.at[
            pl.ds(tile.right + done, DEPTH), pl.ds(columns.start + tile.column, width)
        ]
        if index is not None:
            stage.load_b(b)
            return

        def copy(barrier: Ref) -> None:
            a = refs.tokens.at[pl.ds(tile.left + done, DEPTH), pl.ds(tile.row, HEIGHT)]
            plgpu.copy_gmem_to_smem(a, stage.a, barrier)
            plgpu.copy_gmem_to_smem(b, stage.b[0], barrier)

        def copy_and_mask() -> None:
            copy(refs.landed.at[0])
            plgpu.barrier_wait(refs.landed.at[0])
            # Both sides, by select: a zero on one side would not cancel a NaN on the other.
            for block in (stage.a, *stage.b):
                ptx.keep_rows(block, -done, tile.size - done)
            for _ in range(2):  # In place of the two copies.
                plgpu.barrier_arrive(stage.barrier)

        lax.cond(
            (done < 0) | (tile.size - done < DEPTH), copy_and_mask, lambda: copy(stage.barrier)
        )

    inputs = {"table": table, "tokens": tiles.fold(left, 1), "right": tiles.fold(right, 1)}
    if index is not None:
        inputs |= gathered(left, index)
    out = jax.ShapeDtypeStruct((sizes.size, *shape[:: -1 if transposed else 1]), dtype)
    problem = Problem(
        name="grouped_outer_product_hopper",
        inputs=inputs,
        dtype=left.dtype,
        tiling=tiling,
        load=load,
        epilogue=_storing(out, left.dtype, transposed=transposed),
        a_transposed=True,
        gathers=index is not None,
    )
    return run(problem)["out"].reshape(*sizes.shape, *out.shape[1:])


def tile_width(columns: int, step_cost: int = _STEP_COST, most: int = 256) -> int:
    """The width that covers the columns with the least work."""
    return min(range(most, 0, -DEPTH), key=lambda w: pl.cdiv(columns, w) * (w + step_cost))


def row_tiling(
    groups: tiles.Groups, all_rows: int, columns: int, width: int, steps: int
) -> tuple[jax.Array, Tiling]:
    """The input `table`, and tiles that cover each group's rows."""
    across = pl.cdiv(columns, width)
    paired = all_rows >= 2 * HEIGHT * groups.size.size
    height = HEIGHT * (1 + paired)
    rows, down = tiles.row_tiles(groups, all_rows, height, STRIPE)
    # A band has one expert's tiles, or that expert's matrix would be read for two bands.
    count = lax.max(rows.total, 1)
    band = ceil_div(count, ceil_div(count, _band(_BAND_BYTES, height, steps * DEPTH)))
    within = lax.rem(rows.place, band)
    top = jnp.arange(within.size, dtype=within.dtype) - within
    fields = top, lax.min(band, count - rows.place + within), *rows[:5]

    def tile(refs: Any, number: jax.Array) -> Tile:
        def read(i: jax.Array, *wanted: int) -> list[jax.Array]:
            return [refs.table[1 + i * len(fields) + field] for field in wanted]

        top, length = read(lax.div(number, across), 0, 1)
        i, j = _in_band(number, top, length, across)
        left, right, matrix, low, high = read(i, 2, 3, 4, 5, 6)
        own = jnp.where(matrix < 0, 0, steps)
        return Tile(own, matrix, right, j * width, low, high, left - right, right, high)

    table = jnp.concatenate([down[None], jnp.stack(fields, axis=1).ravel()])
    return table, Tiling(
        columns, width, paired, rows.left.size * across, lambda r: r.table[0] * across, tile
    )


def outer_tiling(
    groups: tiles.Groups,
    usual_rows: int,
    shape: tuple[int, int],
    width: int,
    paired: bool,
    depth: int = DEPTH,
) -> tuple[jax.Array, Tiling]:
    """The input `table`, and tiles that cover each group's matrix. A step takes `depth` rows."""
    height = HEIGHT * (1 + paired)
    down, across = pl.cdiv(shape[0], height), pl.cdiv(shape[1], width)
    count = groups.size.size * down * across
    band = _band(_OUTER_BAND_BYTES, height, usual_rows * DEPTH // depth)

    def tile(refs: Any, number: jax.Array) -> Tile:
        group = lax.div(number, down * across)
        number = lax.rem(number, down * across)
        top = lax.div(number, band * across) * band
        i, j = _in_band(number, top, lax.min(down - top, band), across)
        size, first, second = (refs.table[group, field] for field in range(3))
        steps = jnp.where(size > 0, ceil_div(lax.rem(first, STRIPE) + size, depth), 0)
        high = lax.min(shape[0] - i * height, height)
        return Tile(steps, group, i * height, j * width, jnp.int32(0), high, first, second, size)

    table = jnp.stack(groups[:3], axis=1)
    return table, Tiling(shape[1], width, paired, count, lambda _: jnp.int32(count), tile)


def gathered(tokens: jax.Array, index: jax.Array) -> dict[str, jax.Array]:
    """The inputs of a problem that gathers."""
    runs = tiles.folded_index(index, tokens).reshape(-1, HALF)
    return {"tokens": tiles.fold(tokens, 1), "index": jnp.pad(runs, [(0, WINDOW), (0, 0)])}


def load_bias(refs: Any, tile: Tile, columns: Sequence[jax.Array], width: int) -> list[jax.Array]:
    """The input `bias`, if there is one, from each of these columns. Past its end, some values.

    A deferred epilogue loads a piece ahead, or the tensor cores would idle while it waits.
    """
    if not hasattr(refs, "bias"):
        return []
    spans = (pl.ds(lax.min(column, refs.bias.shape[1] - width), width) for column in columns)
    return [memory.load_vector(refs.bias.at[tile.matrix, span], 1) for span in spans]


def with_bias(blocks: Sequence[jax.Array], bias: Sequence[jax.Array]) -> list[jax.Array]:
    """Adds what `load_bias` gave."""

    def add(block: jax.Array, vector: jax.Array) -> jax.Array:
        added = lax.broadcast_in_dim(vector.astype(jnp.float32), block.shape, (1,))
        return (block.astype(jnp.float32) + added).astype(block.dtype)

    return list(map(add, blocks, bias) if bias else blocks)


def _storing(
    out: jax.ShapeDtypeStruct,
    operands: jnp.dtype,
    partial_rows: bool = False,
    transposed: bool = False,
) -> Epilogue:
    """Writes tiles to `out`, after adding the input `bias` if there is one."""
    shape = (2, HALF, 128 // out.dtype.itemsize)
    buffers = memory.swizzled(shape, out.dtype)

    def start(refs: Any, tile: Tile) -> list[jax.Array]:
        return load_bias(refs, tile, [tile.column], shape[-1])

    def store(refs: Any, piece: Piece, bias: Any) -> Any:
        tile, (values,) = piece.tile, with_bias(piece.values, bias)
        result = values, refs.out.at[tile.matrix] if out.ndim == 3 else refs.out, piece.column
        wanted = tile.real & (piece.column < out.shape[-2 if transposed else -1])
        memory.await_buffers()
        if partial_rows:
            swizzled, plain = (ref.at[piece.half] for ref in refs.buffers)
            lax.cond(
                wanted & (tile.high - tile.low < HALF),
                lambda: memory.send_rows(plain, result, tile.row, tile.low, tile.high),
                lambda: memory.send([swizzled], [result], tile.row, wanted),
            )
        else:
            memory.send([refs.buffers.at[piece.half]], [result], tile.row, wanted, transposed)
        return start(refs, tile._replace(column=piece.column + shape[-1]))

    if partial_rows:
        buffers = plgpu.RefUnion(buffers, plgpu.SMEM(shape, out.dtype))
    size, wide = math.prod(shape) * out.dtype.itemsize, out.dtype != operands
    scratch = {"buffers": buffers}
    return Epilogue({"out": out}, scratch, size, shape[-1], store, start, not wide, wide)


def _pad(array: jax.Array, height: int, width: int) -> jax.Array:
    """Pads the last two axes to multiples of these."""
    padding = [(0, -array.shape[-2] % height), (0, -array.shape[-1] % width)]
    return jnp.pad(array, [(0, 0)] * (array.ndim - 2) + padding)


def _band(room: int, height: int, depth: int) -> int:
    """The most rows of tiles in a band."""
    return max(2, room // (2 * height * max(depth, 1)))


def _in_band(
    number: jax.Array, top: jax.Array, rows: jax.Array, across: int
) -> tuple[jax.Array, jax.Array]:
    within = number - top * across
    return top + lax.rem(within, rows), lax.div(within, rows)
