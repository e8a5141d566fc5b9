"""References to memory, and barriers that count as the hardware's do."""

import dataclasses

import numpy as np
from jax.experimental import pallas as pl

from tests.support.hopper import threads


def garbage(shape, dtype):
    if dtype == np.uint8:
        return np.full(shape, 255, dtype)
    return np.full(shape, -(2**30) if np.issubdtype(dtype, np.integer) else np.nan, dtype)


class _At:
    def __init__(self, function):
        self.function = function

    def __getitem__(self, index):
        return self.function(*(index if isinstance(index, tuple) else (index,)))


@dataclasses.dataclass
class Ref:
    """A box in an array, which may stick out of it."""

    arrays: list  # one for each block of the cluster, or one in global memory
    side: int
    box: tuple  # for each axis an index or a range
    swizzled: bool = False
    transposed: bool = False

    @classmethod
    def to(cls, arrays, side=0, swizzled=False):
        return cls(arrays, side, tuple(map(range, arrays[0].shape)), swizzled)

    @property
    def shape(self):
        return tuple(len(span) for span in self.box if isinstance(span, range))

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def at(self):
        def narrow(span, index):
            if isinstance(index, pl.Slice):
                start = span.start + int(index.start)
                return range(start, start + index.size)
            return span[index] if isinstance(index, slice) else span.start + int(index)

        def window(*indices):
            left = [index for index in indices if index is not ...]
            box = [narrow(s, left.pop(0)) if left and isinstance(s, range) else s for s in self.box]
            assert not left and not self.transposed
            return dataclasses.replace(self, box=tuple(box))

        return _At(window)

    def transpose(self, order):
        assert order == (1, 0)
        return dataclasses.replace(self, transposed=True)

    def inside(self, side=None):
        """A view of the part that is inside the array, and where in the box that is."""
        array, outer, inner = self.arrays[self.side if side is None else side], [], []
        for span, length in zip(self.box, array.shape, strict=True):
            if isinstance(span, range):
                low = max(span.start, 0)
                high = max(min(span.stop, length), low)
                outer.append(slice(low, high))
                inner.append(slice(low - span.start, high - span.start))
            else:
                assert 0 <= span < length, f"{self.box} is outside {array.shape}"
                outer.append(span)
        return array[*outer, ...], tuple(inner)

    def view(self, side=None):
        view, _ = self.inside(side)
        assert view.shape == self.shape, f"{self.box} is outside {self.arrays[0].shape}"
        return view.T if self.transposed else view

    def __getitem__(self, index):
        return (self if index is ... else self.at[index]).view().copy()[()]

    def __setitem__(self, index, value):
        (self if index is ... else self.at[index]).view()[...] = value


class Barrier:
    """A phase ends when all arrivals are in, and all bytes that they announced."""

    def __init__(self, name, arrivals):
        self.name, self.arrivals, self.missing, self.bytes, self.phase = (
            name,
            arrivals,
            arrivals,
            0,
            0,
        )
        self.cluster, self.shared = [self], False
        self.shape, self.at = (1,), [self]  # A single one may be indexed or not.

    def count(self, arrivals=0, expected_bytes=0):
        self.missing -= arrivals
        self.bytes += expected_bytes
        assert self.missing >= 0, f"too many arrivals at {self.name}"
        if not self.missing and not self.bytes:
            self.missing, self.phase = self.arrivals, self.phase + 1

    def arrive(self):
        for barrier in self.cluster if self.shared else [self]:
            barrier.count(1)
        threads.current().wait()

    def wait(self, parity=None):
        """Only a phase's parity is seen, so a thread that falls two phases behind hangs."""
        thread = threads.current()
        if parity is None:
            parity = thread.phases[self] % 2
            thread.phases[self] += 1
        thread.wait(lambda: self.phase % 2 != parity, self.name)


class Barriers:
    def __init__(self, barriers):
        self.shape, self.at = (len(barriers),), _At(lambda i: barriers[int(i)])


def allocate(kind, name, sides):
    """A scratch buffer, as each block of a cluster sees it."""
    if hasattr(kind, "num_barriers"):
        shared = hasattr(kind, "collective_axes")
        arrivals = kind.num_arrivals * (sides if shared else 1)
        count = np.prod(kind.num_barriers, dtype=int)
        rows = [[Barrier(f"{name}[{i}]", arrivals) for i in range(count)] for _ in range(sides)]
        for cluster in zip(*rows, strict=True):
            for barrier in cluster:
                barrier.cluster, barrier.shared = cluster, shared
        return [row[0] if count == 1 else Barriers(row) for row in rows]
    union = getattr(kind, "refs", None)
    first = union[0] if union else kind
    arrays = [garbage(first.shape, first.dtype) for _ in range(sides)]
    views = [([a.view(k.dtype).reshape(k.shape) for a in arrays], k) for k in union or [kind]]
    refs = [[Ref.to(view, i, bool(k.transforms)) for view, k in views] for i in range(sides)]
    return refs if union else [ref for (ref,) in refs]
