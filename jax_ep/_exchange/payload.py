"""Turns what a user dispatches into the primitive's operands, and its results into rows."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ep._common import axes, checks, quantization, remat
from jax_ep._common.quantization import FP8, Quantized
from jax_ep._exchange import primitives
from jax_ep._exchange.spec import MAX_ARRAYS, ROWS_NAME, Cast, PayloadSpec, Routes, Spec
from jax_ep._exchange.tail import warn_of_large_tail


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PerSlot:
    """Marks [T, K] values in a dispatch, such as router weights. They arrive as [capacity].

    They are bfloat16, float16, float32, or integers of up to 32 bits.
    """

    values: ArrayLike


class Payload:
    """One array or a tuple of them, checked against a plan's [T, K]."""

    def __init__(self, x: Any, fp8: FP8 | None, shape: tuple[int, ...]) -> None:
        if fp8 is not None and not isinstance(fp8, FP8):
            raise TypeError(f"expected fp8 to be None or a jax_ep.FP8, found {fp8!r}. Pass FP8().")
        self._several = isinstance(x, tuple)
        given = x if self._several else (x,)
        count = len(given) + sum(isinstance(item, Quantized) for item in given)
        count += fp8 is not None and count > 0 and not isinstance(given[0], Quantized)
        if not 1 <= count <= MAX_ARRAYS:
            raise ValueError(
                f"expected 1 to {MAX_ARRAYS} arrays in a dispatch, an FP8 one counting as two, "
                f"found {count}. Send the others with redispatch."
            )
        self._items = [_checked(item, shape) for item in given]
        self._fp8 = fp8
        operands = [_operands(item) for item in self._items]
        self.operands = [array for arrays in operands for array in arrays]
        pairs = zip(self._items, operands, strict=True)
        per_slot = tuple(isinstance(item, PerSlot) for item, arrays in pairs for _ in arrays)
        self.spec = PayloadSpec(per_slot, self._cast())
        if self.spec.cast is not None:
            self.operands[0] = jax.lax.stop_gradient(self.operands[0])

    def _cast(self) -> Cast | None:
        first, fp8 = self._items[0], self._fp8
        if fp8 is None:
            return None
        if isinstance(first, PerSlot):
            raise TypeError(
                "expected the array that fp8 applies to, the first, to be tokens, found PerSlot. "
                "Put the tokens first."
            )
        if not isinstance(first, Quantized):
            return Cast(True, fp8.dequantize, fp8.power_of_two, first.dtype)
        dtype = jnp.dtype(jnp.bfloat16) if first.carrier is None else first.carrier.dtype
        return Cast(False, True, False, dtype) if fp8.dequantize else None

    def rows(self, results: Sequence[jax.Array], routes: Routes, spec: Spec) -> Any:
        """The results, in the form of what was sent."""
        warn_of_large_tail(spec, routes.rows.size, results)
        stream = (remat.named(result, ROWS_NAME) for result in results)
        rows = tuple(
            _rows(item, self._fp8 if i == 0 else None, stream, routes, spec)
            for i, item in enumerate(self._items)
        )
        return rows if self._several else rows[0]


def _checked(item: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(item, PerSlot):
        values = checks.per_slot("per-slot values", item.values, shape)
        whole = jnp.issubdtype(values.dtype, jnp.integer) and values.dtype.itemsize <= 4
        if not whole and values.dtype not in checks.ROW_DTYPES:
            raise TypeError(
                "expected per-slot values in bfloat16, float16, float32 or an integer dtype of up "
                f"to 32 bits, found {values.dtype}. Cast them with astype."
            )
        return PerSlot(values)
    checked = (
        _checked_fp8(item) if isinstance(item, Quantized) else checks.payload("x", item, "[T, H]")
    )
    found = (checked.values if isinstance(checked, Quantized) else checked).shape
    if found[0] != shape[0]:
        raise ValueError(
            f"expected x of shape [T, H] with T = {shape[0]}, as in expert_ids, found {found}. "
            "Pass one row of x for each row of expert_ids."
        )
    return checked


def _checked_fp8(item: Quantized) -> Quantized:
    values = checks.payload("values", item.values, "[T, H]", (quantization.E4M3,))
    scales = checks.payload("scales", item.scales, "[T, ceil(H / 128)]", (jnp.dtype("float32"),))
    carrier = None if item.carrier is None else checks.payload("carrier", item.carrier, "[T, H]")
    tokens, hidden = values.shape
    for name, array, shape in (
        ("scales", scales, (tokens, quantization.blocks_of(hidden))),
        ("carrier", carrier, values.shape),
    ):
        if array is not None and array.shape != shape:
            raise ValueError(
                f"expected {name} of shape {shape} for values of shape {values.shape}, found "
                f"{array.shape}. Use a scale per 128 columns, and a carrier like the values."
            )
    return Quantized(values, scales, carrier)


def _operands(item: Any) -> list[jax.Array]:
    if isinstance(item, Quantized):
        return list(jax.lax.stop_gradient((item.values, item.scales)))
    if isinstance(item, PerSlot):
        values = jnp.asarray(item.values)
        return [values.astype(jnp.int32) if jnp.issubdtype(values.dtype, jnp.integer) else values]
    return [item]


def _rows(
    item: Any, fp8: FP8 | None, results: Iterator[jax.Array], routes: Routes, spec: Spec
) -> Any:
    first = next(results)
    if isinstance(item, PerSlot):
        return first.astype(jnp.result_type(item.values))
    if fp8 is None and not isinstance(item, Quantized):
        return first
    carrier = item.carrier if isinstance(item, Quantized) else item
    if fp8 is not None and fp8.dequantize:
        return first if carrier is None else _straight_through(spec, first, carrier, routes)
    if carrier is not None:
        carrier = _straight_through(spec, jnp.zeros_like(first, carrier.dtype), carrier, routes)
    return Quantized(first, next(results), carrier)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _straight_through(spec: Spec, rows: jax.Array, x: jax.Array, routes: Routes) -> jax.Array:
    """`rows`, with the derivatives of a plain dispatch of x."""
    return axes.vary((rows, x))[0]


@_straight_through.defjvp
def _straight_through_jvp(spec: Spec, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    rows = _straight_through(spec, *primals)
    (tangent,) = primitives.dispatch([tangents[1]], PayloadSpec((False,)), primals[2], spec)
    return rows, axes.vary((tangent, rows))[0]
