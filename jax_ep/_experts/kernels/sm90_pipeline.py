"""The Mosaic GPU kernel that all three products share on Hopper.

In each block one warpgroup loads, and two multiply 64 rows of a tile each. The stages form one
ring over all of a block's tiles, so the next tile loads while this one is stored. Pallas'
`emit_pipeline_warp_specialized` can do that only with a static number of steps.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

Ref = Any

HEIGHT = 128  # Rows of a tile.
DEPTH = 64  # Contracted elements in a step; 128 bytes, the width of the swizzle.
STRIPE = 8  # Swizzled copies start at multiples of this many rows.

_HALF = HEIGHT // 2
_STAGE_BYTES = 192 * 1024
_LOADER = 2
# The grid has this many blocks for each SM. With one, a block that found its SM taken by another
# stream would run after all the others and double the time.
_WAVES = 8
# From JAX 0.12 on, a store with bank conflicts has to be asked for.
_unoptimized_store = getattr(plgpu, "store", None)


class Tile(NamedTuple):
    """One tile of the result, in scalars."""

    steps: jax.Array
    a_at: Callable[[Ref, jax.Array], Ref]  # An operand's block for a step.
    b_at: Callable[[Ref, jax.Array], Ref]
    out_at: Callable[[Ref], Ref]  # The matrix that the tile is part of.
    row: jax.Array
    column: jax.Array
    rows: tuple[jax.Array, jax.Array] | None = None  # Store only this range of the tile's rows.
    depth: tuple[jax.Array, jax.Array] | None = None  # Contract only this range.


class Problem(NamedTuple):
    name: str
    out: jax.ShapeDtypeStruct
    width: int  # Columns of a tile.
    a_transposed: bool
    b_transposed: bool
    most_tiles: int
    num_tiles: Callable[[Ref], jax.Array]  # Of the table.
    tile: Callable[[Ref, jax.Array], Tile]  # Of the table and an index.


class _Ring(NamedTuple):
    a: Ref
    b: Ref
    full: Ref  # A stage is ready to be multiplied.
    empty: Ref  # Both multipliers have finished with a stage.
    landed: Ref  # A stage that needs masking has arrived.

    def stage(self, count: jax.Array) -> jax.Array:
        return lax.rem(count, self.a.shape[0])


def run(problem: Problem, table: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    """Computes every tile of the problem."""
    sms = getattr(jax.local_devices()[0], "core_count", 132)  # Any number gives the same result.
    blocks = min(problem.most_tiles, _WAVES * sms)
    stages = _STAGE_BYTES // ((HEIGHT + problem.width) * DEPTH * a.dtype.itemsize)
    a_block = (DEPTH, HEIGHT) if problem.a_transposed else (HEIGHT, DEPTH)
    b_block = (problem.width, DEPTH) if problem.b_transposed else (DEPTH, problem.width)
    # Two buffers for each multiplier.
    staging = (2, 2, _HALF, 128 // problem.out.dtype.itemsize)

    def kernel(table: Ref, a: Ref, b: Ref, out: Ref, buffers: Ref, *scratch: Ref) -> None:
        ring, block, role = _Ring(*scratch), lax.axis_index("block"), lax.axis_index("role")
        rounds = lax.div(problem.num_tiles(table) - block + (blocks - 1), blocks)

        def each_tile(visit: Callable[[Tile, jax.Array], None]) -> jax.Array:
            def one(index: jax.Array, count: jax.Array) -> jax.Array:
                tile = problem.tile(table, block + index * blocks)
                visit(tile, count)
                return count + tile.steps

            return lax.fori_loop(0, rounds, one, jnp.int32(0))

        def load() -> None:
            plgpu.set_max_registers(56, action="decrease")
            count = each_tile(functools.partial(_load, ring, a, b))

            @pl.loop(jnp.maximum(count - stages, 0), count)
            def _(last: jax.Array) -> None:
                plgpu.barrier_wait(ring.empty.at[ring.stage(last)])

        def multiply() -> None:
            plgpu.set_max_registers(224, action="increase")
            each_tile(functools.partial(_multiply, problem, ring, role, buffers, out))
            plgpu.wait_smem_to_gmem(0)

        lax.cond(role == _LOADER, load, multiply)

    return plgpu.kernel(
        kernel,
        out_type=problem.out,
        scratch_types=[
            plgpu.RefUnion(
                _swizzled(staging, problem.out.dtype), plgpu.SMEM(staging, problem.out.dtype)
            ),
            _swizzled((stages, *a_block), a.dtype),
            _swizzled((stages, *b_block), b.dtype),
            plgpu.Barrier(num_arrivals=2, num_barriers=stages),
            plgpu.Barrier(num_arrivals=2, num_barriers=stages),
            plgpu.Barrier(num_arrivals=2),
        ],
        grid=(blocks,),
        grid_names=("block",),
        num_threads=3,
        thread_name="role",
        kernel_name=problem.name,
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, reduction_scratch_bytes=0
        ),
    )(table, a, b)


def _swizzled(shape: tuple[int, ...], dtype: jnp.dtype) -> Any:
    tiling = plgpu.TilingTransform((STRIPE, 128 // dtype.itemsize))
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(128)))


def _load(ring: _Ring, a: Ref, b: Ref, tile: Tile, count: jax.Array) -> None:
    @pl.loop(0, tile.steps)
    def _(step: jax.Array) -> None:
        stage = ring.stage(count + step)
        pl.when(count + step >= ring.a.shape[0])(lambda: plgpu.barrier_wait(ring.empty.at[stage]))

        def copy(barrier: Ref) -> None:
            plgpu.copy_gmem_to_smem(tile.a_at(a, step), ring.a.at[stage], barrier)
            plgpu.copy_gmem_to_smem(tile.b_at(b, step), ring.b.at[stage], barrier)

        if tile.depth is None:
            copy(ring.full.at[stage])
            return
        low, high = (bound - step * DEPTH for bound in tile.depth)

        def copy_and_mask() -> None:
            copy(ring.landed)
            plgpu.barrier_wait(ring.landed)
            # Both sides, by select: a zero on one side would not cancel a NaN on the other.
            for operand in (ring.a, ring.b):
                _keep_rows(operand.at[stage], low, high)
            plgpu.commit_smem()
            for _ in range(2):  # In place of the two copies.
                plgpu.barrier_arrive(ring.full.at[stage])

        lax.cond((low > 0) | (high < DEPTH), copy_and_mask, lambda: copy(ring.full.at[stage]))


def _keep_rows(block: Ref, low: jax.Array, high: jax.Array) -> None:
    # In pieces, since the loader has few registers.
    @pl.loop(0, block.shape[1] // DEPTH)
    def _(index: jax.Array) -> None:
        piece = block.at[:, pl.ds(index * DEPTH, DEPTH)]
        row = plgpu.broadcasted_iota(jnp.int32, piece.shape, 0, layout=plgpu.Layout.WGMMA)
        values = piece[...]
        piece[...] = jnp.where((row >= low) & (row < high), values, 0)


def _multiply(
    problem: Problem,
    ring: _Ring,
    half: jax.Array,
    buffers: Ref,
    out: Ref,
    tile: Tile,
    count: jax.Array,
) -> None:
    mine = pl.ds(half * _HALF, _HALF)

    def release(step: jax.Array) -> None:
        pl.when(step >= 0)(lambda: plgpu.barrier_arrive(ring.empty.at[ring.stage(count + step)]))

    def accumulate(total: Ref) -> jax.Array:
        @pl.loop(0, tile.steps)
        def _(step: jax.Array) -> None:
            stage = ring.stage(count + step)
            plgpu.barrier_wait(ring.full.at[stage])
            a, b = ring.a.at[stage], ring.b.at[stage]
            a = a.at[:, mine].transpose((1, 0)) if problem.a_transposed else a.at[mine]
            plgpu.wgmma(total, a, b.transpose((1, 0)) if problem.b_transposed else b)
            plgpu.wgmma_wait(1)
            release(step - 1)

        return total[...]

    def compute(rows: tuple[jax.Array, ...] | None) -> None:
        values = pl.run_scoped(accumulate, plgpu.ACC((_HALF, problem.width), jnp.float32))
        release(tile.steps - 1)
        _store(values, buffers, half, tile.out_at(out), tile.row + half * _HALF, tile.column, rows)

    def stand_by() -> None:
        @pl.loop(0, tile.steps)
        def _(step: jax.Array) -> None:
            plgpu.barrier_wait(ring.full.at[ring.stage(count + step)])
            release(step)

    if tile.rows is None:
        compute(None)
    else:
        low, high = (jnp.clip(bound - half * _HALF, 0, _HALF) for bound in tile.rows)
        lax.cond(high > low, lambda: compute((low, high)), stand_by)


def _store(
    values: jax.Array,
    buffers: Ref,
    half: jax.Array,
    out: Ref,
    row: jax.Array,
    column: jax.Array,
    rows: tuple[jax.Array, ...] | None,
) -> None:
    """Stores `values`, or a range of their rows, as far as they are inside `out`."""
    swizzled, plain = buffers
    width = plain.shape[-1]

    def through(staging: Ref, pieces: list[tuple[Any, int, jax.Array | bool]]) -> None:
        for index, first in enumerate(range(0, values.shape[1], width)):
            # A tile has an even number of chunks, so the buffers alternate across tiles too.
            buffer = staging.at[half, index % 2]
            plgpu.wait_smem_to_gmem(1, wait_read_only=True)
            chunk = values[:, first : first + width].astype(out.dtype)
            if staging is plain and _unoptimized_store:
                _unoptimized_store(buffer, chunk, optimized=False)
            else:
                buffer[...] = chunk
            plgpu.commit_smem()
            # Pallas checks bounds on loads, but not on all stores. A chunk is wholly in or out.
            inside = (row < out.shape[0]) & (column + first < out.shape[1])
            for start, length, wanted in pieces:
                target = out.at[pl.ds(row + start, length), pl.ds(column + first, width)]
                source = buffer.at[pl.ds(start, length)]
                plgpu.copy_smem_to_gmem(source, target, inside & wanted, commit_group=False)
            plgpu.commit_smem_to_gmem_group()

    def whole() -> None:
        through(swizzled, [(0, _HALF, True)])

    if rows is None:
        whole()
        return
    low, number = rows[0], rows[1] - rows[0]

    def part() -> None:
        # A copy's shape is static, so there is one for each binary digit of the number of rows.
        digits = [1 << bit for bit in range(_HALF.bit_length() - 1)]
        through(plain, [(low + (number & (d - 1)), d, (number & d) != 0) for d in digits])

    lax.cond(number == _HALF, whole, part)
