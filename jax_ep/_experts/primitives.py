"""Two bilinear primitives, the grouped product and its weight gradient, and their JAX rules.

They transpose into each other, so derivatives of every order need no further code. Both take
leading batch axes as `layout` describes, so `vmap` adds no loop and copies no operand.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.interpreters.xla import apply_primitive

from jax_ep._common import compat, debug
from jax_ep._experts import lowering, select
from jax_ep._experts.kernels import ragged, tiles, xla


class Tail(enum.Enum):
    """What the rows after the last group hold, in a product and in its rows' gradient."""

    ZERO = enum.auto()
    # Whatever made the rows may add their gradient's tail to that of real tokens.
    ZERO_IN_GRADIENTS = enum.auto()
    UNSPECIFIED = enum.auto()


def _product(path: ModuleType, *args: jax.Array, tail: Tail, **params: Any) -> jax.Array:
    out = path.product(*args, zero_tail=tail is Tail.ZERO, **params)
    if (fill := debug.tail_value(out.dtype, tail is Tail.ZERO)) == 0:
        return out
    in_group = jnp.arange(out.shape[-2]) < args[2].sum(-1, keepdims=True)
    return jnp.where(in_group[..., None], out, jnp.array(fill, out.dtype))


def _bilinear_primitive(
    name: str, function: Callable[..., jax.Array], result_shape: Callable[..., tuple[int, ...]]
) -> Primitive:
    """A primitive of `(a, b, sizes)`, linear in `a` and in `b`, lacking only a transpose."""
    primitive = Primitive(name)

    def abstract_eval(a: ShapedArray, b: Any, sizes: Any, **params: Any) -> ShapedArray:
        return a.update(
            shape=result_shape(a, b, sizes, **params),
            dtype=params["dtype"],
            weak_type=False,
            sharding=a.sharding.update(spec=jax.P()),
        )

    def lower(ctx: Any, *args: Any, path: ModuleType = xla, **params: Any) -> Any:
        def compute(a: jax.Array, b: jax.Array, sizes: jax.Array) -> jax.Array:
            if 0 in (a.size, b.size, sizes.size):
                return jnp.zeros(ctx.avals_out[0].shape, params["dtype"])
            sizes = tiles.clipped_sizes(sizes, a.shape[-2])
            return function(path, a, b, sizes, **params)

        return lowering.without_variance(ctx, compute, *args, multiple_results=False)

    def lower_for_cuda(ctx: Any, *args: Any, **params: Any) -> Any:
        (a, b, _), (out,) = ctx.avals_in, ctx.avals_out
        export = compat.for_export(ctx)
        with select.on_cuda(a, b, out, params["precision"], export=export) as path:
            return lower(ctx, *args, path=path, **params)

    def batch(
        args: Sequence[jax.Array], axes: Sequence[int | None], **params: Any
    ) -> tuple[jax.Array, int]:
        pairs = list(zip(args, axes, strict=True))
        length = next(x.shape[axis] for x, axis in pairs if axis is not None)
        a, b, sizes = (x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs)
        sizes = jnp.broadcast_to(sizes, (length, *sizes.shape[1:]))
        return primitive.bind(a, b, sizes, **params), 0

    primitive.def_impl(functools.partial(apply_primitive, primitive))
    primitive.def_abstract_eval(abstract_eval)
    mlir.register_lowering(primitive, lower)
    mlir.register_lowering(primitive, lower_for_cuda, platform="cuda")
    mlir.register_lowering(primitive, functools.partial(lower, path=ragged), platform="tpu")
    batching.primitive_batchers[primitive] = batch
    ad.defjvp(
        primitive,
        lambda da, a, b, sizes, **params: primitive.bind(da, b, sizes, **params),
        lambda db, a, b, sizes, **params: primitive.bind(a, db, sizes, **params),
        None,
    )
    return primitive


product_p = _bilinear_primitive(
    "grouped_matmul",
    _product,
    lambda rows, w, sizes, *, transposed, **_: (
        *sizes.shape[:-1],
        rows.shape[-2],
        w.shape[-2 if transposed else -1],
    ),
)
outer_p = _bilinear_primitive(
    "grouped_outer_product",
    lambda path, *args, **params: path.outer(*args, **params),
    lambda left, right, sizes, **_: (*sizes.shape, left.shape[-1], right.shape[-1]),
)


def _gradient(primitive: Primitive, of: Any, *args: jax.Array, **params: Any) -> jax.Array:
    """Binds the primitive, and sums over the batch axes along which `of` is shared."""
    full = primitive.bind(*args, dtype=of.aval.dtype, **params)
    shared = [axis for axis, length in enumerate(of.aval.shape) if length != full.shape[axis]]
    return full.sum(shared, keepdims=True) if shared else full


def _rows_gradient(of: Any, *args: jax.Array, tail: Tail = Tail.ZERO, **params: Any) -> jax.Array:
    tail = tail if tail is Tail.UNSPECIFIED else Tail.ZERO
    return _gradient(product_p, of, *args, tail=tail, **params)


def _transpose_product(
    ct: Any,
    rows: Any,
    w: Any,
    sizes: jax.Array,
    *,
    transposed: bool,
    precision: Any,
    tail: Tail,
    **_: Any,
) -> tuple[jax.Array | None, ...]:
    if isinstance(ct, ad.Zero):
        return None, None, None
    if ad.is_undefined_primal(rows):
        d_rows = _rows_gradient(
            rows, ct, w, sizes, transposed=not transposed, precision=precision, tail=tail
        )
        return d_rows, None, None
    sides = (ct, rows) if transposed else (rows, ct)
    return None, _gradient(outer_p, w, *sides, sizes, precision=precision), None


def _transpose_outer(
    ct: Any, left: Any, right: Any, sizes: jax.Array, *, precision: Any, **_: Any
) -> tuple[jax.Array | None, ...]:
    if isinstance(ct, ad.Zero):
        return None, None, None
    if ad.is_undefined_primal(left):
        d_left = _rows_gradient(left, right, ct, sizes, transposed=True, precision=precision)
        return d_left, None, None
    return None, _rows_gradient(right, left, ct, sizes, transposed=False, precision=precision), None


ad.primitive_transposes[product_p] = _transpose_product
ad.primitive_transposes[outer_p] = _transpose_outer
