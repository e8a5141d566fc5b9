"""An elementwise formula as a Pallas Triton kernel, whose blocks in the tail return at once."""

import dataclasses
import logging
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import primitives as p

from jax_ep._experts import select
from jax_ep._experts.kernels import formulas

_HEIGHT, _WIDTH = 16, 256
_log = logging.getLogger("jax_ep.moe")

# Elementwise, and known to Pallas Triton. A formula with anything else is left to XLA.
_PRIMITIVES = formulas.COMMON | {p.expm1_p, p.log_p, p.log1p_p, p.sqrt_p}


@dataclasses.dataclass(frozen=True)
class Formula:
    """Maps a list of float32 parts for each input array to such a list for each output array."""

    function: Callable[[list[Any]], Any]
    inputs: tuple[int, ...]  # the number of parts, which lie side by side, in each array
    outputs: tuple[int, ...]


def fits(formula: Formula, first: Any, export: bool) -> bool:
    """Whether the kernel can compute the formula here. Logs the choice."""
    reason = _obstacle(formula, first, export)
    path = "triton path" if reason is None else f"xla path, over all rows. Not triton: {reason}"
    _log.info("The activation of %s takes the %s.", first, path)
    return reason is None


def takes(traced: Any) -> bool:
    """Whether it has this jaxpr's operations. No other kernel has more."""
    return formulas.is_elementwise(traced, _PRIMITIVES)


def _obstacle(formula: Formula, first: Any, export: bool) -> str | None:
    if not first.size:
        return "the array is empty"
    if reason := select.obstacle("triton", first, first, first, None, export):
        return reason

    def flat(*parts: jax.Array) -> Any:
        each = iter(parts)
        return formula.function([[next(each) for _ in range(n)] for n in formula.inputs])

    shape = first.shape[-2], first.shape[-1] // formula.inputs[0]
    if not takes(formulas.traced(flat, sum(formula.inputs), shape)):
        return "it takes only simple elementwise operations, and no constant arrays"
    return None


def run(count: jax.Array, *arrays: jax.Array, formula: Formula) -> list[jax.Array]:
    # Only on demand, since Pallas is slow to import.
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import triton as plt

    *leading, rows, _ = arrays[0].shape
    batch, dtype = math.prod(leading), arrays[0].dtype
    columns = arrays[0].shape[-1] // formula.inputs[0]
    width = min(_WIDTH, pl.next_power_of_2(columns))
    down, across = pl.cdiv(rows, _HEIGHT), pl.cdiv(columns, width)

    def map_real_rows(count: Any, *refs: Any) -> None:
        block = pl.program_id(0)
        element = lax.div(block, down * across)
        top = lax.rem(lax.div(block, across), down) * _HEIGHT
        left = lax.rem(block, across) * width
        end = count[element]

        def windows(ref: Any, parts: int) -> list[Any]:
            span = pl.ds(top, _HEIGHT)
            return [ref.at[element, span, pl.ds(i * columns + left, width)] for i in range(parts)]

        @pl.when(top < end)
        def compute() -> None:
            mask = jnp.broadcast_to((top + jnp.arange(_HEIGHT) < end)[:, None], (_HEIGHT, width))
            if columns % width:
                mask &= (left + jnp.arange(width) < columns)[None, :]
            places = list(map(windows, refs, formula.inputs + formula.outputs))
            values = [
                [plt.load(part, mask=mask, other=0).astype(jnp.float32) for part in array]
                for array in places[: len(arrays)]
            ]
            for array, results in zip(places[len(arrays) :], formula.function(values), strict=True):
                for part, result in zip(array, results, strict=True):
                    plt.store(part, result.astype(dtype), mask=mask)

    results = pl.pallas_call(
        map_real_rows,
        [jax.ShapeDtypeStruct((batch, rows, n * columns), dtype) for n in formula.outputs],
        grid=(batch * down * across,),
        compiler_params=plt.CompilerParams(num_warps=8, num_stages=1),
    )(count.reshape(batch).clip(max=rows), *(array.reshape(batch, rows, -1) for array in arrays))
    return [result.reshape(*leading, rows, -1) for result in results]
