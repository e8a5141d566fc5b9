"""The kernel that all products share.

A block has three warpgroups. Two multiply 64 rows of a tile each. Of the third, one warp finds the
tiles, one starts bulk copies, and two gather. The stages form one ring over all of a block's tiles,
so the next tile loads while this one is finished. Pallas' `emit_pipeline_warp_specialized` can do
that only with a static number of steps.
"""

import functools
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import freeze, lax, new_ref
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_ep._experts.kernels.sm90 import memory, ptx, scaled, scheduler
from jax_ep._experts.kernels.sm90.problem import (
    DEPTH,
    HALF,
    HEIGHT,
    WINDOW,
    Piece,
    Problem,
    Ref,
    Tile,
    ceil_div,
    remainder,
)
from jax_ep._experts.kernels.sm90.ring import Ring

_SHARED_BYTES = 227 * 1024
_MOST_STAGES = 6
_WARPGROUPS = 3


def multiprocessors() -> int:
    return getattr(jax.local_devices()[0], "core_count", 132)  # Any number gives the same result.


def run(problem: Problem) -> dict[str, jax.Array]:
    """Computes every tile of the problem, and returns its outputs."""
    tiling, epilogue = problem.tiling, problem.epilogue
    blocks = min(tiling.most, multiprocessors() // (1 + tiling.paired))
    a = (DEPTH, HEIGHT) if problem.a_transposed else (HEIGHT, problem.depth)
    b = (tiling.width, problem.depth) if problem.b_transposed else (DEPTH, tiling.width)
    stage_bytes = (math.prod(a) + problem.parts * math.prod(b)) * problem.dtype.itemsize
    room = _SHARED_BYTES - epilogue.scratch_bytes - scheduler.BYTES
    stages = min(room // (stage_bytes + problem.scaled * scaled.STAGE_BYTES), _MOST_STAGES)
    copies = problem.parts + (not problem.gathers or problem.last_steps > 0) + 2 * problem.scaled
    operands = {
        "ring_a": memory.swizzled((stages, *a), problem.dtype),
        "ring_b": memory.swizzled((stages, problem.parts, *b), problem.dtype),
    }
    scratch = {
        **(scaled.scratch(problem, operands) if problem.scaled else operands),
        **epilogue.scratch,
        **scheduler.scratch(problem, loaders=1 + 2 * problem.gathers),
        "signals": plgpu.SMEM((stages, 2), jnp.int32),
        "full": memory.barriers(stages, copies),
        "full_for_piece": memory.barriers(stages, max(epilogue.loads, 1)),
        "empty": memory.barriers(stages, 2, tiling.paired),
        "landed": memory.barriers(1, 2),  # for a loader that edits what it has loaded
    }
    outputs = {k: x for k, x in epilogue.outputs.items() if isinstance(x, jax.ShapeDtypeStruct)}
    changed = {k: new_ref(x) for k, x in epilogue.outputs.items() if k not in outputs}
    names = [*problem.inputs, *outputs, *scratch]

    def kernel(*given: Ref) -> None:
        refs = SimpleNamespace(**dict(zip(names, given, strict=True)), **changed)
        refs.counter = pl.get_global(plgpu.SemaphoreType.REGULAR(()))
        refs.side = lax.axis_index("pair") if tiling.paired else 0
        ring = (scaled.ScaledRing if problem.scaled else Ring)(problem, refs)
        block = lax.axis_index("block")

        def schedule() -> None:
            ring.open()
            scheduler.run(problem, refs, block, blocks)

        def support(warp: jax.Array) -> None:
            pl.when(warp == 0)(schedule)
            pl.when(warp == 1)(lambda: _copy(ring))
            if problem.gathers:
                pl.when(warp >= 2)(lambda: _gather(ring, warp - 2))

        _take_roles(functools.partial(_multiply, ring), support)

    call = plgpu.kernel(
        kernel,
        out_type=list(outputs.values()),
        scratch_types=list(scratch.values()),
        grid=(blocks,),
        grid_names=("block",),
        cluster=(2,) * tiling.paired,
        cluster_names=("pair",) * tiling.paired,
        num_threads=_WARPGROUPS,
        thread_name="role",
        kernel_name=problem.name,
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            reduction_scratch_bytes=0,
            approx_math=True,
            # Every hand-over of shared memory goes through a barrier, a commit or a wait.
            unsafe_no_auto_barriers=True,
        ),
    )
    if changed and jax.version.__version_info__ < (0, 11):
        call = getattr(call, "fun", call)  # Its `custom_vmap` cannot close over a ref.
    results = call(*problem.inputs.values())
    return dict(zip(outputs, results, strict=True)) | {k: freeze(x) for k, x in changed.items()}


def _take_roles(multiply: Callable[..., None], support: Callable[..., None]) -> None:
    """Runs `multiply(half)` in two warpgroups, and `support(warp)` in each warp of the third."""
    role = lax.axis_index("role")

    def multiplier() -> None:
        plgpu.set_max_registers(232, action="increase")
        multiply(role)

    def warps() -> None:
        plgpu.set_max_registers(40, action="decrease")
        plgpu.warp_map(support)

    lax.cond(role < 2, multiplier, warps)


def _each_tile(refs: Any, taken: Ref, visit: Callable[[Tile, Any], Any], state: Any) -> Any:
    def turn(carried: tuple[Any, ...]) -> tuple[Any, ...]:
        number, tile, state = carried
        state = visit(tile, state)
        return number + 1, scheduler.take(refs, number + 1, taken), state

    start = jnp.int32(0), scheduler.take(refs, jnp.int32(0), taken), state
    return lax.while_loop(lambda carried: carried[1].steps >= 0, turn, start)[2]


def _copy(ring: Ring) -> None:
    problem, refs, epilogue = ring.problem, ring.refs, ring.problem.epilogue

    def visit(tile: Tile, use: jax.Array) -> jax.Array:
        @pl.loop(0, tile.steps)
        def _(i: jax.Array) -> None:
            shared = tile.alone == 0 if problem.tiling.paired else None
            problem.load(refs, tile, i, ring.emptied(use + i)._replace(shared=shared))

        use += tile.steps
        if (load := epilogue.load) is None:
            return use

        @pl.loop(0, problem.pieces)
        def _(i: jax.Array) -> None:
            load(refs, tile, tile.column + i * epilogue.columns, ring.emptied(use + i, piece=True))

        return use + problem.pieces

    uses = _each_tile(refs, refs.taken_by_loaders, visit, jnp.int32(0))
    ring.drain(uses)


def _gather(ring: Ring, half: jax.Array) -> None:
    """Loads one multiplier's part of a."""
    problem, refs, mine = ring.problem, ring.refs, pl.ds(half * HALF, HALF)

    def start(tile: Tile, window: Ref, step: jax.Array, a: Ref) -> None:
        if problem.a_transposed:
            ptx.gather(refs.tokens, window, remainder(step, WINDOW), tile.row, a.at[:, mine], 2)
        else:
            ptx.gather(refs.tokens, window, half, step * problem.depth, a.at[mine], 1)

    def visit(whole: Tile, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        (use, windows), tile, count = state, whole.part(half, HALF), problem.windows(whole)[1]
        uses = tile.steps + problem.pieces * bool(problem.epilogue.loads)

        @pl.loop(0, count)
        def _(i: jax.Array) -> None:
            window = scheduler.take_window(refs, windows + i)

            @pl.loop(i * WINDOW, lax.select(i + 1 < count, (i + 1) * WINDOW, uses))
            def _(step: jax.Array) -> None:
                a = ring.emptied(use + step).a
                wanted = tile.real & (step < tile.steps - problem.last_steps)
                pl.when(wanted)(lambda: start(tile, window, step, a))
                ptx.signal(refs.signals, remainder(use + step, ring.length))

            scheduler.release_window(refs, windows + i)

        return use + uses, windows + count

    uses, _ = _each_tile(refs, refs.taken_by_loaders, visit, (jnp.int32(0), jnp.int32(0)))
    ring.drain(uses)


def _multiply(ring: Ring, half: jax.Array) -> None:
    problem, refs, epilogue = ring.problem, ring.refs, ring.problem.epilogue

    def finish(tile: Tile, values: Any, state: Any, use: Any, before: Callable[..., None]) -> None:
        def one(i: jax.Array, carried: tuple[Any, Any]) -> tuple[Any, Any]:
            left, state = carried
            before(i, problem.pieces)
            stage = ring.filled(use + i, piece=True) if epilogue.loads else None
            release = functools.partial(ring.release, use + i - 1, i > 0)
            piece = Piece(half, tile, tile.column + i * epilogue.columns, left[0], stage, release)
            # Registers cannot be indexed, so they move up. Unrolling takes far longer to compile.
            return [*left[1:], left[-1]], epilogue.run(refs, piece, state)

        lax.fori_loop(0, problem.pieces, one, (values, state))

    def cut(values: Sequence[jax.Array]) -> list[list[jax.Array]]:
        starts = range(0, problem.tiling.width, epilogue.columns)
        return [[part[:, i : i + epilogue.columns] for part in values] for i in starts]

    def at_once(whole: Tile, use: jax.Array) -> jax.Array:
        tile = whole.part(half, HALF)
        state = epilogue.start(refs, tile)
        values = _product(ring, half, tile, use, lambda share: share(0, 1))
        use += tile.steps
        finish(tile, cut(values), state, use, lambda *_: None)
        if epilogue.loads:
            use += problem.pieces
            memory.await_buffers()
            ring.release(use - 1, True)
        return use

    def deferred(carried: tuple[Any, ...]) -> tuple[Any, ...]:
        # The threads are idle while the tensor cores work, so they finish the tile before.
        turn, use, done, values = carried
        tile = scheduler.take(refs, turn, refs.taken).part(half, HALF)
        between = functools.partial(finish, done, values, epilogue.start(refs, done), use)
        values = _product(ring, half, tile._replace(steps=lax.max(tile.steps, 0)), use, between)
        return turn + 1, use + tile.steps, tile, cut(values)

    def in_fp8(whole: Tile, use: jax.Array) -> jax.Array:
        tile = whole.part(half, HALF)
        state = epilogue.start(refs, tile)
        values = scaled.product(ring, half, tile, use)
        finish(tile, scaled.cut(problem, values), state, use + tile.steps, lambda *_: None)
        return use + tile.steps + problem.pieces * bool(epilogue.loads)

    if problem.scaled:
        scaled.settle(ring, _each_tile(refs, refs.taken, in_fp8, jnp.int32(0)))
    elif epilogue.deferred:
        zero, values = jnp.int32(0), memory.zeros((HALF, problem.tiling.width), problem.dtype)
        start = zero, zero, Tile(*[zero] * len(Tile._fields)), cut([values] * problem.parts)
        lax.while_loop(lambda carried: carried[2].steps >= 0, deferred, start)
    else:
        _each_tile(refs, refs.taken, at_once, jnp.int32(0))
    plgpu.wait_smem_to_gmem(0)


def _product(
    ring: Ring, half: jax.Array, tile: Tile, use: jax.Array, schedule: Callable[..., None]
) -> list[jax.Array]:
    """Multiplies half a tile. `schedule` gets a function that runs share i of n of the steps."""
    problem, mine = ring.problem, pl.ds(half * HALF, HALF)

    def multiply(totals: Sequence[Ref], step: jax.Array) -> None:
        stage = ring.filled(use + step)
        a = stage.a.at[:, mine].transpose((1, 0)) if problem.a_transposed else stage.a.at[mine]
        for total, b in zip(totals, stage.b, strict=True):
            plgpu.wgmma(total, a, b.transpose((1, 0)) if problem.b_transposed else b)
        plgpu.wgmma_wait(problem.parts)
        ring.release(use + step - 1, step > 0)

    def stand_by(step: jax.Array) -> None:
        ring.filled(use + step)
        memory.synchronize()
        ring.release(use + step - 1, step > 0)

    def accumulate(*totals: Ref) -> list[jax.Array]:
        def share(i: jax.Array, n: int) -> None:
            start, end = (ceil_div(tile.steps * j, n) for j in (i, i + 1))
            worked = lax.select(tile.real, end, start)
            pl.loop(start, worked)(functools.partial(multiply, totals))
            pl.loop(worked, end)(stand_by)

        schedule(share)
        return [total[...] for total in totals]

    total = plgpu.ACC((HALF, problem.tiling.width), jnp.float32)
    values = pl.run_scoped(accumulate, *[total] * problem.parts)
    ring.release(use + tile.steps - 1, tile.steps > 0)
    return values if problem.epilogue.wide else [part.astype(problem.dtype) for part in values]
