"""How the FP8 kernels' tiles reach global memory, in 16 bits or quantised."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_ep._common.quantization import E4M3
from jax_ep._experts.kernels.sm90 import memory, products
from jax_ep._experts.kernels.sm90.problem import BLOCK, DEPTH, HALF, Epilogue, Piece, Ref
from jax_ep._experts.kernels.sm90.quantizing import scale_and_inverse

_BUFFERS = (2, HALF, DEPTH)


def epilogue(outputs: Mapping[str, Any], dtype: jnp.dtype, columns: int, run: Any) -> Epilogue:
    """Each multiplier has a buffer for one strip of 16 bits, or for two of FP8."""
    views = memory.swizzled(_BUFFERS, dtype), memory.swizzled((2, *_BUFFERS), E4M3)
    scratch = {"buffers": plgpu.RefUnion(*views)}
    return Epilogue(outputs, scratch, 2 * math.prod(_BUFFERS), columns, run)


def borrowing(plain: Epilogue) -> Epilogue:
    """With an empty stage for each piece."""
    return plain._replace(load=lambda *given: plgpu.barrier_arrive(given[-1].barrier), loads=1)


def storing(out: jax.ShapeDtypeStruct, transposed: bool = False) -> Epilogue:
    """Writes tiles to `out`, after adding the input `bias` if there is one."""

    def store(refs: Any, piece: Piece, state: Any) -> Any:
        columns = [piece.column, piece.column + BLOCK]
        matrix = refs.out.at[piece.tile.matrix] if out.ndim == 3 else refs.out
        send_wide(refs, piece, biased(refs, piece, columns), matrix, columns, transposed)
        return state

    return borrowing(epilogue({"out": out}, out.dtype, 2 * BLOCK, store))


def spare(piece: Piece) -> list[Ref]:
    assert piece.stage is not None
    return [buffer.at[pl.ds(piece.half * HALF, HALF)] for buffer in piece.stage.spare]


def biased(refs: Any, piece: Piece, columns: Sequence[jax.Array]) -> list[list[jax.Array]]:
    """The two strips of each of a tile's blocks, which start at these columns."""
    starts = [column + offset for column in columns for offset in (0, DEPTH)]
    strips = products.with_bias(piece.values, products.load_bias(refs, piece.tile, starts, DEPTH))
    return [strips[:2], strips[2:]]


def send_wide(
    refs: Any, piece: Piece, blocks: Any, out: Ref, columns: Any, transposed: bool = False
) -> None:
    buffers = [refs.buffers[0].at[piece.half], *spare(piece)]
    for i, (strips, column) in enumerate(zip(blocks, columns, strict=True)):
        results = [(strip, out, column + j * DEPTH) for j, strip in enumerate(strips)]
        wanted = piece.tile.real & (column < out.shape[0 if transposed else 1])
        memory.send(buffers[2 * i : 2 * i + 2], results, piece.tile.row, wanted, transposed)


def send_quantized(
    refs: Any,
    piece: Piece,
    strips: Sequence[jax.Array],
    column: jax.Array,
    wanted: jax.Array,
    pending: int = 0,
) -> None:
    """Writes a block to `values` and `scales`. The last `pending` sends may go on."""
    largest = functools.reduce(jnp.maximum, (jnp.abs(strip).max(axis=1) for strip in strips))
    scale, inverse = scale_and_inverse(largest.astype(jnp.float32))
    inverse = lax.broadcast_in_dim(inverse, (HALF, DEPTH), (0,))
    divided = (strip.astype(jnp.float32) * inverse for strip in strips)
    results = [(x, refs.values, column + i * DEPTH) for i, x in enumerate(divided)]
    plgpu.wait_smem_to_gmem(pending, wait_read_only=True)
    buffers = [refs.buffers[1].at[piece.half, i] for i in range(2)]
    memory.send(buffers, results, piece.tile.row, wanted)
    target = refs.scales.at[lax.div(column, BLOCK), pl.ds(piece.tile.row, HALF)]
    pl.when(wanted)(lambda: memory.store_directly(target, scale))


def quantized_outputs(rows: int, columns: int) -> dict[str, Any]:
    """The scales are transposed, as the next kernel reads them."""
    scales = jax.ShapeDtypeStruct((columns // BLOCK, rows), jnp.float32)
    return {"values": jax.ShapeDtypeStruct((rows, columns), E4M3), "scales": scales}
