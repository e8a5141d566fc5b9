"""How a warpgroup reads a strip of an expert's weights: 64 output columns, a step at a time."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_ep._experts.kernels.decode import slots, unpack
from jax_ep._experts.kernels.decode.unpack import LINE, WIDTH
from jax_ep._experts.kernels.sm90 import caching, memory
from jax_ep._experts.kernels.sm90.problem import DEPTH, Ref

_FP8_BLOCK = 128


@dataclasses.dataclass(frozen=True)
class Strip:
    """Where one lies."""

    arrays: list[Ref]  # as `operands` gave them
    expert: jax.Array
    part: int  # of those in the arrays
    column: jax.Array  # within the part


class Floats:
    """For weights of [..., length, parts, columns], or without the parts."""

    depth, copies = DEPTH, 1  # of a step
    most_across = 2  # Memory gives 256 bytes in a row faster than 128.
    enough_rows = 32  # Spare rows cost nothing, and reading the weights again does.

    def __init__(self, w: jax.Array, length: int) -> None:
        self.dtype, self.length, self.columns = w.dtype, length, w.shape[-1]

    def operands(self, w: jax.Array, parts: int) -> list[jax.Array]:
        return [w.reshape(-1, self.length, parts * self.columns)]

    def least_stages(self, strips: int) -> int:
        """64 KiB, so that three blocks share an SM."""
        return 8 // strips

    def buffers(self, stages: int, strips: int) -> dict[str, Any]:
        return {"ring": memory.swizzled((stages, strips, DEPTH, WIDTH), self.dtype)}

    def open(self, refs: Any, i: int, strip: Strip) -> None:
        """There are no scales to fetch."""

    def load(self, strip: Strip, step: jax.Array, stage: Ref, barrier: Ref) -> None:
        span = pl.ds(step * DEPTH, DEPTH), pl.ds(strip.part * self.columns + strip.column, WIDTH)
        caching.read_once(strip.arrays[0].at[strip.expert, *span], stage, barrier)

    def pieces(
        self, refs: Any, at: jax.Array, i: jax.Array, step: jax.Array, depth: int
    ) -> Iterator[Any]:
        """Left operands of [64, 64], from strip i's first `depth` rows in the stage `at`."""
        yield refs.ring.at[at, i].transpose((1, 0))

    def finished(self, sums: jax.Array) -> jax.Array:
        return sums


class Packed:
    """The same for `QuantizedWeights`. A strip's scales stay in shared memory.

    Unpacking is what takes the time, so blocks are small and many.
    """

    depth, most_across, enough_rows = 256, 1, 16

    def __init__(self, w: Any, length: int) -> None:
        self.format, self.dtype, self.length = w.format, w.values.dtype, length
        self.columns, fp8 = w.shape[-1], w.format == "fp8"
        self.copies = 2 if fp8 else 1
        self.block = (_FP8_BLOCK, _FP8_BLOCK) if fp8 else (1, unpack.GROUP)
        shape = pl.cdiv(WIDTH, self.block[0]), w.scales.shape[-1]
        self.scales = jax.ShapeDtypeStruct(shape, jnp.float32 if fp8 else w.scales.dtype)

    def operands(self, w: Any, parts: int) -> list[jax.Array]:
        scales = w.scales.astype(self.scales.dtype).reshape(-1, w.scales.shape[-1])
        return [w.values.reshape(-1, parts * self.columns, w.values.shape[-1]), scales]

    def least_stages(self, strips: int) -> int:
        return 2

    def buffers(self, stages: int, strips: int) -> dict[str, Any]:
        lines = stages, strips, self.copies, WIDTH, LINE
        return {
            "ring": plgpu.SMEM(lines, self.dtype, transforms=unpack.SWIZZLE),
            "scales": plgpu.SMEM((strips, *self.scales.shape), self.scales.dtype),
        }

    def open(self, refs: Any, i: int, strip: Strip) -> None:
        (values, scales), height = strip.arrays, self.block[0]
        part = strip.expert * (values.shape[1] // self.columns) + strip.part
        row = part * pl.cdiv(self.columns, height) + lax.div(strip.column, height)
        mine = lax.axis_index("strip") == i
        pl.when(mine)(lambda: slots.fetch(scales, row, refs.scales.at[i]))

    def load(self, strip: Strip, step: jax.Array, stage: Ref, barrier: Ref) -> None:
        rows = pl.ds(strip.part * self.columns + strip.column, WIDTH)
        for i in range(self.copies):
            span = strip.expert, rows, pl.ds((step * self.copies + i) * LINE, LINE)
            caching.read_once(strip.arrays[0].at[span], stage.at[i], barrier)

    def pieces(
        self, refs: Any, at: jax.Array, i: jax.Array, step: jax.Array, depth: int
    ) -> Iterator[Any]:
        for start in range(0, depth, DEPTH):
            line, skip = divmod(start, self.depth // self.copies)
            block = step * (self.depth // self.block[1]) + start // self.block[1]
            line, scales = refs.ring.at[at, i, line], refs.scales.at[i]
            yield unpack.weights(self.format, line, skip, scales, block)

    def finished(self, sums: jax.Array) -> jax.Array:
        return sums * unpack.MXFP4_SHORTFALL if self.format == "mxfp4" else sums
