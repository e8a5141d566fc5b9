"""The stages of shared memory, which pass from a block's loaders to its multipliers and back."""

from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_ep._experts.kernels.sm90 import memory, ptx
from jax_ep._experts.kernels.sm90.problem import Problem, Stage, remainder


class Ring:
    """The stages. `use` counts a block's steps, and the pieces that take a stage too."""

    def __init__(self, problem: Problem, refs: Any) -> None:
        self.problem, self.refs, self.length = problem, refs, refs.signals.shape[0]

    def open(self) -> None:
        ptx.open_signals(self.refs.signals, 64)

    def emptied(self, use: jax.Array, piece: bool = False) -> Stage:
        place = remainder(use, self.length)
        pl.when(use >= self.length)(lambda: plgpu.barrier_wait(self.refs.empty.at[place]))
        return self._stage(place, piece)

    def filled(self, use: jax.Array, piece: bool = False) -> Stage:
        place = remainder(use, self.length)
        stage = self._stage(place, piece)
        plgpu.barrier_wait(stage.barrier)
        if self.problem.gathers:
            ptx.await_signal(self.refs.signals, place, remainder(lax.div(use, self.length), 2))
        return stage

    def release(self, use: jax.Array, wanted: jax.Array | bool) -> None:
        barrier = self.refs.empty.at[remainder(use, self.length)]
        pl.when(wanted)(lambda: plgpu.barrier_arrive(barrier))

    def drain(self, uses: jax.Array) -> None:
        """A loader must not end while the other block can still release a stage."""
        memory.drain(self.refs.empty, lax.max(uses - self.length, 0), uses)

    def _stage(self, place: jax.Array, piece: bool) -> Stage:
        refs, problem = self.refs, self.problem
        barrier = (refs.full_for_piece if piece else refs.full).at[place]
        b = [refs.ring_b.at[place, part] for part in range(problem.parts)]
        return Stage(refs.ring_a.at[place], b, barrier)
