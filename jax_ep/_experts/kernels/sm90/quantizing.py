"""Rounds matrices to FP8 in one pass. XLA would read them twice, and this runs in every step."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_ep._common.quantization import E4M3, SMALLEST_SCALE
from jax_ep._experts.kernels import tiles
from jax_ep._experts.kernels.sm90 import memory
from jax_ep._experts.kernels.sm90.problem import BLOCK, Ref


def scale_and_inverse(largest: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A block that is not finite gets a scale that makes every product with it NaN."""
    scale = jnp.maximum(largest * (1 / 448), SMALLEST_SCALE) + largest * 0
    root = lax.rsqrt(scale)  # Division would call a subroutine.
    return scale, root * root


def for_blocks(
    name: str,
    kernel: Callable[..., None],
    count: int,
    outputs: Sequence[jax.ShapeDtypeStruct],
    scratch: Sequence[Any],
) -> Callable[..., Any]:
    """Runs `kernel` in one warpgroup for each of `count` places along the axis "block"."""
    return plgpu.kernel(
        kernel,
        out_type=list(outputs),
        scratch_types=list(scratch),
        grid=(count,),
        grid_names=("block",),
        kernel_name=f"experts_fp8_{name}",
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, approx_math=True
        ),
    )


def fp8_matrices(sizes: jax.Array, matrices: jax.Array, *, transposed: bool) -> list[jax.Array]:
    source = tiles.fold(matrices, 2)
    shape = source.shape if transposed else (len(source), *source.shape[:0:-1])
    counts = (len(source), shape[1] // BLOCK, shape[2] // BLOCK)

    def kernel(w: Ref, values: Ref, scales: Ref, block: Ref, buffer: Ref, landed: Ref) -> None:
        number = lax.axis_index("block")
        matrix, across = lax.div(number, counts[1] * counts[2]), lax.rem(number, counts[2])
        down = lax.rem(lax.div(number, counts[2]), counts[1])
        box = pl.ds(down * BLOCK, BLOCK), pl.ds(across * BLOCK, BLOCK)
        plgpu.copy_gmem_to_smem(w.at[matrix, *box[:: 1 if transposed else -1]], block, landed)
        plgpu.barrier_wait(landed)
        whole = block[...] if transposed else memory.load_transposed(block)
        scale, inverse = scale_and_inverse(
            jnp.abs(whole).max(axis=1).astype(jnp.float32).max(axis=0)
        )
        buffer[...] = (whole.astype(jnp.float32) * inverse).astype(E4M3)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(buffer, values.at[matrix, *box])
        scales[number] = scale
        memory.await_buffers()

    count, square = math.prod(counts), (BLOCK, BLOCK)
    outputs = jax.ShapeDtypeStruct(shape, E4M3), jax.ShapeDtypeStruct((count,), jnp.float32)
    scratch = memory.swizzled(square, source.dtype), memory.swizzled(square, E4M3), plgpu.Barrier()
    values, scales = for_blocks("matrices", kernel, count, outputs, scratch)(source)
    leading = matrices.shape[:-2]
    results = values.reshape(*leading, *shape[1:]), scales.reshape(*leading, *counts[1:])
    return [jnp.broadcast_to(x, (*sizes.shape, *x.shape[-2:])) for x in results]
