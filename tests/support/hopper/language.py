"""What the kernels use of `lax`, Pallas and `sm90.ptx`, in NumPy."""

import functools
import math
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_ep._experts.kernels.sm90.problem import STRIPE
from tests.support.hopper.buffers import Barrier, Ref, allocate, garbage
from tests.support.hopper.threads import Machine, Thread, current

# (warpgroup, warp) of each thread of a block. The first two act as a whole.
_THREADS = [(0, None), (1, None), *((2, warp) for warp in range(4))]


def kernel(body, *, out_type, scratch_types, grid, seed, cluster=(), num_threads=1, **_):
    def run(*inputs):
        threads = {1: _THREADS[:1], 3: _THREADS}[num_threads]
        machine, sides = Machine(seed), math.prod(cluster)
        machine.counter, machine.signals = Ref.to([np.zeros((), np.int32)]), {}
        outputs = [garbage(out.shape, out.dtype) for out in out_type]
        operands = [Ref.to([np.asarray(array)]) for array in (*inputs, *outputs)]
        for block in range(*grid):
            scratch = [
                allocate(kind, f"scratch {i}", sides) for i, kind in enumerate(scratch_types)
            ]
            for side in range(sides):
                own = functools.partial(body, *operands, *(refs[side] for refs in scratch))
                for role, warp in threads:
                    Thread(machine, own, block=block, pair=side, role=role, warp=warp)
        machine.run()
        return list(map(jnp.asarray, outputs))

    return run


def _while_loop(condition, body, state):
    while condition(state):
        state = body(state)
    return state


def _fori_loop(start, end, body, state):
    return functools.reduce(lambda state, i: body(np.int32(i), state), range(start, end), state)


def _broadcast_in_dim(x, shape, axes):
    return np.broadcast_to(
        np.expand_dims(x, [i for i in range(len(shape)) if i not in axes]), shape
    )


def _run_scoped(body, *kinds):
    return body(*(_Accumulator(kind.shape) for kind in kinds))


class _Accumulator:
    def __init__(self, shape):
        self.total = np.zeros(shape, np.float32)

    def __getitem__(self, index):
        _finish(current().matmuls, 0)
        return self.total[index]


def _wgmma(accumulator, a, b):
    def product():
        return a.view().astype(np.float32) @ b.view().astype(np.float32)

    def finish():
        assert np.array_equal(first, product(), equal_nan=True), "an operand changed under wgmma"
        accumulator.total += first

    first = product()
    current().matmuls.append([finish])


def _finish(groups, most_left):
    current().wait()
    while len(groups) > most_left:
        for finish in groups.pop(0):
            finish()


def _check_copy(in_global, in_shared):
    assert (in_global.shape, in_global.dtype) == (in_shared.shape, in_shared.dtype)
    assert not in_shared.swizzled or in_global.box[-2].start % STRIPE == 0, in_global.box


def _copy_in(source, target, barrier, collective_axes=None):
    """Zeros come from outside the source. Collectively, each block copies a share into all."""
    _check_copy(source, target)
    values, (inside, where) = np.zeros(source.shape, source.dtype), source.inside()
    values[where] = inside
    sides = range(len(target.arrays)) if collective_axes else [target.side]
    rows = len(values) // len(sides)
    share = slice(sides.index(target.side) * rows, (sides.index(target.side) + 1) * rows)

    def land(side):
        target.view(side)[share] = values[share]
        barrier.cluster[side].count(expected_bytes=-values[share].nbytes)

    barrier.count(1, values.nbytes)
    for side in sides:
        target.view(side)[share] = garbage((), target.dtype)
        current().machine.under_way.append(functools.partial(land, side))


def _copy_out(source, target, commit_group=True):
    _check_copy(target, source)
    thread = current()
    thread.uncommitted.append(functools.partial(np.copyto, target.view(), source.view()))
    if commit_group:
        thread.stores.append(thread.uncommitted)
        thread.uncommitted = []


def _gather(source, index, run, column, target, lines):
    assert target.arrays[0].shape[-1] == lines * target.shape[1]
    rows, columns = index[run], source[:, pl.ds(int(column), target.shape[1])]
    values = np.where(rows[:, None] < 0, np.zeros((), source.dtype), columns[np.maximum(rows, 0)])
    target[...] = np.nan
    current().gathers.append(functools.partial(np.copyto, target.view(), values))


def _keep_rows(block, low, high):
    rows = np.arange(block.shape[0])
    block.view()[(rows < low) | (rows >= high)] = 0


def _signals(ref, side=None):
    return current().machine.signals[id(ref.arrays[ref.side if side is None else side])]


def _open_signals(ref, arrivals):
    barriers = [Barrier(f"signal {i}", arrivals) for i in range(ref.shape[0])]
    current().machine.signals[id(ref.arrays[ref.side])] = barriers


def _signal(ref, index):
    barrier, gathers = _signals(ref)[index], current().gathers[:]

    def land():
        # Earlier gathers stay on the list until they have landed, since this waits for them too.
        for finish in gathers:
            if finish in unfinished:
                unfinished.remove(finish)
                finish()
        barrier.count(32)

    unfinished = current().gathers
    current().machine.under_way.append(land)


def _signal_blocks(ref, index, blocks):
    for side in range(blocks):
        _signals(ref, side)[index].count(4)
    current().wait()


def _claim(counter, numbers, slot):
    numbers[slot] = counter[...]
    counter[...] += 1
    current().wait()


def _pass_on(numbers, signals, slot, parity):
    if numbers.side:
        return _signals(signals)[slot].wait(parity)
    numbers.view(1)[slot] = numbers[slot]
    _signals(signals, 1)[slot].count(1)


def _warp_map(body):
    own = current().place["warp"]
    for warp in range(4) if own is None else [own]:
        body(np.int32(warp))


def _nothing(*_, **__):
    pass


MODULES = {
    "jnp": np,
    "lax": SimpleNamespace(
        axis_index=lambda name: np.int32(current().place[name]),
        bitwise_and=np.bitwise_and,
        broadcast_in_dim=_broadcast_in_dim,
        cond=lambda which, yes, no, *operands: (yes if which else no)(*operands),
        div=lambda a, b: (a - np.fmod(a, b)) // b,
        fori_loop=_fori_loop,
        max=np.maximum,
        min=np.minimum,
        optimization_barrier=lambda x: x,
        rem=np.fmod,
        rsqrt=lambda x: x**-0.5,
        select=lambda which, yes, no: yes if which else no,
        while_loop=_while_loop,
    ),
    "pl": SimpleNamespace(
        cdiv=pl.cdiv,
        ds=lambda start, size: pl.Slice(int(start), size),
        get_global=lambda _: current().machine.counter,
        loop=lambda start, end: lambda body: _fori_loop(start, end, lambda i, _: body(i), None),
        run_scoped=_run_scoped,
        when=lambda which: lambda body: body() if which else None,
    ),
    "plgpu": SimpleNamespace(
        ACC=plgpu.ACC,
        Layout=plgpu.Layout,
        SemaphoreType=plgpu.SemaphoreType,
        barrier_arrive=Barrier.arrive,
        barrier_wait=Barrier.wait,
        commit_smem=_nothing,
        copy_gmem_to_smem=_copy_in,
        copy_smem_to_gmem=_copy_out,
        layout_cast=lambda x, _: x,
        load=lambda ref, *_, **__: ref[...],
        set_max_registers=_nothing,
        wait_smem_to_gmem=lambda most, wait_read_only=False: _finish(current().stores, most),
        warp_map=_warp_map,
        wgmma=_wgmma,
        wgmma_wait=lambda most: _finish(current().matmuls, most),
    ),
    "ptx": SimpleNamespace(
        await_signal=lambda ref, index, parity: _signals(ref)[index].wait(parity),
        claim=_claim,
        gather=_gather,
        keep_rows=_keep_rows,
        open_signals=_open_signals,
        pass_on=_pass_on,
        signal=_signal,
        signal_blocks=_signal_blocks,
    ),
}
