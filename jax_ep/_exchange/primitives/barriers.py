"""The two identities that enclose an exchange and a computation, so that XLA runs them together.

XLA starts an asynchronous call as soon as it has scheduled its operands, but it schedules those
only when it must. The opening barrier therefore makes the computation depend on them. The closing
one puts the wait for the exchange after the computation. Each is the other's transpose.
"""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import Primitive
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir

# (*exchanged, *computed, *further operands of the exchange) -> (*exchanged, *computed)
_barrier_p = Primitive("ep_barrier")
_barrier_p.multiple_results = True
_barrier_p.def_impl(lambda *values, sizes, opening: values[: sum(sizes)])
_barrier_p.def_abstract_eval(lambda *avals, sizes, opening: avals[: sum(sizes)])


def barrier(
    exchanged: Sequence[Any], computed: Sequence[Any], further: Sequence[Any], *, opening: bool
) -> tuple[list[Any], list[Any]]:
    """Passes the first two lists through. An entry of None, a zero derivative, stays None.

    `further` are the other operands of the exchange that follows this barrier or its transpose.
    """
    present = [[value for value in part if value is not None] for part in (exchanged, computed)]
    if not all(present):
        return list(exchanged), list(computed)
    sizes = tuple(map(len, present))
    out = iter(_barrier_p.bind(*present[0], *present[1], *further, sizes=sizes, opening=opening))
    first, second = (
        [v if v is None else next(out) for v in part] for part in (exchanged, computed)
    )
    return first, second


def _parts(values: Sequence[Any], sizes: tuple[int, int]) -> tuple[Sequence[Any], ...]:
    return values[: sizes[0]], values[sizes[0] : sum(sizes)], values[sum(sizes) :]


def _lower(ctx: Any, *values: Any, sizes: tuple[int, int], opening: bool) -> list[Any]:
    out = list(stablehlo.OptimizationBarrierOp(values[: sum(sizes)]).results)
    if opening:
        exchanged, computed, _ = _parts(out, sizes)
        second = stablehlo.OptimizationBarrierOp([*computed, *exchanged, *values[sum(sizes) :]])
        out[sizes[0] :] = list(second.results)[: sizes[1]]
    return out


def _derivatives(
    values: Sequence[Any], further: Sequence[Any], sizes: tuple[int, int], opening: bool
) -> list[Any]:
    moving = [None if isinstance(value, ad.Zero) else value for value in values]
    exchanged, computed, _ = _parts(moving, sizes)
    exchanged, computed = barrier(exchanged, computed, further, opening=opening)
    return [
        old if new is None else new for new, old in zip(exchanged + computed, values, strict=False)
    ]


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, sizes: tuple[int, int], opening: bool
) -> Any:
    results = _barrier_p.bind(*primals, sizes=sizes, opening=opening)
    return results, _derivatives(tangents, primals[sum(sizes) :], sizes, opening)


def _transpose(cts: Sequence[Any], *operands: Any, sizes: tuple[int, int], opening: bool) -> Any:
    further = [value for value in operands[sum(sizes) :] if not ad.is_undefined_primal(value)]
    out = _derivatives(cts, further, sizes, not opening) + [None] * (len(operands) - sum(sizes))
    return [ct if ad.is_undefined_primal(x) else None for ct, x in zip(out, operands, strict=True)]


def _batch(values: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
    return _barrier_p.bind(*values, **params), dims[: sum(params["sizes"])]


ad.primitive_jvps[_barrier_p] = _jvp
ad.primitive_transposes[_barrier_p] = _transpose
batching.primitive_batchers[_barrier_p] = _batch
mlir.register_lowering(_barrier_p, _lower)
