"""Runs the decode kernel's own source on the CPU. Each warpgroup is one thread."""

import contextlib
import functools
from types import SimpleNamespace
from unittest import mock

import jax.numpy as jnp
import numpy as np

from jax_ep import QuantizedWeights
from jax_ep._experts.kernels.decode import product, strips, turn, unpack
from tests.support import hopper, quantized
from tests.support.hopper import language
from tests.support.hopper.buffers import Barrier, Ref, allocate, garbage
from tests.support.hopper.threads import Machine, Thread, current


def _kernel(body, *, out_type, scratch_types, grid, num_threads, **_):
    def run(*inputs):
        out = garbage(out_type.shape, out_type.dtype)
        operands = [Ref.to([np.asarray(array)]) for array in (*inputs, out)]
        for block in range(*grid):
            scratch = [allocate(kind, f"scratch {i}", 1)[0] for i, kind in enumerate(scratch_types)]
            machine = Machine(block)
            machine.meeting = Barrier("meeting", num_threads)
            own = functools.partial(body, *operands, *scratch)
            for strip in range(num_threads):
                Thread(machine, own, block=block, strip=strip).groups = []
            machine.run()
            assert not machine.under_way, "a block ends with copies under way"
        return jnp.asarray(out)

    return run


def _find(ids, start, expert, found):
    (slots,) = np.nonzero(ids.view()[start : start + found.shape[0] - 1] == expert)
    found.view()[: len(slots)], found.view()[-1] = slots, len(slots)


def _count_up(sizes, start, expert, found, experts):
    first, count = sizes.view()[start : start + expert].sum(), sizes[start + expert]
    found.view()[:count], found.view()[-1] = np.arange(first, first + count), count


def _meet():
    current().machine.meeting.arrive()
    current().machine.meeting.wait()


def _slots(found, span, most):
    start, low, high = span
    return start + found.view()[low : min(low + most, high)]


def _copy(target, values):
    target[...] = garbage((), target.dtype)
    current().gathers.append(functools.partial(np.copyto, target, values))


def _gather(tokens, found, span, repeats, column, target):
    rows, depth = target.shape
    values = tokens.view()[_slots(found, span, rows) // repeats, column : column + depth]
    _copy(target.view()[: len(values), : values.shape[1]], values)


def _commit():
    current().groups.append(current().gathers)
    current().gathers = []


def _scatter(values, found, span, column, out):
    slots = _slots(found, span, values.shape[1])
    out.view()[slots, column : column + values.shape[0]] = values.view().T[: len(slots)]


def _unpack(format, line, skip, scales, block):
    per_byte, blocks = (1, 1) if format == "fp8" else (2, 2)
    values = line.view()[:, skip // per_byte : (skip + 64) // per_byte]
    w = QuantizedWeights(values, scales.view()[:, block : block + blocks], format)
    shortfall = unpack.MXFP4_SHORTFALL if format == "mxfp4" else 1
    return (quantized.floats(w).T / shortfall).astype(jnp.bfloat16)


_STAND_INS = {
    **language.MODULES,
    "caching": SimpleNamespace(read_once=language._copy_in),
    "unpack": SimpleNamespace(weights=_unpack, MXFP4_SHORTFALL=unpack.MXFP4_SHORTFALL),
    "slots": SimpleNamespace(
        commit=_commit,
        count_up=_count_up,
        meet=_meet,
        fetch=lambda source, row, to: _copy(to.view(), source.view()[row : row + to.shape[0]]),
        find=_find,
        gather=_gather,
        scatter=_scatter,
        wait=lambda most: language._finish(current().groups, most),
    ),
}


@contextlib.contextmanager
def simulated(multiprocessors):
    """Call the kernel's function outside `jit`."""
    with hopper.simulated(multiprocessors), contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(language.plgpu, "kernel", _kernel))
        for module in (product, strips, turn):
            for name in _STAND_INS.keys() & vars(module).keys():
                stand_in = hopper._InKernels(getattr(module, name), _STAND_INS[name])
                stack.enter_context(mock.patch.object(module, name, stand_in))
        yield
