"""The FP8 operands of the weights' gradients. Rows are contracted there, and so must come last.

Each group is cut into runs of 128 rows, and a kernel transposes each block of 128 of their columns.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_ep._common.quantization import E4M3, SMALLEST_SCALE, Quantized
from jax_ep._experts.kernels import tiles
from jax_ep._experts.kernels.sm90 import memory, ptx
from jax_ep._experts.kernels.sm90.problem import BLOCK, HALF, Ref
from jax_ep._experts.kernels.sm90.quantizing import for_blocks, scale_and_inverse

_SQUARE = (BLOCK, BLOCK)


class Runs(NamedTuple):
    first: jax.Array  # int32[J]: a run's first row, or -1 if the run is not used
    tokens: jax.Array  # int32[J, 128]: which token each row is, or -1


def cut(sizes: jax.Array, index: jax.Array, tokens: jax.Array) -> tuple[tiles.Groups, Runs]:
    """The groups as they lie among the runs' rows. An empty one has a run of zeros."""
    groups = tiles.outer_groups(index[..., None], index[..., None], sizes)
    filled = jnp.maximum(groups.size, 1)
    runs, _ = tiles.row_tiles(groups._replace(size=filled), index.size + sizes.size, BLOCK, 1)
    rows = runs.left[:, None] + jnp.arange(BLOCK, dtype=jnp.int32)
    real = rows < (groups.left + groups.size)[runs.matrix, None]
    index = jnp.where(real, jnp.take(tiles.folded_index(index, tokens), rows, mode="clip"), -1)
    padded = filled + -filled % BLOCK
    starts = jnp.cumsum(padded, dtype=jnp.int32) - padded
    first = jnp.where(runs.high > 0, runs.left, -1)
    return groups._replace(size=padded, left=starts, right=starts), Runs(first, index)


def of_rows(runs: Runs, rows: jax.Array, columns: range) -> Quantized:
    """Values of [J, columns, 128], and scales of [J, columns]."""

    def turn(run: jax.Array, column: jax.Array, first: jax.Array, *refs: Ref) -> None:
        index, source, values, scales, block, buffer, landed = refs
        box = pl.ds(first, BLOCK), pl.ds(columns.start + column, BLOCK)
        plgpu.copy_gmem_to_smem(source.at[box], block, landed)
        real = lax.broadcast_in_dim(memory.load_vector(index.at[run], 1), _SQUARE, (1,)) >= 0
        plgpu.barrier_wait(landed)
        whole = jnp.where(real, memory.load_transposed(block).astype(jnp.float32), 0)
        scale, inverse = scale_and_inverse(jnp.abs(whole).max(axis=1))
        buffer[...] = (whole * lax.broadcast_in_dim(inverse, _SQUARE, (0,))).astype(E4M3)
        memory.store_directly(scales.at[run, pl.ds(column, BLOCK)], scale)
        _send(buffer, values.at[run, pl.ds(column, BLOCK)])

    scales = jax.ShapeDtypeStruct((len(runs.first), len(columns)), jnp.float32)
    scratch = memory.swizzled(_SQUARE, rows.dtype), memory.swizzled(_SQUARE, E4M3), plgpu.Barrier()
    inputs = runs.tokens, tiles.fold(rows, 1)
    found = _each_block("rows", turn, runs, len(columns), inputs, [scales], scratch)
    return Quantized(*found)


def of_tokens(runs: Runs, tokens: Quantized) -> Quantized:
    """Values of [J, H, 128], and scales of [J, H / 128]."""
    at = jnp.asarray(tiles.fold(tokens.scales, 1)).at[runs.tokens]
    own = at.get(mode="fill", fill_value=SMALLEST_SCALE, wrap_negative_indices=False).mT
    scales = own.max(2)

    def turn(run: jax.Array, column: jax.Array, first: jax.Array, *refs: Ref) -> None:
        index, source, ratios, values, rows, block, wide, signals, landed = refs
        plgpu.copy_gmem_to_smem(index.at[run], rows, landed)
        ratio = memory.load_vector(ratios.at[run, lax.div(column, BLOCK)], 1)
        plgpu.warp_map(lambda warp: pl.when(warp == 0)(lambda: ptx.open_signals(signals, 64)))
        plgpu.barrier_wait(landed)
        memory.synchronize()

        def gather(warp: jax.Array) -> None:
            ptx.gather(source, rows, warp, column, block.at[pl.ds(warp * HALF, HALF)], 1)
            ptx.signal(signals, jnp.int32(0))

        plgpu.warp_map(lambda warp: pl.when(warp < 2)(lambda: gather(warp)))
        ptx.await_signal(signals, jnp.int32(0), jnp.int32(0))
        wide[...] = block[...].astype(wide.dtype)  # Only 16 bits can be transposed.
        whole = memory.load_transposed(wide).astype(jnp.float32)
        block[...] = (whole * lax.broadcast_in_dim(ratio, _SQUARE, (1,))).astype(E4M3)
        _send(block, values.at[run, pl.ds(column, BLOCK)])

    scratch = (
        plgpu.SMEM((2, HALF), jnp.int32),
        memory.swizzled(_SQUARE, E4M3),
        memory.swizzled(_SQUARE, jnp.dtype(jnp.float16)),
        plgpu.SMEM((1, 2), jnp.int32),
        plgpu.Barrier(),
    )
    source = tiles.fold(tokens.values, 1)
    inputs = runs.tokens.reshape(-1, 2, HALF), source, own / scales[..., None]
    # Many runs want each token, and find its block in the L2 cache if they follow one another.
    width = source.shape[1]
    (values,) = _each_block("tokens", turn, runs, width, inputs, [], scratch, by_column=True)
    return Quantized(values, scales)


def _send(buffer: Ref, target: Ref) -> None:
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(buffer, target)
    memory.await_buffers()


def _each_block(
    name: str,
    turn: Callable[..., None],
    runs: Runs,
    width: int,
    inputs: Sequence[jax.Array],
    outputs: Sequence[jax.ShapeDtypeStruct],
    scratch: Sequence[Any],
    by_column: bool = False,
) -> list[jax.Array]:
    """Calls `turn(run, column, first row, *inputs, values, *outputs, *scratch)`."""
    count, across = len(runs.first), width // BLOCK

    def kernel(firsts: Ref, *refs: Ref) -> None:
        number, inner = lax.axis_index("block"), count if by_column else across
        run, block = (lax.div(number, inner), lax.rem(number, inner))[:: -1 if by_column else 1]
        first = firsts[run]
        pl.when(first >= 0)(lambda: turn(run, block * BLOCK, first, *refs))

    values = jax.ShapeDtypeStruct((count, width, BLOCK), E4M3)
    call = for_blocks(f"runs_of_{name}", kernel, count * across, [values, *outputs], scratch)
    return call(runs.first, *inputs)
