"""What the multipliers do with FP8 operands.

Scales change with every step, and the tensor cores keep only about 14 bits of an FP8 sum. So each
step's product starts from zero, and is then scaled and added to a float32 total. Meanwhile the
other multiplier has the tensor cores. Two blocks' totals and one product take 192 registers, so no
epilogue can be deferred. It may write to a stage instead, which then drains during the next step.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_ep._experts.kernels.sm90 import memory, ptx
from jax_ep._experts.kernels.sm90.problem import (
    BLOCK,
    DEPTH,
    HALF,
    HEIGHT,
    Problem,
    Ref,
    Stage,
    Tile,
    remainder,
)
from jax_ep._experts.kernels.sm90.ring import Ring

LINE = 32  # A step's two scales of b are padded to so many, since a copy lands on whole lines.
STAGE_BYTES = 4 * (HEIGHT + LINE)


def wide_dtype(problem: Problem) -> jnp.dtype:
    """What the epilogue takes, which is that of its own buffers."""
    return problem.epilogue.scratch["buffers"].refs[0].dtype


def by_tile(scales: jax.Array, parts: int) -> jax.Array:
    """[L, blocks, steps] -> [L, tiles, steps, LINE], where a tile's two blocks come first."""
    count, blocks, steps = scales.shape
    if parts == 2:
        pairs = scales.reshape(count, 2, -1, steps).transpose(0, 2, 3, 1)
    else:
        pairs = jnp.pad(scales, [(0, 0), (0, blocks % 2), (0, 0)]).reshape(count, -1, 2, steps).mT
    return jnp.pad(pairs.astype(jnp.float32), [(0, 0)] * 3 + [(0, LINE - 2)])


def scratch(problem: Problem, operands: Mapping[str, Any]) -> dict[str, Any]:
    stages, dtype = operands["ring_a"].shape[0], wide_dtype(problem)
    shapes = {"ring_a": (stages, HEIGHT, DEPTH), "ring_b": (stages, 2, HEIGHT, DEPTH)}
    return {
        **{k: plgpu.RefUnion(operands[k], memory.swizzled(s, dtype)) for k, s in shapes.items()},
        "ring_a_scales": plgpu.SMEM((stages, HEIGHT), jnp.float32),
        "ring_b_scales": plgpu.SMEM((stages, LINE), jnp.float32),
        "released": plgpu.SMEM((stages, 2), jnp.int32),
    }


class ScaledRing(Ring):
    """Each warp releases a stage for itself, so that none waits for the others between products.

    Pallas' arrivals in a pair would also take a register for each place in the code that has one.
    """

    def open(self) -> None:
        super().open()
        ptx.open_signals(self.refs.released, 8 * (1 + self.problem.tiling.paired))

    def emptied(self, use: jax.Array, piece: bool = False) -> Stage:
        pl.when(use >= self.length)(lambda: self._await_release(use - self.length))
        return self._stage(remainder(use, self.length), piece)

    def release(self, use: jax.Array, wanted: jax.Array | bool) -> None:
        place, paired = remainder(use, self.length), self.problem.tiling.paired
        pl.when(wanted)(lambda: ptx.signal_blocks(self.refs.released, place, 1 + paired))

    def drain(self, uses: jax.Array) -> None:
        pl.loop(lax.max(uses - self.length, 0), uses)(self._await_release)

    def _await_release(self, use: jax.Array) -> None:
        parity = remainder(lax.div(use, self.length), 2)
        ptx.await_signal(self.refs.released, remainder(use, self.length), parity)

    def _stage(self, place: jax.Array, piece: bool) -> Stage:
        refs, ((a, spare_a), (b, spare_b)) = self.refs, (self.refs.ring_a, self.refs.ring_b)
        return Stage(
            a.at[place],
            [b.at[place, part] for part in range(self.problem.parts)],
            (refs.full_for_piece if piece else refs.full).at[place],
            scales=[refs.ring_a_scales.at[place], refs.ring_b_scales.at[place]],
            spare=[spare_a.at[place], spare_b.at[place, 0], spare_b.at[place, 1]],
        )


def product(ring: Ring, half: jax.Array, tile: Tile, use: jax.Array) -> list[jax.Array]:
    """Multiplies half a tile, and gives its two blocks."""
    mine = pl.ds(half * HALF, HALF)

    def settle_once(step: jax.Array) -> None:
        pl.when(step == 0)(lambda: settle(ring, use))

    def multiply(step: jax.Array, totals: Sequence[jax.Array]) -> list[jax.Array]:
        stage = ring.filled(use + step)
        of_rows = memory.load_vector(stage.scales[0].at[mine], 0)
        scales = [of_rows * stage.scales[1][i] for i in range(2)]
        blocks = [b.at[i : i + BLOCK] for b in stage.b for i in range(0, b.shape[0], BLOCK)]
        sums: list[jax.Array] = []
        for total, b, scale in zip(totals, blocks, scales, strict=True):
            if sums:
                settle_once(step)
            fresh = plgpu.ACC((HALF, BLOCK), jnp.float32)
            term = pl.run_scoped(functools.partial(_once, stage.a.at[mine], b), fresh)
            if sums:
                ring.release(use + step, True)
            term *= lax.broadcast_in_dim(scale, term.shape, (0,))
            # Or the compiler adds after the next product, and needs registers for both.
            sums.append(lax.optimization_barrier(total + term))
        return sums

    def stand_by(step: jax.Array) -> None:
        ring.filled(use + step)
        settle_once(step)
        ring.release(use + step, True)

    worked = lax.select(tile.real, tile.steps, jnp.int32(0))
    pl.loop(worked, tile.steps)(stand_by)
    totals = lax.fori_loop(0, worked, multiply, [memory.zeros((HALF, BLOCK), jnp.float32)] * 2)
    return [total.astype(wide_dtype(ring.problem)) for total in totals]


def settle(ring: Ring, use: jax.Array) -> None:
    """Frees the buffers of the last tile's last piece, which `use` comes after."""
    memory.await_buffers()
    if ring.problem.epilogue.loads:
        ring.release(use - 1, use > 0)


def cut(problem: Problem, blocks: Sequence[jax.Array]) -> list[list[jax.Array]]:
    """Each piece's values, in strips of 64 columns."""
    strips = [block[:, i : i + DEPTH] for block in blocks for i in range(0, BLOCK, DEPTH)]
    each = len(strips) // problem.pieces
    return [strips[i : i + each] for i in range(0, len(strips), each)]


def _once(a: Ref, b: Ref, accumulator: Ref) -> jax.Array:
    plgpu.wgmma(accumulator, a, b.transpose((1, 0)))
    return accumulator[...]
