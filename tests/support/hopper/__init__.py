"""Runs the Hopper kernels' own source on the CPU, in NumPy.

Pallas' interpreter has no inline PTX, warps or global semaphores. So while `simulated` is entered,
the kernels' modules see stand-ins for `lax`, `jnp`, `pl`, `plgpu` and `ptx`. Each multiplier and
each supporting warp of each block is a thread. Copies and matmuls finish late, memory starts out
as NaN, and a deadlock or an access out of bounds raises. Layouts, swizzles and the text of the PTX
are not checked.
"""

import contextlib
import functools
from unittest import mock

import jax
import numpy as np

from jax_ep._experts.kernels.sm90 import (
    elementwise,
    fp8,
    fp8_stores,
    fused,
    low_rank,
    memory,
    pipeline,
    problem,
    products,
    quantizing,
    ring,
    runs,
    scaled,
    scheduler,
)
from tests.support.hopper import buffers, language, threads


class _InKernels:
    """A module, which is its stand-in for the simulated threads."""

    def __init__(self, real, stand_in):
        self._real, self._stand_in = real, stand_in

    def __getattr__(self, name):
        return getattr(self._stand_in if threads.current() else self._real, name)


@contextlib.contextmanager
def simulated(multiprocessors, seed=0):
    """Call the kernels' functions outside `jit`. `seed` picks the order in which things happen."""
    compiled = functools.cache(lambda f, run=elementwise.run: jax.jit(functools.partial(run, f)))
    changes = [
        (pipeline, "multiprocessors", lambda: multiprocessors),
        (pipeline.plgpu, "kernel", functools.partial(language.kernel, seed=seed)),
        (pipeline, "new_ref", lambda array: buffers.Ref.to([np.array(array)])),
        (pipeline, "freeze", lambda ref: jax.numpy.asarray(ref.view())),
        (memory, "_store", None),
        (elementwise, "run", lambda f, *arrays: list(map(np.asarray, compiled(f)(*arrays)))),
    ]
    shared = memory, pipeline, problem, products, ring, scheduler
    for module in (*shared, fused, low_rank, fp8, fp8_stores, quantizing, runs, scaled):
        for name, stand_in in language.MODULES.items():
            if hasattr(module, name):
                changes.append((module, name, _InKernels(getattr(module, name), stand_in)))
    with contextlib.ExitStack() as stack:
        for change in changes:
            stack.enter_context(mock.patch.object(*change))
        yield
