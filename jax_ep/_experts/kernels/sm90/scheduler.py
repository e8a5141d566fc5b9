"""The warp that hands a block its tiles.

Blocks take tiles from one counter. With fixed shares they would drift apart, and tiles with a
common operand would no longer find it in the L2 cache. It also lets the other blocks make up for
one whose SM another stream has taken.

All reads of tables happen here, because a load from global memory waits behind every gather that
its SM has started.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_ep._experts.kernels.sm90 import memory, ptx
from jax_ep._experts.kernels.sm90.problem import (
    HALF,
    HEIGHT,
    WINDOW,
    Problem,
    Ref,
    Tile,
    Tiling,
    remainder,
)

_AHEAD = 2  # tiles, and windows of the index
BYTES = _AHEAD * WINDOW * HALF * 4 + 2048


def scratch(problem: Problem, loaders: int) -> dict[str, Any]:
    return {
        "windows": plgpu.SMEM((_AHEAD, WINDOW, HALF), jnp.int32),
        "numbers": plgpu.SMEM((_AHEAD,), jnp.int32),
        "records": plgpu.SMEM((_AHEAD, len(Tile._fields)), jnp.int32),
        "claimed": plgpu.SMEM((_AHEAD, 2), jnp.int32),
        "posted": memory.barriers(_AHEAD, arrivals=1),
        "taken": memory.barriers(_AHEAD, arrivals=2, paired=problem.tiling.paired),
        "taken_by_loaders": memory.barriers(_AHEAD, arrivals=loaders),
        "window_full": memory.barriers(_AHEAD, arrivals=1),
        "window_empty": memory.barriers(_AHEAD, arrivals=2),
    }


def run(problem: Problem, refs: Any, block: jax.Array, blocks: int) -> None:
    """Posts this block's tiles, and then one with -1 steps."""
    tiling, total = problem.tiling, problem.tiling.total(refs)

    def draw(slot: jax.Array) -> jax.Array:
        ptx.claim(refs.counter, refs.numbers, slot)
        return refs.numbers[slot] + _AHEAD * blocks

    def passed_over(number: jax.Array) -> jax.Array:
        tile = functools.partial(tiling.tile, refs, number)
        real = (number >= 0) & (number < total)
        return lax.cond(real, lambda: _taken_along(tiling, tile()), lambda: number < 0)

    def claim(turn: jax.Array, slot: jax.Array) -> jax.Array:
        for barrier in (refs.taken, refs.taken_by_loaders):
            plgpu.barrier_wait(barrier.at[slot])
        if not tiling.paired:
            return draw(slot)

        @pl.when(refs.side == 0)
        def _() -> None:
            lax.while_loop(passed_over, lambda _: draw(slot), jnp.int32(-1))

        ptx.pass_on(refs.numbers, refs.claimed, slot, remainder(lax.div(turn, _AHEAD) + 1, 2))
        return refs.numbers[slot] + _AHEAD * blocks

    def post(state: tuple[Any, ...]) -> tuple[Any, ...]:
        _, turn, windows = state
        slot, fixed = remainder(turn, _AHEAD), turn * blocks + block
        number = lax.cond(turn < _AHEAD, lambda: fixed, lambda: claim(turn, slot))
        more = number < total
        tile = lax.cond(more, lambda: _own_part(tiling, refs, number), _no_tile)
        for field, value in enumerate(tile):
            refs.records[slot, field] = value
        plgpu.barrier_arrive(refs.posted.at[slot])
        if problem.gathers:
            first, count = problem.windows(tile)
            count = lax.select(more, count, jnp.int32(0))
            pl.loop(0, count)(lambda i: _load_window(refs, first + i * WINDOW, windows + i))
            windows += count
        return more, turn + 1, windows

    ptx.open_signals(refs.claimed, 1)
    start = jnp.bool_(True), jnp.int32(0), jnp.int32(0)
    _, turns, windows = lax.while_loop(lambda state: state[0], post, start)
    # No block may end while the other can still arrive at its barriers.
    for barrier in (refs.taken, refs.taken_by_loaders):
        memory.drain(barrier, lax.max(turns - _AHEAD, 0), turns - 1)
    memory.drain(refs.window_empty, lax.max(windows - _AHEAD, 0), windows)


def take(refs: Any, turn: jax.Array, taken: Ref) -> Tile:
    """Each multiplier and loader calls this for each turn, with its kind's barriers."""
    slot = remainder(turn, _AHEAD)
    plgpu.barrier_wait(refs.posted.at[slot])
    tile = Tile(*(refs.records[slot, field] for field in range(len(Tile._fields))))
    memory.synchronize()
    pl.when(tile.steps >= 0)(lambda: plgpu.barrier_arrive(taken.at[slot]))
    return tile


def take_window(refs: Any, number: jax.Array) -> Ref:
    plgpu.barrier_wait(refs.window_full.at[remainder(number, _AHEAD)])
    return refs.windows.at[remainder(number, _AHEAD)]


def release_window(refs: Any, number: jax.Array) -> None:
    plgpu.barrier_arrive(refs.window_empty.at[remainder(number, _AHEAD)])


def _own_part(tiling: Tiling, refs: Any, number: jax.Array) -> Tile:
    """A block's rows of a tile. If one block can hold all, the other takes the next columns.

    With half the multipliers at work, a tile would still take three quarters of the time.
    """
    tile = tiling.tile(refs, number)
    if not tiling.paired:
        return tile
    # A block's first tiles are fixed, and so cannot be passed over.
    tile = tile._replace(high=jnp.where(_taken_along(tiling, tile), 0, tile.high))
    alone = (tile.high <= HEIGHT) & (tile.column + tiling.width < tiling.columns)
    shared = tile.part(refs.side, jnp.where(tile.high > HEIGHT, HEIGHT, HALF))
    whole = tile._replace(column=tile.column + refs.side * tiling.width, alone=jnp.int32(1))
    return Tile(*(jnp.where(alone, *pair) for pair in zip(whole, shared, strict=True)))


def _taken_along(tiling: Tiling, tile: Tile) -> jax.Array:
    """By the tile of the columns before."""
    return (tile.high <= HEIGHT) & (lax.rem(tile.column, 2 * tiling.width) > 0)


def _no_tile() -> Tile:
    return Tile(jnp.int32(-1), *[jnp.int32(0)] * (len(Tile._fields) - 1))


def _load_window(refs: Any, first: jax.Array, number: jax.Array) -> None:
    slot = remainder(number, _AHEAD)
    pl.when(number >= _AHEAD)(lambda: plgpu.barrier_wait(refs.window_empty.at[slot]))
    runs = refs.index.at[pl.ds(first, WINDOW)]
    plgpu.copy_gmem_to_smem(runs, refs.windows.at[slot], refs.window_full.at[slot])
