"""Compiles, checks and times the operations of one implementation."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jax_ep import FP8
from jax_ep.bench import _timing
from jax_ep.bench._baseline import link_copy
from jax_ep.bench._library import Implementation, Library
from jax_ep.bench._loop import Loop
from jax_ep.bench._ranks import Ranks, smallest
from jax_ep.bench._reference import MismatchError, Reference

# How often each operation moves the rows between token order and expert order.
DIRECTIONS = {
    "dispatch": 1,
    "dispatch-defaults": 1,
    "fp8": 1,
    "fp8-cast-back": 1,
    "combine": 1,
    "forward-backward": 4,
}
# The result of a dispatch with its defaults can take most of a GPU, so it runs only when named.
USUAL_OPS = [op for op in DIRECTIONS if op != "dispatch-defaults"]
PLAIN_OPS = ("dispatch", "combine", "forward-backward")
FP8_OPS = {"fp8": FP8(dequantize=False), "fp8-cast-back": FP8()}

_MIB = 2**20
_Check = Callable[[Any], None]


@dataclasses.dataclass(frozen=True)
class Outcome:
    status: str  # "ok", "wrong", "out of memory" or "unavailable"
    detail: str | None = None
    seconds: tuple[float, ...] = ()
    method: str | None = None  # "calls" or "loop"


class _TooLargeError(Exception):
    """A program needs more memory than is free."""


class Measurer:
    def __init__(
        self,
        implementation: Implementation,
        reference: Reference,
        ranks: Ranks,
        sharing: int,
        looped: bool = False,
    ) -> None:
        self._implementation, self._reference, self._ranks = implementation, reference, ranks
        # The number of memory pools that one piece of hardware has to hold.
        self._pools = 1 if ranks.mesh is None else sharing
        self._looped = looped
        self._dispatch: Callable[..., Any] = implementation.dispatch
        self._programs: dict[Callable[..., Any], Any] = {}

    def measure(self, op: str) -> Outcome:
        # XLA would hoist the forward pass out of the loop, which varies only the last argument.
        looped = self._looped and op != "forward-backward"
        time = self._time_loop if looped else self._time_calls
        try:
            seconds = time(*self._prepare(op))
        except MismatchError as error:
            return Outcome("wrong", str(error))
        except _TooLargeError as error:
            return Outcome("out of memory", str(error))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            # Other processes would be left waiting in a collective, so then the run has to end.
            if "RESOURCE_EXHAUSTED" not in str(error) or jax.process_count() > 1:
                raise
            return Outcome("out of memory", str(error).splitlines()[0])
        return Outcome("ok", seconds=tuple(seconds), method="loop" if looped else "calls")

    def _finish(self, results: Any) -> Any:
        jax.block_until_ready(results)
        self._implementation.check()
        return results

    def _prepare(self, op: str) -> tuple[Callable[..., Any], tuple[Any, ...], _Check]:
        """The per-rank function, its arguments, and the check of its results."""
        reference, dispatch = self._reference, self._dispatch
        if op == "link-copy":
            return link_copy, (reference.slots(),), reference.check_copy
        args: tuple[Any, ...] = (reference.x(), reference.expert_ids)
        if op == "dispatch":
            return dispatch, args, reference.check_dispatch
        if op == "dispatch-defaults":
            assert isinstance(self._implementation, Library)
            return self._implementation.dispatch_defaults, args, reference.check_dispatch_defaults
        if op in FP8_OPS:
            fp8 = FP8_OPS[op]
            check = reference.check_fp8_cast_back if fp8.dequantize else reference.check_fp8
            return functools.partial(dispatch, fp8=fp8), args, check
        if op == "combine":
            program = self._compile(dispatch, args)
            self._room(program)
            plan = self._finish(program(*args))[1]
            reference.check_plan(plan)
            args = (reference.rows(), plan, reference.weights)
            return self._implementation.combine, args, reference.check_combine
        args += (reference.weights, reference.cotangent())
        return self._forward_backward, args, reference.check_layer

    def _time_calls(
        self, per_rank: Callable[..., Any], args: tuple[Any, ...], check: _Check
    ) -> list[float]:
        program = self._compile(per_rank, args)
        return self._sample(functools.partial(program, *args), self._room(program), check)

    def _time_loop(
        self, per_rank: Callable[..., Any], args: tuple[Any, ...], check: _Check
    ) -> list[float]:
        def check_all(results: list[Any]) -> None:
            for result in results:
                check(result)

        loop = Loop(self._ranks, per_rank, args)
        self._room(loop.program)
        return [seconds / loop.calls for seconds in self._sample(loop, 1, check_all)]

    def _sample(self, call: Callable[[], Any], room: int, check: _Check) -> list[float]:
        check(self._finish(call()))
        seconds = _timing.sample(call, room)
        # Again, because a fault in reusing buffers shows only after many calls.
        check(self._finish(call()))
        return seconds

    def _forward_backward(
        self, x: jax.Array, expert_ids: jax.Array, weights: jax.Array, cotangent: jax.Array
    ) -> tuple[jax.Array, ...]:
        def layer(x: jax.Array, weights: jax.Array) -> jax.Array:
            rows, plan = self._implementation.dispatch(x, expert_ids)
            # In place of the experts: it costs nothing, but the rows and their gradient must exist.
            rows = lax.optimization_barrier(rows)
            return self._implementation.combine(rows, plan, weights)

        output, pullback = jax.vjp(layer, x, weights)
        # As in training, the backward pass cannot start until the output is there.
        output, cotangent = lax.optimization_barrier((output, cotangent))
        return output, *pullback(cotangent)

    def _compile(self, per_rank: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        if per_rank not in self._programs:
            self._programs[per_rank] = self._ranks.jit(per_rank).lower(*args).compile()
        return self._programs[per_rank]

    def _room(self, program: Any) -> int:
        """How many of the program's results may be alive at once.

        Asking first matters: XLA's allocator waits for seconds before it gives up, and a process
        that fails alone leaves the others waiting.
        """
        analysis = program.memory_analysis()
        output = max(analysis.output_size_in_bytes, 1)
        needed = output + analysis.temp_size_in_bytes
        free = smallest(_free_bytes(self._pools) // _MIB) * _MIB
        if needed > free:
            raise _TooLargeError(f"needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free")
        # Half of what is left allows for fragmentation.
        most = (2**28 if self._ranks.platform == "cpu" else 2**34) // self._pools
        return 1 + min(most, (free - needed) // 2) // output


def _free_bytes(pools: int) -> int:
    stats = jax.local_devices()[0].memory_stats()
    if not stats or not stats.get("bytes_limit"):
        return 2**50  # unknown, as on CPUs: only trying will tell
    return stats["bytes_limit"] // pools - stats["bytes_in_use"]
