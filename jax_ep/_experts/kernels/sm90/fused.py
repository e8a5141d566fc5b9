"""The kernels of `_experts.steps`. Groups are whole halves of a tile, and widths whole steps."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_ep._experts.kernels import tiles
from jax_ep._experts.kernels.sm90 import elementwise, low_rank, memory, products
from jax_ep._experts.kernels.sm90.pipeline import run
from jax_ep._experts.kernels.sm90.problem import (
    DEPTH,
    HALF,
    HEIGHT,
    Epilogue,
    Piece,
    Problem,
    Stage,
    Tile,
)

# Four stages leave room for three buffers of this width for each multiplier.
_NARROW = 32
# The derivative takes so many columns at a time, or a long one would run out of registers.
_STRIP = 32
ALIGNMENT = HALF


def obstacle(widths: Sequence[int], activate: Callable[..., jax.Array], parts: int) -> str | None:
    """Why these kernels cannot run a network of these widths, or None if they can."""
    if any(width % DEPTH for width in widths):
        return f"they need widths that are multiples of {DEPTH}"
    derivative = functools.partial(_value_and_gradients, activate)
    if not elementwise.can_run(derivative, 1 + parts, (HALF, widths[1])):
        return "they take only arithmetic, comparisons, exp, sigmoid and tanh in the activation"
    return None


def first_product(
    sizes: jax.Array,
    tokens: jax.Array,
    index: jax.Array,
    w_in: Sequence[jax.Array],
    bias: jax.Array | None,
    *lora: jax.Array | None,
    activate: Callable[..., jax.Array],
    parts: int,
    keep_hidden: bool,
) -> list[jax.Array]:
    inner, all_rows = sum(w.shape[-1] for w in w_in) // parts, index.size
    width = products.tile_width(inner, most=256 // parts)
    groups = tiles.product_groups(index[..., None], w_in[0], sizes, tails=False)
    table, tiling = products.row_tiling(groups, all_rows, inner, width, tokens.shape[-1] // DEPTH)
    # Each part is a matrix of its own, or a range of the only one's columns.
    places = [(f"w{i}", 0) if len(w_in) > 1 else ("w0", i * inner) for i in range(parts)]

    def load(refs: Any, tile: Tile, step: jax.Array, stage: Stage) -> None:
        for part, (name, start) in enumerate(places):
            span = pl.ds(step * DEPTH, DEPTH), pl.ds(start + tile.column, width)
            stage.load_b(getattr(refs, name).at[tile.matrix, *span], part)

    def start(refs: Any, tile: Tile) -> list[jax.Array]:
        columns = [tile.column + i * inner for i in range(parts)]
        return products.load_bias(refs, tile, columns, _NARROW)

    def activate_and_store(refs: Any, piece: Piece, added: Any) -> Any:
        tile, column, hidden = piece.tile, piece.column, products.with_bias(piece.values, added)
        (active,) = elementwise.run(activate, *(part.astype(jnp.float32) for part in hidden))
        results = [(active, refs.active, column)]
        if keep_hidden:
            results += [(part, refs.hidden, i * inner + column) for i, part in enumerate(hidden)]
        memory.await_buffers()
        buffers = [refs.buffers.at[piece.half, i] for i in range(len(results))]
        memory.send(buffers, results, tile.row, tile.real & (column < inner))
        return start(refs, tile._replace(column=column + _NARROW))

    inputs = {"table": table, **products.gathered(tokens, index)}
    inputs |= {f"w{i}": tiles.fold(w, 2) for i, w in enumerate(w_in)}
    if bias is not None:
        inputs["bias"] = tiles.fold(bias, 1)
    widths = {"active": inner} | ({"hidden": parts * inner} if keep_hidden else {})
    buffers = (2, 1 + parts * keep_hidden, HALF, _NARROW)
    epilogue = Epilogue(
        outputs={k: jax.ShapeDtypeStruct((all_rows, n), tokens.dtype) for k, n in widths.items()},
        scratch={"buffers": memory.swizzled(buffers, tokens.dtype)},
        scratch_bytes=2 * math.prod(buffers),
        columns=_NARROW,
        run=activate_and_store,
        start=start,
        deferred=True,
    )
    problem = Problem(
        name="experts_first_product",
        inputs=inputs,
        dtype=tokens.dtype,
        load=load,
        epilogue=epilogue,
        parts=parts,
        gathers=True,
        tiling=tiling,
    )
    return [out.reshape(*index.shape, -1) for out in run(low_rank.added(problem, *lora)).values()]


def row_product(
    sizes: jax.Array,
    rows: jax.Array,
    matrices: Sequence[jax.Array],
    bias: jax.Array | None,
    *lora: jax.Array | None,
    transposed: bool,
) -> list[jax.Array]:
    return [products.row_product(rows, matrices, bias, sizes, rows.dtype, transposed, lora=lora)]


def weight_gradient(
    sizes: jax.Array,
    tokens: jax.Array,
    index: jax.Array,
    rows: jax.Array,
    *,
    columns: range,
    transposed: bool,
) -> list[jax.Array]:
    return [products.outer_product(tokens, rows, sizes, rows.dtype, index, columns, transposed)]


def hidden_gradient(
    sizes: jax.Array,
    cotangents: jax.Array,
    index: jax.Array,
    w_out: jax.Array,
    hidden: jax.Array,
    weights: jax.Array,
    *lora: jax.Array | None,
    activate: Callable[..., jax.Array],
    parts: int,
) -> list[jax.Array]:
    inner, all_rows, dtype = w_out.shape[-2], index.size, hidden.dtype
    # A piece's saved values take the place of a, and of as many rows of b.
    width = max(products.tile_width(inner), HEIGHT)
    groups = tiles.product_groups(index[..., None], w_out, sizes, tails=False)
    table, tiling = products.row_tiling(groups, all_rows, inner, width, w_out.shape[-1] // DEPTH)

    def load(refs: Any, tile: Tile, step: jax.Array, stage: Stage) -> None:
        block = refs.w.at[tile.matrix, pl.ds(tile.column, width), pl.ds(step * DEPTH, DEPTH)]
        stage.load_b(block)

    def rows_of(tile: Tile) -> Any:
        return pl.ds(lax.min(tile.row, all_rows - HALF), HALF)

    def start(refs: Any, tile: Tile) -> tuple[jax.Array, jax.Array]:
        weight = memory.load_vector(refs.weights.at[rows_of(tile)], 0)
        return weight, memory.zeros((HALF,), jnp.float32)

    def load_hidden(refs: Any, tile: Tile, column: jax.Array, stage: Stage) -> None:
        for i, target in enumerate([stage.a, stage.b[0].at[:HEIGHT]][:parts]):
            block = refs.hidden.at[pl.ds(tile.row, HEIGHT), pl.ds(i * inner + column, DEPTH)]
            plgpu.copy_gmem_to_smem(block, target, stage.barrier)

    def differentiate(refs: Any, piece: Piece, state: Any) -> Any:
        assert piece.stage is not None
        (weight, dots), tile, column = state, piece.tile, piece.column
        mine = pl.ds(piece.half * HALF, HALF)
        buffers = [block.at[mine] for block in (piece.stage.a, *piece.stage.b)][:parts]
        arrays = [piece.values[0], *(buffer[...] for buffer in buffers)]
        wanted = tile.real & (column < inner)
        dots, weighted, *gradients = differentiated(activate, wanted, weight, dots, arrays, _STRIP)
        results = [(part, refs.hidden, i * inner + column) for i, part in enumerate(gradients)]
        results.append((weighted, refs.weighted, column))
        memory.await_buffers()
        piece.release()
        buffers.append(refs.buffers.at[piece.half])
        memory.send(buffers, results, tile.row, wanted)
        target = refs.dots.at[lax.div(tile.column, width), rows_of(tile)]
        last = column == tile.column + (width - DEPTH)
        pl.when(last & tile.real)(lambda: memory.store_directly(target, dots))
        return weight, dots

    buffers = (2, HALF, DEPTH)
    epilogue = Epilogue(
        outputs={
            "hidden": tiles.fold(hidden, 1),  # Its gradient takes its place.
            "weighted": jax.ShapeDtypeStruct((all_rows, inner), dtype),
            "dots": jax.ShapeDtypeStruct((pl.cdiv(inner, width), all_rows), jnp.float32),
        },
        scratch={"buffers": memory.swizzled(buffers, dtype)},
        scratch_bytes=2 * math.prod(buffers),
        columns=DEPTH,
        run=differentiate,
        load=load_hidden,
        loads=parts,
        start=start,
    )
    problem = Problem(
        name="experts_hidden_gradient",
        inputs={
            "table": table,
            **products.gathered(cotangents, index),
            "w": tiles.fold(w_out, 2),
            "weights": weights.ravel(),
        },
        dtype=dtype,
        load=load,
        epilogue=epilogue,
        b_transposed=True,
        gathers=True,
        tiling=tiling,
    )
    weighted, dots, d_hidden = run(low_rank.added(problem, *lora)).values()
    shape = index.shape
    return [d_hidden.reshape(*shape, -1), weighted.reshape(*shape, -1), dots.sum(0).reshape(shape)]


def differentiated(
    activate: Callable[..., jax.Array],
    wanted: jax.Array,
    weight: jax.Array,
    dots: jax.Array,
    arrays: Sequence[jax.Array],
    width: int,
) -> list[jax.Array]:
    """From a piece's product and saved parts: the dots, weight · a, and the parts' gradients."""
    derivative, dtype = functools.partial(_value_and_gradients, activate), arrays[0].dtype

    def work(dots: jax.Array, *arrays: jax.Array) -> Any:
        d_active, *saved = (array.astype(jnp.float32) for array in arrays)
        scale = lax.broadcast_in_dim(weight, d_active.shape, (0,))
        active, *gradients = elementwise.run(derivative, d_active * scale, *saved)
        # Padding has no weight, and the activation or its derivative may not be finite there.
        results = (jnp.where(scale == 0, 0, x).astype(dtype) for x in (active * scale, *gradients))
        return dots + (d_active * active).sum(axis=1), *results

    strips = []
    if jax.version.__version_info__ < (0, 11):
        width = DEPTH  # It cannot join strips again.
    for i in range(0, DEPTH, width):
        strip = [dots, *(array[:, i : i + width] for array in arrays)]
        # The branch keeps the compiler from starting on all strips at once.
        dots, *strip = lax.cond(wanted, work, lambda *same: same, *strip)
        strips.append(strip)
    return [dots, *(jnp.concatenate(s, axis=1) for s in zip(*strips, strict=True))]


def _value_and_gradients(
    activate: Callable[..., jax.Array], cotangent: jax.Array, *parts: jax.Array
) -> tuple[jax.Array, ...]:
    active, pull_back = jax.vjp(activate, *parts)
    return active, *pull_back(cotangent)
